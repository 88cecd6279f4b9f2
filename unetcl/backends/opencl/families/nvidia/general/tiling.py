"""How a convolution is cut into tiles and stages, and a rough model of what each way costs."""

import math
from typing import NamedTuple

from unetcl.backends.opencl.families.nvidia.general.build import UNIT, Build
from unetcl.backends.opencl.families.nvidia.general.lowering import Group, Lowering, Term
from unetcl.backends.opencl.families.nvidia.general.packing import coefficient_units
from unetcl.backends.opencl.families.nvidia.general.records import (
    CARD_UNITS,
    MOST_STAGES,
    MOST_TILES,
    RECORD_START,
)
from unetcl.backends.opencl.families.nvidia.general.taps import Halo
from unetcl.graph.ops import Pair
from unetcl.graph.shape import ceil_div

SPLITS = 2, 3, 4, 6, 8
LEAST_SLOTS = 4.5  # a stage takes more than one chunk only while this many fit in local memory
# The model's constants, in cycles, as fitted on an H200.
TAP_CYCLES, STAGE_CYCLES, START_CYCLES, SPLIT_CYCLES, LONGEST_JOB = 60, 250, 2400, 3000, 70000
L2_BYTES = 45  # in a cycle, to one multiprocessor
TAIL_WAVES = 0.35  # of idleness, as a layer ends


class TileShape(NamedTuple):
    height: int  # in points of the grid
    wide: (
        bool  # the two warp groups take the same 8 columns and different weights, and not the other way round
    )
    splits: int = 1  # jobs that share a tile's input channels

    @property
    def width(self) -> int:
        return 8 if self.wide else 16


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

    def size(self, build: Build, wide: bool) -> int:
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
    total, loops = sum(term.chunks for term, _ in parts), []
    for split in range(shape.splits):
        first, stop = (n * total // shape.splits for n in (split, split + 1))
        chosen = []
        for term, only in parts:
            if (chunks := min(stop, term.chunks) - max(first, 0)) > 0:
                chosen.append((term, max(first, 0), chunks, only))
            first, stop = first - term.chunks, stop - term.chunks
        if not (loop := _mainloop(lowering, shape, chosen)):
            return []
        loops.append(loop)
    return loops


def _mainloop(
    lowering: Lowering, shape: TileShape, parts: list[tuple[Term, int, int, int | None]]
) -> Mainloop | None:
    build, prologues = lowering.build, [each for each in lowering.operands if each.prologue]
    room = build.local_units - RECORD_START - CARD_UNITS * (3 + len(prologues) + 2 * len(parts))
    room -= sum(coefficient_units(each.shape.channels) for each in prologues)
    segments, tables = [], {}
    for term, first, chunks, only in parts:
        halo = term.piece.halo(shape.height, shape.width)
        prepared = not build.half or bool(lowering.operands[term.source].prologue)
        one = Segment(term, first, chunks, 1, halo, prepared, only)
        planes = min(build.sharers // halo.columns, 31)
        most = min(
            planes // one.stage_planes(build), int((room - 256) / LEAST_SLOTS) // one.size(build, shape.wide)
        )
        segments.append(one._replace(stage_chunks=ceil_div(chunks, ceil_div(chunks, max(1, most)))))
        tables[id(term.piece), segments[-1].stage_chunks] = (
            build.sharers // 4 + len(term.piece.taps) * segments[-1].stage_chunks // 2 + 1
        )
    if not segments:
        return None
    slot_size = max(segment.size(build, shape.wide) for segment in segments)
    slots = min((room - sum(tables.values())) // slot_size, MOST_STAGES)
    return Mainloop(segments, slot_size, slots) if slots >= 2 else None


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
        times = (
            taps * max(groups * pixels / 2, TAP_CYCLES) + STAGE_CYCLES * segment.stages,
            taps * groups * (16 + pixels / 4) + size / 128 + segment.prepared * halo * passes / 3,
            max(size / L2_BYTES, 300 * segment.stages + 50 * halo / build.sharers),
            segment.prepared * (400 * segment.stages + 170 * halo / build.sharers),
        )
        cycles += max(*times, (times[0] + times[2] + times[3] + 1200 * segment.stages) / loop.slots)
    curved = bool(block.activation and block.activation.kind not in ("relu", "leaky_relu"))
    return cycles + 600 + (70 + 130 * curved) * shape.height + bool(block.scaling) * (500 + 30 * shape.height)


def cost(lowering: Lowering, shape: TileShape, multiprocessors: int) -> Cost | None:
    loops = [mainloops(lowering, group, shape) for group in lowering.groups]
    if not all(loops):
        return None
    tile = sum(max(_tile_cycles(lowering, shape, each[n]) for n in (0, -1)) for each in loops) / len(loops)
    in_image = math.prod(grid_of(lowering, shape))
    tiles = in_image * lowering.block.shape.batch * len(loops) // lowering.phases_z * shape.splits
    tiles = tiles * len(lowering.first_planes) // (1 + shape.wide)
    merging = (SPLIT_CYCLES + 80 * shape.height * (shape.splits - 1)) * (shape.splits > 1)
    first = (
        900
        + 8 * loops[0][-1].slot_size / L2_BYTES
        + 1500 * any(each.prepared for each in loops[0][-1].segments)
    )

    def with_run(run: int) -> Cost:
        job, waves = first + run * tile, tiles / run / multiprocessors
        if waves <= 1:  # it starts while it waits for its inputs
            return Cost((job + merging) * (0.9 + 0.1 * waves), job + merging, run)
        job += START_CYCLES
        return Cost(job * (max(waves, 1.6) + TAIL_WAVES) + merging, job + merging, run)

    longest = 1 if shape.splits > 1 else max(1, min(in_image, MOST_TILES, int(LONGEST_JOB / tile)))
    return min(with_run(run) for run in (1, 2, 3, 4, 6, 8, 16) if run <= longest)


def tile_shapes(lowering: Lowering, multiprocessors: int) -> list[TileShape]:
    """Those worth trying, the cheapest by the model first."""
    block, found = lowering.block, {}
    can_be_wide = len(lowering.first_planes) % 2 == 0 and block.conv.groups == 1
    chunks = min(sum(term.chunks for term in group.terms) for group in lowering.groups)
    for height in 4, 8, 16:
        if height > 4 and height // 2 * lowering.phases[0] >= block.shape.height:
            break
        for wide in (False, True)[: 1 + can_be_wide]:
            shape = TileShape(height, wide)
            jobs = (
                math.prod(grid_of(lowering, shape)) * block.shape.batch * len(lowering.first_planes) >> wide
            )
            most = min(chunks // 2, multiprocessors / jobs)
            for splits in (1, *(each for each in SPLITS if each <= most)):
                if estimate := cost(lowering, shape._replace(splits=splits), multiprocessors):
                    found[shape._replace(splits=splits)] = estimate.cycles
    return sorted(found, key=found.__getitem__)
