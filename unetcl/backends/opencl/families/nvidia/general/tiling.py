"""How a convolution is cut into tiles and stages, and a rough model of what each way costs."""

import bisect
import itertools
import math
from typing import NamedTuple

from unetcl.backends.opencl.families.nvidia.general.build import UNIT, Build
from unetcl.backends.opencl.families.nvidia.general.lowering import Group, Lowering, Term
from unetcl.backends.opencl.families.nvidia.general.packing import coefficient_units
from unetcl.backends.opencl.families.nvidia.general.records import CARD_UNITS, MOST_STAGES, MOST_TILES
from unetcl.backends.opencl.families.nvidia.general.taps import Halo
from unetcl.graph.ops import Pair
from unetcl.graph.shape import ceil_div

SPLITS = 2, 3, 4, 6, 8
LEAST_SLOTS = 4.5  # a stage takes more than one chunk only while this many fit in local memory
# The model's constants, in cycles, as fitted on an H200.
TAP_CYCLES, STAGE_CYCLES, START_CYCLES, SPLIT_CYCLES, LONGEST_JOB = 60, 250, 1400, 3000, 70000
HURRIED_JOB = 18000
L2_BYTES = 45  # in a cycle, to one multiprocessor
CHUNK_TAPS, LEAD_TAPS = 2, 20  # what a chunk costs beyond its taps; and hearing that partials are stored
TAIL_WAVES = 0.35  # of idleness, as a layer ends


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


_WAYS = [(height, wide, False) for height in (4, 8, 16) for wide in (False, True)]
_WAYS += [(height, False, True) for height in (8, 16)]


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
    return loop if slots >= 2 and loop.stages > shape.alternate else None


class Cost(NamedTuple):
    cycles: float  # of the layer, on the whole GPU
    job_cycles: float
    run: int  # tiles in a job


def _tile_cycles(lowering: Lowering, shape: TileShape, loop: Mainloop) -> float:
    """A stage takes the longest of its products, its local traffic, its loads and its preparation."""
    build, block, pixels = lowering.build, lowering.block, 8 * shape.height
    passes, cycles = 1 if build.half and build.wgmma else 2, 0.0
    for segment in loop.segments:
        taps, groups = (
            passes * len(segment.term.piece.taps) * segment.chunks,
            2 if segment.only is None else 1,
        )
        halo = segment.chunks * segment.term.piece.planes(build) * segment.halo.rows * segment.halo.columns
        size = halo * build.pixel_bytes + UNIT * (1 + shape.wide) * segment.chunks * segment.chunk_size(build)
        units = halo / build.sharers(shape.turns)
        products = taps * max(pixels / 2 * (1 if shape.alternate else groups), TAP_CYCLES)
        products += STAGE_CYCLES * segment.stages
        producing = (
            300 * segment.stages + 50 * units + segment.prepared * (550 * segment.stages + 130 * units)
        )
        groups = 1 if shape.alternate else groups
        times = (
            max(products / 2, taps * pixels / 2) if shape.alternate else products,
            taps * groups * (16 + pixels / 4) + size / 128 + segment.prepared * halo * passes / 3,
            size / L2_BYTES,
            producing / shape.turns,
        )
        cycles += max(*times, (products + producing + 1200 * segment.stages) / loop.slots)
    curved = bool(block.activation and block.activation.kind not in ("relu", "leaky_relu"))
    cycles += 500 * shape.alternate
    return cycles + 600 + (45 + 80 * curved) * shape.rows + bool(block.scaling) * (500 + 30 * shape.rows)


def cost(lowering: Lowering, shape: TileShape, multiprocessors: int, hurried: bool = False) -> Cost | None:
    """A `hurried` layer has short jobs, so that those of the next can follow closely."""
    loops = [mainloops(lowering, group, shape) for group in lowering.groups]
    if not all(loops):
        return None
    tile = sum(max(_tile_cycles(lowering, shape, each[n]) for n in (0, -1)) for each in loops) / len(loops)
    in_image = math.prod(grid_of(lowering, shape))
    tiles = in_image * lowering.block.shape.batch * len(loops) // lowering.phases_z * shape.splits
    tiles = tiles * len(lowering.first_planes) // (1 + shape.wide)
    merging = (SPLIT_CYCLES + 80 * shape.rows * (shape.splits - 1)) * (shape.splits > 1)
    first = (
        900
        + 8 * loops[0][-1].slot_size / L2_BYTES
        + (900 + 300 * shape.turns) * any(each.prepared for each in loops[0][-1].segments)
        + 150 * shape.turns
    )

    def with_run(run: int) -> Cost:
        job, waves = first + run * tile, tiles / run / multiprocessors
        if waves <= 1:  # it starts while it waits for its inputs
            return Cost((job + merging) * (0.9 + 0.1 * waves), job + merging, run)
        job += START_CYCLES
        return Cost(job * (max(waves, 1.6) + TAIL_WAVES) + merging, job + merging, run)

    longest = (
        1
        if shape.splits > 1 or shape.alternate
        else max(1, min(in_image, MOST_TILES, int((HURRIED_JOB if hurried else LONGEST_JOB) / tile)))
    )
    return min(with_run(run) for run in (1, 2, 3, 4, 6, 8, 16) if run <= longest)


def tile_shapes(lowering: Lowering, multiprocessors: int) -> list[TileShape]:
    """Those worth trying, the cheapest by the model first."""
    block, found = lowering.block, {}
    can_be_wide = len(lowering.first_planes) % 2 == 0 and block.conv.groups == 1
    chunks = min(sum(term.chunks for term in group.terms) for group in lowering.groups)
    for height, wide, alternate in _WAYS:
        if (height > 4 and height // 2 * lowering.phases[0] >= block.shape.height) or wide > can_be_wide:
            continue
        shape = TileShape(height, wide, alternate)
        jobs = math.prod(grid_of(lowering, shape)) * block.shape.batch * len(lowering.first_planes) >> wide
        if alternate and (chunks < 2 or jobs > 2 * multiprocessors):
            continue
        most = min(chunks // 2, multiprocessors / jobs)
        for splits in (1, *(each for each in SPLITS if each <= most)):
            for turns in (1, 2)[: 1 + lowering.build.half]:
                shape = shape._replace(splits=splits, turns=turns)
                if estimate := cost(lowering, shape, multiprocessors):
                    found[shape] = estimate.cycles
    return sorted(found, key=found.__getitem__)
