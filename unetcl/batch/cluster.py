"""A Dask cluster, from the command's side.

Each worker gets the model once. One that sees the images and the results folder runs the stages itself, and
the command only hands out chunks and keeps the record. For the others the command runs the stages, and sends
pixels. Dask runs a dead worker's tasks again elsewhere.
"""

import logging
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from unetcl import __version__
from unetcl.backends.engine import RunSpec
from unetcl.batch.options import Options
from unetcl.batch.record import stamp_of
from unetcl.batch.stages import Coordinator, Item, Stages
from unetcl.errors import DeviceError, DeviceMemoryError, InputError, UnetclError
from unetcl.graph import Shape
from unetcl.graph.shape import Array
from unetcl.segment.network import Network

try:
    import dask
    import distributed
except ImportError as error:
    raise DeviceError(
        f'--scheduler needs Dask ({error}). Install the cluster extra: pip install "unetcl[cluster]"'
    ) from None

log = logging.getLogger("unetcl")
_PREFIX = "unetcl-model-"
_FEWEST_RUNS = 4
_LOOK_EVERY = 5.0  # seconds, while something has not ended
_SILENCE = 30.0  # seconds after which the scheduler counts as gone


def _envoys() -> tuple[Any, Callable[[str, bytes], bytes | str]]:
    """The plugin and the task. Being local they travel as code, so they run where unetcl cannot load."""

    class Plugin(distributed.WorkerPlugin):
        """The scheduler hands this to every worker, also to those that join later."""

        def __init__(self, version: str, model: bytes) -> None:
            self.version, self.model = version, model

        def setup(self, worker: Any) -> None:
            self.problem = None
            try:
                import unetcl

                if unetcl.__version__ != self.version:
                    raise ImportError(f"it has version {unetcl.__version__}")
                from unetcl.batch.station import Station

                self.station = Station(self.model, worker.memory_manager.memory_limit)
            except Exception as error:
                self.problem = f"The worker at {worker.address} cannot load unetcl: {error}."
            del self.model

    def task(plugin: str, message: bytes) -> bytes | str:
        found = distributed.get_worker().plugins[plugin]
        return found.problem or found.station.answer(message)

    return Plugin, task


def _cause(error: Exception) -> str:
    """One line, without a task's key."""
    return (getattr(error, "reason", None) or str(error) or type(error).__name__).splitlines()[0].rstrip(".")


