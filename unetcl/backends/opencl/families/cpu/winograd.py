"""Launches of kernels/cpu/winograd.cl, whose opening comment explains batches, panels, chunks and layouts."""

import math
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.cpu import arguments, launch
from unetcl.backends.opencl.families.cpu.methods import FEW_CHANNELS
from unetcl.backends.opencl.families.cpu.taps import depth_of, volume_weights
from unetcl.backends.opencl.families.cpu.tile import RegisterTile, choose_tile
from unetcl.backends.opencl.planning import fused
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import Constant, Plan, Table
from unetcl.backends.opencl.planning.statistics import Partials, merge_scaling
from unetcl.graph import Window
from unetcl.graph.blocks import ConvBlock, is_dense
from unetcl.graph.shape import Array, ceil_div

# As in kernels/cpu/winograd_batch.cl.
MAX_BATCH, _MAX_CHUNK, _RUN_PITCH, _MAX_SPAN, _GAP, _SPARE_ROWS = 96, 128, 4 * 6 + 2, 8, 2, 5
_MAX_HEAD_CHANNELS = 4
_INPUT_BYTES = 16 << 20  # of a batch's transformed inputs, at most
_LEAST_TILES = 4  # fewer take no less time
_RAW_COST = 2  # tiles whose products take as long as transforming the weights
_LARGE_TILE_GAIN = 0.92  # larger tiles have dearer transforms, so they must save this much
_POINTS = (-1, 0, math.inf, 1, 2, -2, 0.5, -0.5)


class Method(NamedTuple):
    size: int  # of a tile of outputs
    raw: bool  # the kernel transforms the weights
    chunk: int  # channels multiplied at a time, each with all its depth taps
    batch: int  # tiles that a worker transforms at a time, at most


def accepts(block: ConvBlock) -> bool:
    small_head = not block.head or block.head.shape.channels <= _MAX_HEAD_CHANNELS
    upsampled = any(source.upsampled for source in block.sources)
    suits = block.is_same_3x3 if upsampled else is_dense(block.conv, (3, 3))
    wide = block.input_shape.channels > FEW_CHANNELS and (block.shape.channels >= FEW_CHANNELS)
    return suits and wide and small_head


def panel_tile(block: ConvBlock, tile: RegisterTile, raw: bool) -> RegisterTile:
    """The tile whose panels are computed: twice as wide where zeros are skipped.

    That must waste no outputs. And a model with another activation than ReLU has no zeros to skip.
    """
    rectifies = block.activation is not None and block.activation.kind == "relu"
    has_zeros = rectifies or any(source.rectified for source in block.sources)
    skips = has_zeros and depth_of(block).taps == 1 and not raw and tile.panels(block.shape.channels) % 2 == 0
    return tile._replace(vectors=2 * tile.vectors) if skips else tile


def _is_raw(block: ConvBlock) -> bool:
    """Transformed weights are 4 to 7 times as large: too much to keep, or to read, for a wide layer."""
    return block.shape.channels > 128 or block.input_shape.channels * depth_of(block).taps > 512


def last_tile(length: int, size: int) -> int:
    """The size of the last of the tiles that cover a length: 2, 4 or 6."""
    return ((length - 1) % size + 2) & ~1


def tiles_by_point(length: int, size: int) -> list[int]:
    """How many of the tiles that cover a length need each point."""
    return [ceil_div(length, size) - (point >= last_tile(length, size) + 2) for point in range(size + 2)]


