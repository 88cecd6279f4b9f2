"""A Dask cluster as one worker.

The client reads the images and writes the results, so the workers need no files: each gets the model once,
then pixels, and returns masks. Dask runs a dead worker's tasks again elsewhere.
"""

import logging
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from unetcl import __version__
from unetcl.backends import open_engine
from unetcl.backends.engine import Engine, Precision, RunSpec
from unetcl.batch.options import Options
from unetcl.errors import DeviceError, DeviceMemoryError, InputError, UnetclError
from unetcl.graph import Graph, Shape
from unetcl.graph.shape import Array
from unetcl.segment.memory import default_limit

try:
    import dask
    import distributed
except ImportError as error:
    raise DeviceError(f"--scheduler needs Dask ({error}). Install the 'cluster' extra.") from None

log = logging.getLogger("unetcl")
_PREFIX = "unetcl-model-"
_FEWEST_LANES = 4
_PATIENCE = 5.0  # seconds between looks at a task that has not ended


class _ModelPlugin(distributed.WorkerPlugin):
    """The scheduler hands this to every worker, also to those that join later."""

    def __init__(self, graph: Graph, device: str | None, precision: Precision, threads: int | None) -> None:
        self.arguments, self.version = (graph, device, precision, threads), __version__

    def setup(self, worker: Any) -> None:
        self._lock = threading.Lock()
        self._engine: Engine | None = None
        self._room = 0.6 * (worker.memory_manager.memory_limit or default_limit())  # Dask spills past that
        self._fitting: set[Shape] = set()

    def run(self, pixels: Array, job: RunSpec) -> Array:
        if self.version != __version__:
            raise DeviceError(
                f"A worker has unetcl {__version__}, but this is {self.version}. Install the same."
            )
        with self._lock:
            engine = self._engine = self._engine or open_engine(*self.arguments)
            if engine.kind != "gpu" and (shape := job.input_shape(pixels.shape)) not in self._fitting:
                if engine.bytes_needed(shape) > self._room:
                    raise DeviceMemoryError("A worker has too little memory. Raise its --memory-limit.")
                self._fitting.add(shape)
            return engine.run(pixels, job)


def _cause(error: Exception) -> str:
    """One line, without a task's key."""
    return (getattr(error, "reason", None) or str(error) or type(error).__name__).splitlines()[0].rstrip(".")


def _run(plugin: str, pixels: Array, job: RunSpec) -> Array:
    return distributed.get_worker().plugins[plugin].run(pixels, job)


class Cluster:
    kind = "cluster"
    ignores_windows = False

    def __init__(self, client: Any, plugin: str, address: str, precision: Precision) -> None:
        self._client, self._plugin, self.precision = client, plugin, precision
        workers = len(client.nthreads())
        self.description = f"Dask at {address}, {workers} worker{'s' * (workers != 1)}"
        self.runs = max(2 * workers, _FEWEST_LANES)  # one run travels while another computes
        self.closed = self._waiting = False

    def run(self, pixels: Array, job: RunSpec) -> Array:
        try:
            key = f"unetcl-{uuid.uuid4().hex}"
            task = self._client.submit(_run, self._plugin, pixels, job, key=key)
            while not self.closed:
                with suppress(TimeoutError):
                    return task.result(_PATIENCE)
                self._note_if_deserted()
            raise CancelledError
        except UnetclError:
            raise
        except distributed.KilledWorker:
            raise DeviceMemoryError("Several workers died of the same task. Give them more memory.") from None
        except Exception as error:  # whatever the scheduler, a worker or the network raised
            raise DeviceError(
                f"{self.description} failed: {_cause(error)}. Once it is back, the same "
                "command goes on where this one stopped."
            ) from error

    def _note_if_deserted(self) -> None:
        before, self._waiting = self._waiting, not self._client.nthreads()
        if self._waiting and not before:
            log.warning("The cluster has no workers. Waiting for one: `dask worker ADDRESS`.")

    def bytes_needed(self, shape: Shape) -> int:
        return 0

    def fits(self, shape: Shape) -> bool:
        return True  # a worker that has no room says so


@contextmanager
def open_cluster(graph: Graph, options: Options) -> Iterator[Cluster]:
    if len(options.devices) > 1:
        raise InputError("With --scheduler, --device names the one device of each worker. Give it once.")
    address = options.scheduler or ""
    with ExitStack() as stack:
        for name in "distributed", "distributed.client":  # they log tracebacks of errors that are raised too
            stack.callback((logger := logging.getLogger(name)).setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "100GB"}))
        try:
            client = stack.enter_context(distributed.Client(address, timeout=10, set_as_default=False))
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise DeviceError(
                f"No Dask scheduler answers at {address!r}: {_cause(error)}. Start one with "
                "`dask scheduler`, and give the address that it prints."
            ) from None
        _drop_abandoned(client)
        name, device = _PREFIX + client.id, next(iter(options.devices), None)
        stack.callback(_drop, client, name)
        try:
            client.register_plugin(_ModelPlugin(graph, device, options.precision, options.threads), name=name)
        except Exception as error:
            raise DeviceError(
                f"The workers cannot take the model: {_cause(error)}. Install unetcl {__version__} on each."
            ) from error
        cluster = Cluster(client, name, address, options.precision)
        stack.callback(setattr, cluster, "closed", True)
        yield cluster


def _drop(client: Any, name: str) -> None:
    if client.status == "running":
        with suppress(Exception):  # the scheduler may have gone
            client.unregister_worker_plugin(name)


def _drop_abandoned(client: Any) -> None:
    """Free the models of commands that were killed."""
    with suppress(Exception):
        plugins, clients = client.run_on_scheduler(
            lambda dask_scheduler: (list(dask_scheduler.worker_plugins), list(dask_scheduler.clients))
        )
        for name in plugins:
            if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) not in clients:
                _drop(client, name)
