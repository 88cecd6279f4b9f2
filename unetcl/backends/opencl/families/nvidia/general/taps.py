"""The taps with which a tile of weights meets one source, cut into pieces that fit a stage.

A point (y, x) of a layer's grid stands for a few pixels of its output, the phases. A tap is an offset from
the source's pixel (y * stride, x * stride), and a matrix: what that pixel adds to each slot of the tile.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, TypeVar

from unetcl.backends.opencl.families.nvidia.general.build import Build
from unetcl.graph.ops import Pair
from unetcl.graph.shape import Array

NO_PLANE = 0x7FFF  # of a slot that is not used
SPARE_UNITS = 500  # of the workspace, for all but the ring
WORTH_CUTTING = 0.8  # of the bytes that are loaded: a dilated kernel's halo is mostly between its taps

Positions = tuple[Pair, ...]  # in the kernel, whose weights are added up
# For one slot: its plane, and the positions for each half of a chunk. They differ only for a thin source.
Entry = tuple[int, Positions, Positions] | None
Block = tuple[Entry, Entry]  # 16 rows of a matrix
Index = TypeVar("Index", int, Array)


class Slot(NamedTuple):
    """Eight rows of a tile's weights: they make one plane of one phase."""

    plane: int
    y: int
    x: int


class Axis(NamedTuple):
    """How a convolution reads one axis of a source."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    transposed: bool = False
    halved: bool = (
        False  # the source is upsampled, which the weights take over: neighbouring taps share a pixel
    )

    def grid_stride(self, phases: int) -> int:
        return phases // self.stride if self.transposed else phases * self.stride >> self.halved

    def offsets(self, phase: int) -> Iterator[Pair]:
        """Each tap that reaches this phase, and its offset."""
        for tap in range(self.taps):
            if not self.transposed:
                yield tap, phase * self.stride + tap * self.dilation - self.pad >> self.halved
            elif (distance := phase + self.pad - tap * self.dilation) % self.stride == 0:
                yield tap, distance // self.stride


class Tap(NamedTuple):
    y: int
    x: int
    second_x: int  # of a thin source, whose second plane is its first at this offset
    blocks: tuple[Block, ...]


class Halo(NamedTuple):
    """The pixels that a tile needs, as they lie in a stage. A stride's columns lie in runs of their own."""

    rows: int
    columns: int
    interleave: int

    @property
    def run(self) -> int:
        return -(-self.columns // self.interleave)

    @property
    def pitch(self) -> int:
        return self.run * self.interleave

    @property
    def region(self) -> int:
        """Rounded so that two neighbours start in different banks."""
        return (self.rows * self.pitch + 3) // 8 * 8 + 4

    def position(self, row: Index, column: Index) -> Index:
        return row * self.pitch + column % self.interleave * self.run + column // self.interleave


class Piece(NamedTuple):
    """Taps that share a halo. Their matrices overlap where they can, as those of rows of phases do."""

    stride: Pair
    origin: Pair
    step: Pair  # from one pixel of the halo to the next
    span: Pair  # of the taps, in those steps
    taps: tuple[tuple[int, int, int, int], ...]  # row, column and second column in the halo; first block
    blocks: tuple[Block, ...]
    thin: bool

    def halo(self, height: int, width: int) -> Halo:
        (stride_y, stride_x), (step_y, step_x) = self.stride, self.step
        interleave = stride_x // step_x
        return Halo(
            (height - 1) * stride_y // step_y + self.span[0],
            (width - 1) * interleave + self.span[1],
            interleave,
        )

    def planes(self, build: Build) -> int:
        """In a chunk."""
        return 1 if self.thin else build.chunk_planes

    def units(self, build: Build, height: int) -> int:
        """Of one chunk's stage."""
        halo = self.halo(height, 16).region * self.planes(build) * build.regions
        return halo + len(self.blocks) * build.block_units


@lru_cache(1024)
def pieces(
    rows: Axis, columns: Axis, phases: Pair, slots: tuple[Slot, ...], thin: bool, build: Build
) -> tuple[Piece, ...]:
    """A `thin` source has one plane in fp16, so a product takes two of its columns at once."""
    positions: dict[Pair, list[Positions]] = defaultdict(lambda: [()] * len(slots))
    for index, slot in enumerate(slots):
        for row, y in rows.offsets(slot.y) if slot.plane != NO_PLANE else ():
            for column, x in columns.offsets(slot.x):
                positions[y, x][index] += ((row, column),)
    stride, taps = (rows.grid_stride(phases[0]), columns.grid_stride(phases[1])), []
    while positions:
        y, x = min(positions)
        first = positions.pop((y, x))
        later = [other for row, other in positions if thin and row == y and (other - x) % stride[1] == 0]
        second_x = min(later) if later and min(later) - x <= 8 else x
        second = positions.pop((y, second_x), [()] * len(slots)) if thin else first
        entries = [(s.plane, a, b) if a or b else None for s, a, b in zip(slots, first, second, strict=True)]
        taps.append(Tap(y, x, second_x, tuple(zip(entries[::2], entries[1::2], strict=True))))
    return tuple(_cut(taps, stride, thin, build)) if taps else ()


def _piece(taps: list[Tap], stride: Pair, thin: bool) -> Piece:
    ys, xs = [tap.y for tap in taps], [x for tap in taps for x in (tap.x, tap.second_x)]
    top, left = min(ys), min(xs)
    step_y, step_x = math.gcd(stride[0], *(y - top for y in ys)), math.gcd(stride[1], *(x - left for x in xs))
    blocks: list[Block] = []
    placed, waiting = [], sorted(taps, key=lambda tap: (tap.x, -tap.y))

    def overlap(tap: Tap) -> int:
        return next((n for n in (3, 2, 1) if tuple(blocks[-n:]) == tap.blocks[:n]), 0)

    while waiting:
        waiting.remove(tap := max(waiting, key=overlap))
        blocks += tap.blocks[overlap(tap) :]
        places = (tap.y - top) // step_y, (tap.x - left) // step_x, (tap.second_x - left) // step_x
        placed.append((*places, len(blocks) - len(tap.blocks)))
    span = (max(ys) - top) // step_y + 1, (max(xs) - left) // step_x + 1
    return Piece(stride, (top, left), (step_y, step_x), span, tuple(placed), tuple(blocks), thin)


def _cut(taps: list[Tap], stride: Pair, thin: bool, build: Build) -> list[Piece]:
    """Two stages of the smallest tile must fit the ring, and a row of the halo the threads."""
    whole = _piece(taps, stride, thin)
    fits = 2 * whole.units(build, 4) <= build.local_units - build.workspace() - SPARE_UNITS
    fits = fits and whole.halo(4, 16).columns * whole.planes(build) <= build.sharers()
    ys, xs = sorted({tap.y for tap in taps}), sorted({tap.x for tap in taps})
    if fits and whole.span[0] <= 2 * len(ys) and whole.span[1] <= 2 * len(xs):
        return [whole]
    sides = [
        [tap.y < ys[len(ys) // 2] for tap in taps],
        [tap.x < xs[len(xs) // 2] for tap in taps],
        [(tap.x - xs[0]) % stride[1] == 0 for tap in taps],
    ]
    ways = [
        [[tap for tap, chosen in zip(taps, side, strict=True) if chosen == half] for half in (True, False)]
        for side in sides
        if len(set(side)) == 2
    ]

    def units(parts: list[Piece]) -> int:
        return sum(part.units(build, 8) for part in parts)

    best = min(ways, key=lambda way: units([_piece(half, stride, thin) for half in way]), default=[])
    parts = [part for half in best for part in _cut(half, stride, thin, build)]
    return parts if parts and (not fits or units(parts) < WORTH_CUTTING * units([whole])) else [whole]
