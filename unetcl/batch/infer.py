"""`unetcl infer`: from images and a network to a results folder and its run.json."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from unetcl import __version__
from unetcl.batch.advice import one_class_advice
from unetcl.batch.cases import other_files
from unetcl.batch.crew import Crew
from unetcl.batch.dispatch import Dispatcher
from unetcl.batch.inputs import Inputs, check_outside_stores
from unetcl.batch.names import result_names
from unetcl.batch.options import Options, Settings
from unetcl.batch.outputs import file_names
from unetcl.batch.picture import Picture
from unetcl.batch.progress import Progress
from unetcl.batch.results import Results, open_results
from unetcl.batch.stages import Done, Failed, Item, Outcome
from unetcl.errors import InputError
from unetcl.formats.source import ReadOptions
from unetcl.graph import Window
from unetcl.segment.network import Network
from unetcl.segment.pixels import Piece
from unetcl.segment.pool import note_missing_gpu
from unetcl.segment.preprocess import fixed_scaling
from unetcl.segment.segmenter import recipe_for

log = logging.getLogger("unetcl")
FORMAT_VERSION = 1
_REPEATS = 5  # notices of one kind that are shown


def infer(
    inputs: Inputs,
    network: Network,
    read_options: ReadOptions,
    options: Options,
    folder: Path,
    failed: Callable[[str], None],
) -> dict[str, Any]:
    """Segment the images, and return what run.json holds. `failed` hears of each input that is given up."""
    start = time.perf_counter()
    options = _settled(options, network, inputs.single)
    check_outside_stores(folder, inputs)
    compares = bool(options.dump or (inputs.single and options.devices[1:]))
    settings = Settings.of(network.source, options)
    if not (options.probabilities or options.dump):
        network = network.for_masks()
    with ExitStack() as stack:
        stack.enter_context(_few_repeats())
        picture = None
        if inputs.single:  # first: it decodes while the devices open, and if it cannot run leaves no folder
            picture = stack.enter_context(Picture(inputs.images[0].path, network, options))
            picture.decode_ahead()
        crew = Crew(network, options, len(inputs.images), compares, stack)
        if picture:
            if crew.pool:
                note_missing_gpu(crew.pool.engines[0], options.device_choice)
            picture.on(crew.segmenter).route()
        results = stack.enter_context(open_results(folder, settings))
        names = result_names(inputs.images, results.record.latest)
        items = [
            Item(image.path, image.absolute, name, other_files(image.path, network), image.sidecars)
            for image, name in zip(inputs.images, names, strict=True)
        ]
        run = _Run(crew, options, results, compares, failed)
        for path, problem in inputs.problems.items():
            run.fail(path, problem)
        if picture:
            run.one(items[0], picture)
        else:
            run.many(items)
        run.timings["total_s"] = time.perf_counter() - start
        report = run.report(read_options)
        if run.images["done"] or run.images["skipped"]:
            results.publish_run(report)
    return report


def _settled(options: Options, network: Network, single: bool) -> Options:
    """With the defaults that depend on the inputs. What would fail for every image fails here, once."""
    if options.scheduler is not None and not options.scheduler.strip():
        raise InputError("The scheduler's address is empty. Give the one that `dask scheduler` prints.")
    if options.dump and options.scheduler:
        raise InputError("Dumps are made on this machine's devices. Leave out --dump or --scheduler.")
    recipe_for(network, options.request)
    fixed_scaling(network.recipe.preprocessing, "u1", network.graph.input_channels)
    return replace(
        options,
        overlay=single if options.overlay is None else options.overlay,
        dump=single and not options.scheduler if options.dump is None else options.dump,
    )


class _Run:
    def __init__(
        self, crew: Crew, options: Options, results: Results, compares: bool, failed: Callable[[str], None]
    ) -> None:
        self._crew, self._options, self._results, self._failed = crew, options, results, failed
        self._compared = crew.pool.engines if compares and crew.pool else []
        self._network, self._stages = crew.segmenter.network, crew.stages(results.drafts)
        self.timings: dict[str, Any] = {}
        self.images: dict[str, Any] = {"done": 0, "skipped": 0, "failed": []}
        self._details: dict[str, Any] = {"dumps": None}

    def fail(self, path: str, problem: str) -> None:
        self.images["failed"].append({"path": path, "error": problem})
        self._failed(problem)

    def one(self, item: Item, picture: Picture) -> None:
        (done,) = self._results.publish([self._checked(item, picture)])
        if isinstance(done, Failed):
            raise InputError(done.problem)
        self.images["done"] = 1
        facts = {"path": item.path, "frames": picture.image.frames, "size": list(picture.size)}
        self._details["image"] = facts | picture.route().facts() | {"foreground": done.foreground}
        self._details["files"] = [
            {"path": str(self._results.folder / file), "bytes": signature.size}
            for file, signature in done.signatures.items()
        ]
        if done.only_class is not None:
            log.warning("The mask is all class %d. %s", done.only_class, one_class_advice(picture))

    def _checked(self, item: Item, picture: Picture) -> Done:
        """One image in this thread, with the other devices' masks and the dumps where they are wanted."""
        for file in file_names(item.name, picture).values():
            self._results.check_file(file)
        if not self._compared:
            return self._timed(item, picture)
        from unetcl.batch.checked import check_of

        check = check_of(picture, item.name, self._results, self._compared)
        if self._options.dump:
            check.check_room()
        runs = [check.run(engine) for engine in self._compared]
        if check.gives_result:
            piece = Piece("mask", 0, Window(0, 0, *picture.size), runs[0].mask[None])
            done = self._stages.write(item, picture, [piece])
        else:
            done = self._timed(item, picture)
        self.timings["devices"] = {label: run.timings for label, run in zip(check.labels, runs, strict=True)}
        self._details["agreement"] = check.agreement(runs)
        self._details["compared_window"] = check.compared_window
        if self._options.dump:
            self._details["dumps"] = check.dump(runs)
        return done

    def _timed(self, item: Item, picture: Picture) -> Done:
        start = time.perf_counter()
        with Progress(1) as progress:
            done = self._stages.segment(item, picture, progress.advance)
        self.timings["segment_s"] = time.perf_counter() - start
        return done

    def many(self, items: list[Item]) -> None:
        left = [item for item in items if self._options.dump or not self._results.is_done(item)]
        self.images["skipped"] = len(items) - len(left)
        one_class: list[Item] = []
        start = time.perf_counter()
        with Progress(len(left)) as progress, closing(self._outcomes(left, progress)) as arriving:
            for outcomes in arriving:
                for outcome in self._results.publish(outcomes, self._crew.clerk):
                    if isinstance(outcome, Failed):
                        self.fail(outcome.item.path, outcome.problem)
                        continue
                    self.images["done"] += 1
                    one_class += [outcome.item] * (outcome.only_class is not None)
        self.timings["segment_s"] = time.perf_counter() - start
        self.images["one_class"] = len(one_class)
        if one_class:
            with suppress(InputError), self._stages.open(min(one_class)) as picture:
                log.warning(
                    "%d of %d masks are all one class, the first that of %s. %s",
                    *(len(one_class), self.images["done"], picture.path, one_class_advice(picture)),
                )

    def _outcomes(self, items: Sequence[Item], progress: Progress) -> Generator[list[Outcome], None, None]:
        if not self._compared:
            work = self._crew.work(self._results.drafts, len(items))
            yield from Dispatcher(items, self._crew.room, progress).outcomes(work)
            return
        for item in items:
            try:
                with self._stages.open(item) as picture:
                    yield [self._checked(item, picture)]
            except InputError as error:
                yield [Failed(item, str(error))]

    def report(self, read_options: ReadOptions) -> dict[str, Any]:
        source = self._network.source
        return {
            "format_version": FORMAT_VERSION,
            "unetcl": __version__,
            "model": {
                "name": source.name,
                "format": source.format,
                "path": source.path and str(source.path),
                "sha256": source.sha256,
                "read_options": asdict(read_options),
            },
            "options": asdict(self._options) | asdict(source.recipe),
            "output": self._network.output.description,
            "devices": self._crew.devices(),
            "images": self.images,
            **self._details,
            "timings": self.timings,
        }


@contextmanager
def _few_repeats() -> Iterator[None]:
    """A notice is said once, and one that holds for each of ten thousand images does not bury the rest."""
    seen: Counter[str] = Counter()
    said: set[str] = set()

    def shown(record: logging.LogRecord) -> bool:
        kind = getattr(record, "kind", record.msg)
        if seen[kind] >= _REPEATS or record.getMessage() in said:
            return False
        said.add(record.getMessage())
        seen[kind] += 1
        if seen[kind] == _REPEATS:
            record.msg += " (No more notices of this kind are shown.)"
        return True

    log.addFilter(shown)
    try:
        yield
    finally:
        log.removeFilter(shown)
