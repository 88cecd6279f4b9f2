"""From one image's pieces to its files: mask, probabilities, objects and overlay."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unetcl.batch.options import NEUTRAL, Options
from unetcl.batch.picture import Picture, paste_thinned
from unetcl.batch.record import Entry
from unetcl.batch.results import OutputError, Results
from unetcl.errors import InputError
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images.overlay import overlay_step, write_overlay
from unetcl.images.postprocess import MAX_PIXELS, remove_small, write_objects
from unetcl.images.write import Write, mask_png, mask_suffix, mask_writer, probability_writer
from unetcl.segment.pixels import Piece, Request
from unetcl.segment.segmenter import Segmenter
from unetcl.segment.tiling import Tiling

_RANGE_SIDE = 512  # of the window that the output's range is taken from, in a larger image


class Written(NamedTuple):
    files: list[str]  # within the results folder
    only_class: int | None  # where the mask holds no other
    foreground: float  # the share of pixels that are not class 0


class Outputs:
    """Writes images' results, under one model and one set of options, into one folder."""

    def __init__(self, segmenter: Segmenter, options: Options, results: Results) -> None:
        self.segmenter, self.options, self.results = segmenter, options, results
        source = segmenter.network.source
        chosen = {name: value for name, value in asdict(options).items() if name not in NEUTRAL}
        everything = (
            source.sha256,
            source.graph.fingerprint,
            source.recipe.preprocessing,
            sorted(chosen.items()),
        )
        self.settings = hashlib.sha256(repr(everything).encode()).hexdigest()[:32]

    def check(self, picture: Picture, name: str) -> dict[str, str]:
        """The names of the image's files, by kind, once it is clear that they can be written."""
        options = self.options
        names = {"mask": f"{name}_mask{mask_suffix(picture.image)}"}
        for kind, suffix in (
            ("probabilities", "prob.npy"),
            ("objects", "objects.csv"),
            ("overlay", "overlay.png"),
        ):
            if getattr(options, kind):
                names[kind] = f"{name}_{suffix}"
        for file in names.values():
            self.results.check_file(file)
        if (options.objects or options.min_size > 1) and math.prod(picture.size) > MAX_PIXELS:
            raise InputError(
                f"--min-size and --objects take up to {MAX_PIXELS:,} pixels, but {picture.path} has "
                f"{math.prod(picture.size):,}. Leave them out, or split the image."
            )
        if options.probabilities:
            size = 4 * math.prod(self._probability_shape(picture, picture.route().tiling))
            self.results.check_room(size, "The probabilities", "leave out --probabilities")
        return names

    def _probability_shape(self, picture: Picture, tiling: Tiling) -> tuple[int, ...]:
        frames = picture.image.frames
        return *([frames] if frames > 1 else []), *tiling.output_size, self.segmenter.network.classes

    def segment(self, picture: Picture, name: str, advance: Callable[[float], None]) -> Written:
        """Run the image, tile by tile and frame by frame, and write its files as the pieces come."""

        def attempt() -> Written:
            route = picture.route()
            done: list[float] = []

            def progress(share: float) -> None:
                if self.results.closed:
                    raise OutputError("The command has ended.")
                done.append(share)
                advance(share)

            try:
                return self.write(picture, name, route.tiling, route.pieces(picture.pixels, progress))
            except Exception:
                advance(-sum(done))
                raise

        try:
            return self.segmenter.retrying(attempt)
        except InputError as error:
            named = str(picture.path) in str(error)
            raise InputError(str(error) if named else f"{picture.path}: {error}") from None

    def write(self, picture: Picture, name: str, tiling: Tiling, pieces: Iterable[Piece]) -> Written:
        """Write the files from each frame's pieces, and put them in place together."""
        names, image, classes = self.check(picture, name), picture.image, self.segmenter.network.classes
        with ExitStack() as staging:
            staged = {
                kind: staging.enter_context(self.results.staged(Path(file).suffix))
                for kind, file in names.items()
            }
            with ExitStack() as writers:
                shape = image.frames, *picture.size
                mask = _Mask(picture, self.options)
                mask.write = writers.enter_context(
                    mask_writer(staged["mask"], shape, classes, image.metadata)
                )
                if self.options.probabilities:
                    writer = probability_writer(
                        staged["probabilities"], self._probability_shape(picture, tiling)
                    )
                    mask.write_probabilities = writers.enter_context(writer)
                whole_masks = (mask.take(frame, own) for frame, own in _by_frame(pieces))
                if self.options.objects:
                    write_objects(staged["objects"], whole_masks, picture.path.name)
                deque(whole_masks, 0)
            if self.options.overlay:
                order = self.segmenter.network.source.recipe.preprocessing.channel_order
                order = order if picture.channels == 3 else "rgb"
                write_overlay(staged["overlay"], picture.thinned(), order, mask.thinned, classes)
            entry = Entry(name, picture.absolute, picture.stamp, self.settings, {})
            self.results.publish(entry, {names[kind]: path for kind, path in staged.items()})
        return Written([*names.values()], mask.tally.only_class, mask.tally.foreground / math.prod(shape))

    def write_whole(self, picture: Picture, name: str, tiling: Tiling, pieces: list[Piece]) -> Written:
        """`write`, for a small image in one piece. A mask alone is soon made, in memory."""
        options, image = self.options, picture.image
        more = options.probabilities or options.objects or options.overlay or options.min_size > 1
        if more or mask_suffix(image) != ".png":
            return self.write(picture, name, tiling, pieces)
        ((_, _, _, (values,)),) = pieces
        file, data = f"{name}_mask.png", mask_png(values, self.segmenter.network.classes, image.metadata)
        self.results.publish(Entry(name, picture.absolute, picture.stamp, self.settings, {}), {file: data})
        (tally := _Tally()).add(values)
        return Written([file], tally.only_class, tally.foreground / values.size)

    def one_class_advice(self, picture: Picture) -> str:
        """The range of the output, and what to try, for an image whose mask is all one class."""
        frames, network = picture.first_frame(), self.segmenter.network
        window = middle(frames.size, network.geometry.fixed_size or (_RANGE_SIDE, _RANGE_SIDE))
        part = frames.part(window)
        request = Request(mask=False, probabilities=True, tta=False, resize=False)

        def output_range() -> tuple[float, float]:
            pieces = self.segmenter.route(
                (1, *part.size, picture.channels), picture.image.dtype, request
            ).pieces_of(part)
            ranges = [(values[..., -1].min(), values[..., -1].max()) for *_, values in pieces]
            return float(np.min(ranges)), float(np.max(ranges))

        low, high = self.segmenter.retrying(output_range)
        what = "output" if network.classes == 1 else f"output for class {network.classes - 1}"
        where = "" if part.size == frames.size else " in the middle of the image"
        tries = [f"another --preprocess than {network.source.recipe.preprocessing.method}"]
        tries += ["the other --channel-order"] * (picture.channels == 3)
        tries += ["a --threshold within that range"] * (network.classes <= 2)
        tries += ["--resize"] * (network.source.trained_size not in (None, frames.size))
        tries += ["a smaller --min-size"] * (self.options.min_size > 1)
        advice = f"If that is wrong, try {', or '.join(tries)}."
        return f"The {what} runs from {low:.3g} to {high:.3g}{where}. {advice}"


