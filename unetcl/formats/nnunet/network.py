"""PlainConvUNet and ResidualEncoderUNet as graphs. A layer has the name of its PyTorch module."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unetcl.errors import ModelError
from unetcl.formats.nnunet.checkpoint import Tensor
from unetcl.formats.nnunet.plans import Architecture
from unetcl.graph import Graph, Node, ops
from unetcl.graph.shape import Array, Size

INPUT = "input"
# Other names for the same weights, the heads of deep supervision, and a batch norm's counter.
_UNUSED = re.compile(r"^decoder\.encoder\.|\.all_modules\.|^decoder\.seg_layers\.|\.num_batches_tracked$")


class FoldBuilder:
    """One fold's network, from weights that `origin` names. `prefix` keeps the folds' layers apart."""

    def __init__(self, design: Architecture, weights: Mapping[str, Any], origin: str, prefix: str) -> None:
        self._design, self._origin, self._prefix = design, origin, prefix
        # DistributedDataParallel and torch.compile each put a name of their own in front.
        self._weights = {
            re.sub(r"^(module\.|_orig_mod\.)+", "", key): value for key, value in weights.items()
        }
        self._rank = len(design.stages[0].kernel)
        self._channels: dict[str, int] = {}
        self._nodes: list[Node] = []

    def nodes(self, channels: int, classes: int) -> list[Node]:
        design, ones = self._design, (1,) * self._rank
        self._channels[INPUT], x, skips = channels, INPUT, []
        if design.residual:
            x = self._block(
                "encoder.stem.convs.0", x, design.stages[0].features, design.stages[0].kernel, ones
            )
        for number, (features, kernel, stride, blocks) in enumerate(design.stages):
            block, path = (self._residual, "blocks") if design.residual else (self._block, "0.convs")
            for index in range(blocks):
                x = block(
                    f"encoder.stages.{number}.{path}.{index}", x, features, kernel, ones if index else stride
                )
            skips.append(x)
        for number, convs in enumerate(design.decoder_convs):
            stage, stride = design.stages[-2 - number], design.stages[-1 - number].stride
            x = self._upsampling(f"decoder.transpconvs.{number}", x, stage.features, stride)
            x = self._add(f"decoder.concat.{number}", ops.Concat(), 2 * stage.features, x, skips[-2 - number])
            for index in range(convs):
                x = self._block(
                    f"decoder.stages.{number}.convs.{index}", x, stage.features, stage.kernel, ones
                )
        self._conv(f"decoder.seg_layers.{len(design.decoder_convs) - 1}", x, classes, ones, ones, True)
        if left := [key for key in self._weights if not _UNUSED.search(key)]:
            raise self._misfit(f"it has {left[0][:100]!r}, for which the plans have no layer")
        return self._nodes

    def _misfit(self, reason: str) -> ModelError:
        return ModelError(
            f"The weights in {self._origin} do not fit plans.json and dataset.json: {reason}. Either the "
            "files are from different trainings, or the trainer builds a network of its own, which "
            "unetcl.from_torch can convert."
        )

    def _take(self, key: str, *shape: int) -> Array:
        tensor = self._weights.pop(key, None)
        if not isinstance(tensor, Tensor):
            raise self._misfit(f"it has no {key!r}")
        if tensor.shape != shape:
            found, wanted = ("×".join(map(str, sides)) for sides in (tensor.shape, shape))
            raise self._misfit(f"its {key!r} is {found}, but they call for {wanted}")
        if not np.isfinite(values := tensor.array()).all():
            raise ModelError(f"{key!r} in {self._origin} holds NaN or infinity: the training diverged.")
        return values

    def _add(self, name: str, op: ops.Op, channels: int, *inputs: str) -> str:
        self._nodes.append(Node(name := self._prefix + name, op, inputs))
        self._channels[name] = channels
        return name

    def _bias(self, name: str, features: int, present: bool) -> Array:
        return self._take(f"{name}.bias", features) if present else np.zeros(features, np.float32)

    def _conv(self, name: str, x: str, features: int, kernel: Size, stride: Size, bias: bool) -> str:
        weights = self._take(f"{name}.weight", features, self._channels[x], *kernel)
        pads = tuple((side - 1) // 2 for side in kernel) * 2
        return self._add(name, ops.Conv(weights, self._bias(name, features, bias), stride, pads), features, x)

    def _upsampling(self, name: str, x: str, features: int, stride: Size) -> str:
        weights = self._take(f"{name}.weight", self._channels[x], features, *stride).swapaxes(0, 1).copy()
        op = ops.ConvTranspose(weights, self._bias(name, features, self._design.bias), stride)
        return self._add(name, op, features, x)

    def _norm(self, name: str, x: str) -> str:
        kind, options, count = self._design.norm, self._design.norm_options, self._channels[x]
        if not kind:
            return x
        epsilon, affine = options["eps"].number(1e-5, above=0), options["affine"].flag(kind == "BatchNorm")
        gamma = self._take(f"{name}.weight", count) if affine else np.ones(count, np.float32)
        beta = self._bias(name, count, affine)
        if not options["track_running_stats"].flag(kind == "BatchNorm"):
            return self._add(name, ops.GroupNorm(gamma, beta, count, epsilon), count, x)
        mean, variance = (self._take(f"{name}.running_{what}", count) for what in ("mean", "var"))
        return self._add(name, ops.BatchNorm(gamma, beta, mean, variance, epsilon), count, x)

    def _nonlinearity(self, name: str, x: str) -> str:
        options = self._design.nonlinearity_options
        op = {
            "LeakyReLU": ops.Activation("leaky_relu", options["negative_slope"].number(0.01)),
            "ReLU": ops.Activation("relu"),
            "GELU": ops.Activation("gelu_tanh" if options["approximate"].value == "tanh" else "gelu"),
            "SiLU": ops.Activation("swish"),
            "ELU": ops.Activation("elu", options["alpha"].number(1.0), 1.0),
            "Mish": ops.Activation("mish"),
        }[self._design.nonlinearity]
        return self._add(name, op, self._channels[x], x)

    def _linear(self, name: str, x: str, features: int, kernel: Size, stride: Size, bias: bool) -> str:
        return self._norm(f"{name}.norm", self._conv(f"{name}.conv", x, features, kernel, stride, bias))

    def _block(self, name: str, x: str, features: int, kernel: Size, stride: Size) -> str:
        x = self._linear(name, x, features, kernel, stride, self._design.bias)
        return self._nonlinearity(f"{name}.nonlin", x)

    def _residual(self, name: str, x: str, features: int, kernel: Size, stride: Size) -> str:
        skip, ones = x, (1,) * self._rank
        if pooled := stride != ones:
            skip = self._add(f"{name}.skip.0", ops.Pool("average", stride, stride), self._channels[x], x)
        if self._channels[x] != features:
            skip = self._linear(f"{name}.skip.{int(pooled)}", skip, features, ones, ones, False)
        x = self._block(f"{name}.conv1", x, features, kernel, stride)
        x = self._linear(f"{name}.conv2", x, features, kernel, ones, self._design.bias)
        return self._nonlinearity(
            f"{name}.nonlin2", self._add(f"{name}.add", ops.Binary("add"), features, x, skip)
        )


def ensemble(folds: Sequence[list[Node]], channels: int, classes: int, rank: int) -> Graph:
    """The folds one after another on one input, so that they share their buffers; and their mean."""
    nodes = [Node(INPUT, ops.Input.of(channels, rank)), *folds[0]]
    for number, fold in enumerate(folds[1:], 1):
        nodes += [*fold, Node(f"sum.{number}", ops.Binary("add"), (nodes[-1].name, fold[-1].name))]
    if folds[1:]:
        share = ops.Affine(np.full(classes, 1 / len(folds), np.float32), np.zeros(classes, np.float32))
        nodes.append(Node("mean", share, (nodes[-1].name,)))
    return Graph(tuple(nodes), (nodes[-1].name,))
