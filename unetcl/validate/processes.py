"""Runs self-test suites in child processes: builds then use every core, and a driver's crash is a result."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from unetcl.backends.opencl.runtime.devices import Device, select_device
from unetcl.cores import usable_cores
from unetcl.validate.selftest import Outcome, Suite, run_case

_MOST_WORKERS = 4  # each holds a compiler, and a context on the device
_MOST_CRASHES = 3  # after which the rest of a suite is not run
_MARK = "unetcl outcome "  # drivers print to stdout too
_CHILD = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
    "sys.path, *task = json.load(sys.stdin); from unetcl.validate.processes import serve; serve(*task)"
)


def run_suites(
    device: Device, suites: Sequence[Suite], full: bool, match: str, on_case: Callable[[Suite, str], None]
) -> list[dict[str, Any]]:
    """Each suite's results. `on_case` is called, from any thread, as each case ends."""
    stop = threading.Event()

    def run(suite: Suite) -> dict[str, Any]:
        started, outcomes = time.monotonic(), dict[str, Outcome]()
        names = [case.name for case in suite.cases(full) if match in case.name]
        for _ in range(_MOST_CRASHES):
            if stop.is_set() or not (waiting := names[len(outcomes) :]):
                break
            with closing(_in_child(device, suite, full, waiting)) as results:
                for name, outcome in zip(waiting, results, strict=False):
                    outcomes[name] = outcome
                    on_case(suite, name)
                    if stop.is_set():
                        break
        return _summary(suite, names, outcomes, time.monotonic() - started)

    with ThreadPoolExecutor(min(usable_cores(), _MOST_WORKERS)) as threads:
        try:
            return list(threads.map(run, suites[::-1]))[::-1]  # the last take longest to build
        finally:
            stop.set()


def _in_child(device: Device, suite: Suite, full: bool, names: list[str]) -> Generator[Outcome, None, None]:
    """The cases' outcomes. If the child dies, the last is a failure of the case that it was on."""
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", _CHILD], **pipes, text=True, errors="replace") as child:
        assert child.stdin and child.stdout
        try:
            with suppress(BrokenPipeError), child.stdin:
                json.dump([list(map(str, sys.path)), device.id, suite, full, names], child.stdin)
            last_words = ""
            for line in child.stdout:
                if _MARK in line:
                    last_words = ""
                    yield Outcome(*json.loads(line.partition(_MARK)[2]))
                else:
                    last_words = line.strip() or last_words
            yield Outcome(
                True, failure=f"the process crashed with status {child.wait()}. {last_words}".strip()
            )
        finally:
            child.kill()


def serve(device: str, fields: list[Any], full: bool, names: list[str]) -> None:
    """The child's side."""
    suite = Suite(tuple(fields[0]), *fields[1:])
    cases = {case.name: case for case in suite.cases(full)}
    for name in names:
        print(_MARK + json.dumps(run_case(cases[name], select_device(device), suite)), flush=True)


def _summary(suite: Suite, names: list[str], outcomes: dict[str, Outcome], seconds: float) -> dict[str, Any]:
    return {
        "family": suite.name,
        "precision": suite.precision,
        "cases": len(names),
        "taken": sum(outcome.taken for outcome in outcomes.values()),
        "largest_error": max((each.error for each in outcomes.values() if not each.failure), default=0.0),
        "seconds": round(seconds, 1),
        "failures": [
            {"case": name, "failure": each.failure} for name, each in outcomes.items() if each.failure
        ],
        "left_to_others": [name for name, outcome in outcomes.items() if not outcome.taken],
    }
