"""Runs the general tensor-core kernel's source on the processor, so that its logic is tested with no GPU.

It says nothing of the PTX, or of races between work-groups. Jobs run in the most awkward order that their
waits allow, so a missing wait reads memory that nothing has written.
"""

import ctypes
import heapq
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pyopencl as cl

from unetcl.backends.opencl.families.nvidia.general.launches import KERNEL
from unetcl.backends.opencl.planning.plan import argument_bytes
from unetcl.backends.opencl.runtime import programs
from unetcl.backends.opencl.runtime.executable import Executable
from unetcl.errors import DeviceError

HERE = Path(__file__).parent
CLANG = shutil.which("clang") or shutil.which("clang-14")
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def as_hopper(device, multiprocessors=2):
    """A PoCL device that plans as an H100 does."""
    hardware = device.hardware._replace(nvidia_capability=(9, 0), compute_units=multiprocessors)
    return device._replace(hardware=hardware)


@cache
def _library(program, threads):
    read = programs.read_kernel
    programs.read_kernel = lambda file: (
        (HERE / "ptx.cl").read_text() if file.endswith("/ptx.cl") else read(file)
    )
    try:
        source = programs.source_text(program)
    finally:
        programs.read_kernel = read
    source = re.sub(
        r"^#define LANES", "float vload_half(size_t, const global half *);\n\\g<0>", source, flags=re.M
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text("void vstore_half(float, size_t, global half *);\n" + source)
        options = "-O1", "-w", "-fPIC", "-c"
        opencl = "-cl-std=CL1.2", "-Xclang", "-finclude-default-header", "kernel.cl"
        for command in (
            (*options, *opencl),
            (
                *options,
                "-O3",
                "-fassociative-math",
                "-fno-signed-zeros",
                f"-DTHREADS={threads}",
                HERE / "threads.c",
            ),
            ("-shared", "-Wl,--no-undefined", "kernel.o", "threads.o", "-lm", "-o", "kernel.so"),
        ):
            subprocess.run([CLANG, *command], cwd=folder, check=True)
        return ctypes.CDLL(str(Path(folder, "kernel.so")))


def awkward_order(jobs, tables):
    """Always the latest job that may run. Raises if the listed order has a job before what it needs."""
    waits, counts, blocked = tables.view(np.uint32).reshape(-1, 2), defaultdict(int), defaultdict(list)
    cards = tables.view(np.uint32).reshape(-1, 4)

    def missing(job):
        needed = waits[job["waits"] :][: job["wait_count"]].tolist()
        _, splits, split, _ = cards[job["record"] + 7]
        if split and split + 1 == splits:
            needed.append((job["partials_counter"], split))
        return next((counter for counter, count in needed if counts[counter] < count), None)

    def finish(job):
        relays = cards[job["record"] + 1, 0] == 6
        counter = job["partials_counter" if relays else "counter"]
        counts[counter] += job["count"] if relays else 1
        return blocked.pop(counter, [])

    for job in jobs:
        assert missing(job) is None
        finish(job)
    counts.clear()
    ready, order = list(range(1 - len(jobs), 1)), []
    while ready:
        index = -heapq.heappop(ready)
        if (counter := missing(jobs[index])) is not None:
            blocked[counter].append(index)
            continue
        order.append(index)
        for woken in finish(jobs[index]):
            heapq.heappush(ready, -woken)
    return jobs[order]


class _Kernel:
    def __init__(self, launch):
        self.library = _library(launch.program, launch.group[0])
        self.arguments = [None] * len(launch.args)

    def set_arg(self, index, value):
        self.arguments[index] = argument_bytes(value) if isinstance(value, np.generic) else value

    def run(self, queue):
        words, access = [], cl.map_flags.READ | cl.map_flags.WRITE
        for argument in self.arguments:
            if isinstance(argument, cl.MemoryObjectHolder):
                view, _ = cl.enqueue_map_buffer(queue, argument, access, 0, argument.size, np.uint8)
                with view.base:  # on PoCL, the buffer's own memory
                    words.append(view.ctypes.data)
            else:
                words.append(int.from_bytes(argument or b"", "little"))
        if self.library.launch(np.array(words, np.uint64).ctypes, HALVES.ctypes):
            raise DeviceError("The emulated kernel hung, or copied outside local memory.")


def install(patch):
    """With this, a plan's launches of the general kernel are emulated, and the others run on the device."""
    check, new_kernel = Executable._check, Executable._new_kernel

    def kernel_for(self, launch):
        return _Kernel(launch) if launch.kernel == KERNEL else new_kernel(self, launch)

    def check_and_reorder(self, launch):
        if launch.kernel != KERNEL:
            return check(self, launch)
        jobs = launch.args[0].values
        jobs[:-1] = awkward_order(jobs[:-1], launch.args[6].values)

    def enqueue(self, start=0, stop=None):
        for kernel, *sizes in self.kernels[start:stop]:
            if isinstance(kernel, _Kernel):
                kernel.run(self.queue)
            else:
                cl.enqueue_nd_range_kernel(self.queue, kernel, *sizes)

    patch.setattr(Executable, "_check", check_and_reorder)
    patch.setattr(Executable, "_new_kernel", kernel_for)
    patch.setattr(Executable, "enqueue", enqueue)
