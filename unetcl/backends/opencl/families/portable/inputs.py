"""What each output of a block sums, in order: its operands, their channels and the kernel's taps."""

from functools import cache
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

from unetcl.backends.opencl.families.portable.groups import Narrow, Product
from unetcl.graph import ops
from unetcl.graph.blocks import ConvBlock, Depth, Operand
from unetcl.graph.shape import Size, ceil_div

SLAB = 32  # outputs whose weights lie together
FLAT = Depth(1, 1, 1, 0, 1, 1)  # of an image
# A pass of the general kernel. For each offset that it reads: (which of its phases, by which tap) pairs.
Pass = dict[Size, list[ops.Pair]]


def depth_of(block: ConvBlock) -> Depth:
    return block.depth or FLAT


def ordered_operands(block: ConvBlock) -> list[tuple[Operand, slice]]:
    """The sources as kernels read them, the upsampled first, each with its inputs of the weights."""
    stops = accumulate(source.shape.channels for source in block.sources)
    parts = [(s, slice(stop - s.shape.channels, stop)) for s, stop in zip(block.sources, stops, strict=True)]
    return sorted(parts, key=lambda part: not part[0].upsampled)


class Grouping(NamedTuple):
    """A slab of a grouped convolution reads the blocks of every group that it touches, with zero weights
    where an input belongs to another group."""

    inputs: int  # of a group
    outputs: int
    blocks: int  # that a slab reads; 0 if the convolution is dense

    @classmethod
    def of(cls, block: ConvBlock) -> "Grouping":
        (channels, inputs, *_), groups = block.conv.weights.shape, block.conv.groups
        outputs = channels // groups
        spans = (
            ceil_div(ceil_div(min(first + SLAB, channels), outputs) * inputs, 8)
            - first // outputs * inputs // 8
            for first in range(0, channels, SLAB)
        )
        return cls(inputs, outputs, max(spans) if groups > 1 else 0)

    def first_block(self, output: int, channels: int) -> int:
        """Of an input with so many channels, for this output's slab."""
        return min(
            output // SLAB * SLAB // self.outputs * self.inputs // 8, ceil_div(channels, 8) - self.blocks
        )


def widths(block: ConvBlock, multiple: int) -> list[int]:
    """The channels that a slab reads of each operand, in order, padded to a multiple."""
    counts = [source.shape.channels for source, _ in ordered_operands(block)]
    if block.conv.groups > 1:
        counts = [8 * Grouping.of(block).blocks]
    return [ceil_div(count, multiple) * multiple for count in counts]


def summed(block: ConvBlock, multiple: int) -> ops.Pair:
    """Those channels over all operands and depth taps, and how many of them are upsampled."""
    counts, taps = widths(block, multiple), depth_of(block).taps
    return taps * sum(counts), taps * sum(counts[: sum(source.upsampled for source in block.sources)])


def phases(block: ConvBlock) -> Size:
    """On each of three axes: a transposed convolution is an ordinary one for each position in its stride."""
    transposed = isinstance(block.conv, ops.ConvTranspose)
    return (depth_of(block).stride, *block.conv.stride) if transposed else (1, 1, 1)


def phase_grid(block: ConvBlock) -> Size:
    """The slices, rows and columns of one phase's outputs in a sample."""
    return tuple(map(ceil_div, (depth_of(block).outputs, *block.shape.size), phases(block)))


def passes(block: ConvBlock, joined: int) -> list[Pass]:
    """One for each phase, or one for all."""
    depth, conv = depth_of(block), block.conv
    crop = (depth.pad, *conv.crop[:2]) if isinstance(conv, ops.ConvTranspose) else None
    return _passes((depth.taps, *block.kernel), (depth.dilation, *conv.dilation), phases(block), crop, joined)


@cache
def _passes(kernel: Size, dilation: Size, strides: Size, crop: Size | None, joined: int) -> list[Pass]:
    taps = list(
        product(*(range(0, size * apart, apart) for size, apart in zip(kernel, dilation, strict=True)))
    )
    if crop is None:
        return [{offset: [(0, number)] for number, offset in enumerate(taps)}]
    found: list[Pass] = []
    for index, phase in enumerate(product(*map(range, strides))):
        if not (joined and found):
            found.append({})
        for number, tap in enumerate(taps):
            axes = zip(phase, crop, tap, strides, strict=True)
            offset, rests = zip(*(divmod(at + cut - by, stride) for at, cut, by, stride in axes), strict=True)
            if not any(rests):
                found[-1].setdefault(offset, []).append((index if joined else 0, number))
    return found


def is_scaled(block: ConvBlock) -> bool:
    """The SCALED macro."""
    return bool(block.scaling or block.residual_prologue or any(each.prologue for each in block.sources))


def product_groups(block: ConvBlock, group: Product, joined: int) -> Size:
    """The general kernel's work-groups for each split: along its rows, its passes and its outputs."""
    samples, rows = block.shape.batch // depth_of(block).outputs, prod(phase_grid(block))
    runs = samples if is_scaled(block) else 1
    outputs = ceil_div(block.shape.channels, 8) * 8 * (prod(phases(block)) if joined else 1)
    down = runs * ceil_div(samples // runs * rows, group.group_rows)
    return down, len(passes(block, joined)), ceil_div(outputs, group.group_outputs)


def narrow_groups(block: ConvBlock, group: Narrow) -> Size:
    """The narrow kernel's work-groups: for samples, for the rows and passes of each, and for outputs."""
    parts = ceil_div(prod(phase_grid(block)), group.group_rows) * prod(phases(block))
    return block.shape.batch // depth_of(block).outputs, parts, ceil_div(block.shape.channels, 8)
