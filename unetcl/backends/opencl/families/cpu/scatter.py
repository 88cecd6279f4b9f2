"""Launches of kernels/cpu/scatter.cl, whose opening comment explains patches, pairs, rounds and layouts.

A ReLU leaves about half of its outputs zero. Skipping those beats Winograd where that saves the least: on a
wide upsampled source, and on an image so small that transforming the weights costs as much as using them.
"""

from dataclasses import replace

import numpy as np

from unetcl.backends.opencl.families.cpu import arguments, launch, winograd
from unetcl.backends.opencl.families.cpu.tile import RegisterTile, choose_tile
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import Constant, Plan
from unetcl.graph import Window
from unetcl.graph.blocks import ConvBlock, Operand
from unetcl.graph.shape import Array, ceil_div

LEAST_CHANNELS = 512
_SMALL_IMAGE = 7 * 7  # pixels
_CHUNK_BYTES = 24 << 10  # of the weights for one row of taps: they stay in the first-level cache
_MAX_CHUNK = 256  # channels, as in the kernel
_PATCH_PIXELS, _PATCH_COLUMNS = 512, 64  # of the source
_ROUND_BYTES, _ROUND_CHANNELS = 40, 3  # all but the last of a chunk have at least so many


def _is_small(source: Operand) -> bool:
    return source.shape.height * source.shape.width <= _SMALL_IMAGE


def _suits(source: Operand) -> bool:
    wide = source.rectified and source.shape.channels >= LEAST_CHANNELS
    return wide and (source.upsampled or _is_small(source))


def accepts(block: ConvBlock, widest: int) -> bool:
    """Of the blocks that Winograd takes. `widest` counts the outputs of the network's widest layer.

    An upsampled source of the least width gains too little to have this program built for it alone.
    """
    sources = [source for source in block.sources if widest >= 2 * LEAST_CHANNELS or _is_small(source)]
    plain = not (block.pool or block.head or block.features) and len(block.sources) <= 2
    return plain and block.is_same_3x3 and any(map(_suits, sources))


def split(block: ConvBlock) -> tuple[ConvBlock, ConvBlock]:
    """A block of two sources as two of one. The first one's output is the second one's residual."""
    second = int(not _suits(block.sources[0]))
    weights = np.split(block.conv.weights, [block.sources[0].shape.channels], axis=1)

    def part(index: int, bias: Array) -> ConvBlock:
        source, conv = block.sources[index], replace(block.conv, weights=weights[index], bias=bias)
        shape = block.input_shape._replace(channels=source.shape.channels)
        # The nodes name packed weights, which differ by source and by turn. The turn depends on the size.
        nodes = (block.name, f"source {index}", "second" if index == second else "first", *block.nodes)
        return replace(block, nodes=nodes, conv=conv, sources=(source,), input_shape=shape)

    zeros = np.zeros(block.shape.channels, np.float32)
    unshifted = tuple(replace(affine, shift=zeros) for affine in block.folded)
    return (
        replace(part(1 - second, zeros), folded=unshifted, activation=None, after=None),
        replace(part(second, block.conv.bias), residual=block.output),
    )


def pack_weights(block: ConvBlock, tile: RegisterTile, chunk: int) -> Array:
    weights = tile.split_outputs(pad_axis(block.weights(), 1, tile.lanes))
    packed = np.empty((len(weights), weights[0].size), np.float32)
    for first in range(0, weights.shape[3], chunk):
        part = weights[:, :, :, first : first + chunk].transpose(0, 4, 3, 5, 1, 2)
        packed[:, 9 * tile.panel * first :][:, : part[0].size].reshape(part.shape)[...] = part
    return packed


def cut_work(window: Window, upsampled: bool, least: int) -> tuple[int, int]:
    """A patch's rows and columns in the output. Where rows allow it there are at least `least` patches."""
    across = ceil_div(window.width, _PATCH_COLUMNS << upsampled)
    columns = ceil_div(window.width, across)
    down = ceil_div(window.height, (_PATCH_PIXELS << 2 * upsampled) // columns)
    return min(ceil_div(window.height, down), max(1, window.height * across // least)), columns


def emit(block: ConvBlock, plan: Plan) -> None:
    if len(block.sources) == 2:
        first, block = split(block)
        winograd.emit(first, plan)
    lanes, workers, up = plan.layout.lanes, plan.hardware.compute_units, block.sources[0].upsampled
    source = arguments.conv_source(plan, block, block.sources[0], False, (1, 1, 1))
    out, shape = arguments.conv_target(plan, block), block.sources[0].shape

    tile = choose_tile(plan.hardware.vector_width, lanes, out.shape.channels)
    chunk = min(_CHUNK_BYTES // (3 * 4 * tile.panel), _MAX_CHUNK) // lanes
    parts = out.shape.batch * tile.panels(out.shape.channels)
    rows, columns = cut_work(out.window, up, ceil_div(workers, parts))

    # With the halo, and with rows taken by twos.
    height, width = min((rows >> up) + 5, shape.height), min((columns >> up) + 3, shape.width)
    pairs, blocks = ceil_div(height * width, 2), plan.layout.blocks(shape.channels)
    sizes = (
        (3 * pairs + width + 1) * 6 * 4 * tile.panel,
        (pairs * ceil_div(blocks, chunk) + 1) * 4,
        pairs * ceil_div(blocks, chunk) * ceil_div(chunk * lanes, _ROUND_CHANNELS) * _ROUND_BYTES,
    )
    scratch, places = launch.scratch(plan, [ceil_div(size, 4 * lanes) for size in sizes])

    output = out.arguments(1, None)
    launch.launch_workers(
        plan,
        "scatter",
        block,
        {"VECTORS": tile.vectors},
        parts * ceil_div(out.window.height, rows) * ceil_div(out.window.width, columns),
        (*source.fields, *output.fields, rows, columns, chunk, *places),
        scratch,
        source.pointers[0],
        *output.pointers,
        Constant(
            (block.nodes, "cpu scatter", tile[:2], chunk), lambda: pack_weights(block, tile, chunk * lanes)
        ),
    )