class Cluster:
    """A `Runner`, and with `work` a worker of whole chunks."""

    kind = "cluster"
    ignores_windows = False

    def __init__(self, client: Any, options: Options) -> None:
        self._client, self.precision = client, options.precision
        self._plugin, (self._plugin_type, self._task) = _PREFIX + client.id, _envoys()
        self.description = f"Dask at {options.scheduler}"
        self._closed = self._deserted = False
        with self._explained():
            threads = self._threads()
        self.workers = len(threads)
        self.description += f", {self.workers} worker{'s' * (self.workers != 1)}"
        self.runs = max(2 * sum(threads.values()), _FEWEST_RUNS)  # one travels while another computes

    def give(self, network: Network, options: Options) -> None:
        plugin = self._plugin_type(__version__, pickle.dumps((network, options)))
        with self._explained():
            self._watched(self._drop_abandoned)
            self._watched(partial(self._client.register_plugin, plugin, name=self._plugin))

    def work(self, stages: Stages, items: list[Item], coordinator: Coordinator) -> list[Item]:
        stamps = {}
        for item in items:
            with suppress(OSError):
                stamps[item.name] = stamp_of(item.path)
        outcomes, unseen, notices = self._ask("files", items, stamps, stages.drafts.root)
        for text, kind in notices:
            log.warning("%s", text, extra={"kind": kind})
        coordinator.deliver(outcomes)
        if any(item.name in stamps for item in unseen):
            log.warning("Some workers do not see the images or the results folder, so they are sent pixels.")
        stages.run(unseen, coordinator)
        dealt_with = {outcome.item.name for outcome in outcomes} | {item.name for item in unseen}
        return [item for item in items if item.name not in dealt_with]

    def run(self, pixels: Array, spec: RunSpec) -> Array:
        return self._ask("run", pixels, spec)

    def _ask(self, *message: Any) -> Any:
        with self._explained():
            key = f"unetcl-{uuid.uuid4().hex}"
            future = self._client.submit(self._task, self._plugin, pickle.dumps(message, 5), key=key)
            answer = self._watched(future.result)
        if isinstance(answer, str):
            raise DeviceError(f"{answer} Install unetcl {__version__} on each worker.")
        value, error = pickle.loads(answer)
        if error:
            raise error
        return value

    def _watched(self, call: Callable[[], Any]) -> Any:
        """Dask's calls wait for ever for a scheduler that has stopped. This waits while it answers."""
        answers: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

        def attempt() -> None:
            try:
                answers.put((call(), None))
            except Exception as error:
                answers.put((None, error))

        threading.Thread(target=attempt, daemon=True).start()
        while True:
            with suppress(Empty):
                value, error = answers.get(timeout=_LOOK_EVERY)
                break
            self._look()
        if error:
            raise error
        return value

    def _threads(self) -> dict[str, int]:
        try:
            return self._client.nthreads(callback_timeout=_SILENCE)
        except TimeoutError:
            self._closed = True
            raise ConnectionError(f"the scheduler has not answered for {_SILENCE:g} s") from None

    def _look(self) -> None:
        if self._closed:
            raise ConnectionError(f"the scheduler has not answered for {_SILENCE:g} s")
        before, self._deserted = self._deserted, not self._threads()
        if self._deserted and not before:
            log.warning("The cluster has no workers. Waiting for one: `dask worker ADDRESS`.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnetclError:
            raise
        except distributed.KilledWorker:
            raise DeviceMemoryError("Several workers died of the same task. Give them more memory.") from None
        except Exception as error:  # whatever the scheduler, a worker or the network raised
            raise DeviceError(
                f"{self.description} failed: {_cause(error)}. Once it is back, the same "
                "command goes on where this one stopped."
            ) from error

    def _drop_abandoned(self) -> None:
        """Free the models of commands that were killed."""
        with suppress(Exception):
            plugins, clients = self._client.run_on_scheduler(
                lambda dask_scheduler: (list(dask_scheduler.worker_plugins), list(dask_scheduler.clients))
            )
            for name in plugins:
                if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) not in clients:
                    self._client.unregister_worker_plugin(name)

    def close(self) -> None:
        with suppress(Exception):  # the scheduler may have gone
            if not self._closed and self._client.status == "running":
                self._watched(partial(self._client.unregister_worker_plugin, self._plugin))
        self._closed = True
        with suppress(Exception):
            self._client.close(timeout=_LOOK_EVERY)

    def bytes_needed(self, shape: Shape) -> int:
        return 0

    def fits(self, shape: Shape) -> bool:
        return True  # a worker that has no room says so


@contextmanager
def open_cluster(network: Network, options: Options) -> Iterator[Cluster]:
    if len(options.devices) > 1:
        raise InputError("With --scheduler, --device names the one device of each worker. Give it once.")
    with ExitStack() as stack:
        for name in "distributed", "distributed.client":  # they log tracebacks of errors that are raised too
            stack.callback((logger := logging.getLogger(name)).setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "100GB"}))
        try:
            client = distributed.Client(options.scheduler, timeout=10, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise DeviceError(
                f"No Dask scheduler answers at {options.scheduler!r}: {_cause(error)}. Start one with "
                "`dask scheduler`, and give the address that it prints."
            ) from None
        cluster = Cluster(client, options)
        stack.callback(cluster.close)
        cluster.give(network, options)
        yield cluster
