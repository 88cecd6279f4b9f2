"""Launches that share out work as kernels/layers/launch.cl does."""

from typing import Any

import numpy as np

from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.layout import Layout, pad_axis
from unetcl.backends.opencl.planning.plan import Constant, Plan, Program, Tensor
from unetcl.graph.shape import Array, Shape, ceil_div


def group_items(hardware: Hardware, most: int = 128) -> int:
    """A power of two. A processor does best with groups of one work-item, which loops."""
    return 1 if hardware.kind == "cpu" else min(most, 1 << hardware.max_group_size.bit_length() - 1)


def launch_groups(plan: Plan, kernel: str, layout: Layout, groups: int, *args: Any, **macros: int) -> None:
    """Launch kernels/layers/<kernel>.cl."""
    items = group_items(plan.hardware)
    program = Program.of(f"layers/{kernel}.cl", **layout.defines, GROUP=items, **macros)
    plan.launch(program, kernel, groups * items, items, *args)


def launch_places(
    plan: Plan, kernel: str, out: Tensor, *args: Any, over: Shape | None = None, **macros: int
) -> None:
    """For EACH_PLACE of the output, or of the shape `over`. The output and its shape come last."""
    shape, items = over or out.shape, group_items(plan.hardware)
    groups = ceil_div(out.layout.vectors(shape), items if items > 1 else shape.width)
    launch_groups(plan, kernel, out.layout, groups, *args, out, out.shape, **macros)


def per_channel(name: str, layout: Layout, *arrays: Array) -> Constant:
    """A node's parameters as [block][array] vectors."""

    def pack() -> Array:
        rows = pad_axis(np.array(arrays, np.float32), 1, layout.lanes)
        return rows.reshape(len(arrays), -1, layout.lanes).transpose(1, 0, 2)

    return Constant((name, "per channel", layout.lanes), pack)
