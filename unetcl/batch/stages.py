"""The stages of every image: read, segment, write. Threads, worker processes and Dask all run these."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from unetcl.batch.drafts import Drafts, Signature
from unetcl.batch.options import Options
from unetcl.batch.outputs import Outputs, file_names
from unetcl.batch.picture import Picture
from unetcl.errors import DeviceMemoryError, InputError
from unetcl.files import remove
from unetcl.segment.pixels import Piece, Pixels
from unetcl.segment.route import Route
from unetcl.segment.segmenter import Segmenter
from unetcl.segment.threads import ordered_map

_WRITING_FOR_A_GPU = 8  # threads
_WRITING_BYTES = 16 << 20  # a piece of a volume, and the copies that its writers make


class Item(NamedTuple):
    path: str  # as the user would write it
    absolute: str
    name: str  # what its results' names start with
    others: tuple[str, ...] = ()  # the other files of its case
    sidecars: bool = True  # False where there are none to look for


class Done(NamedTuple):
    """An image whose files are drafts. Both tables are by a file's name in the results folder."""

    item: Item
    stamp: str
    paths: dict[str, str]
    signatures: dict[str, Signature]
    only_class: int | None  # where the mask holds no other
    foreground: float  # the share of pixels that are not class 0


class Failed(NamedTuple):
    item: Item
    problem: str


Outcome = Done | Failed


class Coordinator(Protocol):
    """Whoever handed out the items."""

    def deliver(self, outcomes: list[Outcome]) -> None: ...

    def advance(self, share: float) -> None:
        """A share of an image that is not yet delivered has been done; or undone, if it is negative."""

    def reserve(self, nbytes: int) -> None:
        """Wait until this thread may hold so much, in place of what it held."""


class Stages:
    """Several threads may run these. Each may hold `allowance` bytes of images without asking."""

    def __init__(self, segmenter: Segmenter, options: Options, drafts: Drafts, allowance: int) -> None:
        self.segmenter, self.options, self.drafts, self.allowance = segmenter, options, drafts, allowance

    def run(self, items: Iterable[Item], coordinator: Coordinator) -> None:
        """A file that cannot be used is an outcome; other errors end the run.

        Small images of one size run as full batches.
        """
        waiting: dict[Any, list[tuple[Item, Picture]]] = defaultdict(list)
        held = 0
        for item in items:
            try:
                picture, batch = self._open_for_batch(item)
            except InputError as error:
                coordinator.deliver([Failed(item, _naming(item.path, error))])
                continue
            if batch == 1:
                self._alone(item, picture, coordinator)
                continue
            image = picture.image
            key = batch, picture.size, image.scale_dtype, image.metadata.nodata
            waiting[key].append((item, picture))
            held += picture.held
            while (full := len(waiting.get(key, ())) >= batch) or held > self.allowance:
                due = key if full else next(iter(waiting))
                held -= sum(each.held for _, each in waiting[due])
                self._group(waiting.pop(due), due[0], coordinator)
        for key, group in waiting.items():
            self._group(group, key[0], coordinator)

    def open(self, item: Item) -> Picture:
        return Picture(item.path, self.segmenter.network, self.options, item.sidecars).on(self.segmenter)

    def _open_for_batch(self, item: Item) -> tuple[Picture, int]:
        """The image, and how many like it make a batch."""
        with ExitStack() as on_failure:
            picture = on_failure.enter_context(self.open(item))
            route = picture.route()
            on_failure.pop_all()
        batch = route.paying_batch if picture.in_memory else 1
        while batch > 1 and batch * picture.held > self.allowance:
            batch //= 2
        return picture, batch

    def _group(self, group: list[tuple[Item, Picture]], batch: int, coordinator: Coordinator) -> None:
        """Each size of batch costs the engine a plan, so what fills none runs in quarters, or alone."""
        while group:
            count = next(count for count in (batch, batch // 4, 1) if 0 < count <= len(group))
            some, group = group[:count], group[count:]
            if count > 1 and (outcomes := self._together(some)):
                coordinator.deliver(outcomes)
                continue
            for item, picture in some:
                self._alone(item, picture, coordinator)

    def _together(self, group: list[tuple[Item, Picture]]) -> list[Outcome] | None:
        """None if the batch fails. Each image alone then finds the one at fault, or takes less memory."""
        array = np.stack([picture.array for _, picture in group])
        pixels = Pixels.of(array, [item.path for item, _ in group])
        pixels = pixels._replace(nodata_in=group[0][1].pixels.nodata_in)
        with suppress(InputError, DeviceMemoryError):
            route = self.segmenter.route_of(pixels, self.options.request)
            pieces: list[list[Piece]] = [[] for _ in group]
            for kind, first, window, values in route.pieces(pixels):
                for index in range(len(values)):
                    pieces[first + index].append(Piece(kind, 0, window, values[index : index + 1]))
            return [self.write(*one, own) for one, own in zip(group, pieces, strict=True)]
        return None

    def _alone(self, item: Item, picture: Picture, coordinator: Coordinator) -> None:
        outcome: Outcome
        large = not picture.in_memory
        try:
            with picture:
                needed = picture.held + picture.route().bytes_under_way
                if large := large or needed > self.allowance:
                    coordinator.reserve(needed)
                outcome = self.segment(item, picture, coordinator.advance if large else lambda _: None)
        except InputError as error:
            outcome = Failed(item, _naming(item.path, error))
        if large:
            coordinator.reserve(0)
        coordinator.deliver([outcome])

    def segment(self, item: Item, picture: Picture, advance: Callable[[float], None]) -> Done:
        """Run one image, and write its files as the pieces come. What `advance` hears adds up to nothing."""

        def attempt() -> Done:
            shares: list[float] = []

            def progress(share: float) -> None:
                shares.append(share)
                advance(share)

            try:
                return self.write(item, picture, picture.route().pieces(picture.pixels, progress))
            finally:
                advance(-sum(shares))

        try:
            return self.segmenter.retrying(attempt)
        except InputError as error:
            raise InputError(_naming(item.path, error)) from None

    def write(self, item: Item, picture: Picture, pieces: Iterable[Piece]) -> Done:
        names = file_names(item.name, picture)
        paths = {kind: self.drafts.path(name) for kind, name in names.items()}
        try:
            with Outputs(paths, picture, self.drafts) as outputs:
                deque(ordered_map(outputs.add, pieces, self._writing_threads(picture)), 0)
        except BaseException:
            for path in paths.values():
                remove(path)
            raise
        written = {names[kind]: os.fspath(path) for kind, path in paths.items()}
        signatures = {name: Signature.of(path) for name, path in written.items()}
        return Done(item, picture.stamp, written, signatures, outputs.only_class, outputs.foreground)

    def _writing_threads(self, picture: Picture) -> int:
        """A GPU makes a large image's pieces sooner than one thread writes them, and must not wait."""
        if picture.in_memory or self.segmenter.runner.kind != "gpu":
            return 1
        if isinstance(route := picture.route(), Route):
            return min(len(route.tiling), _WRITING_FOR_A_GPU)
        return min((self.allowance - picture.held) // _WRITING_BYTES, _WRITING_FOR_A_GPU)


def _naming(path: str, error: InputError) -> str:
    return str(error) if path in str(error) else f"{path}: {error}"
