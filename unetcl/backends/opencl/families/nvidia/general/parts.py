"""Concatenations that are wanted in memory.

A tensor's planes follow each other, so a layer can write its output straight into a concatenation of it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from unetcl.backends.opencl.families.nvidia.general.maps import Map
from unetcl.backends.opencl.families.nvidia.general.work import Jobs, Space, Work
from unetcl.backends.opencl.planning.plan import Memory, Tensor
from unetcl.graph.blocks import MapBlock, Operand


def are_whole_planes(parts: Sequence[Operand]) -> bool:
    """The last may end within one."""
    return not any(part.shape.channels % 8 for part in parts[:-1])


class Part(NamedTuple):
    """One input of a concatenation. It is copied only if it has to lie elsewhere too."""

    copy: Map  # whose output stands for this part of the whole
    whole: Memory
    offset: int  # in bytes

    @property
    def source(self) -> Memory:
        return self.copy.sources[0].memory

    @property
    def memories(self) -> tuple[list[Memory], list[Memory]]:
        """A launch that starts within a concatenation takes it over from the one before."""
        return [self.source, self.whole] if self.offset else [self.source], [self.whole]

    def describe(self, space: Space) -> Jobs:
        return self.copy.describe(space)


def parts_of(block: MapBlock, sources: Sequence[Tensor], whole: Tensor) -> Iterator[Part]:
    offset = 0
    for operand, source in zip(block.sources, sources, strict=True):
        copy = replace(block, op=None, sources=(operand,), shape=operand.shape)
        place = Tensor.new(operand.shape, whole.layout)
        yield Part(Map(copy, [source], {}, place), whole.memory, offset)
        offset += place.memory.nbytes


def place_parts(layers: Sequence[Work], space: Space) -> list[Work]:
    """The layers, less the parts that need no copy.

    The last concatenation chooses first, since in a DenseNet each earlier one is the start of it.
    """
    wholes: dict[Memory, list[Part]] = {}
    for layer in layers:
        if isinstance(layer, Part):
            wholes.setdefault(layer.whole, []).append(layer)
    addresses, in_place = space.addresses, set[int]()
    for whole, parts in reversed(wholes.items()):
        start = addresses.get(parts[0].source)
        if start is not None and all(addresses.get(part.source) == start + part.offset for part in parts):
            addresses.setdefault(whole, start)  # its parts lie in order already
        for part in parts:
            address = space.address(whole) + part.offset
            if addresses.setdefault(part.source, address) == address:
                piece = part.source
                in_place.add(id(part))
                space.paths.add("concatenation in place")
            else:
                piece = part.copy.output.memory
                addresses[piece] = address
            space.pieces.setdefault(whole, []).append(piece)
    return [layer for layer in layers if id(layer) not in in_place]
