"""A rough model of what each way to tile a convolution costs, and the ways worth trying."""

import math
from typing import NamedTuple

from unetcl.backends.opencl.families.nvidia.general.build import UNIT
from unetcl.backends.opencl.families.nvidia.general.lowering import Lowering
from unetcl.backends.opencl.families.nvidia.general.packing import beyond_slope
from unetcl.backends.opencl.families.nvidia.general.records import MOST_TILES
from unetcl.backends.opencl.families.nvidia.general.tiling import (
    Mainloop,
    Segment,
    TileShape,
    grid_of,
    mainloops,
)

SPLITS = 2, 3, 4, 6, 8
WAYS = [TileShape(height, wide) for height in (4, 8, 16) for wide in (False, True)]
WAYS += [TileShape(height, alternate=True) for height in (8, 16)]
LONGEST_JOB, HURRIED_JOB = 70000, 30000  # cycles
BETWEEN_JOBS = 1500
TAIL_WAVES = 0.35  # of idleness, as a layer ends


class Cycles(NamedTuple):
    """Fitted to time stamps from the zoo's jobs on an H200. A unit is 16 bytes that one producer handles."""

    tap: float = 50  # the least
    stage: float = 260  # of a consumer
    segment: float = 590
    local_operand: float = 1.1  # times the least that the products' reads take
    local_kilobyte: float = 5.4  # of weights
    local_pixel: float = 0.5  # of a plane, as it is loaded
    local_prepared: float = 0.66  # and as it is prepared
    global_kilobyte: float = 7.2
    load_stage: float = 400
    load_unit: float = 15
    prepare_stage: float = 1300
    prepare_unit: float = 30
    hindrance: float = 0.02  # of the producers' time, even where it is not the longest
    hindrance_kilobyte: float = 0.5  # of loads, likewise
    first: float = 730  # until the first stage is there
    first_unit: float = 90
    first_prologue: float = 250
    first_prepared_unit: float = 29
    epilogue: float = 850
    row: float = 16
    curved_row: float = 83
    statistics: float = 880
    statistics_row: float = 37
    swap_row: float = 90
    merge: float = 2000
    merge_row: float = 100  # for each other split


CYCLES = Cycles()


class Cost(NamedTuple):
    cycles: float  # of the layer, on the whole GPU
    job_cycles: float
    run: int  # tiles in a job


def _units(lowering: Lowering, shape: TileShape, segment: Segment, chunks: int) -> float:
    build, halo = lowering.build, segment.halo
    return chunks * segment.term.piece.planes(build) * halo.rows * halo.columns / build.sharers(shape.turns)


def _segment_cycles(lowering: Lowering, shape: TileShape, segment: Segment) -> float:
    """About the longest of its products, its local traffic, its loads and the producers' work."""
    build, pixels, stages, each = lowering.build, 8 * shape.height, segment.stages, CYCLES
    passes = 1 if build.half and build.wgmma else 2
    taps = passes * len(segment.term.piece.taps) * segment.chunks
    groups = 2 if segment.only is None and not shape.alternate else 1
    units = _units(lowering, shape, segment, segment.chunks)
    halo = units * build.sharers(shape.turns)
    weights = UNIT * (1 + shape.wide) * segment.chunks * segment.chunk_size(build)
    kilobytes = (halo * build.pixel_bytes + weights) / 1024
    issuing = (taps * max(pixels / 2, each.tap) + each.stage * stages) / (1 + shape.alternate)
    local = taps * groups * (16 + pixels / 4) * each.local_operand
    local += weights / 1024 * each.local_kilobyte + halo * passes * each.local_pixel
    producing = each.load_stage * stages + each.load_unit * units
    if segment.prepared:
        local += halo * passes * each.local_prepared
        producing += each.prepare_stage * stages + each.prepare_unit * units
    limits = issuing, local, kilobytes * each.global_kilobyte, producing / shape.turns
    longest = max(taps * groups * pixels / 2, math.hypot(*(x * x for x in limits)) ** 0.5)
    hindrance = each.hindrance * producing / shape.turns + each.hindrance_kilobyte * kilobytes
    return each.segment + longest + hindrance


def _job_parts(lowering: Lowering, shape: TileShape, loops: list[list[Mainloop]]) -> tuple[float, float]:
    """The cycles that a job takes once, and those for each tile. `loops` are each group's splits."""
    block, first, each = lowering.block, loops[0][-1].segments[0], CYCLES
    units = _units(lowering, shape, first, first.stage_chunks)
    once = each.first + each.first_unit * units
    once += first.prepared * (each.first_prologue + each.first_prepared_unit * units)
    once += (shape.splits > 1) * each.merge + each.merge_row * shape.rows * (shape.splits - 1)
    curved = beyond_slope(block.activation) is not None
    row = each.row + each.curved_row * curved + each.swap_row * shape.alternate
    tile = each.epilogue + row * shape.rows
    tile += bool(block.scaling) * (each.statistics + each.statistics_row * shape.rows)
    for splits in loops:
        ends = splits[:: max(1, len(splits) - 1)]
        tile += max(sum(_segment_cycles(lowering, shape, s) for s in end.segments) for end in ends) / len(
            loops
        )
    return once, tile


def cost(lowering: Lowering, shape: TileShape, multiprocessors: int, hurried: bool = False) -> Cost | None:
    """A `hurried` layer has short jobs, so that those of the next can follow closely."""
    loops = [mainloops(lowering, group, shape) for group in lowering.groups]
    if not all(loops):
        return None
    once, tile = _job_parts(lowering, shape, loops)
    in_image = math.prod(grid_of(lowering, shape))
    tiles = in_image * lowering.block.shape.batch * len(loops) // lowering.phases_z * shape.splits
    tiles = tiles * len(lowering.first_planes) // (1 + shape.wide)

    def with_run(run: int) -> Cost:
        job, waves = once + run * tile, tiles / run / multiprocessors
        if waves <= 1:  # it starts while it waits for its inputs
            return Cost(job * (0.9 + 0.1 * waves), job, run)
        job += BETWEEN_JOBS
        return Cost(job * (max(waves, 1.6) + TAIL_WAVES), job, run)

    longest = min(in_image, MOST_TILES, int((HURRIED_JOB if hurried else LONGEST_JOB) / tile))
    if shape.splits > 1 or shape.alternate:  # their sums pass through the ring
        longest = 1
    return min(with_run(run) for run in (1, 2, 3, 4, 6, 8, 16) if run <= max(longest, 1))


def tile_shapes(lowering: Lowering, multiprocessors: int) -> list[TileShape]:
    """Those worth trying, the cheapest by the model first."""
    block, found = lowering.block, {}
    can_be_wide = len(lowering.first_planes) % 2 == 0 and block.conv.groups == 1
    chunks = min(sum(term.chunks for term in group.terms) for group in lowering.groups)
    for way in WAYS:
        too_high = way.height > 4 and way.height // 2 * lowering.phases[0] >= block.shape.height
        jobs = math.prod(grid_of(lowering, way)) * block.shape.batch * len(lowering.first_planes) >> way.wide
        if too_high or way.wide > can_be_wide or (way.alternate and jobs > multiprocessors):
            continue
        most = min(chunks // 2, multiprocessors / jobs)
        for splits in (1, *(each for each in SPLITS if each <= most)):
            for turns in (1, 2)[: 1 + lowering.build.half]:
                shape = way._replace(splits=splits, turns=turns)
                if estimate := cost(lowering, shape, multiprocessors):
                    found[shape] = estimate.cycles
    return sorted(found, key=found.__getitem__)
