"""Which ways can compute a block on a device, ranked by an estimate of their time."""

from collections.abc import Iterator

from unetcl.backends.opencl.hardware import Hardware
from unetcl.backends.opencl.portable import limits, packing
from unetcl.backends.opencl.portable.packing import SLAB
from unetcl.backends.opencl.portable.tilings import TILINGS, Choice, Method
from unetcl.graph import ops
from unetcl.graph.fusion import ConvBlock
from unetcl.graph.shape import ceil_div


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


def possible(block: ConvBlock, hardware: Hardware) -> Iterator[Choice]:
    for method in _methods(block):
        for tiling in TILINGS[method]:
            if tiling.items > hardware.max_group_size or tiling.local_bytes > hardware.local_bytes:
                continue
            if block.head and tiling.group_outputs != SLAB:
                continue
            if method == Method.STAGED:
                yield from (Choice(method, tiling, tile) for tile in (4, 2))
            elif method == Method.GENERAL:
                yield from (Choice(method, tiling, splits=n) for n in (1, 2, 4, 8, 16))
            else:
                yield Choice(method, tiling)


def choices(block: ConvBlock, hardware: Hardware) -> list[Choice]:
    return sorted(possible(block, hardware), key=lambda choice: choice.method != Method.FUSED)
