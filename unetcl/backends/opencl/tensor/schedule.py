"""The tables for one launch: its layers, its jobs, and what each job waits for. See records.cl."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.opencl.plan import Memory, Pixels, Tensor
from unetcl.backends.opencl.tensor import packing
from unetcl.backends.opencl.tensor.tiling import (
    Build,
    Tiling,
    interleaved,
    padded_outputs,
    parameter_rows,
    period,
    tile_cycles,
    K,
)
from unetcl.graph.fusion import ConvBlock, Source
from unetcl.graph.shape import Array, Shape, ceil_div

MAX_LAYERS = 32
WARPS = 8  # that multiply; each has a ticket for a split tile
FIRST_COUNTER = 64  # words of the state before it hold the tickets for jobs and pixels
SEGMENT = 256  # pixels that are imported together
IMPORT_ROWS = 8  # that share a counter
HANDOVER_CYCLES = 3500  # from one job's end to the start of a job that waits for it
COUNTER_WORDS = 2  # one for even runs and one for odd


def _words(names: str) -> list[tuple[str, str]]:
    return [(name, "u4") for name in names.split()]


ROWS = np.dtype(_words("height width period per_period"))
SOURCE = np.dtype(
    [("rows", ROWS), *_words("upsampled planes chunks halo_pixels halo_bytes weights group_bytes unused")]
)
LAYER = np.dtype(
    [
        ("address", "u8", 6),
        ("source", SOURCE, 2),
        ("rows", ROWS),
        *_words("per_half_period batch planes groups patches across outputs per_pitch interleaved splits"),
        *_words("burst take_turns first_ticket parameters parameter_rows after heads"),
        ("slope", "f4"),
        ("expected", "u4", 3),
        ("padding", "u4", 3),
    ],
    align=True,
)
JOB = np.dtype(
    [
        *_words("layer left top tiles first_output first_chunk stop_chunk split ticket counter"),
        ("waits", "u4", (3, 2)),
    ]
)
PIXELS = np.dtype(
    [
        ("pixels", "i4", 4),
        ("to", "i4", 4),
        *_words("segments segment_width rows first_counter"),
        ("scaling", "f4", (2, 4)),
    ]
)


class Conv(NamedTuple):
    """A block with its tiling and its tensors."""

    block: ConvBlock
    tiling: Tiling
    sources: tuple[Tensor, ...]
    residual: Tensor | None
    output: Tensor
    pooled: Tensor | None
    partial_sums: Memory | None

    @property
    def reads(self) -> list[Memory | None]:
        first, second = (*self.sources, None)[:2]
        return [tensor.memory if tensor else None for tensor in (first, second, self.residual)]

    @property
    def writes(self) -> list[Memory | None]:
        return [self.output.memory, self.pooled.memory if self.pooled else None, self.partial_sums]


class Schedule(NamedTuple):
    layers: Array
    jobs: Array
    pixels: Array
    state_words: int


class _Writer(NamedTuple):
    """What writes a tensor, in bands of rows that each have a counter."""

    first_counter: int
    expected: int  # a finished band's count
    period: int  # its rows from one image to the next
    band: int  # its rows in a band
    scale: int  # its rows for each of the tensor's
    finished: Array  # the earliest that each band could be, in cycles


def slope_of(block: ConvBlock) -> float | None:
    """The activation as max(x, slope * x), if it is one."""
    if block.activation is None:
        return 1.0
    slope = {"relu": 0.0, "leaky_relu": block.activation.alpha}.get(block.activation.kind, -1.0)
    return slope if 0 <= slope <= 1 else None


def partial_sum_bytes(block: ConvBlock, tiling: Tiling) -> int:
    return (
        int(np.prod(tiling.grid(block))) * tiling.splits * tiling.height * tiling.width * tiling.outputs * 4
    )


def schedule(
    convs: Sequence[Conv], build: Build, addresses: Mapping[Memory | None, int], pixels: Pixels | None
) -> Schedule:
    """With `pixels`, the launch also imports the first layer's first source.

    Jobs are listed by the earliest that they could start. So the first rows of a large image pass through
    several layers while the host is still copying its last rows.
    """
    layers, jobs, order = np.zeros(len(convs), LAYER), [], []
    writers: dict[Memory | None, _Writer] = {}
    record, words, weights = np.zeros((), PIXELS), FIRST_COUNTER, 0
    if pixels:
        source = convs[0].sources[0]
        writers[source.memory] = _import(record, pixels, source.shape)
        words += COUNTER_WORDS * len(writers[source.memory].finished)
    for number, (conv, layer) in enumerate(zip(convs, layers, strict=True)):
        block, tiling = conv.block, conv.tiling
        down, across, deep = tiling.grid(block)
        first_counter, first_ticket = words, words + COUNTER_WORDS * down
        words = first_ticket + WARPS * down * across * deep * (tiling.splits > 1)
        weights = _describe(layer, conv, build, weights)
        layer["address"] = [addresses[memory] for memory in (*conv.reads, *conv.writes)]
        layer["first_ticket"] = first_ticket

        jobs.append(_jobs(conv, build, number, first_counter, first_ticket))
        per_row, starts = len(jobs[-1]) // down, np.zeros(down)
        for index, memory in enumerate(conv.reads):
            if writer := writers.get(memory):
                first, last = _bands_needed(conv, index, writer)
                waits = np.stack([writer.first_counter + COUNTER_WORDS * first, last + 1 - first], 1)
                jobs[-1]["waits"][:, index] = waits.repeat(per_row, 0)
                layer["expected"][index] = writer.expected
                starts = np.maximum(starts, writer.finished[last])
        order.append(starts.repeat(per_row))
        finished = starts + K["delay"] * (
            tile_cycles(block, tiling, build) * min(tiling.run, across) + HANDOVER_CYCLES
        )
        for tensor, scale in (conv.output, 1), (conv.pooled, 2):
            if tensor:
                writers[tensor.memory] = _Writer(
                    first_counter, per_row, period(block), tiling.height, scale, finished
                )
    return Schedule(
        layers, np.concatenate(jobs)[np.argsort(np.concatenate(order), kind="stable")], record, words
    )


def _import(record: Array, pixels: Pixels, shape: Shape) -> _Writer:
    segments, bands = ceil_div(shape.width, SEGMENT), ceil_div(shape.batch * shape.height, IMPORT_ROWS)
    record["pixels"], record["to"] = (*pixels.shape[1:3], *pixels.pads[:2]), shape
    record["segments"], record["segment_width"] = segments, ceil_div(shape.width, segments)
    record["rows"], record["first_counter"] = bands * IMPORT_ROWS, FIRST_COUNTER
    record["scaling"][:, : shape.channels] = pixels.scaling
    arrival = np.arange(1, bands + 1) / bands * pixels.memory.nbytes * K["rate"]
    return _Writer(FIRST_COUNTER, segments * IMPORT_ROWS, shape.height, IMPORT_ROWS, 1, arrival)


def _rows(height: int, width: int, rows: int) -> tuple[int, ...]:
    return height, width, rows, ceil_div(1 << 32, rows)


def _describe(layer: np.void, conv: Conv, build: Build, offset: int) -> int:
    """Fill in a layer whose weights start at this offset, and return where they end."""
    block, tiling = conv.block, conv.tiling
    *sizes, parameter_bytes = packing.section_sizes(block, build)
    for index, (source, size) in enumerate(zip(block.sources, sizes, strict=True)):
        layer["source"][index] = (
            _rows(*source.shape[2:], period(block) >> source.upsampled),
            source.upsampled,
            ceil_div(source.shape.channels, 8),
            build.chunks(source),
            tiling.halo_pixels(source),
            tiling.halo_bytes(source, build),
            offset // 16,
            build.group_bytes(source),
            0,
        )
        offset += size
    layer["burst"], layer["take_turns"] = tiling.pace(block, build)
    fields: dict[str, Any] = {
        "rows": _rows(block.shape.height, block.shape.width, period(block)),
        "per_half_period": ceil_div(1 << 32, period(block) // 2) if block.pool else 0,
        "batch": block.shape.batch,
        "planes": ceil_div(block.shape.channels, 8),
        "groups": padded_outputs(block) // 8,
        "patches": tiling.patches,
        "across": tiling.across,
        "outputs": tiling.outputs,
        "per_pitch": ceil_div(1 << 16, tiling.width + 2),
        "interleaved": interleaved(block),
        "splits": tiling.splits,
        "parameters": offset // 16,
        "parameter_rows": parameter_rows(block),
        "after": bool(block.after),
        "heads": block.head.shape.channels if block.head else 0,
        "slope": slope_of(block),
    }
    for name, value in fields.items():
        layer[name] = value
    return offset + parameter_bytes


def _jobs(conv: Conv, build: Build, number: int, first_counter: int, first_ticket: int) -> Array:
    """Row of tiles by row of tiles."""
    tiling = conv.tiling
    down, across, deep = tiling.grid(conv.block)
    runs, chunks = ceil_div(across, tiling.run), sum(map(build.chunks, conv.block.sources))
    row, run, part, split = np.indices((down, runs, deep, tiling.splits)).reshape(4, -1)
    column = run * across // runs
    jobs = np.zeros(len(row), JOB)
    jobs["layer"], jobs["left"], jobs["top"] = number, column * tiling.width, row * tiling.height
    jobs["tiles"], jobs["first_output"] = (run + 1) * across // runs - column, part * tiling.outputs
    jobs["first_chunk"], jobs["stop_chunk"] = (n * chunks // tiling.splits for n in (split, split + 1))
    jobs["split"], jobs["ticket"] = split, first_ticket + WARPS * ((row * across + column) * deep + part)
    jobs["counter"] = first_counter + COUNTER_WORDS * row
    return jobs


def _bands_needed(conv: Conv, index: int, writer: _Writer) -> tuple[Array, Array]:
    """For each row of tiles: the first and the last of the writer's bands that it reads."""
    block = conv.block
    source = block.sources[index] if index < 2 else Source("", block.shape, False)
    halo, height, rows = int(index < 2), source.shape.height, period(block) >> source.upsampled
    tile = conv.tiling.height >> source.upsampled
    tops = np.arange(conv.tiling.grid(block)[0]) * tile

    def band(row: Array) -> Array:
        image, y = np.divmod(row.clip(0, block.shape.batch * rows - 1), rows)
        there = image * writer.period + np.minimum(y, height - 1) * writer.scale
        return there // writer.band

    return band(tops - halo), band(tops + tile - 1 + halo)
