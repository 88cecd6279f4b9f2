"""Carries a plan to a helper process, and runs it there in guarded buffers."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import pyopencl as cl

from unetcl.backends.opencl.planning import plan as plans
from unetcl.backends.opencl.planning.plan import Constant, Plan, Program, Table
from unetcl.backends.opencl.runtime.buffers import GuardedPool
from unetcl.backends.opencl.runtime.executable import Executable, driver_error
from unetcl.backends.opencl.runtime.pinned import Staging
from unetcl.backends.opencl.runtime.programs import Programs
from unetcl.backends.opencl.runtime.streaming import quickest_run
from unetcl.errors import DeviceError
from unetcl.graph.shape import Array


class _PlanPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Constant):
            return Table, (value.make(),)
        for name in "STREAM", "OUTBOX":  # which are known by their identity
            if value is getattr(plans, name):
                return _marker, (name,)
        return NotImplemented


def _marker(name: str) -> Array:
    return getattr(plans, name)


def packed_plan(plan: Plan) -> bytes:
    """The plan with its weights packed."""
    _PlanPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(plan.bare())
    return file.getvalue()


def run_plan(
    programs: Programs, packed: bytes, binaries: Mapping[Program, bytes], inputs: Sequence[Array]
) -> list[dict[str, Array]]:
    """The plan's tensors; or, under the name "", its result by each way that a run can take."""
    plan = pickle.loads(packed)
    programs.binaries.update(binaries)
    try:
        pool = GuardedPool(programs.queue())
        pool.reserve(plan.assign_slots()[1], limit=0)
        executable = Executable(plan, programs, None, pool)
        if not plan.result:
            return [dict(executable.tensors(inputs))]
        results = [executable.run(*inputs)]
        if programs.device.kind == "gpu":
            results.append(quickest_run(executable, Staging(pool.queue), *inputs)(*inputs))
    except cl.Error as error:
        raise driver_error(programs.device, error) from None
    if any(result is None for result in results):
        raise DeviceError("They gave NaN on a test network.")
    return [{"": result} for result in results if result is not None]
