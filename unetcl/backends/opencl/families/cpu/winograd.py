"""Launches of kernels/cpu/winograd.cl, whose opening comment explains batches, panels, chunks and layouts."""

import math
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.cpu import launch
from unetcl.backends.opencl.families.cpu.direct import FEW_CHANNELS
from unetcl.backends.opencl.families.cpu.tile import RegisterTile, choose_tile
from unetcl.backends.opencl.planning.layout import PLANAR, pad_axis
from unetcl.backends.opencl.planning.plan import Constant, Plan, Table
from unetcl.graph import Window
from unetcl.graph.blocks import ConvBlock, is_dense
from unetcl.graph.shape import Array, ceil_div

# As in kernels/cpu/winograd_batch.cl.
MAX_BATCH, _MAX_CHUNK, _RUN_PIXELS, _GAP, _SPARE_ROWS = 96, 128, 4 * 6, 2, 5
_MAX_HEAD_CHANNELS = 4
_INPUT_BYTES = 16 << 20  # of a batch's transformed inputs, at most
_LEAST_TILES = 4  # fewer take no less time
_RAW_COST = 2  # tiles whose products take as long as transforming the weights
_LARGE_TILE_GAIN = 0.92  # larger tiles have dearer transforms, so they must save this much
_POINTS = (-1, 0, math.inf, 1, 2, -2, 0.5, -0.5)


class Method(NamedTuple):
    size: int  # of a tile of outputs
    raw: bool  # the kernel transforms the weights
    chunk: int  # channels multiplied at a time
    batch: int  # tiles that a worker transforms at a time, at most


def accepts(block: ConvBlock) -> bool:
    small_head = not block.head or block.head.shape.channels <= _MAX_HEAD_CHANNELS
    upsampled = any(source.upsampled for source in block.sources)
    suits = block.is_same_3x3 if upsampled else is_dense(block.conv, (3, 3))
    return suits and block.input_shape.channels > FEW_CHANNELS and small_head


def panel_tile(block: ConvBlock, tile: RegisterTile, raw: bool) -> RegisterTile:
    """The tile whose panels are computed: twice as wide where zeros are skipped.

    That must waste no outputs. And a model with another activation than ReLU has no zeros to skip.
    """
    has_zeros = block.activation is None or block.activation.kind == "relu"
    skips = has_zeros and not raw and tile.panels(block.shape.channels) % 2 == 0
    return tile._replace(vectors=2 * tile.vectors) if skips else tile


def suits_colour_image(block: ConvBlock, plan: Plan) -> bool:
    """Skipping its empty lanes, this kernel nearly matches the direct one there, and saves building that."""
    if not block.is_same_3x3 or block.input_shape.channels != FEW_CHANNELS:
        return False
    tile = choose_tile(plan.hardware.vector_width, plan.layout.lanes, block.shape.channels)
    return panel_tile(block, tile, _is_raw(block)) != tile


def _is_raw(block: ConvBlock) -> bool:
    """Transformed weights are 4 to 7 times as large: too much to keep, or to read, for a wide layer."""
    return block.shape.channels > 128 or block.input_shape.channels > 512


def last_tile(length: int, size: int) -> int:
    """The size of the last of the tiles that cover a length: 2, 4 or 6."""
    return ((length - 1) % size + 2) & ~1


def tiles_by_point(length: int, size: int) -> list[int]:
    """How many of the tiles that cover a length need each point."""
    return [ceil_div(length, size) - (point >= last_tile(length, size) + 2) for point in range(size + 2)]


