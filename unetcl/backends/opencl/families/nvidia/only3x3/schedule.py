"""The tables for one launch: its layers, its jobs, and what each job waits for. See records.cl."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.only3x3.bands import Writer, band_tops, bands_needed
from unetcl.backends.opencl.families.nvidia.only3x3.layer import Conv, describe
from unetcl.backends.opencl.families.nvidia.only3x3.order import (
    LONG_JOB_CYCLES,
    SHORT_JOB_CYCLES,
    Work,
    running_order,
)
from unetcl.backends.opencl.families.nvidia.only3x3.records import (
    COUNTER_WORDS,
    DELIVERY,
    FIRST_COUNTER,
    JOB,
    LAYER,
    PIXELS,
)
from unetcl.backends.opencl.families.nvidia.only3x3.storage import Storage
from unetcl.backends.opencl.families.nvidia.only3x3.tiling import (
    TILE_SHAPES,
    TileShape,
    period,
    tall_rows,
    tile_cycles,
)
from unetcl.backends.opencl.families.nvidia.only3x3.transfers import (
    IMPORT_ROWS,
    describe_delivery,
    describe_import,
)
from unetcl.backends.opencl.planning.plan import Export, Memory, Pixels
from unetcl.graph.shape import Array, ceil_div


class Schedule(NamedTuple):
    layers: Array
    jobs: Array
    pixels: Array
    delivery: Array
    state_words: int


def _partials_words(tile: TileShape) -> int:
    """The split-K partials of one tile."""
    return (tile.splits - 1) * tile.height * tile.width * tile.outputs


def schedule(
    convs: Sequence[Conv],
    storage: Storage,
    pixels: Pixels | None,
    export: Export | None,
    units: int,
) -> Schedule:
    """With `pixels`, the launch also imports the first layer's first source. With `export` it can
    deliver the last layer's output."""
    layers, jobs, work = np.zeros(len(convs), LAYER), [], []
    writers: dict[Memory | None, Writer] = {}
    record, words, weights = np.zeros((), PIXELS), FIRST_COUNTER, 0
    if pixels:
        source = convs[0].sources[0]
        writers[source.memory] = describe_import(record, pixels, source.shape)
    import_bands = int(record["rows"]) // IMPORT_ROWS
    words += COUNTER_WORDS * import_bands
    for number, (conv, layer) in enumerate(zip(convs, layers, strict=True)):
        block, build, tile = conv[:3]
        _, across, deep = tile.grid(block)
        tops = band_tops(conv, writers, units)
        down = len(tops)
        first_counter, partials = words, ceil_div(words + COUNTER_WORDS * down, 32) * 32
        words = partials + down * across * deep * _partials_words(tile)
        weights = describe(layer, conv, weights, storage.strips)
        layer["address"] = [storage.addresses[memory] for memory in (*conv.writes, *conv.reads)]

        cycles, count = tile_cycles(block, tile, build), across * deep * tile.splits
        one_wave = down * count <= units and sum(map(build.chunks, block.sources)) <= 16 * tile.splits
        layer["lead"] = 16 if one_wave else 2  # an early next job then takes none from an idle group
        waits, needs = np.zeros((down, 3, 2)), []
        for index, memory in enumerate(conv.reads):
            if writer := writers.get(memory):
                first, last = bands_needed(conv, tops, index, writer)
                waits[:, index] = np.stack(
                    [writer.first_counter + COUNTER_WORDS * first, last + 1 - first], 1
                )
                layer["expected"][index] = writer.expected
                needs.append((writer.layer, last.tolist()))
        runs = [1, 1]  # tiles side by side in a long job and in a short one
        if tile.splits == 1 and down * count > units:
            short = min(math.ceil(SHORT_JOB_CYCLES / cycles), down * count // (2 * units))
            runs = [max(1, int(LONG_JOB_CYCLES / cycles)), max(1, short)]
        tables = {run: _jobs(conv, tops, run, first_counter, partials) for run in set(runs)}
        for table in tables.values():
            table["layer"], table["waits"] = number, waits[:, None]
            if layer["grid"]["strip"]:
                table["consumers"] = 2  # the copy engine's store waits for both
        jobs.append([tables[run] for run in runs])
        work.append(Work(down, cycles * count, (jobs[-1][0].shape[1], jobs[-1][1].shape[1]), needs))
        for tensor, scale in (conv.output, 1), (conv.pooled, 2):
            if tensor:
                writers[tensor.memory] = Writer(
                    first_counter, across * deep, period(block), tile.height, -int(tops[0]), scale, number
                )
    layers["evict_first"] = weights > storage.arena  # with small inputs, weights would push out the tensors
    order = running_order(work, import_bands, pixels.memory.nbytes if pixels else 0, bool(export), units)
    listed = np.concatenate([jobs[layer][short][band] for layer, band, short in order])
    delivery = describe_delivery(export, writers[export.source.memory]) if export else np.zeros((), DELIVERY)
    return Schedule(layers, listed, record, delivery, words)


def _jobs(conv: Conv, tops: Array, longest: int, first_counter: int, partials: int) -> Array:
    """[band][job], each of at most `longest` tiles."""
    block, build, tile = conv[:3]
    down, (_, across, deep) = len(tops), tile.grid(block)
    runs, chunks = ceil_div(across, longest), sum(map(build.chunks, block.sources))
    row, run, part, split = np.indices((down, runs, deep, tile.splits)).reshape(4, -1)
    column = run * across // runs
    jobs = np.zeros(len(row), JOB)
    jobs["left"], jobs["top"] = column * tile.width, tops[row]
    jobs["tiles"], jobs["first_output"] = (run + 1) * across // runs - column, part * tile.outputs
    first, stop = (n * chunks // tile.splits for n in (split, split + 1))
    jobs["split"], jobs["first_chunk"], jobs["steps"] = split, first, stop - first
    jobs["first_steps"] = np.clip(build.chunks(block.sources[0]), first, stop) - first
    jobs["shape"] = TILE_SHAPES.index((tile.patches, tile.outputs))
    jobs["consumers"] = 1 + (tops[row] + conv.consumer_rows < tall_rows(block))
    image, y = np.divmod(tops[row], period(block))
    jobs["line"] = np.where(
        (image >= 0) & (y + tile.height <= block.shape.height), image * block.shape.height + y, -1
    )
    jobs["partials"] = partials + _partials_words(tile) * ((row * across + column) * deep + part)
    jobs["counter"] = first_counter + COUNTER_WORDS * row
    return jobs.reshape(down, -1)
