"""Launches of kernels/cpu/winograd.cl, whose opening comment explains batches, panels, chunks and layouts."""

import math

import numpy as np

from unetcl.backends.opencl.families.cpu import arguments, launch
from unetcl.backends.opencl.families.cpu.frames import Phases, frames_of, phases_of
from unetcl.backends.opencl.families.cpu.methods import FEW_CHANNELS, is_narrow
from unetcl.backends.opencl.families.cpu.scalings import finish_scaling, merged_by_layer
from unetcl.backends.opencl.families.cpu.taps import depth_of
from unetcl.backends.opencl.families.cpu.tile import RegisterTile, choose_tile, wide_tile
from unetcl.backends.opencl.families.cpu.winograd_batches import RAW_COST, cut_batches, tasks_of_batch
from unetcl.backends.opencl.families.cpu.winograd_weights import (
    Method,
    head_weights,
    pack_weights,
    panel_vectors,
    source_order,
)
from unetcl.backends.opencl.planning import fused
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.plan import Constant, Plan, Table
from unetcl.backends.opencl.planning.statistics import Partials
from unetcl.graph import Window
from unetcl.graph.blocks import ConvBlock, Operand, is_dense
from unetcl.graph.shape import ceil_div

# As in kernels/cpu/winograd_batch.cl.
_MAX_CHUNK, _RUN_PITCH, _MAX_SPAN, _GAP, _SPARE_ROWS = 128, 4 * 6 + 2, 8, 2, 11
_MAX_HEAD_CHANNELS = 4
_CHUNK = 64  # channels; longer sums are no faster, and lose more to rounding
_INPUT_BYTES = 16 << 20  # of a batch's transformed inputs, at most
_LEAST_TILES = 4  # fewer take no less time
_LARGE_TILE_GAIN = 0.92  # larger tiles have dearer transforms, so they must save this much
# With fewer than these, a stride of 2 gains less from Winograd than it loses to the transforms.
_PHASED_PIXELS, _PHASED_WEIGHTS = 16 * 16, 32 * 32  # the second counts inputs times outputs
_DIRECT_OUTPUTS = 128  # and twice as many behind a ReLU, whose zeros the direct kernel skips
_SMALL_BATCH, _BATCH, _RAW_BATCH = 24, 36, 60  # tiles
_FEW_RAW_WEIGHTS = 128 * 256  # inputs times outputs


def _is_quicker_directly(block: ConvBlock, hardware: Hardware) -> bool:
    """An input's four phases outgrow a core's cache. With a slow L3, a narrow layer saves too little."""
    strided = phases_of(block) == Phases.OF_INPUT and not block.depth
    most = _DIRECT_OUTPUTS * (2 if all(source.rectified for source in block.sources) else 1)
    return launch.has_slow_l3(hardware) and strided and block.shape.channels <= most


def accepts(block: ConvBlock, hardware: Hardware) -> bool:
    if _is_quicker_directly(block, hardware):
        return False
    inputs, outputs = block.input_shape.channels, block.shape.channels
    if phases_of(block):
        plane = min(each.height * each.width for each in (block.shape, block.input_shape))
        wide = min(inputs, outputs) >= 16 and inputs * outputs >= _PHASED_WEIGHTS
        return wide and depth_of(block).outputs * plane >= _PHASED_PIXELS
    small_head = not block.head or block.head.shape.channels <= _MAX_HEAD_CHANNELS
    upsampled = any(source.upsampled for source in block.sources)
    suits = block.is_same_3x3 if upsampled else is_dense(block.conv, (3, 3))
    # The direct kernel reads an image of few channels with no padding lanes, which pays with many outputs.
    image = inputs < FEW_CHANNELS or (inputs == FEW_CHANNELS and outputs > 8)
    return suits and small_head and not (image or is_narrow(block))


def panel_tile(block: ConvBlock, tile: RegisterTile, method: Method, hardware: Hardware) -> RegisterTile:
    """The tile whose panels are computed: twice as wide where zeros are skipped, which changes no sum.

    That must waste no outputs, nor leave each worker so few tiles that it only waits for its weights.
    With a slow L3 it loses more than it gains.
    """
    if launch.has_slow_l3(hardware):
        return tile
    rectifies = block.activation is not None and block.activation.kind == "relu"
    has_zeros = rectifies or any(source.rectified for source in block.sources)
    pairs, odd = divmod(tile.panels(block.shape.channels), 2)
    tiles = ceil_div(block.shape.height, method.size) * ceil_div(block.shape.width, method.size)
    enough = tiles * pairs >= _SMALL_BATCH * hardware.compute_units
    fits = not (odd or method.raw) and depth_of(block).taps == 1 and enough
    return tile._replace(vectors=2 * tile.vectors) if has_zeros and fits else tile


