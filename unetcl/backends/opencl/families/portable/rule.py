"""The ways in which a device can compute a block, the likeliest to be fastest first."""

from collections.abc import Iterator
from itertools import product
from math import prod

from unetcl.backends.opencl.families.portable import capacity, cost, inputs
from unetcl.backends.opencl.families.portable.groups import (
    GROUP_SHAPES,
    Choice,
    Fused,
    Method,
    Narrow,
    Product,
)
from unetcl.backends.opencl.families.portable.inputs import SLAB
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.terms import curve_of
from unetcl.graph import ops
from unetcl.graph.blocks import ConvBlock, Prologue
from unetcl.graph.shape import ceil_div

_SPLITS = 1, 2, 4, 8, 16, 32
_MOST_DEPTHWISE_ROWS = 64  # of the input that a work-item meets, in unrolled loops


def _is_cheap(prologue: Prologue | None) -> bool:
    """Kernels load each value many times, so a curved activation is better done in a pass of its own."""
    return not prologue or not (curve_of(prologue.activation) or (prologue.scaling and prologue.affine))


def _methods(block: ConvBlock) -> list[Method]:
    conv, grouped = block.conv, block.conv.groups > 1
    prologues = block.residual_prologue, *(source.prologue for source in block.sources)
    if len(block.sources) > (1 if grouped else capacity.MOST_OPERANDS) or not all(map(_is_cheap, prologues)):
        return []
    slides = isinstance(conv, ops.Conv) and 8 * conv.stride[0] + conv.span[0] <= _MOST_DEPTHWISE_ROWS
    if grouped and slides and conv.groups == block.shape.channels == block.input_shape.channels:
        return [] if block.pool or block.head else [Method.DEPTHWISE]
    same_3x3 = slides and (block.kernel, conv.stride, conv.dilation) == ((3, 3), (1, 1), (1, 1))
    methods = [Method.FUSED, *[Method.DIRECT, Method.STAGED] * (not grouped)]
    methods *= same_3x3 and block.pads == (1, 1, 1, 1)
    if block.head:  # One that fills whole blocks is likely an inner layer, whose output should not be planar.
        return methods[:1] if block.head.shape.channels % 8 else []
    narrow = not grouped and block.shape.channels <= SLAB
    return methods if block.pool else [*methods, Method.GENERAL, *[Method.NARROW] * narrow]


def _forms(block: ConvBlock, method: Method, hardware: Hardware) -> list[tuple[int, ...]]:
    """(tile, splits, joined), where the device has room for the packed weights and the scratch."""
    if method == Method.GENERAL:
        most = capacity.scratch_bytes(hardware) // Layout(8).nbytes(block.shape)
        joins = (0, 1) if prod(inputs.phases(block)) > 1 and block.conv.groups == 1 else (0,)
        return list(product([4], [splits for splits in _SPLITS if splits <= max(most, 1)], joins))
    if method not in (Method.FUSED, Method.STAGED):
        return [(4, 1, 0)]
    channels = inputs.summed(block, SLAB)[0] + 8  # the fused kernel reads ahead
    point_bytes = 4 * channels * ceil_div(block.shape.channels, SLAB) * SLAB
    tiles = (4, 2) if method == Method.STAGED else (4,)
    return [
        (n, 1, 0) for n in tiles if (n + 2) ** 2 * point_bytes <= capacity.winograd_weight_bytes(hardware)
    ]


def possible(block: ConvBlock, hardware: Hardware) -> Iterator[Choice]:
    for method in _methods(block):
        forms = _forms(block, method, hardware)
        for group in GROUP_SHAPES[method]:
            if group.items > hardware.max_group_size or group.local_bytes > hardware.local_bytes:
                continue
            if isinstance(group, Narrow) and group.item_quads == 1 and block.shape.channels > 4:
                continue
            if isinstance(group, Fused) and block.head and block.shape.channels > group.group_outputs:
                continue
            if isinstance(group, Product) and block.conv.groups > 1 and group.group_outputs > SLAB:
                continue
            yield from (Choice(method, group, *form) for form in forms)


def choices(block: ConvBlock, hardware: Hardware) -> list[Choice]:
    """The possible choices, but for the hopeless."""
    works = {choice: cost.work_of(block, choice) for choice in possible(block, hardware)}
    times = {
        choice: work.cycles(hardware.compute_units, GROUP_SHAPES[choice.method][choice.group], cost.RATES)
        for choice, work in works.items()
    }

    def splits_needlessly(choice: Choice) -> bool:
        """Split-K partials cost memory and a launch, which only a device that would stand idle repays."""
        return choice.splits > 1 and works[choice].groups >= choice.splits * 2 * hardware.compute_units

    ranked = sorted(times, key=lambda choice: (splits_needlessly(choice), times[choice]))
    hopeless = 2 * min(times.values(), default=0) + 16 * cost.RATES.launch
    return [choice for choice in ranked if times[choice] < hopeless]
