"""Worker processes on this machine, for jobs whose Python would keep one interpreter busy.

A worker runs the stages, and so decodes and encodes. The devices stay with the command: a worker's
`Link` sends each run there. Sockets carry the pixels, for less than decoding them costs; unlike shared
memory they cannot outgrow a container's allowance, and a kill leaves nothing behind.
"""

import io
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from unetcl.errors import UnetclError
from unetcl.heap import keep_freed_memory

if TYPE_CHECKING:  # a worker sets its environment before it imports NumPy
    from unetcl.batch.stages import Coordinator, Item, Stages

log = logging.getLogger("unetcl")
T = TypeVar("T")
_LENGTH = 8  # bytes
_SOCKET_BYTES = 1 << 20
# A worker waits for the answers to these. It need not for "deliver" and "notice".
_OF_RUNNER, _OF_COORDINATOR = ("run", "bytes_needed", "fits"), ("reserve", "advance")
_ASKED = _OF_RUNNER + _OF_COORDINATOR
_NICENESS = 10  # every worker waits for the command, so that must never wait for a core


class _Hangup(Exception):
    """The other process has ended."""


class _Channel:
    """Python objects over a socket. Arrays go straight from and to their memory, with the lock released."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        with suppress(OSError):  # each time that it fills, the other process must be woken
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)

    def send(self, message: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(message, 5, buffer_callback=buffers.append)
        views = [buffer.raw() for buffer in buffers]
        head = pickle.dumps((data, [len(view) for view in views]))
        try:
            self._socket.sendall(len(head).to_bytes(_LENGTH) + head)
            for view in views:
                self._socket.sendall(view)
        except OSError:
            raise _Hangup from None

    def receive(self) -> Any:
        data, sizes = pickle.loads(self._take(int.from_bytes(self._take(_LENGTH))))
        return pickle.loads(data, buffers=[self._take(size) for size in sizes])

    def _take(self, size: int) -> memoryview:
        import numpy as np

        rest = whole = np.empty(size, np.uint8).data
        try:
            while rest and (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                rest = rest[count:]
        except OSError:
            raise _Hangup from None
        if rest:
            raise _Hangup
        return whole


class _Process:
    """The command's side of one process. It starts at once, and imports while the devices open."""

    def __init__(self, work: Callable[[_Channel], None]) -> None:
        self._work, self._closed, self._false_starts = work, False, 0
        self._start()

    def _start(self) -> None:
        self._end, theirs = socket.socketpair()
        with theirs:
            spawn = multiprocessing.get_context("spawn")
            self._process = spawn.Process(target=_main, args=(self._work, theirs))
            self._process.start()
        self._channel, self._informed = _Channel(self._end), False

    def close(self) -> None:
        self._closed = True
        self._process.kill()

    def join(self) -> None:
        self._process.join()
        self._end.close()


class Clerk(_Process):
    """Makes the system calls for the command's many small files.

    In the command each call gives up the GIL, and getting it back from the workers' threads takes longer.
    """

    def __init__(self) -> None:
        super().__init__(_answer_calls)

    def call(self, function: Callable[[Any], T], argument: Any, instead: Callable[[Any], T]) -> T:
        """`instead` is called here if the process has died, which may have been halfway through."""
        try:
            self._channel.send((function, argument))
            value, error = self._channel.receive()
        except _Hangup:
            return instead(argument)
        if error:
            raise error
        return cast(T, value)


