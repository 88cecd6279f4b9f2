"""Where a launch's tensors lie, and in which order their pixels do. See staging.cl."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from unetcl.backends.opencl.families.nvidia.only3x3.layer import Conv, Order
from unetcl.backends.opencl.families.nvidia.only3x3.tiling import period, tall_rows
from unetcl.backends.opencl.planning.plan import Memory
from unetcl.graph.shape import ceil_div

# In strips, a plane may take so many times its pixels, and so many more.
STRIPS_GROWTH, STRIPS_SPARE = 1.6, 4096


class Storage(NamedTuple):
    addresses: dict[Memory | None, int]  # a kernel argument's number << 56, plus an offset
    strips: dict[Memory | None, Order]  # of the tensors that are not in plain rows
    arena: int  # bytes


def _strips(conv: Conv, scale: int) -> Order:
    """Tiles are stored whole, so a strip has room for one above the batch and one below."""
    block, tile = conv.block, conv.tile
    strip = (tall_rows(block) + 2 * tile.height) * tile.width // scale**2
    return Order(period(block) // scale, tile.width // scale, strip, strip * tile.grid(block)[1])


def _suits_strips(conv: Conv, units: int) -> bool:
    """Staging delays a tile, so it pays only where a work-group has another to go on with."""
    tile, plain = conv.tile, Order.plain(conv.block.shape)
    fills_staging = conv.build.has_staging and tile.patches * tile.outputs == 128 and tile.splits == 1
    most = min(STRIPS_GROWTH * plain.pixels + STRIPS_SPARE, 1 << 31)
    several = math.prod(tile.grid(conv.block)) > units
    return fills_staging and several and conv.only_relu and _strips(conv, 1).pixels < most


def allocate(convs: Sequence[Conv], visible: Sequence[Memory], units: int) -> Storage:
    """Layers of one launch overlap in time, so its hidden tensors share no memory."""
    addresses: dict[Memory | None, int] = {None: 0} | {memory: n << 56 for n, memory in enumerate(visible, 2)}
    plain = {*visible, *(conv.residual.memory for conv in convs if conv.residual)}
    strips: dict[Memory | None, Order] = {}
    arena = 0
    for conv in convs:
        in_strips = plain.isdisjoint(conv.writes) and _suits_strips(conv, units)
        for scale, memory in enumerate(conv.writes, 1):
            if not memory or memory in addresses:
                continue
            above, nbytes = 0, memory.nbytes
            if in_strips:
                strips[memory] = order = _strips(conv, scale)
                above = 16 * order.pitch * conv.tile.height // scale
                nbytes = 16 * order.pixels * ceil_div(conv.block.shape.channels, 8)
            addresses[memory] = 1 << 56 | arena + above
            arena += ceil_div(nbytes, 1024) * 1024
    return Storage(addresses, strips, arena)
