"""A rough estimate of a choice's time, good enough to rank the choices for one block.

Times are in cycles of a compute unit with 128 multipliers. The same things count on every GPU:
multiplications, padding, traffic, and work for every compute unit. The constants here and in groups.py are
fitted to the zoo on an NVIDIA H200, by scripts/benchmarks/portable_costs.py.
"""

from math import prod
from typing import NamedTuple

from unetcl.backends.opencl.families.portable import inputs
from unetcl.backends.opencl.families.portable.groups import (
    Choice,
    Depthwise,
    Direct,
    Fused,
    Method,
    Narrow,
    Product,
    Speed,
)
from unetcl.backends.opencl.families.portable.inputs import SLAB
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import ceil_div

MULTIPLIERS = 128


class Rates(NamedTuple):
    launch: float  # cycles that any launch takes
    traffic: float  # bytes that a compute unit moves in a cycle while it multiplies
    copying: float  # and in a launch that does little else


RATES = Rates(11718, 15, 15)


class Work(NamedTuple):
    groups: int
    inputs: float  # that a group sums
    products: int  # of a group, for each input
    traffic: float  # bytes
    other_launches: int = 0
    other_traffic: float = 0
    unevenness: float = 1  # how many times the mean of `inputs` the longest sum has

    def cycles(self, compute_units: int, speed: Speed, rates: Rates) -> float:
        summed = self.inputs + speed.overhead
        busy = ceil_div(self.groups, compute_units) * summed * self.products / MULTIPLIERS / speed.pace
        moving = self.traffic / compute_units / rates.traffic
        waiting = (self.inputs * self.unevenness + speed.overhead) * speed.wait
        main = (busy**3 + waiting**3 + moving**3) ** (1 / 3)  # they partly hide each other
        others = self.other_launches * rates.launch + self.other_traffic / compute_units / rates.copying
        return rates.launch + main + others


def work_of(block: ConvBlock, choice: Choice) -> Work:
    (batch, outputs, height, width), depth = block.shape, inputs.depth_of(block)
    tensors = 4 * (prod(block.shape) + sum(prod(source.shape) for source in block.sources))
    weights = 4 * depth.taps * block.conv.weights.size

    def cells(rows: int, columns: int) -> int:
        return batch * ceil_div(height, rows) * ceil_div(width, columns)

    def live_inputs(multiple: int, tile: int) -> float:
        channels, upsampled = inputs.summed(block, multiple)
        return channels - (1 - ((tile + 1) / (tile + 2)) ** 2) * upsampled

    def pass_inputs(chunk: int) -> tuple[float, float]:
        """Their mean, and its unevenness."""
        passes, channels = inputs.passes(block, choice.joined), sum(inputs.widths(block, 4))
        counts = [max(ceil_div(len(each) * channels, chunk), 1) * chunk for each in passes]
        return sum(counts) / len(counts), max(counts) * len(counts) / sum(counts)

    match choice.group:
        case Depthwise(rows, items):
            groups = ceil_div(2 * cells(rows, 1), items) * ceil_div(outputs, 8)
            return Work(groups, depth.taps * prod(block.kernel), 4 * rows * items, tensors)
        case Direct(rows, columns):
            groups = cells(rows, columns) * ceil_div(outputs, SLAB)
            return Work(groups, inputs.summed(block, 1)[0], 9 * rows * columns * SLAB, tensors + weights)
        case Fused(columns):
            groups = cells(16, 16) * ceil_div(outputs, columns)
            return Work(groups, live_inputs(8, 4), 16 * 36 * columns, tensors + 4 * weights)
        case Narrow(_, quads) as group:
            groups, (summed, uneven) = prod(inputs.narrow_groups(block, group)), pass_inputs(4)
            # Each tap loads its pixels again, from a cache that is only about twice as fast as memory.
            traffic = tensors + weights + groups * group.group_rows * 4 * summed / 2
            return Work(groups, summed, 4 * quads * group.group_rows, traffic, unevenness=uneven)
        case Product(rows, columns) if choice.method == Method.STAGED:
            tiles, points = cells(choice.tile, choice.tile), (choice.tile + 2) ** 2
            groups = points * ceil_div(tiles, rows) * ceil_div(outputs, columns)
            summed = live_inputs(SLAB, choice.tile)
            scratch = 4 * points * tiles * (summed + ceil_div(outputs, SLAB) * SLAB)
            traffic = scratch + 4 * points * summed * outputs
            return Work(groups, summed, rows * columns, traffic, 2, scratch + tensors)
        case Product(rows, columns) as group:
            groups = choice.splits * prod(inputs.product_groups(block, group, choice.joined))
            (summed, uneven), is_split = pass_inputs(4 * group.chunk_quads), choice.splits > 1
            split_sums = 4 * choice.splits * prod(block.shape) * is_split
            traffic = tensors + weights + split_sums
            return Work(groups, summed / choice.splits, rows * columns, traffic, is_split, split_sums, uneven)
