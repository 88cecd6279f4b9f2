"""Small models, and comparisons between them, for the tests of the model store."""

import json
import math

import numpy as np

from unetcl.formats.recipe import Preprocessing, Recipe
from unetcl.formats.source import Source
from unetcl.graph import Graph, Node, ops
from unetcl.graph.builder import RandomGraph


def every_op(seed=0):
    """A model with each op, and with fields that differ from their defaults."""
    net = RandomGraph(3, seed)
    first = net.conv(net.input, 4, (3, 2))
    x = net.add(ops.Activation("clip", -1.0, math.inf), net.batch_norm(first))
    x = net.conv(x, 4, groups=2, stride=(2, 1), padding=(1, 2, 1, 2), dilation=(1, 2))
    x = net.conv_transpose(x, 4, (3, 2), stride=(2, 1), crop=(0, 1, 1, 0))
    x = net.add(ops.Pool("average", (3, 2), (2, 2), (1, 0, 1, 0), True, True), x)
    x = net.add(ops.GroupNorm(*net.normal(2, 4), groups=2, epsilon=1e-2), x)
    x = net.add(ops.Pad((1, 0, 0, 2), "reflect"), net.add(ops.PRelu(net.normal(4)), x))
    x = net.add(ops.Resize("linear", rule="half_pixel"), x, first)
    x = net.add(ops.Binary("multiply"), x, net.add(ops.GlobalPool("max"), first))
    x = net.add(ops.Channels((7, 0, 2)), net.add(ops.Concat(), x, net.add(ops.Identity(), first)))
    net.add(ops.Softmax(), net.add(ops.Affine(*net.normal(2, 3)), x))
    preprocessing = Preprocessing("zscore", "bgr", (0.5, 0.25, 0.125), (2.0,))
    return Source("every_op", net.graph(), "a test", "0" * 64, Recipe(preprocessing), (8, 12), ("A note.",))


def later_ops():
    """The ops that version 1 of the store lacked, in a volume."""
    net = RandomGraph(2, rank=3)
    x = net.add(ops.PixelShuffle((1, 2, 3)), net.add(ops.PixelUnshuffle((2, 2, 3)), net.input))
    x = net.add(ops.AdaptivePool("max", (2, 3, 1)), net.add(ops.ChannelNorm(*net.normal(2, 4), 1e-6), x))
    net.add(ops.CubicResize(rule="half_pixel", coefficient=-0.5, exclude_outside=True), x, net.input)
    return Source("later_ops", net.graph(), "a test")


def chain(names, channels=2, seed=0):
    """A 1×1 convolution of each name. From 256 channels on, its weights are a large array."""
    rng, nodes = np.random.default_rng(seed), [Node("<input>", ops.Input(channels))]
    for name in names:
        weights = rng.standard_normal((channels, channels, 1, 1), np.float32)
        nodes.append(Node(name, ops.Conv(weights, weights[0, :, 0, 0].copy()), (nodes[-1].name,)))
    return Source("chain", Graph(tuple(nodes), (nodes[-1].name,)), "a test")


def contents(source):
    """All that a source says, as plain values that compare with ==."""

    def plain(value):
        return (value.shape, value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value

    nodes = [
        (node.name, node.inputs, node.part_of, type(node.op), {k: plain(v) for k, v in vars(node.op).items()})
        for node in source.graph
    ]
    facts = {key: value for key, value in vars(source).items() if key not in ("graph", "path")}
    return nodes, source.graph.outputs, facts


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
