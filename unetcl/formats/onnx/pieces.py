"""Views in which a reshape has split the channels, or a spatial axis, over several ONNX axes."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from unetcl.formats.onnx.trace import MAX_CHANNELS, SPLIT, Trace
from unetcl.formats.onnx.values import Call, Tensor, Unsupported
from unetcl.graph import ops
from unetcl.graph.shape import Array


@dataclass(eq=False)
class Piece:
    """All of one of a node's axes, or a factor of it."""

    letter: str
    lengths: Array  # at each probe

    @property
    def length(self) -> int:
        if (self.lengths != self.lengths[0]).any():
            raise Unsupported("it splits an axis into parts that depend on the image's size")
        return int(self.lengths[0])


def regroup(trace: Trace, pieces: list[Piece], x: Tensor) -> list[list[Piece]]:
    """The pieces, from the slowest to the fastest, as x's axes hold them. They are split where need be."""
    waiting, axes = pieces[::-1], []
    for wanted in np.array([x.dims[probe] for probe in trace.probes]).T:
        axis = []
        while (wanted > 1).any():
            if not waiting:
                raise Unsupported(SPLIT)
            if (wanted % (piece := waiting.pop()).lengths).any():
                if (piece.lengths % wanted).any():
                    raise Unsupported(SPLIT)
                waiting.append(Piece(piece.letter, piece.lengths // wanted))
                piece = Piece(piece.letter, wanted)
            axis.append(piece)
            wanted = wanted // piece.lengths
        axes.append(axis)
    return axes


def pieces_of(trace: Trace, x: Tensor) -> list[list[Piece]]:
    """What each of x's axes holds."""
    lengths = np.array([trace.shapes[x.node][probe] for probe in trace.probes]).T
    return regroup(trace, [Piece(a, lengths[trace.letters.index(a)]) for a in trace.order(x)], x)


class Groups(NamedTuple):
    """A view whose channels may lie along several axes, as in N × groups × the rest × H × W."""

    axes: list[str]  # the letters that each axis holds
    channels: Array  # their numbers, with an axis for each of the view's

    @classmethod
    def of(cls, trace: Trace, x: Tensor) -> "Groups":
        pieces = pieces_of(trace, x)
        axes = ["".join(piece.letter for piece in axis) for axis in pieces]
        if len(others := "".join(axes).replace("c", "")) > len(set(others)):
            raise Unsupported(SPLIT)
        lengths = [math.prod(piece.length for piece in axis if piece.letter == "c") for axis in pieces]
        return cls(axes, np.arange(trace.channels(x)).reshape(lengths))


def order_of(axes: list[str]) -> str:
    """A tensor's order, from what its axes hold."""
    order = "".join(letter for letter, _ in groupby("".join(axes)))
    if len(set(order)) < len(order):
        raise Unsupported("its inputs have their channels, rows and columns on different axes")
    return order


def pick(trace: Trace, call: Call, node: str, channels: Array) -> str:
    """The node with these channels, in this order."""
    if channels.size > MAX_CHANNELS:
        raise Unsupported(f"it would have over {MAX_CHANNELS} channels")
    if np.array_equal(channels.ravel(), np.arange(trace.shapes[node][trace.probes[0]].channels)):
        return node
    return trace.add(call, ops.Channels(tuple(channels.ravel().tolist())), node)
