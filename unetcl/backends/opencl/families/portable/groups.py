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
        Product(64, 64, 8, 1, 4, 2): Speed(0.579, 23.0, 81),
        Product(64, 32, 4, 1, 4, 2): Speed(0.461, 19.7, 70),
        Product(32, 64, 4, 1, 8, 1): Speed(0.491, 19.9, 48),
        Product(16, 32, 2, 1, 8, 2): Speed(0.323, 23.2, 42),
    },
    Method.DIRECT: {Direct(8, 16, 1): Speed(0.661, 2.4, 585), Direct(8, 16, 2): Speed(0.808, 4.6, 766)},
    # These two waits were measured inside whole networks. A block that is timed alone finds its weights in
    # the cache, and a fit to that would choose this kernel for small layers that it then slows.
    Method.FUSED: {Fused(32, 2, 2): Speed(0.452, 11.6, 370), Fused(16, 1, 4): Speed(0.351, 13.7, 500)},
    Method.STAGED: {
        Product(112, 64, 7, 2, 4, 1): Speed(0.693, 1.2, 74),
        Product(64, 64, 8, 1, 4, 2): Speed(0.634, 0.4, 63),
        Product(64, 32, 4, 1, 4, 2): Speed(0.576, 0.6, 41),
        Product(16, 64, 4, 1, 8, 2): Speed(0.476, 1.6, 35),
    },
    Method.DEPTHWISE: {Depthwise(8, 64): Speed(0.193, 14.6, 340)},
    Method.NARROW: {Narrow(4, 1): Speed(0.225, 34.5, 229), Narrow(4, 2): Speed(0.342, 25.9, 275)},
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
