"""The first and last launches of the tuned path: from the caller's pixels, and to the caller's result."""

import math
from typing import Any

import numpy as np

from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.planning.layout import Layout, pad_axis
from unetcl.backends.opencl.planning.plan import Export, Memory, Pixels, Plan, Program, Table, Tensor
from unetcl.backends.opencl.planning.sampling import padded_positions, picked
from unetcl.graph import Shape, Window
from unetcl.graph.shape import by_axis, ceil_div

PIXEL_TYPES = (np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.float32))
RESULT_HEADER = 64  # bytes before the result; the first word is set if any value was not finite


def _mask_in_bits(plan: Plan, channels: int) -> bool:
    """Bits shorten a download. A processor has none, and its own export writes bytes."""
    return channels == 1 and plan.hardware.kind == "gpu"


def result_memory(plan: Plan, output: Shape, job: RunSpec) -> Memory:
    count = output.batch * math.prod(job.window.size if job.window else output.size)
    if job.threshold is None:
        return Memory(RESULT_HEADER + 4 * output.channels * count)
    return Memory(RESULT_HEADER + (ceil_div(count, 8) if _mask_in_bits(plan, output.channels) else count))


def import_pixels(plan: Plan, shape: tuple[int, ...], dtype: np.dtype[Any], job: RunSpec) -> None:
    """Let the plan make the network's input when a step first asks for it, in the layout that it asks for."""
    *leading, height, width, channels = shape
    *depth_pads, (top, bottom), (left, right) = by_axis(job.pads_for(len(shape) - 2))
    plan.inputs = [pixels := Memory(math.prod(shape) * dtype.itemsize)]
    scaling = np.array(
        [np.broadcast_to(job.scale or 1, channels), np.broadcast_to(job.shift or 0, channels)], np.float32
    )
    stacked = math.prod(leading), height, width, channels
    plan.pixels = Pixels(pixels, stacked, dtype, (top, left, bottom, right), scaling)
    slices = Shape(leading[0], channels, *leading[1:], top + height + bottom, left + width + right)
    mirrors_slices = any(map(any, depth_pads))

    def importer(name: str, layout: Layout) -> Tensor:
        out = Tensor.new(slices, layout) if mirrors_slices else plan.allocate(name, layout)
        table = Table(pad_axis(scaling, 1, layout.lanes).reshape(2, -1, layout.lanes).transpose(1, 0, 2))
        args = pixels, PIXEL_TYPES.index(dtype), height, width, top, left, table, plan.result, out, out.shape
        program = Program.of("layers/import.cl", **layout.defines)
        plan.launch_each(program, "import_pixels", layout.vectors(out.shape), *args)
        if mirrors_slices:
            positions = padded_positions(slices.depth, *depth_pads[0], "reflect")
            out = plan.tensors[name] = picked(plan, out, slices, [positions, *map(np.arange, slices[3:])])
        return out

    plan.importer = importer


def export_result(plan: Plan, name: str, sigmoid: bool, job: RunSpec) -> None:
    source, shape = plan.input(name), plan.graph_shapes[name]
    window = job.window or Window.whole(shape)
    if window.size[:-2] != shape.size[:-2]:  # the kernel crops only rows and columns
        source = picked(plan, source, shape, [np.arange(*span) for span in window.spans])
        window = Window(0, 0, 0, *window.size)
    plan.export = Export(source, window.plane, sigmoid, job.threshold, window.size[:-2])
    mask = 0 if job.threshold is None else 1 + _mask_in_bits(plan, shape.channels)  # see export.cl
    args = source, source.shape, window.plane, int(sigmoid), mask, float(job.threshold or 0), plan.result
    count = source.shape.batch * window.height * window.width
    plan.launch_each(Program.of("layers/export.cl", **source.layout.defines), "export_result", count, *args)
