"""How a convolution is cut into tiles and stages."""

import bisect
import itertools
from typing import NamedTuple

from unetcl.backends.opencl.families.nvidia.general.build import Build
from unetcl.backends.opencl.families.nvidia.general.lowering import Group, Lowering, Term
from unetcl.backends.opencl.families.nvidia.general.packing import coefficient_units
from unetcl.backends.opencl.families.nvidia.general.records import CARD_UNITS, MOST_STAGES
from unetcl.backends.opencl.families.nvidia.general.taps import Halo
from unetcl.graph.ops import Pair
from unetcl.graph.shape import ceil_div

LEAST_SLOTS = 4.5  # a stage takes more than one chunk only while this many fit in local memory
CHUNK_TAPS, LEAD_TAPS = 2, 20  # what a chunk costs beyond its taps; and hearing that partials are stored


class TileShape(NamedTuple):
    """The consumer warp groups take eight columns each, unless the tile is `wide` or they `alternate`."""

    height: int  # in points of the grid
    wide: int = False  # they take different weights
    alternate: int = False  # they take different stages
    splits: int = 1  # jobs that share a tile's input channels
    turns: int = 1  # crews of producers, which take different stages

    @property
    def width(self) -> int:
        return 8 if self.wide or self.alternate else 16

    @property
    def rows(self) -> int:
        """That a consumer warp group finishes."""
        return self.height >> self.alternate


class Segment(NamedTuple):
    """Some chunks of a term, as stages."""

    term: Term
    first_chunk: int
    chunks: int
    stage_chunks: int
    halo: Halo
    prepared: bool  # its values are changed in local memory
    only: int | None  # the one warp group that multiplies it

    @property
    def stages(self) -> int:
        return ceil_div(self.chunks, self.stage_chunks)

    def stage_planes(self, build: Build) -> int:
        return self.stage_chunks * self.term.piece.planes(build)

    def chunk_size(self, build: Build) -> int:
        return len(self.term.piece.blocks) * build.block_units

    def halo_size(self, build: Build) -> int:
        return ceil_div(self.stage_planes(build) * build.regions * self.halo.region, 8) * 8

    def size(self, build: Build, wide: int) -> int:
        return self.halo_size(build) + (1 + wide) * self.stage_chunks * self.chunk_size(build)


class Mainloop(NamedTuple):
    """What one job does for each of its tiles."""

    segments: list[Segment]
    slot_size: int
    slots: int

    @property
    def stages(self) -> int:
        return sum(segment.stages for segment in self.segments)


def grid_of(lowering: Lowering, shape: TileShape) -> Pair:
    """Tiles down and across."""
    (height, width), (phases_y, phases_x) = lowering.block.shape.size, lowering.phases
    return ceil_div(height, phases_y * shape.height), ceil_div(width, phases_x * shape.width)


def mainloops(lowering: Lowering, group: Group, shape: TileShape) -> list[Mainloop]:
    """One for each split; or none, if the shape does not fit."""
    parts = [
        (term, only)
        for term in group.terms
        for only in ((0, 1) if shape.wide and lowering.is_residual(term.source) else (None,))
    ]
    loops = []
    for first, stop in itertools.pairwise(_cuts([term for term, _ in parts], shape.splits)):
        chosen = []
        for term, only in parts:
            if (chunks := min(stop, term.chunks) - max(first, 0)) > 0:
                chosen.append((term, max(first, 0), chunks, only))
            first, stop = first - term.chunks, stop - term.chunks
        if not (loop := _mainloop(lowering, shape, chosen)):
            return []
        loops.append(loop)
    return loops


def _cuts(terms: list[Term], splits: int) -> list[int]:
    """The chunks at which the splits start and end. The last gets more, so that it need not wait."""
    chunks = sum(term.chunks for term in terms)
    if splits == 1:
        return [0, chunks]
    costs = [len(term.piece.taps) + CHUNK_TAPS for term in terms for _ in range(term.chunks)]
    middles = [end - cost / 2 for end, cost in zip(itertools.accumulate(costs), costs, strict=True)]
    each, cuts = (sum(costs) - LEAD_TAPS) / splits, [0]
    for split in range(1, splits):
        cuts.append(min(max(bisect.bisect(middles, split * each), cuts[-1] + 1), chunks - splits + split))
    return [*cuts, chunks]


def _mainloop(
    lowering: Lowering, shape: TileShape, parts: list[tuple[Term, int, int, int | None]]
) -> Mainloop | None:
    build, prologues = lowering.build, [each for each in lowering.operands if each.prologue]
    room = build.local_units - sum(coefficient_units(each.shape.channels) for each in prologues) - 8
    sharers, segments, tables = build.sharers(shape.turns), [], {}
    for term, first, chunks, only in parts:
        halo = term.piece.halo(shape.height, shape.width)
        prepared = not build.half or bool(lowering.operands[term.source].prologue)
        one = Segment(term, first, chunks, 1, halo, prepared, only)
        most = min(
            min(sharers // halo.columns, 31) // one.stage_planes(build),
            int((room - build.workspace()) / LEAST_SLOTS) // one.size(build, shape.wide),
        )
        stages = ceil_div(chunks, max(1, most))
        stages += stages % 2 * shape.alternate
        segments.append(one._replace(stage_chunks=ceil_div(chunks, stages)))
        tables[id(term.piece), segments[-1].stage_chunks] = (
            build.sharers(1) // 4 + len(term.piece.taps) * segments[-1].stage_chunks // 2 + 1
        )
    if not segments:
        return None
    room -= build.workspace(CARD_UNITS * (2 + len(prologues) + 2 * len(parts)) + sum(tables.values()))
    slot_size = max(segment.size(build, shape.wide) for segment in segments)
    slots = min(room // slot_size, MOST_STAGES)
    slots -= slots % 2 * shape.alternate  # a slot keeps to one warp group
    loop = Mainloop(segments, slot_size, slots)
    is_shared = loop.stages >= max(shape.turns, 1 + shape.alternate)  # whoever takes turns needs one
    return loop if slots >= 2 and is_shared else None
