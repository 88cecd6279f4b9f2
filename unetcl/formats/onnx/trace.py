"""The graph as it grows, with every node's shape at each probe."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from unetcl.errors import ModelError, ShapeError
from unetcl.formats.onnx.values import Call, Probe, Tensor, Unsupported
from unetcl.graph import Node, Shape, ops

T = TypeVar("T")
MAX_CHANNELS = 1 << 16
SPLIT = "its input was reshaped in a way that splits the channels, rows or columns"


def readable(name: str) -> str:
    """An exporter's name without its noise: "/down/down.0/Conv" becomes "down.0.Conv"."""
    parts = [part for part in re.split("[/:]", name.removeprefix("node_")) if part]
    parts = [
        part
        for part, following in zip(parts, [*parts[1:], ""], strict=False)
        if not following.startswith(f"{part}.") and part != "StatefulPartitionedCall"
    ]
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", ".".join(parts))[-80:].strip("._-")


class Trace:
    def __init__(self, name: str, inputs: dict[Probe, Shape]) -> None:
        self.probes = list(inputs)  # those at which the model has run so far
        self.fixed = len(inputs) == 1  # the file fixes the size, so its constants may stand for sizes
        shape = inputs[self.probes[0]]
        self.rank = shape.rank
        self.spatial = "dhw"[-self.rank :]  # an axis has a letter: batch, channels, depth, height, width
        self.letters = f"nc{self.spatial}"  # in a node's own order
        self.no_pads: ops.Pads = (0,) * 2 * self.rank
        self.nodes = {name: Node(name, ops.Input.of(shape.channels, self.rank))}
        self.shapes = {name: inputs}
        self.pooled: set[str] = set()  # the nodes whose size, on some axis, is the same for any input
        self.frozen_size: Probe | None = None  # the input at which its last wide pooling covers everything
        self.notes: list[str] = []  # for the user
        self._taken = {name.lower(): 1}

    def each(self, compute: Callable[[Probe], T]) -> dict[Probe, T]:
        """The result at each probe. A ValueError means that the model cannot run there, and drops it."""
        results = {}
        for probe in self.probes:
            try:
                results[probe] = compute(probe)
            except ValueError:
                if not results and probe == self.probes[-1]:
                    raise
        self.probes = list(results)
        return results

    def always(self, holds: Callable[[Probe], bool]) -> bool:
        return all(map(holds, self.probes))

    def add(self, call: Call, op: ops.Op, *inputs: str) -> str:
        """Adds a node and returns its name."""

        def output_shape(probe: Probe) -> Shape:
            shape = op.output_shape(*(self.shapes[source][probe] for source in inputs))
            if min(shape) < 1:
                raise ValueError("nothing would be left of it")
            return shape

        try:
            shapes = self.each(output_shape)
        except ValueError as reason:
            found = " and ".join(str(self.shapes[source][self.probes[-1]]) for source in inputs)
            axes = "×".join(self.letters.upper())
            raise ShapeError(f"Layer {call.name!r} cannot take {found} ({axes}): {reason}.") from None
        if shapes[self.probes[0]].channels > MAX_CHANNELS:
            raise Unsupported(f"it would have over {MAX_CHANNELS} channels")
        if not all(np.isfinite(v).all() for v in vars(op).values() if isinstance(v, np.ndarray | float)):
            raise ModelError(
                f"Layer {call.name!r} has weights that are NaN or infinite. Export an earlier checkpoint."
            )
        name = self._unique(f"{call.name}.step" if call.is_step else call.name)
        self.nodes[name] = Node(name, op, inputs, call.name if call.is_step else None)
        steps = [int(source not in self.pooled) for source in inputs]
        if not all(op.step(axis, *steps) for axis in range(self.rank)):
            self.pooled.add(name)
        self.shapes[name] = shapes
        return name

    def free_name(self, name: str) -> str:
        """Names become file names, so two may not differ by case alone."""
        candidate = name
        while candidate.lower() in self._taken:
            self._taken[name.lower()] += 1
            candidate = f"{name}_{self._taken[name.lower()]}"
        return candidate

    def _unique(self, name: str) -> str:
        name = self.free_name(name)
        self._taken[name.lower()] = 1
        return name

    def channels(self, x: Tensor) -> int:
        return self.shapes[x.node][self.probes[0]].channels

    def view(self, node: str, axes: Sequence[str]) -> Tensor:
        """The node's output with these ONNX axes, each of which joins some of the letters."""
        groups = [[self.letters.index(letter) for letter in axis] for axis in axes]
        shapes = self.shapes[node]
        dims = {p: tuple(math.prod([shapes[p][i] for i in group]) for group in groups) for p in self.probes}
        return Tensor(dims, node, "".join(axes))

    def long_axes(self, node: str) -> str:
        """The axes whose length is not always 1."""
        shapes = self.shapes[node]
        return "".join(a for i, a in enumerate(self.letters) if any(shapes[p][i] > 1 for p in self.probes))

    def extent(self, node: str) -> set[str]:
        """The spatial axes among those."""
        return set(self.long_axes(node)) & set(self.spatial)

    def order(self, x: Tensor) -> str:
        long = self.long_axes(x.node)
        return "".join(letter for letter in x.order if letter in long)

    def axes(self, x: Tensor) -> list[str]:
        """What each ONNX axis holds, such as ["", "hw", "c"]. One of length 1 holds nothing."""
        letters, shapes = iter(self.order(x)), [self.shapes[x.node][probe] for probe in self.probes]
        axes = []
        for wanted in zip(*(x.dims[probe] for probe in self.probes), strict=True):
            axis, lengths = "", (1,) * len(wanted)
            while lengths != wanted:
                if (letter := next(letters, None)) is None:
                    raise Unsupported(SPLIT)
                axis += letter
                index = self.letters.index(letter)
                lengths = tuple(n * shape[index] for n, shape in zip(lengths, shapes, strict=True))
            axes.append(axis)
        return axes

    def layout(self, x: Tensor, choices: Sequence[str] = ()) -> str:
        """The first of the choices that describes x; by default, of the usual ways to hold an image."""
        choices = choices or [usual.format(self.spatial) for usual in ("nc{}", "n{}c", "c{}", "{}c", "{}")]
        axes, long = self.axes(x), self.long_axes(x.node)
        for choice in choices:
            if axes == [letter if letter in long else "" for letter in choice]:
                return choice
        found = "×".join(axis.upper() or "1" for axis in axes)
        raise Unsupported(f"its input is laid out as {found}, but must be {'×'.join(choices[0].upper())}")

    def slide(self, call: Call, op: ops.Op, x: Tensor) -> Tensor:
        """Adds an op that ONNX defines only on N×C and then the spatial axes."""
        self.layout(x, [self.letters])
        return self.view(self.add(call, op, x.node), self.letters)

    def channel_axes(self, x: Tensor, axis: int) -> list[str]:
        """x's axes, given that this one must be its channels, even if there is only one."""
        axes = self.axes(x)
        if axes[axis] != ("c" if self.channels(x) > 1 else ""):
            raise Unsupported(f"it works along axis {axis}, which is not the channels")
        axes[axis] = "c"
        return axes

    def sized(self, sizes: Mapping[Probe, tuple[int, ...]]) -> Iterator[str]:
        """The nodes that have this size at every probe, the latest first."""
        for name, shapes in reversed(list(self.shapes.items())):
            if not self.nodes[name].part_of and all(shapes[p][2:] == sizes[p] for p in self.probes):
                yield name
