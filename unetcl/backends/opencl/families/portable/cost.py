"""A rough estimate of a choice's time, good enough to rank the choices for one block.

Times are in cycles of a compute unit with 128 multipliers, and the constants are fitted to an NVIDIA H200.
The same things count on other GPUs: multiplications, padding, traffic, and work for every compute unit.
"""

from math import hypot, prod
from typing import NamedTuple

from unetcl.backends.opencl.families.portable import inputs
from unetcl.backends.opencl.families.portable.groups import (
    GROUP_SHAPES,
    Choice,
    Direct,
    Fused,
    Method,
    Product,
)
from unetcl.backends.opencl.families.portable.inputs import SLAB
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import ceil_div

MULTIPLIERS = 128
LAUNCH = 9000  # cycles that any launch takes
BYTES_PER_CYCLE = 19  # of memory traffic, for each compute unit
CHUNK_WAIT = 460  # cycles for a chunk to arrive, when no other work-group hides them
FUSED_WAIT = 1000  # the same for a block of the fused kernel, for each quad that a work-item sums
# A work-group's start and epilogue take as long as this many more inputs.
OVERHEAD = {Method.GENERAL: 22, Method.DIRECT: 4, Method.FUSED: 22, Method.STAGED: 1}


class _Work(NamedTuple):
    groups: int
    inputs: float  # that a group sums
    products: int  # of a group, for each input
    wait: float  # for each input
    traffic: int  # bytes
    other_launches: int = 0
    other_traffic: int = 0


def cycles(block: ConvBlock, choice: Choice, compute_units: int) -> float:
    if (work := _work(block, choice)) is None:  # depthwise, which has no rival
        return 0
    summed, rate = work.inputs + OVERHEAD[choice.method], BYTES_PER_CYCLE * compute_units
    group = summed * work.products / MULTIPLIERS / GROUP_SHAPES[choice.method][choice.group]
    alone = summed * (work.wait + work.products / choice.group.items)  # a group with a unit to itself
    main = hypot(ceil_div(work.groups, compute_units) * group, alone, work.traffic / rate)
    return main + (1 + work.other_launches) * LAUNCH + work.other_traffic / rate


def _work(block: ConvBlock, choice: Choice) -> _Work | None:
    batch, outputs, height, width = block.shape
    tensors = 4 * (prod(block.shape) + sum(prod(source.shape) for source in block.sources))
    taps = inputs.depth_of(block).taps
    weights = 4 * taps * block.conv.weights.size

    def cells(rows: int, columns: int) -> int:
        return batch * ceil_div(height, rows) * ceil_div(width, columns)

    def live_inputs(multiple: int, tile: int) -> float:
        channels, upsampled = inputs.summed(block, multiple)
        return channels - (1 - ((tile + 1) / (tile + 2)) ** 2) * upsampled

    match choice.group:
        case Direct(rows, columns, _):
            groups = cells(rows, columns) * ceil_div(outputs, SLAB)
            products = 9 * rows * columns * SLAB
            return _Work(groups, inputs.summed(block, 1)[0], products, CHUNK_WAIT / 4, tensors + weights)
        case Fused(columns, quads):
            groups, wait = cells(16, 16) * ceil_div(outputs, columns), FUSED_WAIT * quads / 8
            return _Work(groups, live_inputs(8, 4), 16 * 36 * columns, wait, tensors + 4 * weights)
        case Product(rows, columns) as group if choice.method == Method.STAGED:
            tiles, points = cells(choice.tile, choice.tile), (choice.tile + 2) ** 2
            groups = points * ceil_div(tiles, rows) * ceil_div(outputs, columns)
            summed, wait = live_inputs(SLAB, choice.tile), CHUNK_WAIT / (4 * group.chunk_quads)
            scratch = int(4 * points * tiles * (summed + ceil_div(outputs, SLAB) * SLAB))
            traffic = scratch + int(4 * points * summed * outputs)
            return _Work(groups, summed, rows * columns, wait, traffic, 2, scratch + tensors)
        case Product(rows, columns) as group:
            passes, chunk = inputs.passes(block, choice.joined), 4 * group.chunk_quads
            parts, channels = choice.splits * len(passes), sum(inputs.widths(block, 4))
            groups = parts * prod(inputs.product_groups(block, group, choice.joined))
            summed = sum(ceil_div(len(each) * channels, chunk) * chunk for each in passes) / parts
            partial = 4 * choice.splits * prod(block.shape) if choice.splits > 1 else 0
            traffic = tensors + weights + partial
            return _Work(
                groups, summed, rows * columns, CHUNK_WAIT / chunk, traffic, int(partial > 0), partial
            )
    return None
