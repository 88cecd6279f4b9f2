"""Launches of kernels/cpu/depthwise.cl."""

from unetcl.backends.opencl.cpu import launch
from unetcl.backends.opencl.layout import pad_axis
from unetcl.backends.opencl.plan import Constant, Plan
from unetcl.graph import ops
from unetcl.graph.fusion import ConvBlock
from unetcl.graph.shape import ceil_div

_TASK_PIXELS = 2048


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
    planes = out.shape.batch * plan.layout.blocks(out.shape.channels)
    wanted = launch.TASKS_PER_WORKER * plan.hardware.compute_units
    band_rows = max(1, min(ceil_div(_TASK_PIXELS, out.window.width), planes * out.window.height // wanted))
    launch.launch_workers(
        plan,
        "depthwise",
        {"ACTIVATION": epilogue.kind},
        planes * ceil_div(out.window.height, band_rows),
        source,
        (*source.shape, *source.window),
        weights,
        (*block.kernel, *conv.stride, *conv.dilation, *block.pads[:2]),
        *epilogue.args,
        epilogue.rescale,
        out,
        (*out.shape, *out.window),
        band_rows,
    )
