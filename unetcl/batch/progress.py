"""How far a job is, on stderr: a bar on a terminal, and a line now and then in a log."""

import sys
import threading
import time
from typing import Any, Self

_BAR_AFTER = 0.5  # seconds; a job that ends sooner never pays for importing rich
_LINE_EVERY = 10.0


class Progress:
    """Counts images. A part of one, such as a tile, counts as its share."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._lock = total, 0.0, threading.Lock()
        self._start = self._shown = time.monotonic()
        self._share = 1.0
        self._bar: Any = None
        self._terminal, self._ended = sys.stderr.isatty(), False

    def advance(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            self._share = amount if amount > 0 else self._share
            now = time.monotonic()
            if self._ended or self._done <= 0:
                return
            if self._bar:
                self._bar.update(self._bar.task_ids[0], completed=self._done, description=self._count())
            elif self._done > self._total - 1e-6:
                return
            elif self._terminal and now - self._start > _BAR_AFTER:
                self._show_bar()
            elif now - self._shown > _LINE_EVERY:
                self._shown = now
                minutes, seconds = divmod(round((now - self._start) * (self._total / self._done - 1)), 60)
                share = self._done / self._total
                print(f"{self._count()} {share:.0%}, {minutes}:{seconds:02d} left", file=sys.stderr)

    def _count(self) -> str:
        return f"{int(self._done + 1e-6)}/{self._total} images" if self._total > 1 else self._windows()

    def _windows(self) -> str:
        """Each is an equal share of the one image."""
        return f"{round(self._done / self._share)}/{round(1 / self._share)} windows"

    def _show_bar(self) -> None:
        from rich import console, progress

        self._bar = progress.Progress(
            console=console.Console(stderr=True), transient=True, redirect_stdout=False
        )
        self._bar.add_task(self._count(), total=self._total, completed=self._done)
        self._bar.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._ended = True
            if self._bar:
                self._bar.stop()
