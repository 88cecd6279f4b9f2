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
    NARROW = 5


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

    @property
    def items(self) -> int:
        return 8 * self.group_outputs // self.item_quads

    @property
    def local_bytes(self) -> int:
        return 31232


class Depthwise(NamedTuple):
    item_rows: int
    items: int
    unrolled: int

    @property
    def local_bytes(self) -> int:
        return 64 * (self.items + 1)


class Narrow(NamedTuple):
    item_rows: int
    item_quads: int

    @property
    def items(self) -> int:
        return 64

    @property
    def group_rows(self) -> int:
        return self.items * self.item_rows

    @property
    def local_bytes(self) -> int:
        return 64 * self.item_quads * (self.items + 1)


GroupShape = Product | Direct | Fused | Depthwise | Narrow


class Speed(NamedTuple):
    """How fast a shape of work-group is, for cost.py."""

    pace: float  # the share of a compute unit's multiplications that it keeps busy once under way
    overhead: float  # its start and its epilogue take as long as this many more inputs
    wait: float  # cycles for each input, when no other work-group hides them


# Every shape that a network uses is one more program to build, so there are few.
GROUP_SHAPES: dict[Method, dict[GroupShape, Speed]] = {
    Method.GENERAL: {
        Product(64, 64, 8, 1, 4, 2): Speed(0.524, 19.4, 91),
        Product(128, 32, 8, 1, 4, 1): Speed(0.514, 27.0, 106),
        Product(32, 64, 4, 1, 8, 1): Speed(0.488, 27.4, 51),
        Product(16, 32, 2, 1, 8, 2): Speed(0.328, 30.7, 49),
    },
    Method.DIRECT: {Direct(8, 16, 1): Speed(0.698, 3.6, 461), Direct(8, 16, 2): Speed(0.738, 3.7, 742)},
    Method.FUSED: {Fused(32, 2, 2): Speed(0.460, 11.8, 315), Fused(16, 1, 4): Speed(0.348, 13.0, 158)},
    Method.STAGED: {
        Product(112, 64, 7, 2, 4, 1): Speed(0.699, 1.2, 76),
        Product(64, 64, 8, 1, 4, 2): Speed(0.642, 0.7, 62),
        Product(40, 128, 5, 2, 4, 2): Speed(0.625, 0.9, 55),
        Product(16, 64, 4, 1, 8, 2): Speed(0.480, 1.2, 33),
    },
    Method.DEPTHWISE: {Depthwise(4, 64, 1): Speed(0.100, 10.0, 100)},
    Method.NARROW: {Narrow(4, 1): Speed(0.400, 16.0, 60), Narrow(4, 2): Speed(0.450, 16.0, 70)},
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
