"""A Dask worker's side of a job: its engine, and the stages if it sees the files."""

import logging
import os
import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from unetcl.backends import open_engine
from unetcl.backends.engine import RunSpec
from unetcl.batch.dispatch import MemoryGate
from unetcl.batch.drafts import Drafts
from unetcl.batch.record import stamp_of
from unetcl.batch.stages import Item, Outcome, Stages
from unetcl.errors import DeviceMemoryError, UnetclError
from unetcl.graph.shape import Array
from unetcl.memory import default_limit
from unetcl.segment.budget import Budget
from unetcl.segment.pool import EnginePool
from unetcl.segment.segmenter import Segmenter

log = logging.getLogger("unetcl")
_SHARE = 0.75  # of the worker's memory limit; Dask pauses it at 0.8
_TASK_SECONDS = 5.0  # after which a task starts no further image, so that a kill loses little
_ALLOWANCE_SHARE = 8  # each thread's part of the room for images


class Station:
    def __init__(self, model: bytes, memory_limit: int | None) -> None:
        self._network, self._options = pickle.loads(model)
        self._limit = int(_SHARE * memory_limit) if memory_limit else default_limit()
        self._lock = threading.Lock()
        self._segmenter: Segmenter | None = None
        self._stages: Stages | None = None
        self._fitting: set[Any] = set()

    def answer(self, message: bytes) -> bytes:
        name, *arguments = pickle.loads(message)
        try:
            return pickle.dumps((getattr(self, name)(*arguments), None), 5)
        except (UnetclError, OSError) as error:
            return pickle.dumps((None, error))

    def _opened(self) -> Segmenter:
        with self._lock:
            if not self._segmenter:
                options = self._options
                device = next(iter(options.devices), None)
                pool = EnginePool(
                    [
                        open_engine(
                            self._network.graph, device, options.precision, options.threads, self._limit
                        )
                    ]
                )
                budget = Budget(self._network, pool, self._limit, pool.runs)
                self._segmenter, self._gate = (
                    Segmenter(self._network, pool, budget),
                    MemoryGate(budget.image_bytes // 2),
                )
            return self._segmenter

    def run(self, pixels: Array, spec: RunSpec) -> Array:
        runner = self._opened().runner
        if (shape := spec.input_shape(pixels.shape)) not in self._fitting:
            if runner.bytes_needed(shape) > _SHARE * self._limit:
                raise DeviceMemoryError("A worker has too little memory. Raise its --memory-limit.")
            self._fitting.add(shape)
        return runner.run(pixels, spec)

    def files(self, items: list[Item], stamps: dict[str, str], drafts: str) -> tuple[Any, ...]:
        """The outcomes, the items that cannot be seen from here, and notices. It may leave some items."""
        if not os.access(drafts, os.W_OK):  # its name is random, so it is the command's
            return [], items, []
        segmenter = self._opened()
        with self._lock:
            allowance = segmenter.budget.image_bytes // _ALLOWANCE_SHARE
            self._stages = self._stages or Stages(segmenter, self._options, Drafts(drafts), allowance)
        task = _Task(self._gate)
        unseen = []

        def seen() -> Iterator[Item]:
            """Another file of the same name is not the image."""
            deadline = time.monotonic() + _TASK_SECONDS
            for item in items:
                if _stamp(item.absolute) == stamps.get(item.name, ""):
                    yield item._replace(path=item.absolute)
                else:
                    unseen.append(item)
                if time.monotonic() > deadline:
                    return

        log.addHandler(task)
        try:
            self._stages.run(seen(), task)
        finally:
            log.removeHandler(task)
            task.reserve(0)
        return task.outcomes, unseen, task.notices


def _stamp(path: str) -> str | None:
    with suppress(OSError):
        return stamp_of(path)
    return None


class _Task(logging.Handler):
    """The stages' coordinator, which keeps what they report for the task's answer."""

    def __init__(self, gate: MemoryGate) -> None:
        super().__init__()
        self.outcomes: list[Outcome] = []
        self.notices: list[tuple[str, str]] = []
        self._gate = gate

    def deliver(self, outcomes: list[Outcome]) -> None:
        self.outcomes += outcomes

    def advance(self, share: float) -> None:
        pass

    def reserve(self, nbytes: int) -> None:
        self._gate.reserve(nbytes)

    def emit(self, record: logging.LogRecord) -> None:
        self.notices.append((record.getMessage(), str(getattr(record, "kind", record.msg))))
