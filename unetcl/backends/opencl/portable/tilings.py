"""The portable methods, and the shapes of work-group that each is built in. Fields are the kernels' macros."""

from enum import IntEnum
from typing import NamedTuple


class Method(IntEnum):
    """The numbers are stored by `unetcl tune`."""

    GENERAL = 0
    DIRECT = 1
    FUSED = 2  # Winograd in one launch
    STAGED = 3  # Winograd in three
    DEPTHWISE = 4


class Product(NamedTuple):
    group_rows: int
    group_outputs: int
    item_rows: int
    item_quads: int
    chunk_quads: int

    @property
    def items(self) -> int:
        return self.group_rows // self.item_rows * self.group_outputs // (4 * self.item_quads)

    @property
    def local_bytes(self) -> int:
        return 16 * (self.chunk_quads * (self.group_rows + self.group_outputs) + 8)


class Direct(NamedTuple):
    group_height: int
    group_width: int
    item_quads: int

    @property
    def items(self) -> int:
        return self.group_height * self.group_width // self.item_quads

    @property
    def local_bytes(self) -> int:
        return 16 * ((self.group_height + 2) * (self.group_width + 4) + 9 * 32)


class Fused(NamedTuple):
    group_outputs: int
    item_quads: int
    ahead: int

    @property
    def items(self) -> int:
        return 8 * self.group_outputs // self.item_quads

    @property
    def local_bytes(self) -> int:
        return 31232


class Depthwise(NamedTuple):
    item_rows: int
    items: int

    @property
    def local_bytes(self) -> int:
        return 0


Tiling = Product | Direct | Fused | Depthwise

TILINGS: dict[Method, list[Tiling]] = {
    Method.GENERAL: [Product(128, 64, 8, 2, 4), Product(128, 32, 8, 1, 4), Product(32, 32, 4, 1, 8)],
    Method.DIRECT: [Direct(8, 16, 1), Direct(8, 16, 2)],
    Method.FUSED: [Fused(32, 1, 2), Fused(32, 2, 2), Fused(64, 2, 2)],
    Method.STAGED: [Product(112, 128, 7, 2, 4), Product(64, 64, 8, 1, 4), Product(16, 32, 2, 1, 8)],
    Method.DEPTHWISE: [Depthwise(4, 64)],
}


class Choice(NamedTuple):
    """One way to compute a block."""

    method: Method
    tiling: Tiling
    tile: int = 4  # outputs along the side of a Winograd tile
    splits: int = 1  # work-groups that share each sum of the general kernel

    @property
    def setting(self) -> dict[str, int]:
        return {"method": int(self.method), **self.tiling._asdict(), "tile": self.tile, "splits": self.splits}

    @classmethod
    def of(cls, setting: dict[str, int]) -> "Choice":
        method = Method(setting["method"])
        kind = type(TILINGS[method][0])
        return cls(
            method, kind(*(setting[name] for name in kind._fields)), setting["tile"], setting["splits"]
        )