def _by_frame(pieces: Iterable[Piece]) -> Iterator[tuple[int, list[Piece] | Iterator[Piece]]]:
    for first, group in groupby(pieces, lambda piece: piece.frame):
        head = next(rest := iter(group))
        batch = chain([head], rest)
        if len(head.values) == 1:
            yield first, batch
            continue
        held = list(batch)
        for index in range(len(head.values)):
            yield first + index, [piece._replace(values=piece.values[index : index + 1]) for piece in held]


def middle(size: tuple[int, int], most: tuple[int, int]) -> Window:
    """A window of at most this size, in the middle of an image."""
    top, left = (max(length - side, 0) // 2 for length, side in zip(size, most, strict=True))
    return Window(top, left, min(top + most[0], size[0]), min(left + most[1], size[1]))


class _Tally:
    """What a mask holds, from its pieces."""

    def __init__(self) -> None:
        self.foreground = 0
        self._classes: set[int] = set()  # not all that were seen, but two if there were two

    def add(self, values: Array) -> None:
        self.foreground += (count := int(np.count_nonzero(values)))
        if 0 < count < values.size:
            self._classes |= {0, -1}  # -1 stands for whichever other class it is
        elif len(self._classes) < 2:
            self._classes |= {int(values.min()), int(values.max())}

    @property
    def only_class(self) -> int | None:
        return min(self._classes) if len(self._classes) == 1 else None


class _Mask:
    """Passes pieces to the writers, and keeps of the mask only what the other results need."""

    write: Write
    write_probabilities: Write

    def __init__(self, picture: Picture, options: Options) -> None:
        self._size, self._options, self._step = picture.size, options, overlay_step(*picture.size)
        shown = [len(range(0, side, self._step)) if options.overlay else 0 for side in self._size]
        self.thinned = np.empty(shown, np.uint8)
        self.tally = _Tally()

    def take(self, frame: int, pieces: Iterable[Piece]) -> Array:
        """Write a frame. Returns its whole mask where objects are looked for, and else an empty one."""
        gathers = self._options.objects or self._options.min_size > 1
        whole = np.empty(self._size if gathers else (0, 0), np.uint8)
        for kind, _, window, (values,) in pieces:
            if kind == "probabilities":
                self.write_probabilities(values, window.top, window.left, frame)
            elif gathers:
                whole[window.top : window.bottom, window.left : window.right] = values
            else:
                self._add(values, window, frame)
        if gathers:
            whole = remove_small(whole, self._options.min_size)
            self._add(whole, Window(0, 0, *self._size), frame)
        return whole

    def _add(self, values: Array, window: Window, frame: int) -> None:
        self.write(values, window.top, window.left, frame)
        self.tally.add(values)
        if self._options.overlay and frame == 0:
            paste_thinned(self.thinned, values, window, self._step)
