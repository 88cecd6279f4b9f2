"""A convolution as tiles of weights, 64 rows each. None of it depends on the size of the image."""

import itertools
from collections import defaultdict
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.general.build import Build
from unetcl.backends.opencl.families.nvidia.general.records import PARAMETER_UNITS
from unetcl.backends.opencl.families.nvidia.general.taps import NO_PLANE, Axis, Piece, Slot, pieces
from unetcl.graph import ops
from unetcl.graph.blocks import ConvBlock, Operand
from unetcl.graph.shape import Array, ceil_div

SLOTS = 8  # in a tile
IMAGE_CHANNELS = 4  # at most

Share = Literal["all", "leading bits", "rest"]  # of each weight


class Term(NamedTuple):
    """A piece of taps on one source, at one depth."""

    source: int  # in `Lowering.operands`
    depth_taps: tuple[int, ...]  # whose weights are added up
    front: int  # its offset in slices
    piece: Piece
    chunks: int
    weights: int  # where they start in the tile's
    share: Share


class Group(NamedTuple):
    """Tiles that differ only in their planes and their weights."""

    phase_z: int
    slots: tuple[Slot, ...]
    terms: tuple[Term, ...]
    start: int  # of the first tile's parameters and weights
    size: int  # of each tile's


class Lowering:
    def __init__(self, block: ConvBlock, build: Build) -> None:
        self.block, self.build, conv = block, build, block.conv
        self.transposed = isinstance(conv, ops.ConvTranspose)
        self.operands = list(block.sources)
        if block.shortcut:
            self.operands += block.shortcut.sources
        elif block.residual:
            self.operands.append(Operand(block.residual, block.shape, False, False, block.residual_prologue))
        self.planes = ceil_div(block.shape.channels, 8)
        self.depth = Axis(*block.depth[:4], self.transposed) if block.depth else Axis()
        deepened = any(source.deepened for source in block.sources)
        self.phases_z = self.depth.stride if self.transposed else 1 + deepened

        # Rows of phases fill a tile that a narrow layer or a small group would leave partly empty.
        narrow = ceil_div(block.shape.channels // conv.groups, 8)
        rows = 4 if narrow <= 2 else 2 if narrow <= 4 else 1
        if narrow == 1 and build.half and conv.groups == 1 and block.kernel[0] > 1:
            rows = 8
        upsampled = any(source.upsampled for source in block.sources)
        self.phases = conv.stride if self.transposed else (max(rows, 1 + upsampled), 1)
        if not self.transposed:
            self.tile_planes = SLOTS // rows
        elif self.planes * self.phases[0] * self.phases[1] <= SLOTS:
            self.tile_planes = self.planes
        else:
            self.tile_planes = max(1, SLOTS // self.phases[1])
        self.first_planes = np.arange(0, self.planes, self.tile_planes)
        # To pool, a warp needs both phases of a plane. Its taps then share no weights.
        self.pools_phases = bool(block.pool) and rows == 2 and not self.transposed

    @cached_property
    def source_planes(self) -> tuple[Array, int]:
        """In a grouped convolution: the first plane that each tile reads, and how many the widest reads."""
        outputs, inputs = (
            len(self.block.conv.weights) // self.block.conv.groups,
            self.block.conv.weights.shape[1],
        )
        last = np.minimum(8 * (self.first_planes + self.tile_planes), self.block.shape.channels) - 1
        first = 8 * self.first_planes // outputs * inputs // 8
        return first, int(np.max(((last // outputs + 1) * inputs - 1) // 8 + 1 - first))

    def is_residual(self, source: int) -> bool:
        """One that is added as it is. A shortcut's source is like any other, with taps of its own."""
        return source == len(self.block.sources) and not self.block.shortcut

    def planes_read(self, source: int) -> int:
        """By one tile."""
        if self.is_residual(source):
            return min(self.tile_planes, self.planes)
        if self.block.conv.groups > 1:
            return self.source_planes[1]
        return ceil_div(self.operands[source].shape.channels, 8)

    def shares(self, source: int) -> tuple[Share, ...]:
        """In fp32 an image is multiplied twice: by its weights' leading bits, which bf16 holds exactly, and
        by the rest. Its pixels are so alike that the sums mostly cancel, and every later layer magnifies what
        they lose. This one layer would make most of a deep network's error. So would those that carry
        large values to a clip."""
        image = self.operands[source].shape.channels <= IMAGE_CHANNELS < self.block.shape.channels
        twice = image or (self.block.loses_outliers and not self.is_residual(source))
        return ("leading bits", "rest") if twice and not self.build.half else ("all",)

    def _depth_of(self, source: int) -> Axis:
        return (
            Axis() if self.is_residual(source) else self.depth._replace(halved=self.operands[source].deepened)
        )

    def slices_of(self, source: int) -> tuple[int, int]:
        """Those in a sample, and those from one slice of the grid to the next."""
        if not (depth := self.block.depth):
            return 1, 0
        slices = depth.outputs if self.is_residual(source) else depth.inputs >> self.operands[source].deepened
        return slices, self._depth_of(source).grid_stride(self.phases_z)

    @cached_property
    def groups(self) -> list[Group]:
        every = itertools.product(range(self.phases[0]), range(self.tile_planes), range(self.phases[1]))
        slots = [Slot(plane, y, x) for y, plane, x in every]
        slots = sorted(slots) if self.pools_phases else slots
        groups, start = [], 0
        for phase_z, at in itertools.product(range(self.phases_z), range(0, len(slots), SLOTS)):
            tile = (*slots[at : at + SLOTS], *[Slot(NO_PLANE, 0, 0)] * SLOTS)[:SLOTS]
            terms, size = self._terms(phase_z, tile)
            groups.append(Group(phase_z, tile, terms, start, size))
            start += size * len(self.first_planes)
        return groups

    def _terms(self, phase_z: int, slots: tuple[Slot, ...]) -> tuple[tuple[Term, ...], int]:
        terms, size = [], PARAMETER_UNITS
        for source, operand in enumerate(self.operands):
            rows, columns = Axis(), Axis()
            if not self.is_residual(source):
                block = (source == len(self.block.sources) and self.block.shortcut) or self.block
                axes = zip(block.kernel, block.conv.stride, block.conv.dilation, block.pads[:2], strict=True)
                rows, columns = (Axis(*axis, self.transposed) for axis in axes)
                rows = rows._replace(halved=operand.upsampled)
            fronts: dict[int, tuple[int, ...]] = defaultdict(tuple)
            for tap, front in self._depth_of(source).offsets(phase_z):
                fronts[front] += (tap,)
            planes = self.planes_read(source)
            found = pieces(rows, columns, self.phases, slots, self.build.half and planes == 1, self.build)
            for front, piece, share in itertools.product(fronts, found, self.shares(source)):
                chunks = ceil_div(planes, piece.planes(self.build))
                terms.append(Term(source, fronts[front], front, piece, chunks, size, share))
                size += chunks * len(piece.blocks) * self.build.block_units
        return tuple(terms), size

    @property
    def units(self) -> int:
        return self.groups[-1].start + self.groups[-1].size * len(self.first_planes)

    @property
    def products(self) -> int:
        """Of one multiply and one add, the padding's too."""
        batch, _, height, width = self.block.shape
        points = batch * height * width // (self.phases_z * self.phases[0] * self.phases[1])
        taps = sum(term.chunks * len(term.piece.taps) for group in self.groups for term in group.terms)
        return points * len(self.first_planes) * taps * 64 * 16

    @property
    def key(self) -> tuple[object, ...]:
        """With the graph's fingerprint, all that the packed weights depend on."""
        block = self.block
        sources = [(source.shape.channels, source.upsampled, source.deepened) for source in self.operands]
        return (
            block.nodes,
            bool(block.shortcut),
            self.pools_phases,
            *sources,
            block.pads,
            self.depth,
            self.units,
        )
