"""Launches of kernels/cpu/winograd.cl, whose opening comment explains batches, panels, chunks and layouts."""

from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.cpu import launch
from unetcl.backends.opencl.cpu.direct import FEW_CHANNELS
from unetcl.backends.opencl.cpu.tile import RegisterTile, choose_tile
from unetcl.backends.opencl.layout import PLANAR, pad_axis
from unetcl.backends.opencl.plan import Constant, Plan
from unetcl.graph import Window
from unetcl.graph.fusion import ConvBlock
from unetcl.graph.shape import Array, ceil_div

MAX_BATCH = 96  # tiles; as in the kernel
_GAP = 2  # as in the kernel
_MAX_HEAD_CHANNELS = 4
_INPUT_BYTES = 8 << 20  # of a batch's transformed inputs, at most
_RAW_COST = 2  # tiles whose products take as long as transforming the weights
_LARGE_TILE_GAIN = 0.92  # larger tiles have dearer transforms, so they must save this much
_POINTS = {4: (2, -2, 1, -1), 6: (2, -2, 0.5, -0.5, 1, -1)}  # after 0 and infinity
TUNE: dict[str, int] = {}


class Method(NamedTuple):
    size: int  # of a tile of outputs
    raw: bool  # the kernel transforms the weights
    chunk: int  # channels multiplied at a time
    batch: int  # tiles that a worker transforms at a time, at most


def accepts(block: ConvBlock) -> bool:
    small_head = not block.head or block.head.shape.channels <= _MAX_HEAD_CHANNELS
    return block.is_same_3x3 and block.input_shape.channels > FEW_CHANNELS and small_head


def choose_method(block: ConvBlock, window: Window) -> Method:
    """It depends on neither threads nor batch size, so that they cannot change the result."""
    inputs, outputs = block.input_shape.channels, block.shape.channels
    # Transformed weights are 4 to 7 times as large: too much to keep, or to read, for a wide layer.
    raw = outputs > 128 or inputs > 512

    def products(size: int) -> int:
        tiles = ceil_div(window.height, size) * ceil_div(window.width, size)
        return (tiles + _RAW_COST * raw) * (size + 2) ** 2

    size = TUNE.get("size", 6 if products(6) < _LARGE_TILE_GAIN * products(4) else 4)
    if raw:
        return Method(
            size, raw, TUNE.get("chunk", 64), min(60, _INPUT_BYTES // (4 * inputs * (size + 2) ** 2))
        )
    # Weights that stay in a core's cache need only a small batch, which then stays there too.
    return Method(size, raw, 128, TUNE.get("batch", 24 if inputs * outputs < 4096 else 36))


def count_batches(tiles: int, most: int, parts: int, tile: RegisterTile, workers: int) -> int:
    """Batches of at most `most` tiles, or smaller where that leaves workers short of tasks."""
    units = ceil_div(tiles, tile.rows)
    fitting = ceil_div(units, max(1, min(most, MAX_BATCH) // tile.rows))
    return min(units, max(fitting, ceil_div(launch.TASKS_PER_WORKER * workers, parts)))


def _source_order(block: ConvBlock) -> list[int]:
    return sorted(range(len(block.sources)), key=lambda index: block.sources[index].upsampled)


def pack_weights(block: ConvBlock, method: Method, tile: RegisterTile) -> Array:
    starts = np.cumsum([source.shape.channels for source in block.sources])[:-1]
    kernels, parts = np.split(block.weights(), starts, axis=1), []
    transform = np.array([(1, 0, 0), (0, 0, 1), *((1, p, p * p) for p in _POINTS[method.size])], np.float32)
    for index in _source_order(block):
        weights = tile.split_outputs(pad_axis(kernels[index], 1, tile.lanes))
        rows = transform[:-1] if block.sources[index].upsampled else transform
        for first in range(0, weights.shape[3], method.chunk):
            chunk = weights[:, :, :, first : first + method.chunk]  # [panel][vector][lane][channel][3][3]
            if method.raw:
                parts.append(chunk.transpose(0, 4, 3, 1, 5, 2))
            else:
                parts.append(
                    np.kron(rows, rows) @ chunk.transpose(0, 4, 5, 3, 1, 2).reshape(len(chunk), 9, -1)
                )
    flat = [part.reshape(len(part), -1) for part in parts]
    return np.concatenate(flat, axis=1) if len(flat) > 1 else flat[0]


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

    tile = choose_tile(plan.hardware.vector_width, lanes, block.shape.channels)
    method = choose_method(block, window)
    tiles = block.shape.batch * ceil_div(window.height, method.size) * ceil_div(window.width, method.size)
    parts = 1 if block.head else tile.panels(block.shape.channels)
    batches = count_batches(tiles, method.batch, parts, tile, plan.hardware.compute_units)

    # A worker's scratch, in vectors: products, inputs, a chunk of weights, and the pixels that a head reads.
    rows, span = ceil_div(ceil_div(tiles, tile.rows), batches) * tile.rows + tile.heights[-1], method.size + 2
    chunk, counts = method.chunk // lanes, [layout.blocks(source.shape.channels) for source in sources]
    sizes = [
        span**2 * (rows * tile.vectors + _GAP),
        sum(
            (span - up) ** 2 * (n * rows + ceil_div(n, chunk) * _GAP)
            for n, up in zip(counts, upsampled, strict=True)
        ),
        7 * method.chunk * tile.vectors * method.raw,
        rows * method.size**2 * layout.blocks(block.shape.channels) * bool(block.head),
    ]
    scratch, share = launch.scratch(plan, sum(sizes) * lanes * 4)

    described = [(*s.shape, *s.window, up, chunk) for s, up in zip(sources, upsampled, strict=True)]
    first, second, *_ = *described, (0,) * len(described[0])
    options = batches, method.raw, epilogue.rescale, block.head.shape.channels if block.head else 0
    packing = "raw" if method.raw else method.size, method.chunk
    key = block.nodes, "cpu winograd", tile[:2], packing, tuple(source.upsampled for source in block.sources)
    zeros = tile.rows * method.size + 2  # a run's row in the padding
    launch.launch_workers(
        plan,
        "winograd",
        {**tile.defines, "ACTIVATION": epilogue.kind, "TILE": method.size},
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
    )