def choose_method(block: ConvBlock, window: Window) -> Method:
    """It depends on neither threads nor batch size, so that they cannot change the result."""
    inputs, outputs, raw = block.input_shape.channels, block.shape.channels, _is_raw(block)

    def products(size: int) -> int:
        """For one image, in tiles and points."""
        rows, columns = (tiles_by_point(length, size) for length in (window.height, window.width))
        return sum(max(m * n, _LEAST_TILES) + _RAW_COST * raw for m in rows for n in columns if m * n)

    size = 6 if products(6) < _LARGE_TILE_GAIN * products(4) else 4
    if raw:
        return Method(size, raw, chunk=64, batch=min(60, _INPUT_BYTES // (4 * inputs * (size + 2) ** 2)))
    # Few weights need only a small batch to pay for reading them, and that stays in the core's cache.
    return Method(size, raw, chunk=_MAX_CHUNK, batch=24 if outputs <= 64 and inputs <= 192 else 36)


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
    kernels, parts = np.split(block.weights(), starts, axis=1), []
    for index in _source_order(block):
        weights = tile.split_outputs(pad_axis(kernels[index], 1, tile.lanes))
        kind = method.size, block.sources[index].upsampled
        for first in range(0, weights.shape[3], method.chunk):
            chunk = weights[:, :, :, first : first + method.chunk]  # [panel][vector][lane][channel][3][3]
            if method.raw:
                parts.append(chunk.transpose(0, 4, 5, 3, 1, 2))
            else:
                along = _transformed(np.ascontiguousarray(chunk.transpose(5, 4, 0, 3, 1, 2)), *kind)
                parts.append(np.moveaxis(_transformed(along.swapaxes(0, 1), *kind), 2, 0))
    ends = np.cumsum([part[0].size for part in parts])
    packed = np.empty((len(parts[0]), ends[-1]), np.float32)
    for part, place in zip(parts, np.split(packed, ends[:-1], axis=1), strict=True):
        place.reshape(part.shape)[...] = part
    return packed


def _scratch_vectors(block: ConvBlock, method: Method, tile: RegisterTile, tiles: int) -> list[int]:
    """A worker's needs for a batch: products, inputs, weights, live channels, and pixels on their way out."""
    span, inputs, lists = method.size + 2, _SPARE_ROWS, 0
    for source in block.sources:
        chunks = ceil_div(source.shape.channels, method.chunk)
        blocks = ceil_div(min(source.shape.channels, method.chunk), tile.lanes)
        inputs += ((method.size >> source.upsampled) + 2) ** 2 * chunks * (blocks * tiles + _GAP)
        lists += 0 if method.raw else chunks * 2 * tiles // tile.rows
    for_head = tiles * method.size**2 * ceil_div(block.shape.channels, tile.lanes) if block.head else 0
    products = span**2 * ((tiles + _SPARE_ROWS) * tile.vectors + _GAP)
    room, live = 4 * method.chunk * tile.vectors * method.raw, ceil_div(lists * (_MAX_CHUNK + 1), tile.lanes)
    return [(size + 1) & ~1 for size in (products, inputs, room, live, _RUN_PIXELS + for_head)]


def _head_weights(head: ConvBlock, lanes: int) -> Constant:
    def pack() -> Array:
        parts = head.bias()[:, None], head.weights()[:, :, 0, 0]
        return np.concatenate([pad_axis(part, 1, lanes) for part in parts], axis=1)

    return Constant((head.nodes, "cpu head", lanes), pack)


def emit(block: ConvBlock, plan: Plan) -> None:
    layout, lanes, order = plan.layout, plan.layout.lanes, _source_order(block)
    sources = [plan.input(block.sources[index].name, layout) for index in order]
    upsampled = [block.sources[index].upsampled for index in order]
    epilogue = launch.epilogue(block, plan)
    out = plan.output(block.head.output, PLANAR) if block.head else plan.output(block.output)
    pooled = plan.output(block.pool) if block.pool else None
    window = out.window._replace(top=out.window.top & ~1, left=out.window.left & ~1)

    register_tile = choose_tile(plan.hardware.vector_width, lanes, block.shape.channels)
    method = choose_method(block, window)
    tile = panel_tile(block, register_tile, method.raw)
    tiles = block.shape.batch * ceil_div(window.height, method.size) * ceil_div(window.width, method.size)
    parts = 1 if block.head else tile.panels(block.shape.channels)
    workers = plan.hardware.compute_units
    batches = count_batches(tiles, method.batch, parts, tile, workers)

    sizes = _scratch_vectors(block, method, tile, ceil_div(tiles, batches * tile.rows) * tile.rows)
    scratch, share = launch.scratch(plan, sum(sizes) * lanes * 4)
    # Lists of live channels are made block after block, so their inputs cannot be shared out.
    shared = batches < min(workers, batches * parts) and tile == register_tile
    blocks = sum(layout.blocks(source.shape.channels) for source in sources)

    described = [(*s.shape, *s.window, up, *block.pads[:2]) for s, up in zip(sources, upsampled, strict=True)]
    first, second, *_ = *described, (0,) * len(described[0])
    tiling = method.size, last_tile(window.height, method.size), last_tile(window.width, method.size), batches
    head_channels = block.head.shape.channels if block.head else 0
    options = *tiling, method.chunk // lanes, method.raw, tile.vectors, epilogue.rescale, head_channels
    packing = "raw" if method.raw else method.size, method.chunk
    key = block.nodes, "cpu winograd", tile[:2], packing, tuple(source.upsampled for source in block.sources)
    zeros = _RUN_PIXELS + 2  # a run's row in the padding
    launch.launch_workers(
        plan,
        "winograd",
        {**register_tile.defines, "ACTIVATION": epilogue.kind},
        batches * parts,
        (*first, *second, *block.shape, *window, *options, *np.cumsum(sizes[:-1]), share // (lanes * 4)),
        sources[0],
        sources[-1],
        Constant(key, lambda: pack_weights(block, method, tile)),
        *epilogue.args,
        _head_weights(block.head, lanes) if block.head else None,
        out,
        pooled,
        Constant(("cpu zeros", zeros, lanes), lambda: np.zeros((zeros, lanes), np.float32)),
        scratch,
        Table(np.zeros(batches * blocks, np.uint32)) if shared else None,
    )
