"""Who works on a run: its devices or its cluster, and the threads or processes that feed them."""

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from unetcl.batch.dispatch import Work
from unetcl.batch.drafts import Drafts
from unetcl.batch.options import Options
from unetcl.batch.stages import Stages
from unetcl.cores import usable_cores
from unetcl.heap import keep_freed_memory
from unetcl.memory import default_limit
from unetcl.segment.budget import Budget
from unetcl.segment.network import Network
from unetcl.segment.pool import EnginePool, describe_engines, open_compared, open_pool
from unetcl.segment.segmenter import Segmenter

if TYPE_CHECKING:
    from unetcl.batch.cluster import Cluster
    from unetcl.batch.workers import Clerk, Worker

_IMAGES_FOR_WORKERS = 256  # fewer are done by threads sooner than a process starts
_IMAGES_A_WORKER = 32
_MOST_WORKERS = 32
_WORKERS_FOR_A_CLERK = 8  # the command keeps up with the files of fewer
_WORKER_BYTES = 80 << 20  # Python, NumPy and the codecs
_WORKERS_SHARE = 0.25  # of the memory limit
_LEAST_ALLOWANCE = 16 << 20
_MOST_KEPT = 512 << 20  # bytes of freed memory


class Crew:
    """For `images` images, at most. With `compares`, each device runs each image, and the first writes."""

    def __init__(self, network: Network, options: Options, images: int, compares: bool, stack: ExitStack):
        self._options, self._stack, self._network = options, stack, network
        self._cores = options.threads or usable_cores()
        self._workers: list[Worker] = []
        self.clerk: Clerk | None = None
        self._cluster: Cluster | None = None
        self.pool: EnginePool | None = None
        runner: Any
        if options.scheduler is not None:
            from unetcl.batch.cluster import open_cluster

            runner = self._cluster = stack.enter_context(open_cluster(network, options))
        elif compares:
            self.pool = EnginePool(open_compared(network.graph, options.device_choice))
            runner = self.pool.engines[0]
        else:
            stack.callback(self._keep_workers, 0)
            on_processor = options.devices and set(options.devices) <= {"cpu", "numpy", "torch"}
            self._keep_workers(self._workers_for(images, not on_processor))  # they import meanwhile
            runner = self.pool = open_pool(network.graph, options.device_choice)
            self._keep_workers(self._workers_for(images, any(each.kind == "gpu" for each in runner.engines)))
        if len(self._workers) >= _WORKERS_FOR_A_CLERK:
            from unetcl.batch import workers

            self.clerk = workers.Clerk()
            stack.callback(self.clerk.join)
            stack.callback(self.clerk.close)
        self._runs, reserved = (
            getattr(runner, "runs", 1),
            (len(self._workers) + bool(self.clerk)) * _WORKER_BYTES,
        )
        budget = Budget(network, self.pool or runner, options.max_memory, self._runs, reserved)
        # A GPU takes hundreds of tiles or batches a second.
        if runner.kind == "gpu" and not options.max_memory:
            keep_freed_memory(min(budget.image_bytes, _MOST_KEPT))
        self.segmenter = Segmenter(network, runner, budget)

    def _workers_for(self, images: int, gpu: bool) -> int:
        """A GPU needs every core to feed it. A processor needs most of them for the network."""
        network = self._network  # whose windows, if it has any, are blended beside the device
        if images < _IMAGES_FOR_WORKERS or network.graph.rank > 2 or network.patch or network.resamples:
            return 0
        room = int(_WORKERS_SHARE * (self._options.max_memory or default_limit())) // _WORKER_BYTES
        wanted = self._cores if gpu else self._cores // 4  # while some wait for the GPU, the command works
        count = min(wanted, images // _IMAGES_A_WORKER, room, _MOST_WORKERS)
        return count if count > 1 else 0

    def _keep_workers(self, count: int) -> None:
        spare, self._workers = self._workers[count:], self._workers[:count]
        for worker in spare:
            worker.close()
        for worker in spare:
            worker.join()
        while len(self._workers) < count:
            from unetcl.batch.workers import Worker

            self._workers.append(Worker())

    @property
    def room(self) -> int:
        """For the large images under way. The small ones have as much, as the stages' allowances."""
        return self.segmenter.budget.image_bytes // 2

    def stages(self, drafts: Drafts, threads: int = 1) -> Stages:
        return Stages(self.segmenter, self._options, drafts, self.room // threads)

    def work(self, drafts: Drafts, images: int) -> list[Work]:
        """What each thread does with a chunk of so many images."""
        self._keep_workers(min(len(self._workers), self._workers_for(images, True)))
        if self._workers:
            from unetcl.batch.workers import setup_of

            stages = self.stages(drafts, len(self._workers))
            setup = setup_of(stages)
            return [partial(worker.run, stages, setup) for worker in self._workers]
        if self._cluster and images >= self._cluster.workers:  # or else tiles are spread, as pixels
            return [partial(self._cluster.work, self.stages(drafts, self._runs))] * self._runs
        threads = min(max(min(self._cores, self.room // _LEAST_ALLOWANCE), self._runs + 1), max(images, 1))
        return [self.stages(drafts, threads).run] * threads

    def devices(self) -> list[dict[str, Any]]:
        """For run.json."""
        if self.pool:
            return describe_engines(self.pool.engines)
        runner = self.segmenter.runner
        facts = {"description": runner.description, "precision": runner.precision}
        return [{"label": "cluster", "selector": self._options.scheduler, **facts}]
