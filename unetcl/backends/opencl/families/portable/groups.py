"""The portable methods, and the shapes of work-group that they come in. Fields are the kernels' macros."""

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
    buffers: int

    @property
    def items(self) -> int:
        return self.group_rows // self.item_rows * self.group_outputs // (4 * self.item_quads)

    @property
    def local_bytes(self) -> int:
        return 16 * self.buffers * (self.chunk_quads * (self.group_rows + self.group_outputs) + 8)


class Direct(NamedTuple):
    group_height: int
    group_width: int
    item_quads: int

    @property
    def items(self) -> int:
        return self.group_height * self.group_width // self.item_quads

    @property
    def local_bytes(self) -> int:
        halo, tallies = (self.group_height + 2) * (self.group_width + 2), 4 * self.items * self.item_quads
        return 16 * (halo + max(9 * 32, tallies))


class Fused(NamedTuple):
    group_outputs: int
    item_quads: int
    ahead: int
    order: int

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
        return 64 * (self.items + 1)


GroupShape = Product | Direct | Fused | Depthwise

# Each shape's pace: the share of a compute unit's multiplications that it keeps busy once under way.
# Every shape that a network uses is one more program to build, so there are few.
GROUP_SHAPES: dict[Method, dict[GroupShape, float]] = {
    Method.GENERAL: {
        Product(128, 64, 8, 2, 4, 2): 0.66,
        Product(128, 32, 8, 1, 4, 1): 0.59,
        Product(32, 64, 4, 1, 8, 1): 0.49,
        Product(32, 32, 4, 1, 8, 1): 0.43,
    },
    Method.DIRECT: {Direct(8, 16, 1): 0.7, Direct(8, 16, 2): 0.69},
    Method.FUSED: {Fused(32, 2, 2, 0): 0.52, Fused(32, 1, 8, 0): 0.4, Fused(16, 1, 4, 0): 0.3},
    Method.STAGED: {
        Product(112, 64, 7, 2, 4, 1): 0.69,
        Product(64, 64, 8, 1, 4, 2): 0.65,
        Product(40, 128, 5, 2, 4, 2): 0.63,
        Product(16, 64, 4, 1, 8, 2): 0.45,
    },
    Method.DEPTHWISE: {Depthwise(4, 64): 1 / 16},
}


class Choice(NamedTuple):
    """One way to compute a block."""

    method: Method
    group: GroupShape
    tile: int = 4  # outputs along the side of a Winograd tile
    splits: int = 1  # work-groups that share each sum of the general kernel
    joined: int = 0  # whether that kernel computes all phases of a transposed convolution in one pass

    @property
    def setting(self) -> dict[str, int]:
        form = {"tile": self.tile, "splits": self.splits, "joined": self.joined}
        return {"method": int(self.method), **self.group._asdict(), **form}

    @classmethod
    def of(cls, setting: dict[str, int]) -> "Choice":
        method = Method(setting["method"])
        kind = type(next(iter(GROUP_SHAPES[method])))
        group = kind(*(setting[name] for name in kind._fields))
        return cls(method, group, setting["tile"], setting["splits"], setting["joined"])
