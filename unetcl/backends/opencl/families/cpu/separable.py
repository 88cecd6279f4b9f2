"""Merges the launches of a separable convolution, so that what lies between them never leaves the cache."""

from collections import Counter

from unetcl.backends.opencl.families.cpu.direct import Pointwise
from unetcl.backends.opencl.planning.plan import Launch, Program, Tensor


def merge(launches: list[Launch]) -> list[Launch]:
    """Join each ReLU, depthwise and 1×1 launch to the next, where that alone reads its output."""
    uses = Counter(memory for each in launches for memory in {tensor.memory for tensor in _tensors(each)})
    merged: list[Launch] = []
    for launch in launches:
        if merged and (join := _JOINS.get((merged[-1].kernel, launch.kernel))):
            between, (source, *others) = _tensors(merged[-1])[-1].memory, _tensors(launch)
            private = uses[between] == 2 and all(other.memory is not between for other in others)
            if source.memory is between and private and (joined := join(merged[-1], launch)):
                merged[-1] = joined
                continue
        merged.append(launch)
    return merged


def _tensors(launch: Launch) -> list[Tensor]:
    """Its first input comes first, and its output last."""
    return [arg for arg in launch.args if isinstance(arg, Tensor)]


def _rectified(relu: Launch, depthwise: Launch) -> Launch | None:
    _, layer, *others = depthwise.args
    if (*layer["kernel"], *layer["stride"], *layer["dilation"]) != (3, 3, 1, 1, 1, 1):
        return None
    (layer := layer.copy())["rectify"] = 1
    return depthwise._replace(args=(relu.args[0], layer, *others))


def _separable(depthwise: Launch, direct: Launch) -> Launch | None:
    source, layer, weights, parameters, residual, activation, *_ = depthwise.args
    defines = dict(direct.program.defines)
    same_activation = defines["ACTIVATION"] == dict(depthwise.program.defines)["ACTIVATION"]
    if not isinstance(direct.args[0], Pointwise) or residual or not same_activation:
        return None
    return direct._replace(
        program=Program.of(direct.program.file, **defines, SEPARABLE=1),
        args=(direct.args[0], source, *direct.args[2:], layer, weights, parameters, activation),
    )


_JOINS = {("relu", "depthwise"): _rectified, ("depthwise", "direct"): _separable}
