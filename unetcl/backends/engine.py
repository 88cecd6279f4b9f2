"""What every backend offers, and a base for those that compute on the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from unetcl.backends.canvas import Canvas, HostCanvas
from unetcl.errors import InputError
from unetcl.graph import Graph, Node, Shape, Window
from unetcl.graph.ops import NO_PADS, Pads
from unetcl.graph.placement import Place, placed
from unetcl.graph.shape import Array, by_axis

Precision = Literal["fp32", "fp16"]
# The largest error of a whole network or a tuned kernel, as max|found - expected| / max|expected|.
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2}
FLOOR = 1e-12  # the least divisor, for a reference that is all zero


class RunSpec(NamedTuple):
    """What is done to pixels before the network, and to its output after it.

    An engine keeps a plan for each job, so a scaling that differs for every image belongs on the host.
    """

    scale: tuple[float, ...] | None = None  # pixel * scale + shift, for each channel
    shift: tuple[float, ...] | None = None
    pads: Pads = NO_PADS  # reflected round the pixels, as numpy.pad does it
    window: Window | None = None  # the part of the output that is wanted
    threshold: float | None = None  # makes a mask: output > threshold, or the best of several channels
    place: Place | None = None  # of a tile, for a model whose resizing depends on the position

    def pads_for(self, rank: int) -> Pads:
        return self.pads if any(self.pads) else (0, 0) * rank

    def input_shape(self, pixels: tuple[int, ...]) -> Shape:
        """The network's input for pixels of shape N×H×W×C or N×D×H×W×C."""
        batch, *size, channels = pixels
        axes = zip(size, by_axis(self.pads_for(len(size))), strict=True)
        return Shape(batch, channels, *(side + sum(ends) for side, ends in axes))

    def network_input(self, pixels: Array) -> Array:
        """Scales and pads on the host: from pixels with the channels last to float32 with them second."""
        with np.errstate(over="ignore"):  # an infinity is reported where it reaches the output
            x = pixels * np.array(self.scale or (1,), np.float32) + np.array(self.shift or (0,), np.float32)
        return np.moveaxis(np.pad(x, [(0, 0), *by_axis(self.pads_for(x.ndim - 2)), (0, 0)], "reflect"), -1, 1)


class Pending:
    """A run that `Engine.submit` has started."""

    def __init__(self, wait: Callable[[], Array]) -> None:
        self._wait: Callable[[], Array] | None = wait

    def result(self) -> Array:
        """Wait for what `Engine.run` would have returned or raised. Ask once."""
        wait, self._wait = self._wait, None
        assert wait, "the result has been taken already"
        return wait()


class Engine(ABC):
    """A graph on one device. Its methods may be called from several threads."""

    graph: Graph
    kind: str  # "cpu", "gpu", "numpy" or "torch"
    description: str  # the device, in words
    precision: Precision = "fp32"
    ignores_windows = False  # a job's window saves it no work, but each new window costs it a plan

    @abstractmethod
    def run(self, pixels: Array, job: RunSpec) -> Array:
        """The graph's first output, by the fastest path, for N×H×W×C pixels: uint8, uint16 or float32.

        Returns a new array: N×H×W×C float32, or an N×H×W uint8 mask if the job has a threshold.
        A NaN or an infinity in it is an error. Volumes have a D before the H, here and in `layers`.
        """

    def submit(self, pixels: Array, job: RunSpec) -> Pending:
        """Start `run`. The caller may then reuse `pixels`, and take results in any order or not at all.

        On a GPU this returns at once, and two or three runs under way hide the copies behind the kernels.
        Other devices have nothing to hide, and finish first. So an error can come from either call.
        """
        result = self.run(pixels, job)
        return Pending(lambda: result)

    def canvas(self) -> Canvas:
        """A new place in which to blend this network's windows."""
        return host_canvas(self.graph, self.run)

    @abstractmethod
    def layers(self, x: Array) -> Iterator[tuple[str, Array]]:
        """Every layer's name and output in order, one plain op at a time. Arrays are NCHW float32."""

    @abstractmethod
    def apply(self, node: Node, inputs: Sequence[Array]) -> Array:
        """One node alone, as `layers` computes it."""

    def tuned_tensors(self, x: Array) -> Iterator[tuple[str, Array]]:
        """The layers that `run` holds in memory after fusion. Nothing, where it has no path of its own."""
        return iter(())

    @abstractmethod
    def bytes_needed(self, shape: Shape) -> int:
        """The working memory that `run` takes for this input, weights aside. Allocates nothing."""

    def fits(self, shape: Shape) -> bool:
        """Whether the device's own limits allow this input."""
        return True


def wrong_pixels(mask: Array, output: Array, threshold: float, margin: float) -> int:
    """The pixels of a mask whose class is neither the best in a channels-last output, nor within rounding."""
    if output.shape[-1] == 1:
        output = np.concatenate([np.full_like(output, threshold), output], -1)
    if mask.shape != output.shape[:-1] or mask.max() >= output.shape[-1]:
        return mask.size
    behind = output.max(-1) - np.take_along_axis(output, mask[..., None], -1)[..., 0]
    return int(np.count_nonzero(behind > 2 * margin))


def host_canvas(graph: Graph, run: Callable[[Array, RunSpec], Array]) -> Canvas:
    classes = graph.channels[graph.outputs[0]]
    return HostCanvas(graph.rank, classes, lambda pixels, place: run(pixels, RunSpec(place=place)))


def not_finite(layer: str, precision: Precision) -> InputError:
    advice = (
        "fp16 holds values up to 65504: use fp32." if precision == "fp16" else "Check the input's scaling."
    )
    return InputError(f"Layer {layer!r} overflowed or gave NaN. {advice}")


class HostEngine(Engine):
    """Runs a graph node by node through `apply`."""

    def tensors(self, x: Array, place: Place | None = None) -> Iterator[tuple[Node, Array]]:
        """Every node and its output, the parts of layers included."""
        graph = placed(self.graph, place)
        graph.shapes(Shape(*x.shape))
        last_reader = {name: node for node in graph for name in node.inputs}
        live: dict[str, Array] = {}
        for node in graph:
            live[node.name] = self.apply(node, [live[name] for name in node.inputs]) if node.inputs else x
            yield node, live[node.name]
            for name in set(node.inputs):
                if last_reader[name] is node:
                    del live[name]

    def layers(self, x: Array) -> Iterator[tuple[str, Array]]:
        return ((node.name, value) for node, value in self.tensors(x) if node.part_of is None)

    def run(self, pixels: Array, job: RunSpec) -> Array:
        x = job.network_input(pixels)
        output = next(
            value for node, value in self.tensors(x, job.place) if node.name == self.graph.outputs[0]
        )
        window = job.window or Window.whole(Shape(*output.shape))
        output = np.moveaxis(output[(slice(None),) * 2 + window.slices], 1, -1)
        if not np.isfinite(output).all():
            first = next(node for node, value in self.tensors(x, job.place) if not np.isfinite(value).all())
            raise not_finite(first.part_of or first.name, self.precision)
        if job.threshold is None:
            return output.copy()
        mask = output[..., 0] > np.float32(job.threshold) if output.shape[-1] == 1 else output.argmax(-1)
        return mask.astype(np.uint8)

    def bytes_needed(self, shape: Shape) -> int:
        # The skip connections, an op's operands and its temporaries each fit in twice the largest tensor.
        return 6 * 4 * max(int(np.prod(size)) for size in self.graph.shapes(shape).values())
