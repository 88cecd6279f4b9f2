"""Many images: threads decode ahead, images of one size form batches, and others run and write them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unetcl.batch.outputs import Outputs, Written
from unetcl.batch.picture import Picture
from unetcl.batch.progress import Progress
from unetcl.cores import usable_cores
from unetcl.errors import DeviceMemoryError, InputError
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.segment.pixels import Piece, Pixels
from unetcl.segment.threads import ordered_map

_MOST_THREADS = 8  # that decode, and that encode; more only wait for the interpreter
_MOST_WAITING = 256  # images that wait for others of their size


class Item(NamedTuple):
    path: Path
    name: str  # what its results' names start with


class Outcome(NamedTuple):
    item: Item
    result: Written | InputError


class _Loaded(NamedTuple):
    item: Item
    picture: Picture
    frames: Array | None  # of an image that can join a batch
    batch: int


class Pipeline:
    def __init__(self, outputs: Outputs, progress: Progress) -> None:
        self._outputs, self._segmenter, self._progress = outputs, outputs.segmenter, progress
        self._threads = min(outputs.options.threads or usable_cores(), _MOST_THREADS)
        # Each of the three stages may hold this much. Until an image has been seen, they hold one.
        self._room = self._segmenter.budget.image_bytes // 3
        self._largest_image = self._largest_batch = 0

    def run(self, items: Sequence[Item]) -> Iterator[Outcome]:
        """What became of each image. A file that cannot be used is an outcome; other errors end the run."""
        working = self._threads + self._segmenter.budget.runs
        loaded = ordered_map(
            self._load, items, self._threads, lambda: self._at_once(self._largest_image, 4 * self._threads)
        )
        finished = ordered_map(
            self._finish, self._batches(loaded), working, lambda: self._at_once(self._largest_batch, working)
        )
        for outcomes in finished:
            yield from outcomes

    def _at_once(self, size: int, most: int) -> int:
        return min(max(self._room // size, 1), most) if size else 1

    def _load(self, item: Item) -> _Loaded | Outcome:
        try:
            picture = Picture(item.path, self._segmenter, self._outputs.options)
            self._largest_image = max(self._largest_image, picture.held, 1)
            if not picture.in_memory:
                return _Loaded(item, picture, None, 1)
            batch = picture.route().paying_batch
        except InputError as error:
            return Outcome(item, error)
        if batch == 1:
            return _Loaded(item, picture, None, 1)
        return _Loaded(item, picture, picture.pixels.read(slice(0, 1), Window(0, 0, *picture.size)), batch)

    def _batches(self, loaded: Iterable[_Loaded | Outcome]) -> Iterator[list[_Loaded] | Outcome]:
        waiting: dict[tuple[object, ...], list[_Loaded]] = {}
        for one in loaded:
            if isinstance(one, Outcome):
                yield one
                continue
            key = one.picture.size, one.picture.image.dtype, one.frames is None
            waiting.setdefault(key, []).append(one)
            size = len(waiting[key]) * one.picture.held
            if one.frames is None:  # its tiles take memory too
                size += self._segmenter.budget.bytes_under_way(one.picture.size)
            self._largest_batch = max(self._largest_batch, size, 1)
            if len(waiting[key]) >= one.batch or size > self._room:
                yield waiting.pop(key)
            held = [each.picture.held for batch in waiting.values() for each in batch]
            if len(held) > _MOST_WAITING or sum(held) > self._room:
                yield waiting.pop(next(iter(waiting)))
        yield from waiting.values()

    def _finish(self, batch: list[_Loaded] | Outcome) -> list[Outcome]:
        if isinstance(batch, Outcome):
            self._progress.advance(1)
            return [batch]
        pieces = None
        if batch[1:]:
            # If the batch fails, each image runs alone, which finds the one at fault or takes less memory.
            with suppress(InputError, DeviceMemoryError):
                array = np.concatenate([one.frames for one in batch if one.frames is not None])
                pixels = Pixels.of(array, [str(one.item.path) for one in batch])
                route = self._segmenter.route_of(pixels, self._outputs.options.request)
                tiling, pieces = route.tiling, list(route.pieces(pixels))
        outcomes = []
        for index, (item, picture, _, _) in enumerate(batch):
            try:
                with picture:
                    if pieces is None:
                        written = self._outputs.segment(picture, item.name, self._progress.advance)
                    else:
                        own = [
                            Piece(kind, 0, window, values[index - first :][:1])
                            for kind, first, window, values in pieces
                            if 0 <= index - first < len(values)
                        ]
                        written = self._outputs.write_whole(picture, item.name, tiling, own)
                        self._progress.advance(1)
                outcomes.append(Outcome(item, written))
            except InputError as error:
                self._progress.advance(1)
                outcomes.append(Outcome(item, error))
        return outcomes
