"""The tables for one launch: its layers, its jobs, and what each job waits for. See records.cl."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.opencl.plan import Export, Memory, Pixels, Tensor
from unetcl.backends.opencl.tensor import packing
from unetcl.backends.opencl.tensor.order import LONG_JOB_CYCLES, SHORT_JOB_CYCLES, Work, running_order
from unetcl.backends.opencl.tensor.tiling import (
    TILE_SHAPES,
    Build,
    Tiling,
    interleaved,
    padded_outputs,
    parameter_rows,
    period,
    tall_rows,
    tile_cycles,
)
from unetcl.graph.fusion import ConvBlock, Source
from unetcl.graph.shape import Array, Shape, ceil_div

MAX_LAYERS = 32
MANY_BANDS = 20  # so that one more costs little
FIRST_COUNTER = 128  # words of the state before it count jobs, segments and parcels taken, and bytes arrived
IMPORT_BYTES = 4096  # of pixels that are imported together
IMPORT_TASKS = 1500  # an image is cut into about this many, within that limit and down to:
LEAST_IMPORT = 224  # pixels
IMPORT_ROWS = 8  # that share a counter
PARCEL_STEP, MOST_PARCELS = 512, 1000  # pixels; parcels
COUNTER_WORDS = 2  # one for even runs and one for odd


def _words(names: str) -> list[tuple[str, str]]:
    return [(name, "u4") for name in names.split()]


ROWS = np.dtype(_words("height width period per_period"))
START = np.dtype(_words("first weights bytes tap_rows"))
STEPS = np.dtype([("patch", "u4", 2), *_words("row plane pitch group"), ("unused", "u4", 2)])
SOURCE = np.dtype(
    [("start", START, 2), ("steps", STEPS), ("rows", ROWS), *_words("upsampled planes chunks weights")]
)
GRID = np.dtype(
    [
        ("rows", ROWS),
        *_words("batch planes pixels only_relu team_rows spacing tile_width unused"),
        ("patch", "u4", (2, 2)),
    ]
)
LAYER = np.dtype(
    [
        ("address", "u8", 5),
        *_words("lead splits"),
        ("source", SOURCE, 2),
        ("grid", GRID),
        *_words("groups outputs per_pitch parameters parameter_rows after heads"),
        ("slope", "f4"),
        ("expected", "u4", 3),
        ("unused", "u4"),
    ]
)
JOB = np.dtype(
    [
        *_words("layer shape teams tiles steps first_steps split"),
        ("line", "i4"),
        ("left", "u4"),
        ("top", "i4"),
        *_words("first_output first_chunk parked counter"),
        ("waits", "u4", (3, 2)),
    ]
)
PIXELS = np.dtype(
    [
        ("pixels", "i4", 4),
        ("to", "i4", 4),
        *_words("segments segment_width task_rows rows first_counter"),
        ("scaling", "f4", (2, 4)),
    ]
)
DELIVERY = np.dtype([*_words("pixels parcel first_counter expected band sigmoid mask"), ("threshold", "f4")])


class Conv(NamedTuple):
    """A block with its tiling and its tensors."""

    block: ConvBlock
    tiling: Tiling
    sources: tuple[Tensor, ...]
    residual: Tensor | None
    output: Tensor
    pooled: Tensor | None

    @property
    def reads(self) -> list[Memory | None]:
        first, second = (*self.sources, None)[:2]
        return [tensor.memory if tensor else None for tensor in (first, second, self.residual)]

    @property
    def writes(self) -> list[Memory | None]:
        return [self.output.memory, self.pooled.memory if self.pooled else None]


class Schedule(NamedTuple):
    layers: Array
    jobs: Array
    pixels: Array
    delivery: Array
    state_words: int


class _Writer(NamedTuple):
    """What writes a tensor, in bands of rows that each have a counter."""

    first_counter: int
    expected: int  # a finished band's count
    period: int  # its rows from one image to the next
    band: int  # its rows in a band
    lift: int  # rows of the first band that lie above the image
    scale: int  # its rows for each of the tensor's
    layer: int  # -1 for the import


def slope_of(block: ConvBlock) -> float | None:
    """The activation as max(x, slope * x), if it is one."""
    if block.activation is None:
        return 1.0
    slope = {"relu": 0.0, "leaky_relu": block.activation.alpha}.get(block.activation.kind, -1.0)
    return slope if 0 <= slope <= 1 else None


def _parked_words(tiling: Tiling) -> int:
    """The partial sums of one tile."""
    return (tiling.splits - 1) * tiling.height * tiling.width * tiling.outputs


def schedule(
    convs: Sequence[Conv],
    build: Build,
    addresses: Mapping[Memory | None, int],
    pixels: Pixels | None,
    export: Export | None,
    units: int,
) -> Schedule:
    """With `pixels`, the launch also imports the first layer's first source. With `export` it can
    deliver the last layer's output."""
    layers, jobs, work = np.zeros(len(convs), LAYER), [], []
    writers: dict[Memory | None, _Writer] = {}
    record, words, weights = np.zeros((), PIXELS), FIRST_COUNTER, 0
    if pixels:
        source = convs[0].sources[0]
        writers[source.memory] = _import(record, pixels, source.shape)
    import_bands = int(record["rows"]) // IMPORT_ROWS
    words += COUNTER_WORDS * import_bands
    for number, (conv, layer) in enumerate(zip(convs, layers, strict=True)):
        block, tiling = conv.block, conv.tiling
        _, across, deep = tiling.grid(block)
        tops = _tops(conv, writers, units)
        down = len(tops)
        first_counter, parked = words, ceil_div(words + COUNTER_WORDS * down, 32) * 32
        words = parked + down * across * deep * _parked_words(tiling)
        weights = _describe(layer, conv, build, weights)
        layer["address"] = [addresses[memory] for memory in (*conv.writes, *conv.reads)]

        cycles, count = tile_cycles(block, tiling, build), across * deep * tiling.splits
        one_wave = down * count <= units and sum(map(build.chunks, block.sources)) <= 16 * tiling.splits
        layer["lead"] = 16 if one_wave else 2  # an early next job then takes none from an idle group
        waits, needs = np.zeros((down, 3, 2)), []
        for index, memory in enumerate(conv.reads):
            if writer := writers.get(memory):
                first, last = _bands_needed(conv, tops, index, writer)
                waits[:, index] = np.stack(
                    [writer.first_counter + COUNTER_WORDS * first, last + 1 - first], 1
                )
                layer["expected"][index] = writer.expected
                needs.append((writer.layer, last.tolist()))
        runs = [1, 1]  # tiles side by side in a long job and in a short one
        if tiling.splits == 1 and down * count > units:
            runs = [max(1, int(LONG_JOB_CYCLES / cycles)), math.ceil(SHORT_JOB_CYCLES / cycles)]
        jobs.append([_jobs(conv, build, tops, run, first_counter, parked) for run in runs])
        for table in jobs[-1]:
            table["layer"], table["waits"] = number, waits[:, None]
        work.append(Work(down, cycles * count, (jobs[-1][0].shape[1], jobs[-1][1].shape[1]), needs))
        for tensor, scale in (conv.output, 1), (conv.pooled, 2):
            if tensor:
                writers[tensor.memory] = _Writer(
                    first_counter, across * deep, period(block), tiling.height, -int(tops[0]), scale, number
                )
    order = running_order(work, import_bands, pixels.memory.nbytes if pixels else 0, bool(export), units)
    listed = np.concatenate([jobs[layer][short][band] for layer, band, short in order])
    delivery = _delivery(export, writers[export.source.memory]) if export else np.zeros((), DELIVERY)
    return Schedule(layers, listed, record, delivery, words)


