"""Overlaps work on threads, with a bound on what is held at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def ordered_map(function: Callable[[A], B], items: Iterable[A], threads: int) -> Iterator[B]:
    """Like `map`, on threads. At most one item a thread is started and not taken."""
    if threads <= 1:
        yield from map(function, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads, thread_name_prefix="unetcl")
    started: deque[Future[B]] = deque()
    try:
        for item in items:
            started.append(pool.submit(function, item))
            while started and (started[0].done() or len(started) >= threads):
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # after Ctrl-C, whoever called can stop the rest
