"""What all the CPU kernels share: their curves, scratch memory and the task queue."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from unetcl.backends.opencl.families.cpu.chains import Link
from unetcl.backends.opencl.planning import terms
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Memory, Plan, Program
from unetcl.graph import ops
from unetcl.graph.blocks import ConvBlock, MapBlock, Nonlinearity
from unetcl.graph.shape import ceil_div

TASKS_PER_WORKER = 4  # enough that a slow core can be relieved of some
COMMON_CURVES = "swish", "clip", "hard_swish"  # as in kernels/cpu/curves.cl
_PAGE = 4096


def rare_curves(block: ConvBlock | MapBlock) -> set[int]:
    """The kinds of its activations that take a program of their own. A program has room for one."""
    used = [block.activation, *(source.prologue.activation for source in block.sources if source.prologue)]
    return {terms.curve_of(op) for op in used if not _is_common(op)} - {0}


def _is_common(op: Nonlinearity | None) -> bool:
    return isinstance(op, ops.Activation) and op.kind in COMMON_CURVES


def scratch(plan: Plan, sizes: Iterable[int]) -> tuple[Memory, list[int]]:
    """Memory in which each worker has areas of so many vectors; and where each of those ends, in vectors."""
    vector_bytes = 4 * plan.layout.lanes
    *ends, total = np.cumsum([ceil_div(size, 4) * 4 for size in sizes]).tolist()  # whole cache lines
    share = ceil_div(total * vector_bytes, _PAGE) * _PAGE
    return Memory(share * plan.hardware.compute_units), [*ends, share // vector_bytes]


def has_slow_l3(hardware: Hardware) -> bool:
    """Intel's processors with AVX-512, nearly all for servers. Its runtime is the vendor of AMD's too."""
    return "Intel" in hardware.name and hardware.vector_width >= 16


def program(
    kernel: str, hardware: Hardware, layout: Layout, defines: dict[str, int], rare_curve: int = 0
) -> Program:
    defines = defines | {"RARE_CURVE": rare_curve, "SLOW_L3": has_slow_l3(hardware)}
    return Program.of(f"cpu/{kernel}.cl", **layout.defines, **defines)


def launch_workers(
    plan: Plan,
    kernel: str,
    block: ConvBlock,
    defines: dict[str, int],
    tasks: int,
    fields: tuple[int, ...],
    scratch: Memory,
    *pointers: Any,
) -> None:
    """Launch kernels/cpu/<kernel>.cl with the fields of its Layer, and the pointers of its Arguments."""
    workers, rare = min(plan.hardware.compute_units, tasks), max(rare_curves(block), default=0)
    pixels = block.shape.batch * block.shape.height * block.shape.width
    link = Link(fields, pixels * block.conv.weights.size * (block.depth.taps if block.depth else 1))
    plan.launch(
        program(kernel, plan.hardware, plan.layout, defines, rare),
        kernel,
        workers,
        1,
        link,
        scratch,
        *pointers,
    )


def note_paths(plan: Plan, kernel: str, **branches: object) -> None:
    """Tell the first-use check which of these branches a launch takes."""
    plan.paths[plan.family].update(f"{kernel}: {name}" for name, taken in branches.items() if taken)
