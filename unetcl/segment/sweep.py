"""The way of volumes, patches and recipes with steps: prepare, resample, run, blend and decide."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import call
from typing import Any

import numpy as np

from unetcl.backends.canvas import Canvas, resampled
from unetcl.backends.engine import RunSpec, host_canvas
from unetcl.errors import DeviceMemoryError
from unetcl.formats.recipe import Recipe
from unetcl.graph.shape import Array, Size, Window
from unetcl.segment.blend import RESULT_VALUES, Finished, blended
from unetcl.segment.budget import Budget
from unetcl.segment.crop import around
from unetcl.segment.ending import Ending
from unetcl.segment.measure import Steps
from unetcl.segment.network import Network, Runner
from unetcl.segment.pixels import Kind, Piece, Pixels, Request
from unetcl.segment.prepare import Preparation, device_scaling
from unetcl.segment.route import Progress, decide, flip_sets
from unetcl.segment.scan import Course, Scan, model_axes, network_axes
from unetcl.segment.schedule import Schedule
from unetcl.segment.sweep_plan import SweepPlanner
from unetcl.segment.threads import ordered_map
from unetcl.segment.tiling import middle, to_image_scale
from unetcl.segment.volume import Orientation, Volume, moved, parts, whole

Results = Iterator[tuple[Kind, Window, Array]]
_SCHEDULES_KEPT = 16


class Sweep:
    """`Route`'s counterpart, for pixels like these. Its pieces come in any order.

    `say` takes a notice and its kind, and `refused` makes the error after which the work starts again.
    """

    paying_batch = 1

    def __init__(
        self,
        network: Network,
        runner: Runner,
        budget: Budget,
        recipe: Recipe,
        request: Request,
        pixels: Pixels,
        say: Callable[[str, str], None],
        refused: Callable[[DeviceMemoryError], Exception],
    ) -> None:
        self.network, self.budget, self.recipe, self.request = network, budget, recipe, request
        self._runner, self._say, self._refused, rank = runner, say, refused, network.graph.rank
        self._flips = [tuple(axis + 3 - rank for axis in axes) for axes in flip_sets(recipe, rank)]
        self._ending = Ending.of(network, recipe, request)
        # A recipe for pictures takes each frame alone.
        alone = rank == 2 and recipe.statistics != "stack" and (recipe.before or recipe.after or recipe.crop)
        self._depth = 1 if alone else pixels.depth or (pixels.shape[0] if pixels.is_stack else 1)
        self._volumes, self._size = pixels.shape[0] // self._depth, (self._depth, *pixels.shape[1:3])
        self._model_axes, self._axes = model_axes(pixels, recipe, rank), network_axes(pixels, recipe, rank)
        # The network's axis along each of the volume's.
        self._along = [network.axes[self._axes.axes.index(axis)] for axis in range(3)]
        self._scaled_back = bool(recipe.resize or recipe.spacing)
        self._schedules: dict[tuple[Size, int], tuple[Course, Schedule]] = {}
        self._windows, self._blended = 0, False
        canvas = self._canvas()
        course, schedule = self.plan(pixels, self._size, canvas, pixels.held)
        planner = self._planner(course, canvas)
        self.bytes_under_way = planner.bytes(schedule).host
        # A GPU gets ready for its patches while the first volume is read and measured.
        ahead = rank == 3 and schedule.runs > 1 and network.patch and not canvas.on_host
        self._unprepared = planner.shape(schedule.windows) if ahead else None
        self.spec = self._whole_spec(pixels, self._single_run(course, schedule))

    def _canvas(self) -> Canvas:
        """An engine in another process is sent each window."""
        runner = self._runner
        return runner.canvas() if hasattr(runner, "canvas") else host_canvas(self.network.graph, runner.run)

    @property
    def output_shape(self) -> Size:
        """The frames, rows and columns of the probabilities, which lie on the model's axes."""
        frames, *plane = self._model_axes.of(self._outputs(self._size))
        return self._volumes * frames, *plane

    def _outputs(self, size: Size) -> Size:
        return (
            size if self._scaled_back else tuple(a.outputs(n) for a, n in zip(self._along, size, strict=True))
        )

    def facts(self) -> dict[str, Any]:
        """Of the last volume that was planned."""
        resized = self.network.trained_size if self.recipe.resize else None
        return {"resized_to": resized, "tiles": self._volumes * self._windows, "blended": self._blended}

    def _whole_spec(self, pixels: Pixels, spec: RunSpec | None) -> RunSpec | None:
        """The one run that is the whole way for N×D×H×W×C pixels, where no step is left for the host."""
        recipe, scaling = self.recipe, device_scaling(self.recipe, pixels.dtype, pixels.shape[-1])
        steps = recipe.crop or recipe.before or self._ending.steps or self._scaled_back
        unscaled = self._outputs(self._size) == self._size
        if self.network.graph.rank == 2 or steps or self._axes != Orientation() or not (scaling and unscaled):
            return None
        if self.budget.batch(self._size, self._volumes) < self._volumes:
            return None
        return spec and spec._replace(scale=scaling.scale, shift=scaling.shift)

    def _single_run(self, course: Course, schedule: Schedule) -> RunSpec | None:
        """For a volume that is one window as it stands, whose result the engine can make itself."""
        decision, activation, _ = self._ending
        spans = [axis[0].spans[0].sides[0] for axis in schedule.axes]
        as_it_is = all(
            np.array_equal(side.source, np.arange(length)) and side.kept == range(len(back.first))
            for side, length, back in zip(spans, course.grid.size, course.back, strict=True)
        )
        if schedule.runs > 1 or self._flips[1:] or self._scaled_back or not as_it_is:
            return None
        window = Window.of((0, len(side.kept)) for side in spans[-self.network.graph.rank :])
        outputs = self.network.geometry.shapes(*course.grid.size[-window.rank :])[
            self.network.graph.outputs[0]
        ]
        spec = RunSpec(window=None if outputs.size == window.size else window)
        if not decision:
            return spec if activation == "none" else None
        plain = decision.channels == self.network.classes and decision.labels in ((), (1,))
        return spec._replace(threshold=decision.threshold) if plain and not activation else None

    def _planner(self, course: Course, canvas: Canvas) -> SweepPlanner:
        return SweepPlanner(
            self.network, self.recipe, self.budget, canvas, course, self._flips[-1], self._say
        )

    def plan(self, pixels: Pixels, size: Size, canvas: Canvas, held: int) -> tuple[Course, Schedule]:
        """For a volume that is cropped to this size."""
        if not (plan := self._schedules.get((size, held))):
            course = Course.of(pixels, self._axes.of(size), self.network, self.recipe, self._say)
            plan = course, self._planner(course, canvas).schedule(self.request.tile, held)
            self._schedules = {} if len(self._schedules) >= _SCHEDULES_KEPT else self._schedules
            self._schedules[size, held] = plan
        self._windows, self._blended = plan[1].runs, plan[1].windows.weights is not None
        return plan

    def _scanner(self, pixels: Pixels) -> Callable[[int], Scan]:
        """What makes each of the volumes ready for the network."""
        recipe, depth = self.recipe, self._depth
        of_file = (
            Preparation(pixels, recipe, self._size, self._say).file_scaling() if self._volumes > 1 else None
        )

        def scan(number: int) -> Scan:
            volume = pixels.frames(number * depth, (number + 1) * depth)
            return Scan(volume, self._axes, recipe, self.network.graph.rank, self._say, of_file)

        return scan

    def sample(self, pixels: Pixels, most: Size) -> tuple[Window, Array]:
        """A window from the middle of the network's grid, and the network's N×C×D×H×W or N×C×H×W input there.

        It is at most as large as a patch and as `most`, but for the padding that the network needs.
        """
        scan, geometry = self._scanner(pixels)(0), self.network.geometry
        grid = self.plan(pixels, scan.box.size, self._canvas(), pixels.held + self._held(scan))[0].grid
        sides = geometry.fixed_size or tuple(map(min, most, self.network.patch or most))
        box = middle(grid.size, (1, *sides)[-3:])
        values = resampled(*scan.slabs(grid)(box))
        spec = RunSpec(pads=geometry.fit(*box.size[-geometry.rank :]))
        x = spec.network_input(values[None] if geometry.rank == 3 else values)
        return Window.of(box.spans[-geometry.rank :]), np.ascontiguousarray(x)

    def pieces(self, pixels: Pixels, progress: Progress | None = None) -> Iterator[Piece]:
        canvas, scanner = self._canvas(), self._scanner(pixels)
        frames = {"mask": self._depth, "probabilities": self.output_shape[0] // self._volumes}
        for number in range(self._volumes):
            jobs: list[Callable[[], Any]] = [partial(scanner, number)]
            if shape := self._unprepared:
                self._unprepared = None
                jobs.append(partial(canvas.prepare, shape))
            scan, *_ = ordered_map(call, jobs, len(jobs))
            course, schedule = self.plan(pixels, scan.box.size, canvas, pixels.held + self._held(scan))
            try:
                finished = self._finished(scan, course, schedule, canvas, progress)
                for kind, box, values in self._results(scan, finished):
                    yield Piece(kind, number * frames[kind] + box.starts[0], box.plane, values)
            except DeviceMemoryError as error:
                planner = self._planner(course, canvas)
                if schedule.narrower():
                    self.budget.canvas_limit = planner.bytes(schedule).device // 2
                else:
                    self.budget.refused(planner.shape(schedule.windows))
                raise self._refused(error) from error

    @property
    def _measures_output(self) -> bool:
        return any(not one.of_input for step in self._ending.steps for one in step.statistics)

    def _held(self, scan: Scan) -> int:
        outputs = 4 * self.network.classes * math.prod(self._outputs(scan.box.size))
        return scan.held + outputs * self._measures_output

    def _finished(
        self, scan: Scan, course: Course, schedule: Schedule, canvas: Canvas, progress: Progress | None
    ) -> Iterator[Finished]:
        """Masks and values, on the cropped volume's own axes."""
        size = tuple(len(taps.first) for taps in course.back)

        def window_done() -> None:
            if progress:
                progress(1 / (self._volumes * schedule.runs))

        if spec := self._single_run(course, schedule):
            values, _ = scan.slabs(course.grid)(whole(course.grid.size))
            result = self._runner.run(values[None] if self.network.graph.rank == 3 else values, spec)
            window_done()
            results = (
                (None, result.reshape(*size, -1)) if spec.threshold is None else (result.reshape(size), None)
            )
            found: Iterator[Finished] = iter([Finished(whole(size), *results)])
        else:
            found = blended(
                canvas,
                scan.slabs(course.grid),
                course.back,
                schedule,
                self._flips,
                self.recipe.half_sums,
                self._ending,
                window_done,
            )
        for box, *arrays in found:
            turned = (None if array is None else self._axes.turned_back(array) for array in arrays)
            yield Finished(self._axes.box_back(box, size), *turned)

    def _results(self, scan: Scan, finished: Iterator[Finished]) -> Results:
        """The steps after the network, and the way back to the volume's extent."""
        output = None
        if self._measures_output:
            output = Volume.of(np.empty((*self._outputs(scan.box.size), self.network.classes), np.float32))
            finished = _gathered(finished, output)
        steps = Steps(self._ending.steps, self._axes, scan.unstepped, output)
        for box, mask, values in finished:
            if values is not None:
                values = steps(box, values)
                if self.request.probabilities:
                    yield self._probabilities(moved(box, scan.box.starts), values)
                if self.request.mask and mask is None:
                    mask = decide(values, self.network, self.recipe)
            if mask is not None and not self._scaled_back:
                box, (mask,) = to_image_scale(self._along, scan.box.size, box, mask[None])
            if mask is not None and mask.size:
                yield "mask", moved(box, scan.box.starts), mask
        yield from self._background(scan.box)

    def _probabilities(self, box: Window, values: Array) -> tuple[Kind, Window, Array]:
        axes = self._model_axes
        return "probabilities", Window.of(axes.of(tuple(box.spans))), values.transpose(*axes.axes, 3)

    def _background(self, crop: Window) -> Results:
        classes, labels = self.network.classes, (self.network.mask_channels,) * self.recipe.multi_label
        for border in around(crop, self._size):
            for box in parts(border, RESULT_VALUES // classes):
                if self.request.probabilities:
                    values = np.zeros((*box.size, classes), np.float32)
                    values[..., 0] = not self.recipe.regions
                    yield self._probabilities(box, values)
                if self.request.mask:
                    yield "mask", box, np.zeros((*box.size, *labels), np.uint8)


def _gathered(finished: Iterator[Finished], output: Volume) -> Iterator[Finished]:
    """Fills the output at once, and then gives it in parts."""
    for box, _, values in finished:
        output.read(box)[...] = values
    boxes = parts(whole(output.size), RESULT_VALUES // output.channels)
    return (Finished(box, None, output.read(box)) for box in boxes)
