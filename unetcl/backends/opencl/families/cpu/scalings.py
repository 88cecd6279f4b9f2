"""From partials to a scaling in few launches: a norm's by kernels/cpu/norm.cl, and a gate's by gate.cl."""

import numpy as np

from unetcl.backends.opencl.families.cpu.arguments import Arguments
from unetcl.backends.opencl.planning import terms
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import Constant, Memory, Plan, Program
from unetcl.backends.opencl.planning.statistics import Partials, merge_scaling, norm_parameters
from unetcl.graph.blocks import Scaling
from unetcl.graph.shape import Array

_FEW_PARTIALS = 1 << 15  # of a sample, which one worker merges in about the time of a launch


def merged_by_layer(scaling: Scaling | None, partials: Partials | None, plan: Plan) -> Arguments | None:
    """What norm.cl needs in an Output and a Target, if it is to do the work. No batch size changes that."""
    few = partials and partials.channels * partials.parts <= _FEW_PARTIALS
    if not (few and scaling and (norm := scaling.norm)):
        return None
    fields = norm.groups, int(np.float32(norm.epsilon).view(np.int32))
    return Arguments(fields, (norm_parameters(scaling.name, norm), plan.scaling(scaling)))


def _weights(scaling: Scaling, index: int, lanes: int) -> Constant:
    def pack() -> Array:
        layer = scaling.dense[index]
        rows = pad_axis(np.column_stack([layer.bias, layer.weights]).astype(np.float32), 0, lanes)
        return rows.reshape(-1, lanes, rows.shape[1]).swapaxes(1, 2)

    return Constant((scaling.name, "cpu gate", index, lanes), pack)


def finish_scaling(scaling: Scaling, partials: Partials, plan: Plan) -> None:
    """By launches of its own. Only a gate of two layers has a kernel that is not plain."""
    if len(scaling.dense) != 2:
        merge_scaling(scaling, partials, plan)
        return
    layout, hidden, padded = plan.layout, len(scaling.dense[0].bias), terms.padded(partials.channels)
    squeeze, excite = (terms.activation_fields(layer.activation) for layer in scaling.dense)
    plan.launch(
        Program.of("cpu/gate.cl", **layout.defines, SQUEEZE_KIND=squeeze[0], EXCITE_KIND=excite[0]),
        "gate",
        scaling.samples,
        1,
        (partials.parts, partials.channels, padded, hidden, *squeeze, *excite),
        partials.memory,
        _weights(scaling, 0, layout.lanes),
        _weights(scaling, 1, layout.lanes),
        Memory(4 * scaling.samples * (padded + layout.blocks(hidden) * layout.lanes)),
        plan.scaling(scaling),
    )
