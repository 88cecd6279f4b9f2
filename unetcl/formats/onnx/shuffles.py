"""Channel shuffles and pixel shuffles, as ops of their own or as a reshape, a transpose and a reshape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unetcl.formats.onnx.pieces import Piece, order_of, pick, pieces_of, regroup
from unetcl.formats.onnx.trace import SPLIT, Trace
from unetcl.formats.onnx.values import Call, Dims, Image, Pending, Tensor, Unsupported
from unetcl.graph import ops
from unetcl.graph.shape import Array


@dataclass(frozen=True)
class Interleaved(Pending):
    """Pieces of the channels lie between the spatial axes. A reshape may merge them with those."""

    channels: Array  # their numbers, with an axis for each "c" in the source's order


def transpose(trace: Trace, call: Call, x: Tensor, permutation: Sequence[int], dims: Dims) -> Image:
    """Of a tensor that has split axes. The inner piece of a spatial axis moves into the channels."""
    axes, node = pieces_of(trace, x), x.node
    flat = [piece for axis in axes for piece in axis]
    split = {letter: [piece for piece in flat if piece.letter == letter] for letter in trace.letters}
    if len(split["n"]) > 1 or any(len(split[letter]) > 2 for letter in trace.spatial):
        raise Unsupported(SPLIT)
    inner = [piece for letter in trace.spatial for piece in split[letter][1:]]
    if inner:
        factors = tuple(math.prod(piece.length for piece in split[a][1:]) for a in trace.spatial)
        node = trace.add(call.as_step(), ops.PixelUnshuffle(factors), node)
    own = split["c"] + inner  # the pieces of the node's channels
    moved = [piece for axis in permutation for piece in axes[axis]]
    channels = np.arange(math.prod(piece.length for piece in own)).reshape([piece.length for piece in own])
    channels = channels.transpose([own.index(piece) for piece in moved if piece in own])
    order = "".join("c" if piece in own else piece.letter for piece in moved)
    if "c" * len(own) in order:
        return Tensor(dims, pick(trace, call, node, channels), order_of([order]))
    problem = Unsupported("it mixes channels and pixels in a way that is not supported", call.label)
    return Interleaved(dims, Tensor(dims, node, order), problem, channels)


def merge(trace: Trace, call: Call, x: Interleaved, dims: Dims) -> Tensor:
    """A reshape that gives each spatial axis the pieces that follow it is a pixel shuffle."""
    node, counts = x.source.node, iter(x.channels.shape)
    lengths = dict(zip(trace.letters, np.array([trace.shapes[node][p] for p in trace.probes]).T, strict=True))
    flat = [
        Piece(a, np.full(len(trace.probes), next(counts)) if a == "c" else lengths[a]) for a in x.source.order
    ]
    axes = regroup(trace, flat, Tensor(dims, node, x.source.order))
    if any(piece not in flat for axis in axes for piece in axis):
        raise x.problem
    own = [piece for piece in flat if piece.letter == "c"]
    spread: dict[str, list[Piece]] = {letter: [] for letter in ("c", *trace.spatial)}
    order = []
    for axis in axes:
        owner = "c"
        for piece in axis:
            owner = piece.letter if piece.letter in trace.spatial else owner
            spread[owner] += [piece] * (piece in own)
            order.append(owner if piece in own else piece.letter)
    channels = x.channels.transpose([own.index(piece) for pieces in spread.values() for piece in pieces])
    factors = tuple(math.prod(piece.length for piece in spread[letter]) for letter in trace.spatial)
    node = trace.add(call, ops.PixelShuffle(factors), pick(trace, call.as_step(), node, channels))
    return Tensor(dims, node, order_of(order))


def _block(trace: Trace, call: Call) -> int:
    trace.layout(call.tensor(), ["nchw"])
    if not 1 <= (size := call.attributes["blocksize"]) <= 256:
        raise Unsupported(f"its blocks are of {size} pixels")
    return size


def _depth_to_space(trace: Trace, call: Call) -> Tensor:
    size, node = _block(trace, call), call.tensor().node
    if call.get("mode", "DCR") == "DCR":
        channels = np.arange(trace.channels(call.tensor())).reshape(size * size, -1).T
        node = pick(trace, call.as_step(), node, channels)
    return trace.view(trace.add(call, ops.PixelShuffle((size, size)), node), trace.letters)


def _space_to_depth(trace: Trace, call: Call) -> Tensor:
    size, x = _block(trace, call), call.tensor()
    reorders = call.get("mode", "DCR") == "DCR" and trace.channels(x) > 1
    node = trace.add(call.as_step(reorders), ops.PixelUnshuffle((size, size)), x.node)
    if reorders:
        node = pick(trace, call, node, np.arange(trace.channels(x) * size * size).reshape(-1, size * size).T)
    return trace.view(node, trace.letters)


RULES: dict[str, Callable[[Trace, Call], Any]] = {
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
