"""The ways in which a device can compute a block, the likeliest to be fastest first."""

from collections.abc import Iterator

from unetcl.backends.opencl.families.portable import capacity as limits
from unetcl.backends.opencl.families.portable import cost, packing
from unetcl.backends.opencl.families.portable.packing import SLAB
from unetcl.backends.opencl.families.portable.tilings import TILINGS, Choice, Method
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.graph import ops
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import ceil_div

# (tile, splits), for the methods that have more than one.
_FORMS = {Method.STAGED: [(4, 1), (2, 1)], Method.GENERAL: [(4, splits) for splits in (1, 2, 4, 8, 16)]}


def _methods(block: ConvBlock) -> list[Method]:
    conv, plain_end = block.conv, not (block.pool or block.head)
    if len(block.sources) > 2:
        return []
    if conv.groups > 1:
        depthwise = (
            isinstance(conv, ops.Conv) and conv.groups == block.shape.channels == block.input_shape.channels
        )
        return [Method.DEPTHWISE] if depthwise and plain_end and len(block.sources) == 1 else []
    if not block.is_same_3x3:
        return [Method.GENERAL] if plain_end else []
    if block.head:
        return [Method.FUSED] if block.shape.channels <= SLAB else []
    return [Method.DIRECT, Method.FUSED, Method.STAGED, *[Method.GENERAL] * plain_end]


def _has_room(block: ConvBlock, hardware: Hardware, method: Method, tile: int, splits: int) -> bool:
    """Whether the device can hold the packed weights and the scratch."""
    column = 4 * ceil_div(block.shape.channels, SLAB) * SLAB  # bytes of one input's weights
    if method in (Method.FUSED, Method.STAGED):
        inputs = packing.padded_inputs(block, SLAB) + 8  # the fused kernel reads ahead
        return (tile + 2) ** 2 * inputs * column <= limits.winograd_weight_bytes(hardware)
    return splits == 1 or splits * Layout(8).nbytes(block.shape) <= limits.scratch_bytes(hardware)


def possible(block: ConvBlock, hardware: Hardware) -> Iterator[Choice]:
    for method in _methods(block):
        forms = [form for form in _FORMS.get(method, [(4, 1)]) if _has_room(block, hardware, method, *form)]
        for tiling in TILINGS[method]:
            if tiling.items <= hardware.max_group_size and tiling.local_bytes <= hardware.local_bytes:
                yield from (Choice(method, tiling, *form) for form in forms)


def choices(block: ConvBlock, hardware: Hardware) -> list[Choice]:
    """The possible choices, but for the hopeless."""
    times = {
        choice: cost.cycles(block, choice, hardware.compute_units) for choice in possible(block, hardware)
    }
    ranked = sorted(times, key=times.__getitem__)
    hopeless = 2 * min(times.values(), default=0) + 16 * cost.LAUNCH
    return [choice for choice in ranked if times[choice] < hopeless]
