"""Launches of map.cl and measure.cl: the fused steps that no family takes, on any device, in any layout."""

from typing import Any, get_args, get_type_hints

import numpy as np

from unetcl.backends.opencl.planning import terms
from unetcl.backends.opencl.planning.launching import group_items
from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Constant, Plan, Program, Table, Tensor
from unetcl.backends.opencl.planning.statistics import Partials, merge_scaling
from unetcl.graph import ops
from unetcl.graph.blocks import MapBlock, Nonlinearity, Operand, Prologue, Scaling
from unetcl.graph.shape import Shape, ceil_div

_COPY, _BINARY, _POOL, _RESIZE = range(4)  # the OP macro
_BINARY_KINDS = get_args(get_type_hints(ops.Binary)["kind"])
_CPU_STEPS = 1024  # pixels in a group's part. It is the same for any number of threads, and so are the sums.
_MOST_GPU_STEPS = 32
_MEASURED_AT_ONCE = 4
_GROUPS_PER_UNIT = 12  # that keep a GPU's memory busy


def takes(block: MapBlock) -> bool:
    """A concatenation has its own kernel, and a resize with nothing round it is quicker by its own."""
    if not isinstance(block.op, ops.Resize):
        return not (block.depth or isinstance(block.op, ops.Concat))
    fuses = block.sources[0].prologue or block.activation or block.scaling
    return bool(fuses) and block.op.mode in ("nearest", "linear")


def emit(step: MapBlock | Scaling, plan: Plan) -> None:
    if isinstance(step, Scaling):
        emit_scaling(step, plan)
        return
    layout = plan.layout if len(step.sources) > 1 else plan.input(step.sources[0].name).layout
    args = [value for source in step.sources for value in _operand(source, layout, plan)]
    op, op_args = _op(step)
    activation, channels = step.activation, step.shape.channels
    slopes = Constant((step.name, "slopes"), lambda: terms.rows(terms.slopes_of(activation, channels)))
    args += (
        *op_args,
        activation and slopes,
        terms.activation_argument(activation),
        plan.output(step.name, layout),
    )
    curves = [terms.curve_of(_activation(source.prologue)) for source in step.sources]
    macros = {
        "OP": op,
        "BROADCASTS": op == _BINARY and any(source.shape != step.shape for source in step.sources),
        "FIRST_CURVE": curves[0],
        "SECOND_CURVE": curves[-1],
        "CURVE": terms.curve_of(activation),
    }
    partials = _launch(plan, "map", layout, step.shape, step.slices, bool(step.scaling), args, **macros)
    if step.scaling:
        merge_scaling(step.scaling, partials, plan)


def emit_scaling(scaling: Scaling, plan: Plan) -> None:
    """Fill `plan.scaling(scaling)` from its source, which is in memory."""
    merge_scaling(scaling, measure(plan.input(scaling.source), scaling.slices, plan), plan)


def measure(tensor: Tensor, slices: int, plan: Plan, peak: bool = False) -> Partials:
    """Add a launch that takes the partial statistics of a tensor, whose samples have so many slices."""
    return _launch(plan, "measure", tensor.layout, tensor.shape, slices, True, [tensor], PEAK=peak)


def _activation(prologue: Prologue | None) -> Nonlinearity | None:
    return prologue.activation if prologue else None


def _operand(source: Operand, layout: Layout, plan: Plan) -> tuple[Any, ...]:
    """The arguments of SOURCE."""
    prologue, channels = source.prologue, source.shape.channels
    return (
        plan.input(source.name, layout),
        (*source.shape, int(source.upsampled), terms.padded(channels)),
        plan.scaling(prologue.scaling) if prologue and prologue.scaling else None,
        terms.prologue_terms(prologue, channels),
        terms.activation_argument(_activation(prologue)),
    )


def _op(block: MapBlock) -> tuple[int, tuple[Any, ...]]:
    """The OP macro, and the rest of OP_ARGUMENTS."""
    op, source = block.op, block.sources[0].shape
    if isinstance(op, ops.Binary):
        return _BINARY, (_BINARY_KINDS.index(op.kind),)
    if isinstance(op, ops.Pool):
        pads = op.pads(source)
        top, left, bottom, right = pads if op.count_padding else ops.NO_PADS
        counted = -top, -left, source.height + bottom, source.width + right
        return _POOL, ((*op.kernel, *op.stride, 1, 1, *pads[:2]), int(op.kind == "max"), counted)
    if isinstance(op, ops.Resize):
        rows, columns = (Table(np.rec.fromarrays(op.taps(axis, *block.sizes))) for axis in (0, 1))
        return _RESIZE, (rows, columns, int(op.mode == "linear"))
    return _COPY, ()


def _launch(
    plan: Plan,
    kernel: str,
    layout: Layout,
    shape: Shape,
    slices: int,
    statistics: bool,
    args: list[Any],
    **macros: int,
) -> Partials:
    hardware, samples, pixels = plan.hardware, shape.batch // slices, slices * shape.height * shape.width
    items, lanes, steps = group_items(hardware, 128), layout.lanes, _CPU_STEPS
    if items > 1:
        lanes = min(lanes, 8 if layout.half else 4)  # 16 bytes
        vectors = layout.vectors(shape) * layout.lanes // lanes
        steps = min(ceil_div(vectors, items * _GROUPS_PER_UNIT * hardware.compute_units), _MOST_GPU_STEPS)
        # Merging a group's statistics costs as much as a few steps.
        steps = ceil_div(steps, _MEASURED_AT_ONCE) * _MEASURED_AT_ONCE if statistics else min(steps, 8)
    shares = layout.lanes // lanes
    partials = Partials.of(samples, shape.channels, ceil_div(pixels, steps * items // shares))
    macros |= {"ITEMS": items, "SHARES": shares, "STATISTICS": statistics}
    program = Program.of(f"layers/{kernel}.cl", **layout._replace(lanes=lanes).defines, **macros)
    groups = layout.blocks(shape.channels) * samples * partials.parts
    plan.launch(
        program,
        kernel,
        groups * items,
        items,
        *args,
        shape,
        slices,
        steps,
        partials.memory if statistics else None,
    )
    return partials
