"""Builds small graphs with seeded random weights, for self-tests, probes and benchmarks."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from unetcl.graph import ops
from unetcl.graph.graph import Graph, Node
from unetcl.graph.shape import Array, Size


class RandomGraph:
    """Each method adds a node and returns its name."""

    def __init__(self, channels: int, seed: int = 0, rank: int = 2) -> None:
        self.rank = rank
        self.rng = np.random.default_rng(seed)
        self.input = "input"
        self.nodes = [Node(self.input, ops.Input.of(channels, rank))]
        self.channels = {self.input: channels}

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def add(self, op: ops.Op, *inputs: str) -> str:
        name = f"{type(op).__name__.lower()}_{len(self.nodes)}"
        self.channels[name] = op.output_channels(*(self.channels[source] for source in inputs))
        self.nodes.append(Node(name, op, inputs))
        return name

    def _weights(self, source: str, outputs: int, kernel: Size, groups: int) -> tuple[Array, Array]:
        inputs = self.channels[source] // groups
        scale = (2 / (inputs * math.prod(kernel))) ** 0.5
        return self.normal(outputs, inputs, *kernel, scale=scale), self.normal(outputs, scale=0.2)

    def conv(self, source: str, outputs: int, kernel: Size = (), groups: int = 1, **options: Any) -> str:
        kernel = kernel or (3,) * self.rank
        options.setdefault("padding", "same")
        return self.add(
            ops.Conv(*self._weights(source, outputs, kernel, groups), groups=groups, **options), source
        )

    def conv_transpose(
        self, source: str, outputs: int, kernel: Size = (), groups: int = 1, **options: Any
    ) -> str:
        kernel = kernel or (2,) * self.rank
        options.setdefault("stride", (2,) * self.rank)
        return self.add(
            ops.ConvTranspose(*self._weights(source, outputs, kernel, groups), groups=groups, **options),
            source,
        )

    def batch_norm(self, source: str) -> str:
        count = self.channels[source]
        gamma, variance = self.rng.uniform(0.5, 1.5, (2, count)).astype(np.float32)
        beta, mean = self.normal(2, count, scale=0.2)
        return self.add(ops.BatchNorm(gamma, beta, mean, variance), source)

    def relu(self, source: str) -> str:
        return self.add(ops.Activation("relu"), source)

    def graph(self) -> Graph:
        """The last node is the output."""
        return Graph(tuple(self.nodes), (self.nodes[-1].name,))


def random_unet(
    width: int = 32,
    depth: int = 5,
    inputs: int = 3,
    outputs: int = 1,
    seed: int = 0,
    bottom: int = 0,
    rank: int = 2,
) -> Graph:
    """ZF_UNET_224's topology, which the defaults give at full size.

    `bottom` adds a layer of so many channels before the way up.
    """
    net = RandomGraph(inputs, seed, rank)

    def block(x: str, channels: int) -> str:
        for _ in range(2):
            x = net.relu(net.batch_norm(net.conv(x, channels)))
        return x

    x, skips = net.input, []
    for level in range(depth):
        skips.append(block(x, width << level))
        x = net.add(ops.Pool("max", (2,) * rank, (2,) * rank), skips[-1])
    x = block(x, width << depth)
    x = net.relu(net.conv(x, bottom)) if bottom else x
    for level in reversed(range(depth)):
        x = block(
            net.add(ops.Concat(), net.add(ops.Resize("nearest", (2.0,) * rank), x), skips[level]),
            width << level,
        )
    net.add(ops.Activation("sigmoid"), net.conv(x, outputs, (1,) * rank))
    return net.graph()


def reseeded(graph: Graph) -> Graph:
    """The same layers with seeded weights, which neither magnify rounding nor overflow on noise."""
    net = RandomGraph(1)

    def seeded(op: Any) -> ops.Op:
        if isinstance(op, ops.Conv | ops.ConvTranspose):
            outputs, inputs = len(op.weights), op.weights[0].size
            # Each output's weights are a stretch of the same noise, so a wide layer costs next to nothing.
            noise = net.normal(3 * outputs + inputs, scale=(2 / inputs) ** 0.5)
            weights = np.lib.stride_tricks.sliding_window_view(noise, inputs)[: 3 * outputs : 3]
            return replace(op, weights=weights.reshape(op.weights.shape), bias=net.normal(outputs, scale=0.2))
        arrays = {name: value for name, value in vars(op).items() if isinstance(value, np.ndarray)}
        if isinstance(op, ops.PRelu) or not arrays:
            return op
        near = {name: 1.0 if name in ("gamma", "scale", "rvar") else 0.0 for name in arrays}
        return replace(
            op, **{name: near[name] + net.normal(*arrays[name].shape, scale=0.1) for name in arrays}
        )

    return Graph(tuple(replace(node, op=seeded(node.op)) for node in graph), graph.outputs)
