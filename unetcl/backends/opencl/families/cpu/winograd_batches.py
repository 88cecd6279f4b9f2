"""How the tiles of kernels/cpu/winograd.cl are cut into batches, and so shared among the workers."""

from collections.abc import Sequence
from typing import NamedTuple

from unetcl.backends.opencl.families.cpu.taps import depth_of
from unetcl.backends.opencl.families.cpu.tile import RegisterTile
from unetcl.backends.opencl.families.cpu.winograd_weights import Method
from unetcl.graph import Window
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import ceil_div

MAX_BATCH = 96  # tiles, as in the kernel
RAW_COST = 2  # tiles whose products take as long as transforming the weights
_TASK_COST = 2  # and as long as the rest of what a task does, whatever its size
_SLACK = 0.25  # of a task, by which workers fall out of step
_MANY_TASKS = 8  # for each worker, which leave nothing to gain from finer units


def count_batches(
    tiles: int, method: Method, ranges: int, tile: RegisterTile, units: Sequence[int], workers: int
) -> tuple[int, int]:
    """The number of batches, and their unit, with which the slowest worker should finish soonest.

    More batches share the work out more evenly, but each reads all the weights, and transforms raw ones.
    """

    def duration(choice: tuple[int, int]) -> float:
        """In the time that one tile's products take for one panel."""
        batches, unit = choice
        size = (ceil_div(ceil_div(tiles, unit), batches) * unit + tiles / batches) / 2  # largest and mean
        rounds = ceil_div(batches * ranges, workers) + _SLACK * (workers > 1)
        transforms = ceil_div(batches, workers) * size / tile.vectors
        return rounds * (size + _TASK_COST + RAW_COST * method.raw) + transforms

    choices: list[tuple[int, int]] = []
    for unit in units:
        count = ceil_div(tiles, unit)
        fitting = ceil_div(count, max(1, min(method.batch, MAX_BATCH) // unit))
        if choices and fitting * ranges >= _MANY_TASKS * workers:
            break
        choices += [(batches, unit) for batches in range(fitting, min(count, fitting + 2 * workers) + 1)]
    return min(choices, key=duration)


class Batches(NamedTuple):
    total: int
    unit: int  # tiles
    cuts: int  # of each image, or zero if batches run on through the images
    rolling: bool
    tiles: int  # in the largest


def cut_batches(
    block: ConvBlock, method: Method, window: Window, tile: RegisterTile, skips: bool, workers: int
) -> Batches:
    """Images are cut one by one where that lets a volume's slices stay transformed, or gives statistics.

    Such cuts depend on neither threads nor batch size, and so neither do the statistics.
    """
    depth, images = depth_of(block), block.shape.batch
    tiles = ceil_div(window.height, method.size) * ceil_div(window.width, method.size)
    fills_batches = 3 * tiles >= 2 * method.batch
    rolling = fills_batches and depth.taps > 1 and depth.stride == depth.dilation == 1
    apart, ranges = rolling or (fills_batches and block.scaling), tasks_of_batch(block, tile)
    if apart:
        count, unit = count_batches(tiles, method, ranges, tile, [tile.rows], 1)
    else:
        tiles *= images
        units = [tile.rows, tile.rows // 2 if skips else tile.heights[-1]]
        count, unit = count_batches(tiles, method, ranges, tile, units, workers)
    largest = ceil_div(ceil_div(tiles, count * unit) * unit, tile.rows) * tile.rows
    return (
        Batches(images * count, unit, count, rolling, largest)
        if apart
        else Batches(count, unit, 0, False, largest)
    )


def tasks_of_batch(block: ConvBlock, tile: RegisterTile) -> int:
    return 1 if block.head else tile.panels(block.shape.channels)