SKEW = 1


def _tops(conv: Conv, writers: Mapping[Memory | None, _Writer], units: int) -> Array:
    """Each band's first row. Where it is cheap, bands are lifted to end just above those of the layer
    before. A band then waits for one band less, so deep layers can start before the image is all there."""
    block, tiling = conv.block, conv.tiling
    rows, (down, across, deep) = tall_rows(block), tiling.grid(block)
    inputs = [(writers[m], s) for m, s in zip(conv.reads, block.sources, strict=False) if m in writers]
    lift = 0
    if SKEW and inputs and not block.head and tiling.height % period(block) and down * across * deep > units:
        writer, source = max(inputs, key=lambda each: each[0].layer)
        lift = writer.lift // writer.scale + 1 << source.upsampled
        lift = (lift + lift % 2 * bool(block.pool or interleaved(block))) % tiling.height
    cheap = rows + lift <= down * tiling.height or down > MANY_BANDS
    return np.arange(-lift if cheap else 0, rows, tiling.height)


def _delivery(export: Export, writer: _Writer) -> Array:
    pixels = math.prod(export.source.shape)
    parcel = ceil_div(pixels, PARCEL_STEP * MOST_PARCELS) * PARCEL_STEP
    form = export.sigmoid, export.threshold is not None, export.threshold or 0
    return np.array((pixels, parcel, writer.first_counter, writer.expected, writer.band, *form), DELIVERY)


