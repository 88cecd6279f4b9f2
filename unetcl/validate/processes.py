"""Runs self-test suites in child processes: builds then use every core, and a driver's crash is a result."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from unetcl.backends.opencl.runtime.devices import Device
from unetcl.backends.opencl.runtime.process import Crashed, DeviceProcess
from unetcl.backends.opencl.runtime.programs import Programs
from unetcl.cores import usable_cores
from unetcl.validate.cases import Case
from unetcl.validate.selftest import Outcome, Suite, run_case

_MOST_WORKERS = 4  # each holds a compiler, and a context on the device
_MOST_CRASHES = 3  # after which the rest of a suite is not run


def run_suites(
    device: Device, suites: Sequence[Suite], full: bool, match: str, on_case: Callable[[Suite, str], None]
) -> list[dict[str, Any]]:
    """Each suite's results. `on_case` is called, from any thread, as each case ends."""
    processes = [DeviceProcess(device) for _ in suites]

    def run(suite: Suite, process: DeviceProcess) -> dict[str, Any]:
        started, outcomes, crashes = time.monotonic(), dict[str, Outcome](), 0
        names = [case.name for case in suite.cases(full) if match in case.name]
        try:
            for name in names:
                try:
                    outcomes[name] = process.call(_run_named, suite, full, name)
                except Crashed as crash:
                    outcomes[name], crashes = Outcome(True, failure=str(crash)), crashes + 1
                on_case(suite, name)
                if crashes == _MOST_CRASHES:
                    break
        finally:
            process.stop()
        return _summary(suite, names, outcomes, time.monotonic() - started)

    with ThreadPoolExecutor(min(usable_cores(), _MOST_WORKERS)) as threads:
        try:
            return list(threads.map(run, suites[::-1], processes))[::-1]  # the last take longest to build
        finally:
            for process in processes:
                process.close()


@cache
def _cases(suite: Suite, full: bool) -> dict[str, Case]:
    return {case.name: case for case in suite.cases(full)}


def _run_named(programs: Programs, suite: Suite, full: bool, name: str) -> Outcome:
    return run_case(_cases(suite, full)[name], programs.device, suite)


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