def choose_method(block: ConvBlock, window: Window) -> Method:
    """It depends on neither threads nor batch size, so that they cannot change the result."""
    taps, raw = depth_of(block).taps, _is_raw(block)
    inputs, outputs = block.input_shape.channels * taps, block.shape.channels

    def products(size: int) -> int:
        """For one image, in tiles and points."""
        rows, columns = (tiles_by_point(length, size) for length in (window.height, window.width))
        return sum(max(m * n, _LEAST_TILES) + _RAW_COST * raw for m in rows for n in columns if m * n)

    size = 6 if products(6) < _LARGE_TILE_GAIN * products(4) else 4
    chunk = max((64 if raw else _MAX_CHUNK) // taps // 16, 1) * 16
    if raw:
        return Method(size, raw, chunk, batch=min(60, _INPUT_BYTES // (4 * inputs * (size + 2) ** 2)))
    # Few weights need only a small batch to pay for reading them, and that stays in the core's cache.
    return Method(size, raw, chunk, batch=24 if outputs <= 64 and inputs <= 192 else 36)


def count_batches(tiles: int, most: int, parts: int, tile: RegisterTile, workers: int) -> int:
    """Batches of at most `most` tiles, or smaller where that leaves workers short of tasks."""
    units = ceil_div(tiles, tile.rows)
    fitting = ceil_div(units, max(1, min(most, MAX_BATCH) // tile.rows))
    return min(units, max(fitting, ceil_div(launch.TASKS_PER_WORKER * workers, parts)))


def _source_order(block: ConvBlock) -> list[int]:
    return sorted(range(len(block.sources)), key=lambda index: block.sources[index].upsampled)


def _transformed(taps: Array, size: int, upsampled: bool) -> Array:
    """Along the first axis, a + p b + p² c at each point; for an upsampled source, times 1 + p."""
    a, b, c = taps
    points = _POINTS[upsampled : size + 2]
    values = np.array([c if p == math.inf else a + p * p * c + p * b for p in points])
    if upsampled:
        for value, p in zip(values[2:], points[2:], strict=True):
            value *= 1 + p
    return values


def pack_weights(block: ConvBlock, method: Method, tile: RegisterTile) -> Array:
    starts = np.cumsum([source.shape.channels for source in block.sources])[:-1]
    kernels, parts = np.split(volume_weights(block), starts, axis=1), []
    for index in _source_order(block):
        weights = tile.split_outputs(pad_axis(kernels[index], 1, tile.lanes))
        kind = method.size, block.sources[index].upsampled
        for first in range(0, weights.shape[3], method.chunk):
            # [3 rows][3 columns][panel][depth tap][channel][vector][lane]
            chunk = weights[:, :, :, first : first + method.chunk].transpose(5, 6, 0, 4, 3, 1, 2)
            if not method.raw:
                along = _transformed(np.ascontiguousarray(chunk.swapaxes(0, 1)), *kind)
                chunk = _transformed(along.swapaxes(0, 1), *kind)
            parts.append(np.moveaxis(chunk, 2, 0))
    ends = np.cumsum([part[0].size for part in parts])
    packed = np.empty((len(parts[0]), ends[-1]), np.float32)
    for part, place in zip(parts, np.split(packed, ends[:-1], axis=1), strict=True):
        place.reshape(part.shape)[...] = part
    return packed


def _scratch_vectors(block: ConvBlock, method: Method, tile: RegisterTile, tiles: int) -> list[int]:
    """A worker's needs for a batch: products, inputs, weights, live channels, and pixels on their way out."""
    span, inputs, lists, taps = method.size + 2, _SPARE_ROWS, 0, depth_of(block).taps
    for source in block.sources:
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


def _head_weights(head: ConvBlock, lanes: int) -> Constant:
    def pack() -> Array:
        parts = head.bias()[:, None], volume_weights(head)[:, :, 0, 0, 0]
        return np.concatenate([pad_axis(part, 1, lanes) for part in parts], axis=1)

    return Constant((head.nodes, "cpu head", lanes), pack)


class Batches(NamedTuple):
    total: int
    cuts: int  # of each image, or zero if batches run on through the images
    rolling: bool
    tiles: int  # in the largest


def cut_batches(
    block: ConvBlock, method: Method, window: Window, ranges: int, tile: RegisterTile, workers: int
) -> Batches:
    """Images are cut one by one where that lets a volume's slices stay transformed, or gives statistics.

    Such cuts depend on neither threads nor batch size, and so neither do the statistics.
    """
    depth, images = depth_of(block), block.shape.batch
    tiles = ceil_div(window.height, method.size) * ceil_div(window.width, method.size)
    fills_batches = 3 * tiles >= 2 * method.batch
    rolling = fills_batches and depth.taps > 1 and depth.stride == depth.dilation == 1
    if rolling or (fills_batches and block.scaling):
        cuts = count_batches(tiles, method.batch, ranges * depth.outputs, tile, 1)
        return Batches(images * cuts, cuts, rolling, ceil_div(tiles, cuts * tile.rows) * tile.rows)
    count = count_batches(images * tiles, method.batch, ranges, tile, workers)
    return Batches(count, 0, False, ceil_div(images * tiles, count * tile.rows) * tile.rows)


def emit(block: ConvBlock, plan: Plan) -> None:
    lanes, depth, workers = plan.layout.lanes, depth_of(block), plan.hardware.compute_units
    operands = [block.sources[index] for index in _source_order(block)]
    sources = arguments.joined(
        [arguments.conv_source(plan, block, operand, False, (depth.stride, 1, 1)) for operand in operands]
    )
    target = arguments.conv_target(plan, block)
    top, left, bottom, right = target.window
    window = Window(top & ~1, left & ~1, bottom, right)

    register_tile = choose_tile(plan.hardware.vector_width, lanes, block.shape.channels)
    method = choose_method(block, window)
    tile = panel_tile(block, register_tile, method.raw)
    ranges = 1 if block.head else tile.panels(block.shape.channels)
    batches = cut_batches(block, method, window, ranges, tile, workers)
    scratch, places = launch.scratch(plan, _scratch_vectors(block, method, tile, batches.tiles))
    # Lists of live channels are made block after block, so their inputs cannot be shared out.
    shared = batches.total < min(workers, batches.total * ranges) and tile == register_tile
    rolling = batches.rolling and not shared
    blocks = sum(plan.layout.blocks(operand.shape.channels) for operand in operands)

    parts, partials = max(batches.cuts, 1) * depth.outputs, None
    if block.scaling and batches.cuts:
        partials = Partials.of(block.scaling.samples, block.shape.channels, parts)
    output = target._replace(window=window).arguments(parts, partials)
    reach = len(operands), *block.pads[:2], depth.taps, depth.dilation, depth.pad
    tiling = method.size, last_tile(window.height, method.size), last_tile(window.width, method.size)
    head_channels = block.head.shape.channels if block.head else 0
    options = (
        batches.total,
        batches.cuts,
        rolling,
        method.chunk // lanes,
        method.raw,
        tile.vectors,
        head_channels,
    )
    packing = "raw" if method.raw else method.size, method.chunk
    reading = tuple((source.shape.channels, source.upsampled) for source in block.sources)
    launch.launch_workers(
        plan,
        "winograd",
        block,
        register_tile.defines,
        batches.total * ranges,
        (*sources.fields, *output.fields, *reach, *tiling, *options, *places),
        *sources.pointers,
        *output.pointers,
        Constant(
            (block.nodes, "cpu winograd", tile[:2], packing, reading),
            lambda: pack_weights(block, method, tile),
        ),
        _head_weights(block.head, lanes) if block.head else None,
        plan.output(block.pool) if block.pool else None,
        Constant(("cpu zeros", lanes), lambda: np.zeros((_RUN_PITCH, lanes), np.float32)),  # a row of padding
        scratch,
        Table(np.zeros(batches.total * blocks, np.uint32)) if shared else None,
    )
    launch.note_paths(
        plan,
        "winograd",
        raw=method.raw,
        skipping=tile != register_tile,
        upsampled=operands[-1].upsampled,
        **dict.fromkeys(block.features, True),
    )
    if block.scaling and partials:
        merge_scaling(block.scaling, partials, plan)
    elif block.scaling:  # a small tensor, which is still in the cache
        fused.emit_scaling(block.scaling, plan)
