"""Random small U-Net-like ONNX graphs. A seed fixes the graph, its weights and its inputs."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

VALUES = ["plain", "plain", "plain", "raw16", "hot", "huge", "tiny", "denormal", "dead", "uneven", "sparse"]
CHANNELS = [1, 2, 3, 5, 7, 8, 9, 12, 16, 17, 24, 31, 32, 33, 40, 48, 64, 65, 72, 96, 128]


class Tensor(NamedTuple):
    name: str
    channels: int


class Net:
    def __init__(self, seed, values):
        self.rng, self.values = np.random.default_rng(seed), values
        self.nodes, self.arrays, self.is_global, self.stride = [], [], False, 1
        self.any_size = self.chance(0.5)  # skips are met by Resize to their size, so odd sizes run
        self.norm = self.pick("none", "none", "batch", "batch", "batch", "instance", "group")
        self.widest = self.pick(9, 17, 33, 65, 128)
        self.inputs = self.pick(1, 1, 2, 3, 3, 4, 5)
        self.gain = {"huge": 1e12, "tiny": 1e-12}.get(values, 1.0)  # of the first layer, undone by the last
        if self.gain != 1:
            self.norm = "none"
        x = self.conv(Tensor("x", self.inputs), self.width(), gain=self.gain)
        x = self.level(self.act(x), self.pick(1, 1, 2, 2, 3))
        self.out = self.conv(
            x, self.pick(1, 1, 2, 3, 5, 9), kernel=self.pick((1, 1), (3, 3)), gain=1 / self.gain
        )

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, p):
        return self.rng.random() < p

    def width(self):
        return self.pick(*(c for c in CHANNELS if self.widest / 4 <= c <= self.widest))

    def const(self, value, dtype=np.float32):
        self.arrays.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.arrays)}"))
        return self.arrays[-1].name

    def op(self, kind, inputs, channels, **attributes):
        name = f"{kind}{len(self.nodes)}"
        names = [i.name if isinstance(i, Tensor) else i for i in inputs]
        self.nodes.append(helper.make_node(kind, names, [name], name=name, **attributes))
        return Tensor(name, channels)

    def weights(self, shape, fan_in, gain=1.0):
        w = self.rng.normal(size=shape) * np.sqrt(1.6 / fan_in) * gain
        if self.values == "dead" and shape[0] > 2:
            w[self.rng.random(shape[0]) < 0.3] = 0
        elif self.values == "denormal":
            w[self.rng.random(shape) < 0.02] *= 1e-39
        elif self.values == "uneven":
            w *= 10 ** self.rng.uniform(-3, 0.5, (shape[0], 1, 1, 1))
        return self.const(w)

    def bias(self, count, gain=1.0):
        if self.chance(0.2):
            return []
        shift = -0.5 if self.values == "sparse" else 0
        return [
            self.const(
                self.rng.normal(shift, 0.2, count) * (self.gain if gain == 1 or gain == self.gain else 1)
            )
        ]

    def conv(self, x, out, kernel=None, stride=1, gain=1.0):
        """Keeps the size, or gives ceil(size / stride)."""
        kernel = kernel or self.pick(
            *[(3, 3)] * 9, (1, 1), (1, 1), (5, 5), (2, 2), (1, 3), (3, 1), (4, 3), (7, 7), (1, 7)
        )
        dilation = self.pick(*[(1, 1)] * 9, (2, 2), (3, 1), (1, 2))
        groups = 1
        if self.chance(0.2) and gain == 1:
            groups = self.pick(*(g for g in range(1, x.channels + 1) if x.channels % g == 0 and out % g == 0))
        lost = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
        before = [int(self.rng.integers(n + 1)) if self.chance(0.15) else n // 2 for n in lost]
        pads = [*before, *(n - b for n, b in zip(lost, before, strict=True))]
        if self.chance(0.1) and any(pads):
            mode = (
                self.pick("constant", "edge", "reflect") if max(pads) <= 1 else self.pick("constant", "edge")
            )
            x = self.op(
                "Pad", [x, self.const([0, 0, *pads[:2], 0, 0, *pads[2:]], np.int64)], x.channels, mode=mode
            )
            pads = [0] * 4
        w = self.weights((out, x.channels // groups, *kernel), x.channels // groups * np.prod(kernel), gain)
        return self.op(
            "Conv",
            [x, w, *self.bias(out, gain)],
            out,
            kernel_shape=kernel,
            strides=[stride] * 2,
            dilations=dilation,
            group=groups,
            pads=pads,
        )

    def act(self, x):
        kinds = ["Relu"] * 8 + ["LeakyRelu"] * 2 + ["none"] * 2 + ["PRelu"]
        kind = self.pick(*kinds, *(["Clip", "Elu", "swish", "HardSwish"] if self.gain == 1 else []))
        if kind == "LeakyRelu":
            return self.op(kind, [x], x.channels, alpha=self.pick(0.01, 0.2, 1.5, -0.3))
        if kind == "PRelu":
            return self.op(kind, [x, self.const(self.rng.normal(0.1, 0.5, (x.channels, 1, 1)))], x.channels)
        if kind == "Clip":
            return self.op(kind, [x, self.const(self.pick(0, -1, 0.25)), self.const(6)], x.channels)
        if kind == "swish":
            return self.op("Mul", [x, self.op("Sigmoid", [x], x.channels)], x.channels)
        return x if kind == "none" else self.op(kind, [x], x.channels)

    def normed(self, x):
        c, rng = x.channels, self.rng
        if self.norm == "none" or self.chance(0.2):
            return x
        gamma, beta = rng.uniform(0.5, 1.5, c) * rng.choice([1, 1, 1, -1], c), rng.normal(0, 0.3, c)
        if self.norm == "batch":
            rest = [self.const(v) for v in (gamma, beta, rng.normal(0, 0.3, c), rng.uniform(0.5, 2, c))]
            return self.op("BatchNormalization", [x, *rest], c, epsilon=self.pick(1e-5, 1e-3))
        self.is_global = True
        if self.norm == "instance":
            return self.op("InstanceNormalization", [x, self.const(gamma), self.const(beta)], c)
        groups = self.pick(*(g for g in range(1, c + 1) if c % g == 0))
        y = self.op("Reshape", [x, self.const([0, groups, -1], np.int64)], c)
        y = self.op(
            "InstanceNormalization", [y, self.const(np.ones(groups)), self.const(np.zeros(groups))], c
        )
        y = self.op("Reshape", [y, self.op("Shape", [x], 0)], c)
        y = self.op("Mul", [y, self.const(gamma.reshape(c, 1, 1))], c)
        return self.op("Add", [y, self.const(beta.reshape(c, 1, 1))], c)

    def unit(self, x, out):
        y = self.conv(x, out)
        return self.normed(self.act(y)) if self.chance(0.2) else self.act(self.normed(y))

    def block(self, x):
        kind, out = (
            self.pick(
                "plain",
                "plain",
                "double",
                "double",
                "residual",
                "residual",
                "branches",
                "raw",
                "separable",
                "gate",
                "excite",
                "twice",
            ),
            self.width(),
        )
        if kind == "double":
            return self.unit(self.unit(x, out), out)
        if kind == "residual":
            y = self.normed(self.conv(self.unit(x, out), x.channels))
            pair = [x, self.act(y) if self.chance(0.3) else y][:: self.pick(1, -1)]
            return self.act(self.op(self.pick("Add", "Add", "Add", "Sub", "Max"), pair, x.channels))
        if kind == "branches":
            parts = [self.unit(x, self.width()), x, self.unit(x, self.pick(1, 3, 8))]
            self.rng.shuffle(order := [0, 1, 2])
            return self.unit(self.concat([parts[i] for i in order]), out)
        if kind == "raw":  # a tensor used both before and after its activation
            y = self.conv(x, out)
            return self.op("Add", [self.conv(self.act(self.normed(y)), out), y], out)
        if kind == "separable":
            w = self.weights((x.channels, 1, k := self.pick(3, 3, 5), k), k * k)
            y = self.op("Conv", [x, w], x.channels, group=x.channels, pads=[k // 2] * 4)
            return self.act(self.normed(self.conv(self.act(y), out, (1, 1))))
        if kind == "gate" and self.gain == 1:
            return self.op("Mul", [x, self.op("Sigmoid", [self.conv(x, 1, (1, 1))], 1)], x.channels)
        if kind == "excite" and self.gain == 1 and self.chance(0.4):
            self.is_global = True
            y = self.conv(self.op("GlobalAveragePool", [x], x.channels), x.channels, (1, 1))
            return self.op("Mul", [x, self.op("Sigmoid", [y], x.channels)], x.channels)
        if kind == "twice":
            return self.unit(
                self.concat([x, x]) if self.chance(0.5) else self.op("Add", [x, x], x.channels), out
            )
        return self.unit(x, out)

    def concat(self, parts):
        return self.op("Concat", parts, sum(p.channels for p in parts), axis=1)

    def down(self, x, s):
        kind = self.pick("max", "max", "max3", "mean", "mean3", "conv", "conv")
        if kind == "conv":
            return self.act(self.normed(self.conv(x, self.width(), stride=s)))
        window = {"kernel_shape": [3, 3], "pads": [1] * 4} if "3" in kind else {"kernel_shape": [s, s]}
        if kind == "mean3":
            window["count_include_pad"] = self.pick(0, 1)
        elif self.any_size and "3" not in kind:
            window["ceil_mode"] = self.pick(0, 1)
        return self.op(
            "MaxPool" if "max" in kind else "AveragePool", [x], x.channels, strides=[s, s], **window
        )

    def resize(self, x, s=None, like=None):
        mode, how, rounding = self.pick(
            *[("nearest", "asymmetric", "floor")] * 3,
            ("nearest", "half_pixel", "round_prefer_floor"),
            ("linear", "half_pixel", "floor"),
            ("linear", "pytorch_half_pixel", "floor"),
            ("linear", "align_corners", "floor"),
            ("linear", "asymmetric", "floor"),
        )
        if like is None:
            rest = ["", self.const([1, 1, s, s])]
        else:
            if (mode, how) == ("nearest", "half_pixel"):  # ties there fall either way in float32
                how, rounding = "asymmetric", "floor"
            ends = [
                self.op(
                    "Slice",
                    [self.op("Shape", [t], 0), self.const([a], np.int64), self.const([a + 2], np.int64)],
                    0,
                )
                for t, a in ((x, 0), (like, 2))
            ]
            rest = ["", "", self.op("Concat", ends, 0, axis=0)]
        return self.op(
            "Resize",
            [x, *rest],
            x.channels,
            mode=mode,
            coordinate_transformation_mode=how,
            nearest_mode=rounding,
        )

    def up(self, x, s, skip):
        kind = self.pick("resize", "resize", "transposed", "transposed", "shuffle")
        if kind == "resize":
            return self.resize(x, like=skip) if self.any_size else self.resize(x, s)
        out = self.width()
        if kind == "shuffle":
            out = min(out, 9)
            y = self.op(
                "DepthToSpace", [self.conv(x, out * s * s)], out, blocksize=s, mode=self.pick("DCR", "CRD")
            )
        else:
            k, extra = self.pick(s, s, s, s + 1, s + 2, 2 * s + 1), self.pick(0, 0, 1)
            crop = k - s + extra
            before = [int(self.rng.integers(crop + 1)) for _ in "hw"]
            groups = self.pick(
                1, 1, self.pick(*(g for g in range(1, out + 1) if x.channels % g == 0 and out % g == 0))
            )
            w = self.weights((x.channels, out // groups, k, k), x.channels // groups * k * k / s / s)
            y = self.op(
                "ConvTranspose",
                [x, w, *self.bias(out)],
                out,
                kernel_shape=[k, k],
                strides=[s, s],
                group=groups,
                pads=[*before, *(crop - b for b in before)],
                output_padding=[extra] * 2,
            )
            y = self.act(self.normed(y)) if self.chance(0.5) else y
        return self.resize(y, like=skip) if self.any_size else y

    def level(self, x, depth):
        skip = self.block(x)
        if not depth:
            return skip
        s = self.pick(2, 2, 2, 2, 2, 3) if self.stride < 4 else 2
        self.stride *= s
        y = self.up(self.level(self.down(skip, s), depth - 1), s, skip)
        if self.chance(0.25):
            return self.block(self.op("Add", [self.conv(y, skip.channels), skip], skip.channels))
        return self.block(self.concat([y, skip][:: self.pick(1, -1)]))

    def model(self):
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", self.inputs, "h", "w"])
        y = helper.make_tensor_value_info(
            self.out.name, TensorProto.FLOAT, ["n", self.out.channels, "oh", "ow"]
        )
        graph = helper.make_graph(self.nodes, "random", [x], [y], self.arrays)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def image(self, batch, most):
        step = 1 if self.any_size else self.stride
        h, w = (
            int(self.rng.integers(2 * self.stride, max(most, 3 * self.stride) + 1)) // step * step
            for _ in "hw"
        )
        shape, rng = (batch, h, w, self.inputs), self.rng
        if self.values == "raw16":
            return rng.normal(self.pick(500, 30000), 100, shape).astype(np.uint16)
        x = rng.normal(0.3, 0.5, shape).astype(np.float32)
        if self.values == "hot":
            x[rng.random(shape) < 0.002] = 1e4
        elif self.values == "denormal":
            x[rng.random(shape) < 0.02] *= np.float32(1e-39)
        elif self.values in ("sparse", "dead"):
            x[:, h // 3 :, : w // 2] = 0
        return x
