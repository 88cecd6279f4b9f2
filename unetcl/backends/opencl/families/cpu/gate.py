"""Launches of kernels/cpu/gate.cl, which does in one what takes the plain kernels three."""

import numpy as np

from unetcl.backends.opencl.planning import terms
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import Constant, Memory, Plan, Program
from unetcl.backends.opencl.planning.statistics import Partials, merge_scaling
from unetcl.graph.blocks import Scaling
from unetcl.graph.shape import Array


def _weights(scaling: Scaling, index: int, lanes: int) -> Constant:
    def pack() -> Array:
        layer = scaling.dense[index]
        rows = pad_axis(np.column_stack([layer.bias, layer.weights]).astype(np.float32), 0, lanes)
        return rows.reshape(-1, lanes, rows.shape[1]).swapaxes(1, 2)

    return Constant((scaling.name, "cpu gate", index, lanes), pack)


def finish_scaling(scaling: Scaling, partials: Partials, plan: Plan) -> None:
    """Fill `plan.scaling(scaling)`. Norms, and gates of any other depth than two, take the plain kernels."""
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
