"""How a 3×3 convolution is cut into tiles and jobs, and a rough model of what each way costs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from unetcl.graph.fusion import ConvBlock, Source
from unetcl.graph.shape import ceil_div

# (patches of 8×8 pixels for each of two teams, outputs): the cases in teams.cl, but for the last,
# which pairs rows.
TILE_SHAPES = ((1, 32), (2, 32), (4, 32), (1, 64), (2, 64), (2, 128))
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
    def max_sums(self) -> int:
        return 128 if self.wgmma and self.half else 64

    @property
    def ring_bytes(self) -> int:
        """With 25 KB of tables, all of Hopper's local memory, or of the smallest Ampere's."""
        return (202 if self.wgmma else 74) * 1024

    def chunks(self, source: Source) -> int:
        return ceil_div(source.shape.channels, self.chunk)

    def pairs_rows(self, block: ConvBlock) -> bool:
        """Whether one product makes two rows. See operands.cl."""
        narrow = padded_outputs(block) == 32 and not block.head
        return self.wgmma and self.half and interleaved(block) and narrow

    def columns(self, block: ConvBlock, outputs: int) -> int:
        return outputs * (1 + self.pairs_rows(block))

    def tap_rows(self, block: ConvBlock, source: Source) -> int:
        return 2 if source.upsampled else 3 + self.pairs_rows(block)

    def group_bytes(self, block: ConvBlock, source: Source) -> int:
        """One chunk's weights for 8 columns, both teams' if they differ."""
        sets = 1 + (source.upsampled and not self.pairs_rows(block))
        return sets * self.tap_rows(block, source) * 3 * (256 if self.half else 512)

    def weight_bytes(self, block: ConvBlock, source: Source, outputs: int) -> int:
        """Of one chunk."""
        return self.group_bytes(block, source) * self.columns(block, outputs) // 8


class Tiling(NamedTuple):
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

    def halo_pixels(self, source: Source) -> int:
        return ((self.height >> source.upsampled) + 2) * (self.width + 2)

    def halo_bytes(self, source: Source, build: Build) -> int:
        return ceil_div(self.halo_pixels(source) * (32 if build.half else 64), 128) * 128

    def stage_bytes(self, block: ConvBlock, source: Source, build: Build) -> int:
        return self.halo_bytes(source, build) + build.weight_bytes(block, source, self.outputs)

    def grid(self, block: ConvBlock) -> tuple[int, int, int]:
        """Tiles down, across, and through the outputs."""
        return (
            ceil_div(tall_rows(block), self.height),
            ceil_div(block.shape.width, self.width),
            padded_outputs(block) // self.outputs,
        )


def interleaved(block: ConvBlock) -> bool:
    return any(source.upsampled for source in block.sources)


def period(block: ConvBlock) -> int:
    """Rows from one image to the next in the tall image. Pooling and upsampling need an even number."""
    return block.shape.height + (2 if block.pool or interleaved(block) else 1)


def tall_rows(block: ConvBlock) -> int:
    return (block.shape.batch - 1) * period(block) + block.shape.height


def padded_outputs(block: ConvBlock) -> int:
    return ceil_div(block.shape.channels, 32) * 32


def parameter_rows(block: ConvBlock) -> int:
    return 1 + 2 * bool(block.after) + (block.head.shape.channels + 1 if block.head else 0)


def tile_shapes(block: ConvBlock, build: Build) -> Iterator[Tiling]:
    if build.pairs_rows(block):
        yield Tiling(4, 2, 32)
        return
    for patches, outputs in TILE_SHAPES:
        if patches * outputs // 2 > build.max_sums or padded_outputs(block) % outputs:
            continue
        if 4 * outputs * parameter_rows(block) > PARAMETER_BYTES:
            continue
        if block.head and not outputs == padded_outputs(block) <= 64:
            continue
        for across in 4, 2, 1:
            tiling = Tiling(patches, across, outputs)
            if across <= patches and all(
                tiling.halo_pixels(source) <= MAX_HALO
                and (3 if build.wgmma else 2) * tiling.stage_bytes(block, source, build) <= build.ring_bytes
                for source in block.sources
            ):
                yield tiling


def tilings(block: ConvBlock, build: Build, units: int) -> list[Tiling]:
    """The tilings worth trying on a GPU of this many multiprocessors, the cheapest by the model first."""
    chunks, found = sum(map(build.chunks, block.sources)), []
    for shape in tile_shapes(block, build):
        found.append(shape)
        if shape.patches < 4 and shape.outputs < 128:  # CAN_SPLIT in the kernel
            most = min(chunks // 2, 1.5 * units / math.prod(shape.grid(block)))
            found += [shape._replace(splits=splits) for splits in (2, 3, 4, 6, 8, 12, 16) if splits <= most]
    return sorted(found, key=lambda tiling: cycles(block, tiling, build, units))


def tile_cycles(block: ConvBlock, tiling: Tiling, build: Build) -> float:
    """A stage takes the longest of its products, its traffic in local memory, and its loads.

    The numbers here and in `cycles` are fitted to timings of ZF_UNET_224 on Hopper.
    """
    cycles, passes = 0.0, 1 if build.half and build.wgmma else 2
    columns = build.columns(block, tiling.outputs)
    for source in block.sources:
        products = 2 * tiling.patches * tiling.outputs // columns * 3 * build.tap_rows(block, source) * passes
        local = products * (16 + columns / 4) + tiling.stage_bytes(block, source, build) / 320
        loaded = 32 * tiling.halo_pixels(source) + build.weight_bytes(block, source, tiling.outputs)
        cycles += build.chunks(source) * (max(products * columns / 2, local, loaded / 43) + 20)
    return cycles / tiling.splits + 1600 + tiling.patches * tiling.outputs


def cycles(block: ConvBlock, tiling: Tiling, build: Build, units: int) -> float:
    job, waves = tile_cycles(block, tiling, build), math.prod(tiling.grid(block)) * tiling.splits / units
    if tiling.splits > 1:
        job += 1800 + 10 * tiling.patches * tiling.outputs * tiling.splits
    return job * (
        0.8 * max(1, waves) + 0.2 * math.ceil(waves) + 0.14
    )  # the next layer fills most of a last wave
