"""Joins neighbouring layers into launches of the general kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.general.build import Build
from unetcl.backends.opencl.families.nvidia.general.convolution import Convolution
from unetcl.backends.opencl.families.nvidia.general.parts import place_parts
from unetcl.backends.opencl.families.nvidia.general.records import ARENA, BUFFERS, FIRST_SET
from unetcl.backends.opencl.families.nvidia.general.scalings import Norm
from unetcl.backends.opencl.families.nvidia.general.schedule import during_copies, queue
from unetcl.backends.opencl.families.nvidia.general.transfers import (
    Delivery,
    Import,
    can_deliver,
    can_import,
)
from unetcl.backends.opencl.families.nvidia.general.work import Space, Work, is_inline
from unetcl.backends.opencl.planning.plan import OUTBOX, STREAM, Constant, Launch, Memory, Plan, Table, Tensor

KERNEL = "layers"
# Tensors that other launches use too; the pixels and the result may join them.
MOST_VISIBLE = BUFFERS - ARENA - 3
MOST_WEIGHT_UNITS = 1 << 26
MEMORY_SHARE = 8  # a launch's own tensors take at most this part of the device's memory
# Products in a launch, for each multiprocessor: under half a second on the slowest card, which a display's
# watchdog allows.
MOST_PRODUCTS = 5e10


class Step(NamedTuple):
    """The argument of a launch that is not yet complete: layers that must share a launch."""

    layers: Sequence[Work]

    @property
    def memories(self) -> tuple[list[Memory], list[Memory]]:
        """Those that it reads before it writes them, and those that it writes."""
        read, written = dict[Memory, None](), dict[Memory, None]()
        for inputs, outputs in (layer.memories for layer in self.layers):
            read.update((memory, None) for memory in inputs if memory not in written)
            written.update(dict.fromkeys(outputs))
        return list(read), list(written)


def join(plan: Plan, build: Build, stepwise: bool) -> None:
    last_use = {memory: index for index, launch in enumerate(plan.launches) for memory in _memories(launch)}
    if max(memory.nbytes for memory in last_use) > plan.hardware.max_allocation:
        # The engine will refuse it, so its jobs are not listed, and only its memory counts.
        plan.launches = [launch._replace(args=tuple(_memories(launch))) for launch in plan.launches]
        return
    launches: list[Launch] = []
    start = 0
    while start < len(plan.launches):
        launch, stop = plan.launches[start], start + 1
        if launch.program == build.program:
            stop = stop if stepwise else _end_of_run(plan, start, last_use)
            step = Step([layer for each in plan.launches[start:stop] for layer in each.args[0].layers])
            if not stepwise and (transfers := _transfers(plan, start, stop)):
                step = Step([transfers[0], *step.layers, *transfers[1:]])
                launches.pop()
            launch = _complete(launch, step, _visible(step, -1 if stepwise else stop, last_use), plan, build)
        launches.append(launch)
        start = stop
    plan.launches = launches


def _memories(launch: Launch) -> list[Memory]:
    if launch.args and isinstance(step := launch.args[0], Step):
        return [memory for memories in step.memories for memory in memories]
    found = (arg.memory if isinstance(arg, Tensor) else arg for arg in launch.args)
    return [memory for memory in found if isinstance(memory, Memory)]


def _visible(step: Step, stop: int, last_use: dict[Memory, int]) -> list[Memory]:
    """What these layers share with earlier launches, or with those from `stop` on."""
    read, written = step.memories
    return list(dict.fromkeys([*read, *(memory for memory in written if last_use[memory] >= stop)]))


def _end_of_run(plan: Plan, start: int, last_use: dict[Memory, int]) -> int:
    """The most steps from here on that one launch can take."""
    hardware, best = plan.hardware, start + 1
    room = min(hardware.max_allocation // 2, hardware.global_bytes // MEMORY_SHARE)
    weights, products = MOST_WEIGHT_UNITS, MOST_PRODUCTS * hardware.compute_units
    inputs, own = set[Memory](), set[Memory]()
    for stop, launch in enumerate(plan.launches[start:], start + 1):
        if launch.program != plan.launches[start].program:
            break
        read, written = launch.args[0].memories
        inputs.update(set(read) - own)
        room -= sum(memory.nbytes for memory in set(written) - own)
        own.update(written)
        for layer in launch.args[0].layers:
            if isinstance(layer, Convolution):
                weights, products = weights - layer.lowering.units, products - layer.lowering.products
        if min(room, weights, products) < 0:
            break
        if len(inputs.union(memory for memory in own if last_use[memory] >= stop)) <= MOST_VISIBLE:
            best = stop
    return best


def _transfers(plan: Plan, start: int, stop: int) -> list[Work]:
    """The import, if these steps can take it over; and the delivery, if only the export follows."""
    imports = [index for index, launch in enumerate(plan.launches) if launch.kernel == "import_pixels"]
    if not (plan.pixels and plan.result and imports == [start - 1] == [0] and can_import(plan.pixels)):
        return []
    (tensor,) = (arg for arg in plan.launches[0].args if isinstance(arg, Tensor))
    if tensor.layout != plan.layout:
        return []
    last = plan.export and stop + 1 == len(plan.launches) and can_deliver(plan.export)
    return [
        Import(plan.pixels, tensor, plan.result),
        *([Delivery(plan.export)] if plan.export and last else []),
    ]


def _complete(launch: Launch, step: Step, visible: list[Memory], plan: Plan, build: Build) -> Launch:
    space = Space(build, plan.hardware.compute_units, visible)
    first, last = step.layers[0], step.layers[-1]
    image_bytes = first.pixels.memory.nbytes if isinstance(first, Import) else 0
    result_bytes = 0
    if isinstance(last, Delivery):
        plan.parcel, plan.delivers_window = last.parcel, True
        result_bytes = last.pixels * (1 if last.export.threshold is not None else 4)
    works = [
        layer
        for layer in place_parts(step.layers, space)
        if not (isinstance(layer, Norm) and is_inline(layer.scaling) and layer.output not in visible)
    ]
    cycles = [each.cycles(space.multiprocessors) if isinstance(each, Convolution) else 0 for each in works]
    hurried = np.logical_or(*during_copies(np.array(cycles), image_bytes, result_bytes))
    layers = [
        (each._replace(hurried=True) if hurry and isinstance(each, Convolution) else each).describe(space)
        for each, hurry in zip(works, hurried, strict=True)
    ]
    jobs = queue(layers, space, image_bytes, result_bytes)
    plan.paths[launch.family] |= space.paths
    makers = [make for _, make in space.constants.values()]

    def pack() -> np.ndarray:
        return np.concatenate([np.ascontiguousarray(make()).view(np.uint8) for make in makers], None)

    args = (
        Table(jobs),
        len(jobs) - 1,
        Table(np.zeros(FIRST_SET + 2 * space.state_words, np.uint32)),
        space.state_words,
        STREAM if image_bytes else np.uint64(0),
        OUTBOX if result_bytes else np.uint64(0),
        Table(np.concatenate(space.tables)),
        Constant(("tensor cores", build.half, build.local_units, *space.constants), pack) if makers else None,
        Memory(space.arena_bytes) if space.arena_bytes else None,
        *visible,
        *[None] * (BUFFERS - ARENA - 1 - len(visible)),
    )
    groups = min(len(jobs) - 1, plan.hardware.compute_units)
    return launch._replace(size=(build.threads * groups,), args=args)
