"""The way of one shape, type and request: prepare, cut into windows, run, merge, decide."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, combinations

import numpy as np

from unetcl.backends.canvas import Decision, decided
from unetcl.backends.engine import RunSpec
from unetcl.formats.recipe import Recipe
from unetcl.graph import Window
from unetcl.graph.shape import Array, Size
from unetcl.segment.budget import Budget
from unetcl.segment.network import Network
from unetcl.segment.pixels import Piece, Pixels, Request, assembled
from unetcl.segment.prepare import Preparation, Prepared, device_scaling, resized
from unetcl.segment.threads import ordered_map
from unetcl.segment.tiling import crop

Progress = Callable[[float], None]  # hears of each share of the work that is done


class Route:
    """Everything that can be settled before the pixels are seen. `Segmenter.route` makes and keeps them.

    `run` does one run of the engine, alone or among others, and `say` takes a notice and its kind.
    """

    def __init__(
        self,
        network: Network,
        budget: Budget,
        recipe: Recipe,
        request: Request,
        pixels: tuple[tuple[int, ...], np.dtype, int],  # their shape and type, and the bytes held for them
        run: Callable[[Array, RunSpec, bool], Array],
        say: Callable[[str, str], None],
    ) -> None:
        self.network, self.budget, self.recipe, self.request = network, budget, recipe, request
        self._run, self._say = run, say
        (self.frames, height, width, channels), dtype, held = pixels
        self.image_size = height, width
        self.size = network.trained_size if recipe.resize and network.trained_size else self.image_size
        self.tiling = tiling = budget.tiling(self.size[0], self.size[1], request.tile, held)
        self.batch = budget.batch(tiling.largest_input(), self.frames) if tiling.is_whole else 1
        self._flips = flip_sets(recipe, 2)
        self._threshold = self._device_threshold()
        self.spec = self._whole_spec(dtype, channels)

    @cached_property
    def paying_batch(self) -> int:
        """How many images like these are worth gathering for one run."""
        return self.budget.batch(self.tiling.largest_input()) if self.tiling.is_whole else 1

    @property
    def bytes_under_way(self) -> int:
        return self.budget.bytes_under_way(self.image_size)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The frames, rows and columns of the probabilities."""
        return self.frames, *self.tiling.output_size

    def facts(self) -> dict[str, object]:
        """For run.json."""
        resized_to = self.size if self.recipe.resize else None
        return {"resized_to": resized_to, "tiles": len(self.tiling), "blended": self.tiling.blended}

    def _device_threshold(self) -> float | None:
        """What the device makes the mask with. None where the host needs the probabilities."""
        recipe, network = self.recipe, self.network
        merged = self._flips[1:] or self.tiling.blended or self.size != self.image_size
        one_answer = network.mask_channels == network.classes and not recipe.multi_label
        if self.request.probabilities or merged or not one_answer:
            return None
        if recipe.threshold is None:
            return 0.5
        return float(recipe.threshold) if network.classes == 1 else None

    def _whole_spec(self, dtype: np.dtype, channels: int) -> RunSpec | None:
        """The one run that is the whole route, where no step is left for the host."""
        tiling, request = self.tiling, self.request
        scaling = device_scaling(self.recipe, dtype, channels)
        one_run = tiling.is_whole and self.batch == self.frames and not self._flips[1:]
        unscaled = all(axis.step == 1 for axis in self.network.geometry.axes)
        decided = not request.mask or (self._threshold is not None and unscaled)
        if not (scaling and one_run and decided and self.size == self.image_size):
            return None
        tile = tiling.tile(next(tiling.targets()))
        return RunSpec(*scaling, tile.pads, tile.window, self._threshold)

    def preparation(self, pixels: Pixels) -> Preparation:
        return Preparation(pixels, self.recipe, self.size, self._say)

    def pieces(self, pixels: Pixels, progress: Progress | None = None) -> Iterator[Piece]:
        """The results in pieces that cover them once: frame by frame, and row by row."""
        preparation = self.preparation(pixels)
        for start in range(0, self.frames, self.batch):
            stop = min(start + self.batch, self.frames)
            share = (stop - start) / (self.frames * len(self.tiling))
            for piece in self.pieces_of(preparation.frames(start, stop), start):
                yield piece
                if progress and piece.kind == ("mask" if self.request.mask else "probabilities"):
                    progress(share)

    def pieces_of(self, prepared: Prepared, frame: int = 0) -> Iterator[Piece]:
        """The same for one batch, which starts at this frame."""
        tiling, request = self.tiling, self.request

        def compute(target: Window) -> Array:
            values = self._window(prepared, target, ())
            for axes in self._flips[1:]:
                values += self._window(prepared, target, axes)
            return values / np.float32(len(self._flips)) if self._flips[1:] else values

        tiling.cut_all()
        outputs = ordered_map(compute, tiling.targets(), min(self.budget.tiles_under_way, len(tiling)))
        scaled_back = request.mask and self.size != self.image_size
        kept = []
        for window, values in tiling.blend(outputs):
            if request.probabilities:
                yield Piece("probabilities", frame, window, values)
            if scaled_back:
                kept.append(Piece("probabilities", 0, window, values))
            elif request.mask:
                mask = values if self._threshold is not None else decide(values, self.network, self.recipe)
                window, mask = tiling.to_image_scale(window, mask)
                if mask.size:
                    yield Piece("mask", frame, window, mask)
        if scaled_back:
            values = assembled(kept, (len(kept[0].values), *tiling.output_size))
            mask = decide(resized(values, self.image_size), self.network, self.recipe)
            yield Piece("mask", frame, Window(0, 0, *self.image_size), mask)

    def _window(self, prepared: Prepared, target: Window, flip: tuple[int, ...]) -> Array:
        """One window of the output, computed on the image flipped along these axes."""
        tiling = self.tiling
        tile = tiling.tile(_mirrored(target, tiling.output_size, flip))
        axes = tuple(axis + 1 for axis in flip)
        pixels = np.flip(prepared.read(_mirrored(tile.source, prepared.size, flip)), axes)
        window = None if tiling.alike else tile.window  # without one, the tiles share a plan
        spec = RunSpec(prepared.scale, prepared.shift, tile.pads, window, self._threshold, tile.place)
        values = self._run(pixels, spec, not tiling.is_whole)
        return np.flip(crop(values, tile.window) if tile.window and not window else values, axes)


def decide(values: Array, network: Network, recipe: Recipe) -> Array:
    """The likeliest class; or whether each label, or else the last channel, is above the threshold."""
    count, threshold = network.mask_channels, 0.5 if recipe.threshold is None else recipe.threshold
    if recipe.multi_label:
        return (values[..., :count] > np.float32(threshold)).view(np.uint8)
    if recipe.regions or (recipe.threshold is None and count > 1):
        return decided(values, Decision(count, recipe.regions, threshold))
    return (values[..., count - 1] > np.float32(threshold)).view(np.uint8)


def flip_sets(recipe: Recipe, rank: int) -> list[tuple[int, ...]]:
    """The axes to flip for each run of a window. The empty set comes first."""
    axes = () if not recipe.tta else range(rank) if recipe.flip_axes is None else recipe.flip_axes
    return list(chain.from_iterable(combinations(axes, count) for count in range(len(axes) + 1)))


def _mirrored(window: Window, size: Size, axes: tuple[int, ...]) -> Window:
    top, left, bottom, right = window
    if 0 in axes:
        top, bottom = size[0] - bottom, size[0] - top
    if 1 in axes:
        left, right = size[1] - right, size[1] - left
    return Window(top, left, bottom, right)