class Worker(_Process):
    def __init__(self) -> None:
        super().__init__(_work)

    def run(self, stages: "Stages", setup: bytes, items: list["Item"], coordinator: "Coordinator") -> None:
        """If the process dies, a new one takes what is left singly, which finds an image that kills it."""
        from unetcl.batch.stages import Failed

        left = {item.name: item for item in items}

        def deliver(outcomes: list[Any]) -> None:
            coordinator.deliver(outcomes)
            for outcome in outcomes:
                del left[outcome.item.name]

        served: dict[str, Any] = {"deliver": deliver, "notice": _notice}
        served |= {name: getattr(stages.segmenter.runner, name) for name in _OF_RUNNER}
        served |= {name: getattr(coordinator, name) for name in _OF_COORDINATOR}
        if not self._serve(setup, items, served):
            for item in list(left.values()):
                if not self._serve(setup, [item], served) and item.name in left:
                    problem = f"{item.path} made a worker process crash, or run out of memory."
                    coordinator.deliver([Failed(item, problem)])

    def _serve(self, setup: bytes, items: list["Item"], served: dict[str, Any]) -> bool:
        """Answer the worker until it has done the items. False if it died, and has been replaced."""
        try:
            if not self._informed:
                self._channel.send(setup)
                self._informed = self._channel.receive()
            self._channel.send(items)
            while (message := self._channel.receive())[0] != "end":
                name, *arguments = message
                if name not in _ASKED:
                    served[name](*arguments)
                    continue
                try:
                    self._channel.send((served[name](*arguments), None))
                except UnetclError as error:
                    self._channel.send((None, error))
        except _Hangup:
            self._false_starts += not self._informed
            if self._closed or self._false_starts > 1:
                raise UnetclError("A worker process cannot start. Add --threads 1 to go without.") from None
            self.join()
            self._start()
            return False
        if message[1]:
            raise message[1]
        return True


def _notice(text: str, kind: str) -> None:
    log.warning("%s", text, extra={"kind": kind})


def setup_of(stages: "Stages") -> bytes:
    """What a worker needs to make these stages its own. Of the weights that is only their shapes."""
    import numpy as np

    class WithoutWeights(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, np.ndarray) and value.ndim > 1:
                return np.broadcast_to, (value.dtype.type(0), value.shape)
            return NotImplemented

    segmenter, budget = stages.segmenter, copy(stages.segmenter.budget)
    del budget.runner
    names = "kind", "description", "precision", "ignores_windows"
    facts = {name: getattr(segmenter.runner, name) for name in names}
    parts = segmenter.network, budget, facts, stages.options, stages.drafts.root, stages.allowance
    WithoutWeights(file := io.BytesIO(), 5).dump(parts)
    return file.getvalue()


class Link(logging.Handler):
    """In a worker: the command, as its runner, its coordinator and its log."""

    def __init__(self, channel: _Channel, facts: dict[str, Any]) -> None:
        super().__init__()
        self._channel, self._turn = channel, threading.Lock()
        self.chores: list[Callable[[], None]] = []  # done while the device gets ready for the first run
        vars(self).update(facts)
        for name in *_ASKED, "deliver":
            setattr(self, name, partial(self._call, name))

    def _call(self, *message: Any) -> Any:
        with self._turn:
            self._channel.send(message)
            while self.chores and message[0] == "run":
                self.chores.pop()()
            value, error = self._channel.receive() if message[0] in _ASKED else (None, None)
        if error:
            raise error
        return value

    def emit(self, record: logging.LogRecord) -> None:
        self._call("notice", record.getMessage(), str(getattr(record, "kind", record.msg)))


def _main(work: Callable[[_Channel], None], end: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command hears it too, and ends its workers
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OPENCV_FOR_THREADS_NUM"] = "1"
    with suppress(_Hangup):
        work(_Channel(end))


def _answer_calls(channel: _Channel) -> None:
    while True:
        function, argument = channel.receive()
        try:
            channel.send((function(argument), None))
        except OSError as error:
            channel.send((None, error))


def _work(channel: _Channel) -> None:
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    keep_freed_memory()
    from unetcl.batch.drafts import Drafts
    from unetcl.batch.stages import Stages
    from unetcl.images.colour import load_opencv
    from unetcl.segment.segmenter import Segmenter

    network, budget, facts, options, root, allowance = pickle.loads(channel.receive())
    link: Any = Link(channel, facts)
    budget.runner = link
    if network.recipe.preprocessing.channel_order == "bgr":
        link.chores.append(load_opencv)  # which swaps red and blue
    log.addHandler(link)
    stages = None
    channel.send(True)
    while True:
        items = channel.receive()
        try:
            stages = stages or Stages(Segmenter(network, link, budget), options, Drafts(root), allowance)
            stages.run(items, link)
        except Exception as error:
            channel.send(("end", error))
        else:
            channel.send(("end", None))
