"""Launches of kernels/cpu/depthwise.cl."""

import numpy as np

from unetcl.backends.opencl.families.cpu import launch
from unetcl.backends.opencl.planning.layout import pad_axis
from unetcl.backends.opencl.planning.plan import Constant, Plan
from unetcl.graph import ops
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import ceil_div

_TASK_PIXELS = 2048
_LAYER = np.dtype(  # DepthwiseLayer in the kernel
    [(name, "i4", 4) for name in ("shape", "window")]
    + [(name, "i4", 2) for name in ("kernel", "stride", "dilation", "pads")]
    + [("rescale", "i4"), ("rectify", "i4")]
)


def accepts(block: ConvBlock) -> bool:
    conv, (source, *others) = block.conv, block.sources
    depthwise = (
        isinstance(conv, ops.Conv) and 1 < conv.groups == len(conv.weights) == block.input_shape.channels
    )
    return depthwise and not (others or source.upsampled or block.pool or block.head)


def emit(block: ConvBlock, plan: Plan) -> None:
    conv, lanes = block.conv, plan.layout.lanes
    source = plan.input(block.sources[0].name, plan.layout)
    epilogue, out = launch.epilogue(block, plan), plan.output(block.output)
    weights = Constant(
        (block.nodes, "cpu depthwise", lanes),
        lambda: pad_axis(block.weights(), 0, lanes).reshape(-1, lanes, *block.kernel).transpose(0, 2, 3, 1),
    )
    window = block.kernel, conv.stride, conv.dilation
    planes = out.shape.batch * plan.layout.blocks(out.shape.channels)
    wanted = launch.TASKS_PER_WORKER * plan.hardware.compute_units
    band_rows = max(1, min(ceil_div(_TASK_PIXELS, out.window.width), planes * out.window.height // wanted))
    launch.launch_workers(
        plan,
        "depthwise",
        {"ACTIVATION": epilogue.kind},
        planes * ceil_div(out.window.height, band_rows),
        source,
        np.array((source.shape, source.window, *window, block.pads[:2], epilogue.rescale, 0), _LAYER),
        weights,
        *epilogue.args,
        out,
        (*out.shape, *out.window),
        band_rows,
    )
