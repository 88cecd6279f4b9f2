"""How a 3×3 convolution is cut into tiles and jobs, and a rough model of what each way costs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from unetcl.graph.blocks import ConvBlock, Operand
from unetcl.graph.shape import ceil_div

# (patches of 8×8 pixels for each of two consumers, outputs): the cases in consumers.cl.
TILE_SHAPES = ((1, 32), (2, 32), (4, 32), (1, 64), (2, 64))
MAX_HALO = 5 * 128  # pixels
PARAMETER_BYTES = 2048


class Build(NamedTuple):
    """What the kernel was compiled for."""

    wgmma: bool
    half: bool

    @property
    def chunk(self) -> int:
        return 16 if self.half else 8

    @property
    def has_staging(self) -> bool:
        """Whether the epilogue has a staging buffer. See staging.cl."""
        return self.wgmma and self.half

    @property
    def ring_bytes(self) -> int:
        """With 27 KB of tables and any staging buffer, all local memory of Hopper or the smallest Ampere."""
        return (71 if not self.wgmma else 159 if self.has_staging else 199) * 1024

    def chunks(self, source: Operand) -> int:
        return ceil_div(source.shape.channels, self.chunk)

    def can_pair(self, block: ConvBlock) -> bool:
        """Whether one product can make two rows. See operands.cl."""
        return self.wgmma and self.half and is_narrow(block)

    def group_bytes(self, source: Operand, paired: bool) -> int:
        """One chunk's weights for 8 columns, both consumers' if they differ."""
        sets = 1 + (source.upsampled and not paired)
        return sets * tap_rows(source, paired) * 3 * (256 if self.half else 512)

    def weight_bytes(self, source: Operand, outputs: int, paired: bool) -> int:
        """Of one chunk."""
        return self.group_bytes(source, paired) * (1 + paired) * outputs // 8


class TileShape(NamedTuple):
    patches: int
    across: int  # patches side by side
    outputs: int
    splits: int = 1  # jobs that share a tile's input channels

    @property
    def width(self) -> int:
        return 8 * self.across

    @property
    def height(self) -> int:
        return 16 * self.patches // self.across

    def halo_pixels(self, source: Operand) -> int:
        return ((self.height >> source.upsampled) + 2) * (self.width + 2)

    def halo_bytes(self, source: Operand, build: Build) -> int:
        return ceil_div(self.halo_pixels(source) * (32 if build.half else 64), 128) * 128

    def paired(self, build: Build) -> bool:
        return build.wgmma and build.half and self.patches == 4

    def weight_bytes(self, source: Operand, build: Build) -> int:
        return build.weight_bytes(source, self.outputs, self.paired(build))

    def stage_bytes(self, source: Operand, build: Build) -> int:
        return self.halo_bytes(source, build) + self.weight_bytes(source, build)

    def grid(self, block: ConvBlock) -> tuple[int, int, int]:
        """Tiles down, across, and through the outputs."""
        return (
            ceil_div(tall_rows(block), self.height),
            ceil_div(block.shape.width, self.width),
            padded_outputs(block) // self.outputs,
        )


def interleaved(block: ConvBlock) -> bool:
    return any(source.upsampled for source in block.sources)


def is_narrow(block: ConvBlock) -> bool:
    """Whether its tiles can have only 32 outputs."""
    return padded_outputs(block) % 64 > 0


def is_thin(source: Operand) -> bool:
    """With paired rows, such a source's second plane is its first, a row further down."""
    return source.shape.channels <= 8 and not source.upsampled


def tap_rows(source: Operand, paired: bool) -> int:
    return 2 if source.upsampled or (paired and is_thin(source)) else 3 + paired


def period(block: ConvBlock) -> int:
    """Rows from one image to the next in the tall image.

    Pooling and upsampling need an even number, and paired rows reach two rows beyond an image.
    """
    return block.shape.height + (2 if block.pool or interleaved(block) or is_narrow(block) else 1)


def tall_rows(block: ConvBlock) -> int:
    return (block.shape.batch - 1) * period(block) + block.shape.height


def padded_outputs(block: ConvBlock) -> int:
    return ceil_div(block.shape.channels, 32) * 32


def parameter_rows(block: ConvBlock) -> int:
    return 1 + 2 * bool(block.after) + (block.head.shape.channels + 1 if block.head else 0)


def tile_shapes(block: ConvBlock, build: Build) -> Iterator[TileShape]:
    for patches, outputs in TILE_SHAPES:
        if padded_outputs(block) % outputs:
            continue
        if 4 * outputs * parameter_rows(block) > PARAMETER_BYTES:
            continue
        if block.head and outputs != padded_outputs(block):
            continue
        for across in 4, 2, 1:
            tile = TileShape(patches, across, outputs)
            if tile.paired(build) and not (across == 2 and build.can_pair(block)):
                continue
            if across <= patches and all(
                tile.halo_pixels(source) <= MAX_HALO
                and (3 if build.wgmma else 2) * tile.stage_bytes(source, build) <= build.ring_bytes
                for source in block.sources
            ):
                yield tile


def ranked_shapes(block: ConvBlock, build: Build, units: int) -> list[TileShape]:
    """The shapes worth trying on a GPU of this many multiprocessors, the cheapest by the model first."""
    chunks, found = sum(map(build.chunks, block.sources)), []
    for shape in tile_shapes(block, build):
        found.append(shape)
        if shape.patches < 4:  # CAN_SPLIT in the kernel
            most = min(chunks // 2, 1.5 * units / math.prod(shape.grid(block)))
            found += [shape._replace(splits=splits) for splits in (2, 3, 4, 6, 8, 12, 16) if splits <= most]
    return sorted(found, key=lambda tile: cycles(block, tile, build, units))


def tile_cycles(block: ConvBlock, tile: TileShape, build: Build) -> float:
    """A stage takes the longest of its products, its traffic in local memory, and its loads.

    The numbers here and in `cycles` are fitted to timings of ZF_UNET_224 on Hopper.
    """
    cycles, passes = 0.0, 1 if build.half and build.wgmma else 2
    paired = tile.paired(build)
    columns = (1 + paired) * tile.outputs
    for source in block.sources:
        products = 2 * tile.patches * tile.outputs // columns * 3 * tap_rows(source, paired) * passes
        local = products * (16 + columns / 4) + tile.stage_bytes(source, build) / 320
        loaded = 32 * tile.halo_pixels(source) + tile.weight_bytes(source, build)
        cycles += build.chunks(source) * (max(products * columns / 2, local, loaded / 43) + 20)
    return cycles / tile.splits + 1600 + tile.patches * tile.outputs


def cycles(block: ConvBlock, tile: TileShape, build: Build, units: int) -> float:
    job, waves = tile_cycles(block, tile, build), math.prod(tile.grid(block)) * tile.splits / units
    if tile.splits > 1:
        job += 1800 + 10 * tile.patches * tile.outputs * tile.splits
    return job * (
        0.8 * max(1, waves) + 0.2 * math.ceil(waves) + 0.14
    )  # the next layer fills most of a last wave
