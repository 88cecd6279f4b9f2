"""Chooses a volume's windows and their schedule: what the recipe says, else the largest that fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from unetcl.backends.canvas import Canvas
from unetcl.errors import InputError, ShapeError
from unetcl.formats.recipe import Recipe
from unetcl.graph import Shape
from unetcl.graph.geometry import Geometry
from unetcl.graph.shape import Size, ceil_div
from unetcl.segment.blend import RESULT_VALUES
from unetcl.segment.budget import SIDES, Budget
from unetcl.segment.describe import sized
from unetcl.segment.network import Network
from unetcl.segment.scan import Course
from unetcl.segment.schedule import Schedule
from unetcl.segment.tiling import Tiling
from unetcl.segment.windows import Windows, exact_tiles, halo_tiles, patches

_VOLUME_SIDES = (512, 384, 256, 192, 160, 128, 96, 64, 48, 32, 16, 8)
_LARGEST_TILE = {2: 2432**2, 3: 320**3}  # larger exact tiles are hardly faster
_MOST_WINDOWS = 1 << 24
_SMALL = 256 << 20  # bytes that are not worth any work to save
_CHEAP = 1.1  # repeats that are worth halving the memory


def check_patch(geometry: Geometry, patch: Size) -> None:
    if len(patch) != geometry.rank:
        wanted = "DxHxW" if geometry.rank == 3 else "HxW"
        raise InputError(f"The patch is {sized(patch)}, but a {geometry.rank}-D network takes {wanted}.")
    try:
        runs = geometry.shapes(*patch) and geometry.fixed_size in (None, patch)
    except ShapeError:
        runs = False
    if not runs:
        near = "x".join(map(str, geometry.fixed_size or _regular(geometry, patch)))
        raise InputError(f"The network cannot take a patch of {sized(patch)}. Try --patch {near}.")


def _regular(geometry: Geometry, size: Sequence[int]) -> Size:
    return tuple(
        axis.regular(max(side, least))
        for axis, side, least in zip(geometry.axes, size, geometry.smallest, strict=True)
    )


class Bytes(NamedTuple):
    """What a schedule takes beside the network."""

    host: int
    device: int
    largest: int  # one buffer


class SweepPlanner(NamedTuple):
    network: Network
    recipe: Recipe
    budget: Budget
    canvas: Canvas
    course: Course
    flips: Sequence[int]  # of the volume's three axes
    say: Callable[[str, str], None]

    def schedule(self, tile: int | None, held: int) -> Schedule:
        for candidate in self._candidates(tile):
            windows, notice = candidate
            found = self._narrowed(windows, held)
            if found and self._fits(found, held):
                break
        else:
            found = found or self._of(windows, (1, 1))
            shape = self.shape(windows)
            self.budget.check_least(shape, held, self.budget.network_bytes(shape) + self.bytes(found).host)
        if found.runs > _MOST_WINDOWS:
            raise InputError(f"That makes {found.runs} windows. Use a larger patch, or less overlap.")
        if found.repeats > 1.5:
            notice = f"Memory is short, so each window runs {found.repeats:.1f} times. {notice}".strip()
        if notice:
            self.say(notice, notice)
        return found

    def shape(self, windows: Windows) -> Shape:
        depth, *plane = windows.largest_input
        channels = self.network.graph.input_channels
        return Shape(1, channels, depth, *plane) if self.canvas.rank == 3 else Shape(depth, channels, *plane)

    def _candidates(self, tile: int | None) -> Iterator[tuple[Windows, str]]:
        """From the best to the smallest, each with what the user must know of it."""
        geometry = self.network.geometry
        size = self.course.grid.size[-geometry.rank :]
        if patch := self.network.patch or geometry.fixed_size:
            check_patch(geometry, patch)
            if tile:
                notice = f"--tile has no effect here: the model runs on windows of {sized(patch)}."
                self.say(notice, notice)
            yield from self._stacked(self._inexact(size, patch), self._unasked(size, patch))
            return
        stride = math.lcm(*geometry.stride)
        wanted = SIDES if geometry.rank == 2 else _VOLUME_SIDES
        smaller = {
            aligned
            for one in wanted
            if (aligned := ceil_div(one, stride) * stride) < min(tile or math.inf, max(size))
        }
        sides = [tile, *sorted(smaller, reverse=True)]
        for side in sides:
            tiling = Tiling(geometry, *size, side=side, alike=True)
            if not tiling.blended:
                too_large = math.prod(tiling.largest_input()) > _LARGEST_TILE[geometry.rank]
                if geometry.is_global or tile or not too_large or side == sides[-1]:
                    yield from self._stacked(exact_tiles(tiling), "")
            elif side:
                patch = _regular(
                    geometry,
                    [min(side, n) + max(axis.lost, 0) for n, axis in zip(size, geometry.axes, strict=True)],
                )
                notice = (
                    f"Layer {geometry.global_layer!r} depends on the whole input, so tiles cannot be exact: "
                    f"windows of {sized(patch)} overlap, and the result differs from a whole run. Give "
                    "--patch the size that the model was trained at."
                )
                yield from self._stacked(self._inexact(size, patch), notice)

    def _unasked(self, size: Size, patch: Size) -> str:
        geometry = self.network.geometry
        if self.recipe.patch or self.recipe.overlap is not None or size == patch:
            return ""
        if geometry.fixed_size:
            return f"The model takes only {sized(patch)}, so it runs on overlapping windows of that size."
        return (
            f"Layer {geometry.global_layer!r} depends on the whole input, so the model runs on "
            f"overlapping windows of {sized(patch)}, the size in its file. --patch and --overlap change them."
        )

    def _inexact(self, size: Size, patch: Size) -> Windows:
        if halo := self.network.halo:
            return halo_tiles(self.network.geometry, size, patch, halo)
        return patches(self.network.geometry, size, patch, self.recipe)

    def _stacked(self, windows: Windows, notice: str) -> Iterator[tuple[Windows, str]]:
        if self.canvas.rank == 3:
            yield windows, notice
            return
        depth = self.course.grid.size[0]
        batch = ceil_div(depth, ceil_div(depth, self.budget.batch(windows.largest_input))) if depth > 1 else 1
        for count in dict.fromkeys((batch, 1)):
            yield windows.stacked(depth, count), notice

    def _of(self, windows: Windows, each: tuple[int, int]) -> Schedule:
        outputs = self.network.axes[0].outputs(self.course.grid.size[0])
        return Schedule.of(windows, self.course.back, outputs, self.flips, each)

    def _narrowed(self, windows: Windows, held: int) -> Schedule | None:
        """The widest columns that fit, or else the narrowest. None if the device refuses the window."""
        if not self.budget.device_takes(self.shape(windows)):
            return None
        found = self._of(windows, (len(windows.spans[1]), len(windows.spans[2])))
        while each := found.narrower():
            narrower = self._of(windows, each)
            if self._fits(found, held) and (self.bytes(found).device < _SMALL or narrower.repeats > _CHEAP):
                break
            found = narrower
        return found

    def bytes(self, schedule: Schedule) -> Bytes:
        classes, window = self.network.classes, math.prod(schedule.windows.largest_input)
        sums = math.prod(schedule.sums_size) * self.canvas.channels * (2 if self.recipe.half_sums else 4)
        slab = 4 * schedule.slab_voxels(self.course.grid) * self.network.graph.input_channels
        piece = 4 * min(RESULT_VALUES, classes * math.prod(len(taps.first) for taps in self.course.back))
        mirrored = 4 * window * self.canvas.channels * bool(self.flips)
        device = sums + slab * (1 + self.course.grid.changes) + 4 * window + mirrored + piece
        host = 2 * slab + 4 * window + 4 * piece  # one slab is read while another runs
        return Bytes(host + device * self.canvas.on_host, device, max(sums, slab))

    def _fits(self, schedule: Schedule, held: int) -> bool:
        needs, shape, budget = self.bytes(schedule), self.shape(schedule.windows), self.budget
        room = self.canvas.room(budget.runner.bytes_needed(shape))
        on_device = needs.largest <= room.largest and needs.device <= min(room.total, budget.canvas_limit)
        return on_device and needs.host + budget.network_bytes(shape) <= budget.room(held)
