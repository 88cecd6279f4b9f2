"""How a 3×3 convolution is cut into tiles and jobs, and a rough model of what each way costs."""

from collections.abc import Iterator
from typing import NamedTuple

from unetcl.graph.fusion import ConvBlock, Source
from unetcl.graph.shape import ceil_div

# (patches of 8×8 pixels for each of two teams, outputs): the cases in network.cl.
TILE_SHAPES = ((1, 32), (2, 32), (4, 32), (1, 64), (2, 64), (4, 64), (2, 128))
MAX_HALO = 5 * 128  # pixels
PARAMETER_BYTES = 2048
K = dict(turn32=0, free=64, spare=3, burst=3, rate=0.2, delay=1.0)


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
        """With 18 KB of tables, all of Hopper's local memory, or of the smallest Ampere's."""
        return (208 if self.wgmma else 80) * 1024

    def chunks(self, source: Source) -> int:
        return ceil_div(source.shape.channels, self.chunk)

    def group_bytes(self, source: Source) -> int:
        """One chunk's weights for 8 outputs."""
        return (12 if source.upsampled else 9) * (256 if self.half else 512)


class Tiling(NamedTuple):
    patches: int
    across: int  # patches side by side
    outputs: int
    splits: int = 1  # jobs that share a tile's input channels
    run: int = 1  # tiles in a job, side by side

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

    def stage_bytes(self, source: Source, build: Build) -> int:
        return self.halo_bytes(source, build) + build.group_bytes(source) * self.outputs // 8

    def pace(self, block: ConvBlock, build: Build) -> tuple[int, bool]:
        """The stages that a team multiplies in one go, and whether the other team waits meanwhile."""
        if not (build.wgmma and build.half):
            return 1, self.patches > K["turn32"]
        chunks = ceil_div(sum(map(build.chunks, block.sources)), self.splits)
        if self.patches * self.outputs <= K["free"]:
            return chunks, False
        held = build.ring_bytes // max(self.stage_bytes(source, build) for source in block.sources)
        return max(1, min(held - K["spare"], K["burst"])), True

    def grid(self, block: ConvBlock) -> tuple[int, int, int]:
        """Tiles down, across, and through the outputs."""
        rows = (block.shape.batch - 1) * period(block) + block.shape.height
        return (
            ceil_div(rows, self.height),
            ceil_div(block.shape.width, self.width),
            padded_outputs(block) // self.outputs,
        )


def interleaved(block: ConvBlock) -> bool:
    return any(source.upsampled for source in block.sources)


def period(block: ConvBlock) -> int:
    """Rows from one image to the next in the tall image. Pooling and upsampling need an even number."""
    return block.shape.height + (2 if block.pool or interleaved(block) else 1)


def padded_outputs(block: ConvBlock) -> int:
    return ceil_div(block.shape.channels, 32) * 32


def parameter_rows(block: ConvBlock) -> int:
    return 1 + 2 * bool(block.after) + (block.head.shape.channels + 1 if block.head else 0)


def tile_shapes(block: ConvBlock, build: Build) -> Iterator[Tiling]:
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
                and (3 if build.wgmma else 2) * tiling.stage_bytes(source, build) <= build.ring_bytes
                for source in block.sources
            ):
                yield tiling


def tilings(block: ConvBlock, build: Build, units: int) -> list[Tiling]:
    """The tilings worth trying on a GPU of this many multiprocessors, the cheapest by the model first."""
    chunks, found = sum(map(build.chunks, block.sources)), []
    for shape in tile_shapes(block, build):
        down, across, deep = shape.grid(block)
        tiles = down * across * deep
        found += [
            shape._replace(run=run)
            for run in (1, 2, 4, 8)
            if run == 1 or (run < 2 * across and tiles > run * units / 2)
        ]
        if shape.patches * shape.outputs <= 128:
            found += [
                shape._replace(splits=n)
                for n in (2, 3, 4, 6, 8, 12, 16)
                if 2 * n <= chunks and tiles * n <= 2 * units
            ]
    return sorted(found, key=lambda tiling: cycles(block, tiling, build, units))


def tile_cycles(block: ConvBlock, tiling: Tiling, build: Build) -> float:
    """A stage takes the longer of its products and its bytes from the L2 cache."""
    product = max(tiling.outputs / 2, 16 + tiling.outputs / 4) * (1 if build.half and build.wgmma else 2)
    tile = 0.0
    for source in block.sources:
        products = 2 * tiling.patches * (6 if source.upsampled else 9) * product
        loaded = 32 * tiling.halo_pixels(source) + build.group_bytes(source) * tiling.outputs // 8
        tile += build.chunks(source) * (max(products, loaded / 30) + 0.2 * loaded / 30 + 60)
    return tile / tiling.splits + 600 + tiling.patches * tiling.outputs


def cycles(block: ConvBlock, tiling: Tiling, build: Build, units: int) -> float:
    sums = tiling.patches * tiling.outputs // 2
    down, across, deep = tiling.grid(block)
    runs = ceil_div(across, tiling.run)
    jobs = down * runs * deep * tiling.splits
    job = tile_cycles(block, tiling, build) * across / runs
    waves = 0.3 * ceil_div(jobs, units) + 0.7 * max(
        1, jobs / units
    )  # the next layer fills much of the last wave
    gather = (3500 + 12 * sums * tiling.splits) * (tiling.splits > 1)
    return (waves - 1) * max(job + 400, 4000) + 1.05 * job + gather * waves + 6 * sums
