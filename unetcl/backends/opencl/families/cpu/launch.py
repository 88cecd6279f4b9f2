"""What all the CPU kernels share: the epilogue, scratch memory and the task queue."""

from typing import Any, NamedTuple, get_args

import numpy as np

from unetcl.backends.opencl.planning.plain import activation_argument
from unetcl.backends.opencl.planning.plan import Constant, Memory, Plan, Program, Table, Tensor
from unetcl.graph import ops
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import Array, ceil_div

TASKS_PER_WORKER = 4  # enough that a slow core can be relieved of some
_PAGE = 4096
_WIDEST_PANEL = 32


class Epilogue(NamedTuple):
    """For kernels/cpu/epilogue.cl."""

    args: tuple[Constant, Tensor | None, Array]  # parameters, residual and activation
    rescale: int
    kind: int  # the ACTIVATION macro


def _as_leaky(op: ops.Activation | None) -> ops.Activation:
    """ReLU and no activation as slopes, so that they share a program."""
    if op is None or op.kind == "relu":
        return ops.Activation("leaky_relu", float(op is None))
    return op


def has_epilogue(block: ConvBlock) -> bool:
    """Whether the kernels can compute this block's activation."""
    op = _as_leaky(block.activation)
    return op.kind != "leaky_relu" or 0 <= op.alpha <= 1


def epilogue(block: ConvBlock, plan: Plan) -> Epilogue:
    lanes, op = plan.layout.lanes, _as_leaky(block.activation)

    def pack() -> Array:
        count, after = block.shape.channels, block.after
        rows = np.zeros((3, ceil_div(count, _WIDEST_PANEL) * _WIDEST_PANEL), np.float32)
        rows[0, :count] = block.bias()
        rows[1:, :count] = (after.scale, after.shift) if after else ((1,), (0,))
        return rows.reshape(3, -1, lanes).transpose(1, 0, 2)

    parameters = Constant((block.nodes, "cpu epilogue", lanes), pack)
    residual = plan.input(block.residual, plan.layout) if block.residual else None
    fills_padding = op.kind != "leaky_relu" and block.shape.channels % lanes  # the scale clears it again
    kind = get_args(ops.ActivationKind).index(op.kind) + 1
    return Epilogue(
        (parameters, residual, activation_argument(op)), int(bool(block.after or fills_padding)), kind
    )


def scratch(plan: Plan, nbytes: int) -> tuple[Memory, int]:
    """Memory with a share for each worker, and the bytes of a share."""
    share = ceil_div(nbytes, _PAGE) * _PAGE
    return Memory(share * plan.hardware.compute_units), share


def launch_workers(plan: Plan, kernel: str, defines: dict[str, int], tasks: int, *args: Any) -> None:
    """Launch kernels/cpu/<kernel>.cl. The counters of kernels/cpu/tasks.cl follow the arguments."""
    workers = min(plan.hardware.compute_units, tasks)
    program = Program.of(f"cpu/{kernel}.cl", **plan.layout.defines, **defines)
    plan.launch(program, kernel, workers, 1, *args, Table(np.zeros((workers, 16), np.int32)))
