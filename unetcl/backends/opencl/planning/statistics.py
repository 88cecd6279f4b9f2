"""From partial statistics, which any kernel can give, to a norm's or a gate's scaling. See moments.cl."""

from enum import IntEnum
from typing import NamedTuple

from unetcl.backends.opencl.planning import terms
from unetcl.backends.opencl.planning.launching import group_items
from unetcl.backends.opencl.planning.layout import PLANAR, pad_axis
from unetcl.backends.opencl.planning.plan import SCALING_LANES, Constant, Memory, Plan, Program
from unetcl.graph import ops
from unetcl.graph.blocks import Dense, Scaling


class Summary(IntEnum):
    """What the two rows of a merged table hold."""

    SCALE_AND_SHIFT = 0
    SCALE_AND_MEAN = 1
    MEAN = 2
    SUM = 3
    PEAK = 4


class Partials(NamedTuple):
    """A float4 (count, mean, squared deviations, peak) at [sample][channel][part]. A count may be zero, and
    only Summary.PEAK reads the peak."""

    memory: Memory
    samples: int
    channels: int
    parts: int

    @classmethod
    def of(cls, samples: int, channels: int, parts: int) -> "Partials":
        return cls(Memory(16 * samples * channels * parts), samples, channels, parts)


def merge_scaling(scaling: Scaling, partials: Partials, plan: Plan) -> None:
    """Add the launches that fill `plan.scaling(scaling)` from the partials of its source."""
    out = plan.scaling(scaling)
    if scaling.norm:
        merge(plan, partials, Summary.SCALE_AND_SHIFT, (scaling.name, scaling.norm), out)
        return
    table = merge(plan, partials, Summary.MEAN)
    for index, layer in enumerate(scaling.dense):
        source = table
        table = out if layer is scaling.dense[-1] else _table(scaling.samples, len(layer.bias))
        _dense(plan, (scaling.name, "gate", index), layer, scaling.samples, source, table)


def merge(
    plan: Plan,
    partials: Partials,
    summary: Summary,
    named_norm: tuple[str, ops.GroupNorm] | None = None,
    table: Memory | None = None,
) -> Memory:
    """Add the launch that gives a table of [sample][2][padded channels] floats."""
    memory, samples, channels, parts = partials
    groups, parameters, epsilon = channels, None, 0.0
    if named_norm:
        name, norm = named_norm
        groups, epsilon = norm.groups, float(norm.epsilon)
        parameters = norm_parameters(name, norm)
    table, items = table or _table(samples, channels), group_items(plan.hardware, 128)
    program = Program.of("layers/merge_moments.cl", **PLANAR.defines, ITEMS=items)
    args = memory, parts, channels, groups, int(summary), parameters, epsilon, table, terms.padded(channels)
    plan.launch(program, "merge_moments", samples * groups * items, items, *args)
    return table


def norm_parameters(name: str, norm: ops.GroupNorm) -> Constant:
    return Constant((name, "norm"), lambda: terms.rows(norm.gamma, norm.beta))


def _table(samples: int, channels: int) -> Memory:
    return Memory(4 * samples * 2 * terms.padded(channels))


def _dense(
    plan: Plan, key: tuple[object, ...], layer: Dense, samples: int, source: Memory, out: Memory
) -> None:
    outputs, inputs = layer.weights.shape
    weights = Constant((*key, "weights"), lambda: pad_axis(terms.rows(*layer.weights), 0, SCALING_LANES))
    bias = Constant((*key, "bias"), lambda: terms.rows(layer.bias))
    items, padded = group_items(plan.hardware, 32), terms.padded(outputs)
    program = Program.of("layers/dense.cl", **PLANAR.defines, ITEMS=items)
    args = source, terms.padded(inputs), weights, bias, terms.activation_argument(layer.activation)
    plan.launch(program, "dense", samples * padded * items, items, *args, outputs, out, padded)
