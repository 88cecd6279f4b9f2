"""One image on several devices, or with dumps: what shows that the result is right."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.engine import Engine, RunSpec
from unetcl.batch.picture import Picture, middle
from unetcl.batch.results import Results
from unetcl.graph import Window
from unetcl.graph.shape import Array
from unetcl.images.write import write_mask
from unetcl.npy import write_npy
from unetcl.segment.pixels import Request, assembled
from unetcl.segment.pool import describe_engines
from unetcl.segment.prepare import Prepared
from unetcl.segment.segmenter import Segmenter
from unetcl.validate.dumps import dump_bytes, write_dumps

_DUMPED_WHOLE = 1.25 * 512 * 512  # pixels
_DUMP_SIDE = 256  # of the window in a larger image
_COMPARED_WHOLE = 4096 * 4096  # in a larger image the devices are compared on the dumps' window
_QUICK = 1.0  # seconds within which a large image's first run is repeated, to time it without the builds


class DeviceRun(NamedTuple):
    mask: Array
    timings: dict[str, float]


class Check:
    """The first frame, on each engine, with none of the options that change the network's own answer."""

    def __init__(self, picture: Picture, name: str, results: Results, engines: Sequence[Engine]) -> None:
        self._picture, self._name, self._results, self._engines = picture, name, results, engines
        self._network, options = picture.segmenter.network, picture.options
        self.labels = [device["label"] for device in describe_engines(engines)]
        frames, fixed = picture.first_frame(), self._network.geometry.fixed_size
        whole = Window(0, 0, *frames.size)
        if fixed:
            window = middle(frames.size, fixed)
        else:
            small = math.prod(frames.size) <= _DUMPED_WHOLE
            window = whole if small else middle(frames.size, (_DUMP_SIDE, _DUMP_SIDE))
        self.window = None if window == whole else window
        self._dumped = frames.part(window)
        self.compared_window = self.window if math.prod(frames.size) > _COMPARED_WHOLE else None
        self._compared = frames.part(self.compared_window or whole)
        spec = RunSpec(pads=self._network.geometry.fit(*self._dumped.size))
        self._shape = spec.input_shape((1, *self._dumped.size, picture.channels))
        self._request = Request(
            tta=False,
            resize=False,
            tile=None if self._network.geometry.is_global else options.tile,
        )
        recipe = self._network.recipe
        self._plain = (
            recipe if self._network.classes == 1 else replace(recipe, threshold=None, multi_label=False)
        )
        # Whether the first engine's mask is already the one that was asked for.
        self.gives_result = (
            self._request[:3] == options.request[:3]
            and not (recipe.tta or recipe.resize)
            and self._plain == self._network.recipe
            and picture.image.frames == 1
            and not self.compared_window
        )
        # Each device's mask, and the layer path's buffers with a tensor on its way to the disk.
        picture.held += len(engines) * math.prod(self._compared.size)
        if options.dump:
            picture.held += 4 * 4 * max(map(math.prod, self._network.graph.shapes(self._shape).values()))

    def check_room(self) -> None:
        self._results.check_dumps(self._name)
        size = len(self._engines) * dump_bytes(self._network.source.graph, self._shape)
        self._results.staging.check_room(size, "The dumps", "pass --no-dump")

    def run(self, engine: Engine) -> DeviceRun:
        """The mask, the first run's time and, if that was short, a second's."""
        frames, request = self._compared, self._request
        network = replace(self._network, source=replace(self._network.source, recipe=self._plain))
        segmenter = Segmenter(network, engine, self._picture.segmenter.budget)
        timings = {}
        for key in "first_s", "again_s":
            start = time.perf_counter()
            mask = segmenter.retrying(lambda: self._mask(segmenter, frames, request))
            timings[key] = time.perf_counter() - start
            if self.window and timings[key] > _QUICK:
                break
        return DeviceRun(mask, timings)

    def _mask(self, segmenter: Segmenter, frames: Prepared, request: Request) -> Array:
        picture = self._picture
        route = segmenter.route(
            (1, *frames.size, picture.channels), picture.image.dtype, request, picture.held
        )
        return assembled(route.pieces_of(frames), (1, *frames.size)).reshape(frames.size)

    def agreement(self, runs: Sequence[DeviceRun]) -> list[dict[str, Any]]:
        return [
            {
                "devices": [self.labels[0], label],
                "pixels": run.mask.size,
                "different": int(np.count_nonzero(run.mask != runs[0].mask)),
            }
            for label, run in zip(self.labels[1:], runs[1:], strict=True)
        ]

    def dump(self, runs: Sequence[DeviceRun]) -> dict[str, Any]:
        """Replace the image's dump folder. Returns its entry in run.json."""
        x = self._picture.segmenter.network_input(self._dumped)
        (folder := self._results.staging.path()).mkdir()
        write_npy(folder / "input.npy", x)
        for label, engine, run in zip(self.labels, self._engines, runs, strict=True):
            start = time.perf_counter()
            (folder / label).mkdir()
            write_dumps(engine, x, folder / label)
            write_mask(folder / label / "mask.png", run.mask, self._network.mask_channels)
            run.timings["dumps_s"] = time.perf_counter() - start
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        self._results.publish_dumps(self._name, folder)
        return {
            "folder": self._name,
            "image": os.path.abspath(self._picture.path),
            "window": self.window and list(self.window),
            "devices": self.labels,
            "layers": len(self._network.graph.layers),
            "bytes": size,
        }
