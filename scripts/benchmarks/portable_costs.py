"""Times each of the portable family's choices for the blocks of some models, and fits its cost model.

    python portable_costs.py time times.json MODEL...   # on a GPU
    python portable_costs.py fit times.json...          # anywhere; needs SciPy

The fit prints the constants of groups.py and cost.py, and how much slower their first choices are than the
fastest ones. A shape of work-group is tried by adding it to groups.py with any speed.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from unetcl.backends.opencl.families.portable import PortableFamily, cost, rule
from unetcl.backends.opencl.families.portable.groups import GROUP_SHAPES, Choice, Speed
from unetcl.backends.opencl.planning import settings
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.backends.opencl.runtime.buffers import Constants, Pool
from unetcl.backends.opencl.runtime.devices import Device, select_device
from unetcl.backends.opencl.runtime.executable import Executable
from unetcl.backends.opencl.runtime.programs import programs_for
from unetcl.formats.open import open_model
from unetcl.graph import Shape
from unetcl.graph.blocks import ConvBlock

Row = dict[str, Any]


def time_model(path: Path, device: Device, batches: list[int], gigahertz: float) -> Iterator[Row]:
    source, hardware, programs = open_model(path), device.hardware, programs_for(device)
    family = PortableFamily(hardware, "fp32")
    planner, constants = Planner(source.graph, hardware, "fp32", [family]), Constants(source.graph, hardware)
    pool = Pool(cl.CommandQueue(programs.context, properties=cl.command_queue_properties.PROFILING_ENABLE))
    for batch in batches if source.graph.rank == 2 else [1]:
        shapes = planner.simplified.shapes(Shape(batch, source.graph.input_channels, *source.trained_size))
        for block in (step for step, _ in planner.steps(shapes) if isinstance(step, ConvBlock)):
            for choice in rule.choices(block, hardware):
                family.tuned = {settings.key_for(family.name, "fp32", block): choice.setting}
                plan, _ = planner.section([(block, family)], shapes)
                if not pool.holds(sizes := plan.assign_slots()[1]):
                    pool.reserve(sizes, hardware.global_bytes // 2)
                executable = Executable(plan, programs, constants, pool)
                rounds = [executable.enqueue() for _ in range(3)]
                pool.queue.finish()
                times = np.min([[each.profile.end - each.profile.start for each in run] for run in rounds], 0)
                yield {
                    "run": f"{path.stem} at batch {batch}",
                    "layer": block.name,
                    "setting": choice.setting,
                    "work": cost.work_of(block, choice),
                    "units": hardware.compute_units,
                    "cycles": gigahertz
                    * times[["portable/" in each.program.file for each in plan.launches]].sum(),
                }


def fit(rows: list[Row]) -> None:
    from scipy.optimize import least_squares

    speeds = {(method, group): speed for method, own in GROUP_SHAPES.items() for group, speed in own.items()}
    keys, blocks = list(speeds), defaultdict(list)
    rows = [row for row in rows if Choice.of(row["setting"])[:2] in speeds]
    kinds = [keys.index(Choice.of(row["setting"])[:2]) for row in rows]
    work = cost.Work(*np.array([row["work"] for row in rows]).T)
    units, measured = (np.array([row[name] for row in rows]) for name in ("units", "cycles"))
    for index, row in enumerate(rows):
        blocks[row["run"], row["layer"]].append(index)
    weights = np.ones(len(rows))  # what matters is the order among the fastest
    for own in blocks.values():
        weights[own] = (measured[own].min() / measured[own]) ** 2

    def constants(logs: np.ndarray) -> tuple[cost.Rates, np.ndarray]:
        rates, table = np.split(np.exp(logs), [len(cost.RATES)])
        return cost.Rates(*rates), table.reshape(len(keys), -1)

    def predicted(logs: np.ndarray) -> np.ndarray:
        rates, table = constants(logs)
        return work.cycles(units, Speed(*table[kinds].T), rates)

    def errors(logs: np.ndarray) -> np.ndarray:
        """The second part keeps a constant that the times say little about near its old value."""
        return np.append(weights * np.log(predicted(logs) / measured), 0.05 * (logs - start))

    start = np.log([*cost.RATES, *np.ravel(list(speeds.values()))])
    found = least_squares(errors, start, loss="soft_l1", f_scale=0.05).x
    rates, table = constants(found)
    print(f"RATES = Rates({', '.join(f'{value:.0f}' for value in rates)})")
    for (method, group), (pace, overhead, wait) in zip(keys, table, strict=True):
        shape = f"{type(group).__name__}{tuple(group)}"
        print(f"{method.name} {shape}: Speed({pace:.3f}, {overhead:.1f}, {wait:.0f}),")
    totals, estimates = defaultdict(lambda: np.zeros(3)), (predicted(start), predicted(found), measured)
    for (run, _), own in blocks.items():
        totals[run] += [measured[own][each[own].argmin()] for each in estimates]
    for run, (old, new, best) in totals.items():
        print(
            f"{run}: {old / best - 1:.1%} over the fastest choices before the fit, {new / best - 1:.1%} after"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["time", "fit"])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--gigahertz", type=float, default=1.98, help="the device's clock")
    options = parser.parse_args()
    if options.action == "fit":
        fit([row for path in options.files for row in json.loads(path.read_text())])
        return
    (out, *models), device = options.files, select_device(options.device)
    rows = [row for path in models for row in time_model(path, device, options.batch, options.gigahertz)]
    out.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