def _import(record: Array, pixels: Pixels, shape: Shape) -> _Writer:
    reflected = 1 + (shape.width != pixels.shape[2])  # a segment then needs up to twice its width
    wanted = max(shape.batch * shape.height * shape.width // IMPORT_TASKS, LEAST_IMPORT)

    def room(rows: int) -> int:
        """Pixels in each row; 15 bytes may go to alignment at either end."""
        return min((IMPORT_BYTES // rows - 32) // (shape.channels * reflected), wanted // rows)

    record["task_rows"] = rows = next((rows for rows in (8, 4, 2) if shape.width <= room(rows)), 1)
    segments = ceil_div(shape.width, room(rows))
    record["pixels"], record["to"] = (*pixels.shape[1:3], *pixels.pads[:2]), shape
    record["segments"], record["segment_width"] = segments, ceil_div(shape.width, segments)
    record["rows"] = ceil_div(shape.batch * shape.height, IMPORT_ROWS) * IMPORT_ROWS
    record["first_counter"] = FIRST_COUNTER
    record["scaling"][:, : shape.channels] = pixels.scaling
    return _Writer(FIRST_COUNTER, segments * IMPORT_ROWS, shape.height, IMPORT_ROWS, 0, 1, -1)


def _rows(height: int, width: int, rows: int) -> tuple[int, ...]:
    return height, width, rows, ceil_div(1 << 32, rows)


def _team_rows(block: ConvBlock, tiling: Tiling) -> int:
    return 1 if interleaved(block) else tiling.height // 2


def _patch_steps(tiling: Tiling, spacing: int) -> list[tuple[int, int]]:
    """Columns and rows from a team's patch 0 to its patches 1 and 2."""
    return [(8 * n, 0) if tiling.across > n else (0, 8 * spacing * n // tiling.across) for n in (1, 2)]


def _operands(block: ConvBlock, source: Source, tiling: Tiling, build: Build) -> tuple[Any, Any]:
    """Each team's start in a stage, and the steps from there."""
    pitch, spacing = tiling.width + 2, 1 + (interleaved(block) and not source.upsampled)
    weights, group = tiling.halo_bytes(source, build) // 16, build.group_bytes(source) // 16
    rest = tiling.stage_bytes(source, build), 3 - source.upsampled
    own_weights = 6 * 16 * source.upsampled
    starts = [
        (team * _team_rows(block, tiling) * pitch, weights + team * own_weights, *rest) for team in (0, 1)
    ]
    patches = [y * pitch + x for x, y in _patch_steps(tiling, spacing)]
    return starts, (patches, spacing * pitch, tiling.halo_pixels(source), pitch, group, 0)


def _describe(layer: np.void, conv: Conv, build: Build, offset: int) -> int:
    """Fill in a layer whose weights start at this offset, and return where they end."""
    block, tiling = conv.block, conv.tiling
    *sizes, parameter_bytes = packing.section_sizes(block, build)
    for index, (source, size) in enumerate(zip(block.sources, sizes, strict=True)):
        layer["source"][index] = (
            *_operands(block, source, tiling, build),
            _rows(*source.shape[2:], period(block) >> source.upsampled),
            source.upsampled,
            ceil_div(source.shape.channels, 8),
            build.chunks(source),
            offset // 16,
        )
        offset += size
    batch, channels, height, width = block.shape
    spacing = 1 + interleaved(block)
    only_relu = slope_of(block) == 0 and not (block.residual or block.after or block.head)
    fields: dict[str, Any] = {
        "grid": (
            _rows(height, width, period(block)),
            batch,
            ceil_div(channels, 8),
            batch * height * width,
            only_relu,
            _team_rows(block, tiling),
            spacing,
            tiling.width,
            0,
            _patch_steps(tiling, spacing),
        ),
        "groups": padded_outputs(block) // 8,
        "outputs": tiling.outputs,
        "per_pitch": ceil_div(1 << 16, tiling.width + 2),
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


def _jobs(conv: Conv, build: Build, tops: Array, longest: int, first_counter: int, parked: int) -> Array:
    """[band][job], each of at most `longest` tiles."""
    block, tiling = conv.block, conv.tiling
    down, (_, across, deep) = len(tops), tiling.grid(block)
    runs, chunks = ceil_div(across, longest), sum(map(build.chunks, block.sources))
    row, run, part, split = np.indices((down, runs, deep, tiling.splits)).reshape(4, -1)
    column = run * across // runs
    jobs = np.zeros(len(row), JOB)
    jobs["left"], jobs["top"] = column * tiling.width, tops[row]
    jobs["tiles"], jobs["first_output"] = (run + 1) * across // runs - column, part * tiling.outputs
    first, stop = (n * chunks // tiling.splits for n in (split, split + 1))
    jobs["split"], jobs["first_chunk"], jobs["steps"] = split, first, stop - first
    jobs["first_steps"] = np.clip(build.chunks(block.sources[0]), first, stop) - first
    jobs["shape"] = TILE_SHAPES.index((tiling.patches, tiling.outputs))
    jobs["teams"] = 1 + (tops[row] + _team_rows(block, tiling) < tall_rows(block))
    image, y = np.divmod(tops[row], period(block))
    jobs["line"] = np.where(
        (image >= 0) & (y + tiling.height <= block.shape.height), image * block.shape.height + y, -1
    )
    jobs["parked"] = parked + _parked_words(tiling) * ((row * across + column) * deep + part)
    jobs["counter"] = first_counter + COUNTER_WORDS * row
    return jobs.reshape(down, -1)


def _bands_needed(conv: Conv, tops: Array, index: int, writer: _Writer) -> tuple[Array, Array]:
    """For each band: the first and the last of the writer's that its real rows read.

    What the rows between two images read may be unfinished, since their sums are thrown away.
    """
    block = conv.block
    source = block.sources[index] if index < 2 else Source("", block.shape, False)
    (batch, _, height, _), halo = block.shape, int(index < 2)

    def band(image: Array, y: Array) -> Array:
        there = image * writer.period + (y.clip(0, height - 1) >> source.upsampled) * writer.scale
        return (there + writer.lift) // writer.band

    image, y = np.divmod(tops.clip(0), period(block))
    first = np.where(y < height, band(image, y - halo), band(image + 1, 0 * y))
    image, y = np.divmod(np.minimum(tops + conv.tiling.height, batch * period(block)) - 1, period(block))
    return first, band(image, y + halo)
