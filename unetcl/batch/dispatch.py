"""Hands out many images in chunks, a thread for each worker, and brings the outcomes back to the caller."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue

from unetcl.batch.drafts import OutputError
from unetcl.batch.progress import Progress
from unetcl.batch.stages import Coordinator, Item, Outcome

# Does a chunk. It may leave some items, which are handed out again.
Work = Callable[[list[Item], Coordinator], list[Item] | None]
_LARGEST_CHUNK = 64
_FINEST_SHARE = 16  # of a worker's work: smaller chunks would gain little, and fill no batch
_PATIENCE = 3.0  # seconds that a run which ends early waits for its threads


class MemoryGate:
    """Lets threads hold `room` bytes together. One alone may hold any amount."""

    def __init__(self, room: int) -> None:
        self._room, self._freed = room, threading.Condition()
        self._held: dict[int, int] = {}

    def reserve(self, nbytes: int) -> None:
        """Wait until this thread may hold so much, in place of what it held."""
        thread, held = threading.get_ident(), self._held
        with self._freed:
            if held.pop(thread, None):
                self._freed.notify_all()
            if nbytes:
                self._freed.wait_for(lambda: not held or sum(held.values()) + nbytes <= self._room)
                held[thread] = nbytes


class Dispatcher(MemoryGate):
    """The `Coordinator` of this machine."""

    def __init__(self, items: Sequence[Item], room: int, progress: Progress) -> None:
        super().__init__(room)
        self._left, self._lock, self._progress = deque(items), threading.Lock(), progress
        self._arrived: SimpleQueue[list[Outcome] | BaseException | None] = SimpleQueue()
        self._total, self._ended = len(items), False

    def outcomes(self, workers: Sequence[Work]) -> Iterator[list[Outcome]]:
        """As they come: all that arrived while the caller dealt with the last. An error ends the run."""
        working = len(workers)
        threads = [threading.Thread(target=self._feed, args=(work, working), daemon=True) for work in workers]
        for thread in threads:
            thread.start()
        try:
            while working:
                arrived = [self._arrived.get()]
                arrived += [self._arrived.get() for _ in range(self._arrived.qsize())]
                working -= sum(each is None for each in arrived)
                if outcomes := [outcome for each in arrived if isinstance(each, list) for outcome in each]:
                    yield outcomes
                    self._progress.advance(len(outcomes))
                for each in arrived:
                    if isinstance(each, BaseException):
                        raise each
        finally:
            self._ended, deadline = True, time.monotonic() + _PATIENCE
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def _feed(self, work: Work, workers: int) -> None:
        try:
            while not self._ended and (chunk := self._take(workers)):
                try:
                    left = work(chunk, self) or []
                finally:
                    self.reserve(0)
                with self._lock:
                    self._left.extendleft(reversed(left))
            self._arrived.put(None)
        except BaseException as error:
            self._arrived.put(error)

    def _take(self, workers: int) -> list[Item]:
        """A power of two, as batches are. Chunks shrink towards the end, so that all workers end together."""
        with self._lock:
            share = max(len(self._left) // (2 * workers), self._total // (_FINEST_SHARE * workers), 1)
            share = min(share, _LARGEST_CHUNK)
            return [self._left.popleft() for _ in range(min(1 << share.bit_length() - 1, len(self._left)))]

    def deliver(self, outcomes: list[Outcome]) -> None:
        self.advance(0)
        self._arrived.put(outcomes)

    def advance(self, share: float) -> None:
        if self._ended:
            raise OutputError("The command has ended.")
        self._progress.advance(share)
