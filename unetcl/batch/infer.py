"""`unetcl infer`: from arguments to a results folder and its run.json."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from unetcl import __version__
from unetcl.batch.inputs import Inputs, result_names
from unetcl.batch.options import Options
from unetcl.batch.outputs import Outputs, Written
from unetcl.batch.picture import Picture
from unetcl.batch.pipeline import Item, Outcome, Pipeline
from unetcl.batch.progress import Progress
from unetcl.batch.record import stamp_of
from unetcl.batch.results import open_results
from unetcl.errors import InputError
from unetcl.formats.source import ReadOptions, Source
from unetcl.graph import Window
from unetcl.segment.budget import Budget
from unetcl.segment.network import Network
from unetcl.segment.pixels import Piece
from unetcl.segment.pool import EnginePool, describe_engines, note_missing_gpu, open_compared, open_pool
from unetcl.segment.preprocess import fixed_scaling
from unetcl.segment.segmenter import Segmenter, recipe_for

log = logging.getLogger("unetcl")
FORMAT_VERSION = 1
_REPEATS = 5  # notices of one kind that are shown


def infer(
    inputs: Inputs,
    source: Source,
    read_options: ReadOptions,
    options: Options,
    folder: Path,
    failed: Callable[[str], None],
) -> dict[str, Any]:
    """Segment the images, and return what run.json holds. `failed` hears of each input that is given up."""
    start = time.perf_counter()
    if options.scheduler is not None and not options.scheduler.strip():
        raise InputError("The scheduler's address is empty. Give the one that `dask scheduler` prints.")
    if options.dump and options.scheduler:
        raise InputError("Dumps are made on this machine's devices. Leave out --dump or --scheduler.")
    options = replace(
        options,
        overlay=inputs.single if options.overlay is None else options.overlay,
        dump=inputs.single and not options.scheduler if options.dump is None else options.dump,
    )
    network = Network.of(source)
    recipe_for(network, options.request)
    fixed_scaling(
        source.recipe.preprocessing, "u1", network.graph.input_channels
    )  # a wrong --mean fails once, here
    with ExitStack() as stack:
        stack.enter_context(_few_repeats())
        run = _Run(inputs, network, options, stack, failed)
        if inputs.single:  # opened first, so that an image that cannot run leaves no folder behind
            picture = stack.enter_context(Picture(inputs.images[0].path, run.segmenter, options))
            picture.route()
        results = stack.enter_context(open_results(folder))
        owners = {name: entry.image for name, entry in results.record.latest.items()}
        names = result_names(inputs.images, owners)
        items = [Item(image.path, name) for image, name in zip(inputs.images, names, strict=True)]
        outputs = Outputs(run.segmenter, options, results)
        if inputs.single:
            run.one(picture, items[0].name, outputs)
        else:
            run.many(items, outputs)
        run.timings["total_s"] = time.perf_counter() - start
        record = run.record(read_options)
        if record["images"]["done"] or record["images"]["skipped"]:
            results.publish_run(record)
    return record


class _Run:
    def __init__(
        self,
        inputs: Inputs,
        network: Network,
        options: Options,
        stack: ExitStack,
        failed: Callable[[str], None],
    ) -> None:
        self._network, self._options, self._failed = network, options, failed
        self._compares = bool(options.dump or (inputs.single and options.devices[1:]))
        self._team: EnginePool | None = None
        worker: Any
        if options.scheduler is not None:
            from unetcl.batch.cluster import open_cluster

            worker = stack.enter_context(open_cluster(network.graph, options))
            runs = worker.runs
        elif self._compares:
            self._team = EnginePool(open_compared(network.graph, options.device_choice))
            worker, runs = self._team.engines[0], 1
        else:
            worker = self._team = open_pool(network.graph, options.device_choice)
            runs = worker.runs
        if self._team and inputs.single:
            note_missing_gpu(self._team.engines[0], options.device_choice)
        self.segmenter = Segmenter(
            network, worker, Budget(network, self._team or worker, options.max_memory, runs)
        )
        self.timings: dict[str, Any] = {}
        self._images: dict[str, Any] = {"done": 0, "skipped": 0, "failed": []}
        self._details: dict[str, Any] = {"dumps": None}
        for path, problem in inputs.problems.items():
            self._fail(path, problem)

    def _fail(self, path: Path | str, problem: str) -> None:
        self._images["failed"].append({"path": str(path), "error": problem})
        self._failed(problem)

    def one(self, picture: Picture, name: str, outputs: Outputs) -> None:
        written = self._segment(picture, name, outputs)
        self._images["done"] = 1
        tiling = picture.route().tiling
        self._details["image"] = {
            "path": str(picture.path),
            "frames": picture.image.frames,
            "size": list(picture.size),
            "resized_to": self._network.trained_size if self._options.resize else None,
            "tiles": len(tiling),
            "blended": tiling.blended,
            "foreground": written.foreground,
        }
        paths = [outputs.results.folder / file for file in written.files]
        self._details["files"] = [{"path": str(path), "bytes": path.stat().st_size} for path in paths]
        if written.only_class is not None:
            log.warning("The mask is all class %d. %s", written.only_class, outputs.one_class_advice(picture))

    def _segment(self, picture: Picture, name: str, outputs: Outputs) -> Written:
        """One image alone, with the other devices' masks and the dumps where they are wanted."""
        outputs.check(picture, name)
        if not (self._compares and self._team):
            return self._timed(picture, name, outputs)
        from unetcl.batch.checked import Check

        check = Check(picture, name, outputs, self._team.engines)
        if self._options.dump:
            check.check_room()
        runs = [check.run(engine) for engine in self._team.engines]
        if check.gives_result:
            piece = Piece("mask", 0, Window(0, 0, *picture.size), runs[0].mask[None])
            written = outputs.write(picture, name, picture.route().tiling, [piece])
        else:
            written = self._timed(picture, name, outputs)
        self.timings["devices"] = {label: run.timings for label, run in zip(check.labels, runs, strict=True)}
        self._details["agreement"] = check.agreement(runs)
        self._details["compared_window"] = check.compared_window
        if self._options.dump:
            self._details["dumps"] = check.dump(runs)
        return written

    def _timed(self, picture: Picture, name: str, outputs: Outputs) -> Written:
        start = time.perf_counter()
        with Progress(1) as progress:
            written = outputs.segment(picture, name, progress.advance)
        self.timings["segment_s"] = time.perf_counter() - start
        return written

    def many(self, items: list[Item], outputs: Outputs) -> None:
        left = [item for item in items if self._options.dump or not _is_done(item, outputs)]
        self._images["skipped"] = len(items) - len(left)
        one_class: list[Path] = []
        start = time.perf_counter()
        with Progress(len(left)) as progress:
            run = self._dump_each(left, outputs) if self._compares else Pipeline(outputs, progress).run(left)
            for item, result in run:
                if isinstance(result, InputError):
                    self._fail(item.path, str(result))
                    continue
                self._images["done"] += 1
                one_class += [item.path] * (result.only_class is not None)
        self.timings["segment_s"] = time.perf_counter() - start
        self._images["one_class"] = len(one_class)
        if one_class:
            with suppress(InputError), Picture(one_class[0], self.segmenter, self._options) as picture:
                log.warning(
                    "%d of %d masks are all one class, the first that of %s. %s",
                    *(len(one_class), self._images["done"], picture.path, outputs.one_class_advice(picture)),
                )

    def _dump_each(self, items: Sequence[Item], outputs: Outputs) -> Iterator[Outcome]:
        for item in items:
            try:
                with Picture(item.path, self.segmenter, self._options) as picture:
                    yield Outcome(item, self._segment(picture, item.name, outputs))
            except InputError as error:
                yield Outcome(item, error)

    def record(self, read_options: ReadOptions) -> dict[str, Any]:
        source, worker = self._network.source, self.segmenter.runner
        cluster = {"label": "cluster", "selector": self._options.scheduler, "description": worker.description}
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
            "options": asdict(self._options) | {"preprocessing": asdict(source.recipe.preprocessing)},
            "devices": describe_engines(self._team.engines)
            if self._team
            else [cluster | {"precision": worker.precision}],
            "images": self._images,
            **self._details,
            "timings": self.timings,
        }


def _is_done(item: Item, outputs: Outputs) -> bool:
    with suppress(OSError):
        return outputs.results.is_done(item.name, item.path, stamp_of(item.path), outputs.settings)
    return False


@contextmanager
def _few_repeats() -> Iterator[None]:
    """Keeps a notice that holds for each of ten thousand images from burying the rest."""
    seen: Counter[str] = Counter()

    def shown(record: logging.LogRecord) -> bool:
        kind = getattr(record, "kind", record.msg)
        seen[kind] += 1
        if seen[kind] == _REPEATS:
            record.msg += " (No more notices of this kind are shown.)"
        return seen[kind] <= _REPEATS

    log.addFilter(shown)
    try:
        yield
    finally:
        log.removeFilter(shown)