def _is_raw(block: ConvBlock) -> bool:
    """Transformed weights are 4 to 7 times as large: too much to keep, or to read, for a wide layer."""
    wide = block.shape.channels > 128 or block.input_shape.channels * depth_of(block).taps > 512
    return wide or bool(phases_of(block))


def last_tile(length: int, size: int) -> int:
    """The size of the last of the tiles that cover a length: 2, 4 or 6."""
    return ((length - 1) % size + 2) & ~1


def tiles_by_point(length: int, size: int) -> list[int]:
    """How many of the tiles that cover a length need each point."""
    return [ceil_div(length, size) - (point >= last_tile(length, size) + 2) for point in range(size + 2)]


def choose_method(block: ConvBlock, window: Window) -> Method:
    """It depends on neither threads nor batch size, so that they cannot change the result."""
    taps, slices, raw = depth_of(block).taps, depth_of(block).outputs, _is_raw(block)
    inputs, outputs = block.input_shape.channels * taps, block.shape.channels

    def products(size: int) -> int:
        """For one sample, in tiles and points."""
        rows, columns = (tiles_by_point(length, size) for length in (window.height, window.width))
        return sum(max(slices * m * n, _LEAST_TILES) + RAW_COST * raw for m in rows for n in columns if m * n)

    size = 6 if products(6) < _LARGE_TILE_GAIN * products(4) else 4
    chunk = max((_CHUNK if raw or taps == 1 else _MAX_CHUNK) // taps // 16, 1) * 16
    # Fewer weights need only a smaller batch to pay for reading them, and that stays in the core's cache.
    if not raw:
        return Method(size, raw, chunk, batch=_SMALL_BATCH if outputs <= 64 and inputs <= 192 else _BATCH)
    tile_bytes = 4 * inputs * (size + 2) ** 2 * (4 if phases_of(block) == Phases.OF_INPUT else 1)
    most = _BATCH if inputs * outputs <= _FEW_RAW_WEIGHTS else _RAW_BATCH
    return Method(size, raw, chunk, min(most, _INPUT_BYTES // tile_bytes))


def _shares_inputs(batches: int, ranges: int, workers: int) -> bool:
    """Whether several workers take tasks of one batch, and so transform its inputs together."""
    return batches < min(workers, batches * ranges)


def _operands(block: ConvBlock) -> list[Operand]:
    """The kernel's sources."""
    repeats = 4 if phases_of(block) == Phases.OF_INPUT else 1
    return [block.sources[index] for index in source_order(block)] * repeats


def _frames(block: ConvBlock) -> list[int]:
    """The fields of both phases, down the columns and then along the rows."""
    if phases_of(block):
        return [field for axis in (0, 1) for frame in frames_of(block, axis) for field in frame.fields]
    return [field for pad in block.pads[:2] for field in (0, 3, -pad) * 2]


def _panel_points(block: ConvBlock, method: Method) -> int:
    """The points of all of a panel's chunks and phases."""
    sides = [2 * method.size - 2 + size if phases_of(block) else method.size + 2 for size in block.kernel]
    return sum(
        ceil_div(source.shape.channels, method.chunk) * math.prod(side - source.upsampled for side in sides)
        for source in block.sources
    )


def _scratch_vectors(block: ConvBlock, method: Method, tile: RegisterTile, tiles: int) -> list[int]:
    """A worker's needs for a batch: products, inputs, weights, live channels, and pixels on their way out."""
    span, inputs, lists, taps = method.size + 2, _SPARE_ROWS, 0, depth_of(block).taps
    for source in _operands(block):
        chunks = ceil_div(source.shape.channels, method.chunk)
        blocks = taps * ceil_div(min(source.shape.channels, method.chunk), tile.lanes)
        inputs += ((method.size >> source.upsampled) + 2) ** 2 * chunks * (blocks * tiles + _GAP)
        lists += 0 if method.raw else chunks * 2 * tiles // tile.rows
    for_head = tiles * method.size**2 * ceil_div(block.shape.channels, tile.lanes) if block.head else 0
    products = span**2 * ((tiles + _SPARE_ROWS) * tile.vectors + _GAP)
    room = 4 * method.chunk * taps * tile.vectors * method.raw
    return [
        products,
        inputs,
        room,
        ceil_div(lists * (_MAX_CHUNK + 1), tile.lanes),
        _MAX_SPAN * _RUN_PITCH + for_head,
    ]


def emit(block: ConvBlock, plan: Plan) -> None:
    lanes, depth, workers = plan.layout.lanes, depth_of(block), plan.hardware.compute_units
    phases, operands = phases_of(block), _operands(block)
    strides = depth.stride, *((2, 2) if phases == Phases.OF_INPUT else (1, 1))
    sources = arguments.joined(
        [arguments.conv_source(plan, block, each, False, strides) for each in operands]
    )
    target = arguments.conv_target(plan, block)
    (top, left, bottom, right), scale = target.window, 2 if phases == Phases.OF_OUTPUT else 1
    window = Window(top // scale & ~1, left // scale & ~1, ceil_div(bottom, scale), ceil_div(right, scale))

    wide = wide_tile(plan.hardware.vector_width, lanes)
    register_tile = choose_tile(plan.hardware.vector_width, lanes, block.shape.channels)
    method = choose_method(block, window)
    tile = panel_tile(block, register_tile, method, plan.hardware)
    ranges, skips = tasks_of_batch(block, tile), tile != register_tile
    batches = cut_batches(block, method, window, tile, skips, workers)
    scratch, places = launch.scratch(plan, _scratch_vectors(block, method, tile, batches.tiles))
    # Lists of live channels are made block after block, so their inputs cannot be shared out.
    shared = _shares_inputs(batches.total, ranges, workers) and not skips
    rolling = batches.rolling and not shared
    blocks = sum(plan.layout.blocks(operand.shape.channels) for operand in operands)

    parts, partials = max(batches.cuts, 1) * depth.outputs, None
    if block.scaling and batches.cuts:
        partials = Partials.of(block.scaling.samples, block.shape.channels, parts)
    norm = merged_by_layer(block.scaling, partials, plan)
    output = target.arguments(parts, partials, norm)
    reach = *window, *_frames(block), phases, len(operands), depth.taps, depth.dilation, depth.pad
    tiling = method.size, last_tile(window.height, method.size), last_tile(window.width, method.size)
    head_channels = block.head.shape.channels if block.head else 0
    options = *batches[:3], rolling, method.chunk // lanes, method.raw, tile.vectors, head_channels
    panel = panel_vectors(block, method, tile), _panel_points(block, method)
    packing = "raw" if method.raw else method.size, method.chunk, block.pads if phases else ()
    reading = tuple((source.shape.channels, source.upsampled) for source in block.sources)
    launch.launch_workers(
        plan,
        "winograd",
        block,
        wide.defines,
        batches.total * ranges,
        (*sources.fields, *output.fields, *reach, *tiling, *options, *panel, *places),
        scratch,
        *sources.pointers,
        *output.pointers,
        Constant(
            (block.nodes, "cpu winograd", tile[:2], packing, reading),
            lambda: pack_weights(block, method, tile),
        ),
        head_weights(block.head, lanes) if block.head else None,
        Constant(("cpu zeros", lanes), lambda: np.zeros((2 * _RUN_PITCH, lanes), np.float32)),
        plan.output(block.pool) if block.pool else None,
        Table(np.zeros(batches.total * blocks, np.uint32)) if shared else None,
    )
    launch.note_paths(
        plan,
        "winograd",
        raw=method.raw and not phases,
        strided=phases == Phases.OF_INPUT,
        transposed=phases == Phases.OF_OUTPUT,
        rolling=rolling,
        statistics=partials,
        norm=norm,
        skipping=skips,
        narrow=tile.vectors < wide.vectors,
        upsampled=operands[-1].upsampled,
        **dict.fromkeys(block.features, True),
    )
    if (scaling := block.scaling) and not norm:  # one without partials is small, and still in the cache
        partials = partials or fused.measure(plan.input(scaling.source), scaling.slices, plan)
        finish_scaling(scaling, partials, plan)
