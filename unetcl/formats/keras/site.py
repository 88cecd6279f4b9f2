"""What a layer's rule works with: the tensors that reach it, its settings and weights, and the graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unetcl.errors import ModelError, ShapeError
from unetcl.formats.keras.config import Layer
from unetcl.formats.keras.dialect import Dialect
from unetcl.graph import Node, Shape, ops
from unetcl.graph.shape import Array, Size

Axes = tuple[str, ...]
ANY_SIZE = 1_000_003  # stands for a side that the file leaves open
MAX_CHANNELS = 1 << 16
_MAX_NODES = 50_000


class Unsupported(Exception):
    """Says what about a layer is in the way."""


class WrongAxes(Unsupported):
    """The obstacle is the shape of the layer's input, which is not known behind another obstacle."""


@dataclass(frozen=True)
class Tensor:
    """A node's output, which always has its channels first, and how Keras sees it."""

    name: str
    channels: int
    axes: Axes  # Keras's, after the batch: `last`, `first`, ("hw", "c") when flattened, ("c",) when pooled
    size: Size | None  # at the input size that the file fixes
    rank: int  # the network's spatial axes
    guessed: bool = False  # it comes from a stand-in for an unsupported layer

    @property
    def shape(self) -> Shape:
        return Shape(1, self.channels, *(self.size or (ANY_SIZE,) * self.rank))

    @property
    def spatial(self) -> Axes:
        return ("d", "h", "w")[-self.rank :]

    @property
    def first(self) -> Axes:
        return "c", *self.spatial

    @property
    def last(self) -> Axes:
        return *self.spatial, "c"

    @property
    def is_one_pixel(self) -> bool:
        return self.size == (1,) * self.rank

    def axis(self, index: int) -> str:
        """What Keras's axis of this number holds."""
        return ("n", *self.axes)[index]


@dataclass
class Draft:
    """The graph so far."""

    dialect: Dialect
    nodes: list[Node] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def image(self) -> Tensor:
        """The graph's input."""
        return self.tensors[self.nodes[0].name]

    def new_name(self, wanted: str) -> str:
        """A layer that is called again, or whose name a nested model repeats, is "name#2"."""
        if len(self.nodes) > _MAX_NODES:
            raise ModelError(f"The model has over {_MAX_NODES:,} operations, far more than any U-Net.")
        name, count = wanted, 1
        while name in self.tensors:
            count += 1
            name = f"{wanted}#{count}"
        return name


class Site:
    """One call of one layer."""

    def __init__(
        self,
        draft: Draft,
        layer: Layer,
        inputs: list[Tensor],
        read: Callable[[], list[Array]],
        training: bool,
    ) -> None:
        self.draft, self.dialect = draft, draft.dialect
        self.name, self.config = draft.new_name(layer.name), layer.config
        self.inputs, self._read = inputs, read
        self.training = training  # it was called with training=True, which holds in `predict` too
        self._start = len(draft.nodes)

    @property
    def x(self) -> Tensor:
        """The layer's one input."""
        if len(self.inputs) != 1:
            raise Unsupported(f"it has {len(self.inputs)} inputs")
        return self.inputs[0]

    @property
    def image(self) -> Tensor:
        """The one input, laid out as the layer's data_format says."""
        return as_image(self.x, self.config.get("data_format"))

    def sizes(self, key: str, default: Any = 1) -> Size:
        """A setting that has a number for each spatial axis."""
        return tuple(whole(n, 1) for n in per_axis(self.config.get(key) or default, self.x))

    def weights(self, *shapes: tuple[int, ...] | None) -> list[Array]:
        """The layer's weights, which must have these shapes. None stands for one that it does without."""
        arrays, wanted = self._read(), [shape for shape in shapes if shape is not None]
        if [array.shape for array in arrays] != wanted:
            raise ModelError(
                f"Layer {self.name!r} needs weights of shape {_listed(wanted)}, but the file has "
                f"{_listed([array.shape for array in arrays])}. "
                "Use the architecture that these weights were trained with."
            )
        return arrays

    def add(self, op: ops.Op, *inputs: Tensor, axes: Axes | None = None) -> Tensor:
        try:
            shape = op.output_shape(*(x.shape for x in inputs))
            if min(shape) < 1 or shape.channels > MAX_CHANNELS:
                raise ValueError(f"it would give {shape}")
        except ValueError as reason:
            found = " and ".join(str(x.shape).replace(str(ANY_SIZE), "?") for x in inputs)
            raise ShapeError(
                f"Layer {self.name!r} cannot take {found} ({inputs[0].shape.axes}): {reason}."
            ) from None
        fixed = isinstance(op, ops.GlobalPool) or op.own_size(len(inputs))
        size = shape.size if fixed or all(x.size for x in inputs) else None
        name = self.draft.new_name(f"{self.name}.{type(op).__name__.lower()}")
        self.draft.nodes.append(Node(name, op, tuple(x.name for x in inputs), part_of=self.name))
        axes = inputs[0].axes if axes is None else axes
        guessed = any(x.guessed for x in inputs)
        self.draft.tensors[name] = Tensor(name, shape.channels, axes, size, shape.rank, guessed)
        return self.draft.tensors[name]

    def affine(self, x: Tensor, scale: Any = 1, shift: Any = 0) -> Tensor:
        return self.add(ops.Affine(per_channel(scale, x), per_channel(shift, x)), x)

    def mix(self, x: Tensor, matrix: Array, bias: Array | None = None) -> Tensor:
        """The channels times a matrix of outputs × inputs."""
        bias = np.zeros(len(matrix), np.float32) if bias is None else bias
        weights = np.ascontiguousarray(matrix, np.float32).reshape(*matrix.shape, *[1] * x.rank)
        return self.add(ops.Conv(weights, bias), x)

    def finish(self, result: Tensor) -> Tensor:
        """Make the result the node that has the layer's name."""
        nodes = self.draft.nodes
        if len(nodes) == self._start or nodes[-1].name != result.name:
            result = self.add(ops.Identity(), result)
        del self.draft.tensors[result.name]
        nodes[-1] = replace(nodes[-1], name=self.name, part_of=None)
        self.draft.tensors[self.name] = replace(result, name=self.name)
        return self.draft.tensors[self.name]


def as_image(x: Tensor, data_format: Any) -> Tensor:
    """x, if it has that layout. Early versions left it out of some layers: then either will do."""
    first = data_format in ("channels_first", "NCHW", "NCDHW")
    if x.axes not in ([x.first] if first else [x.last] if data_format else [x.first, x.last]):
        raise WrongAxes("it takes another axis for the channels than the layers before it")
    return x


def per_axis(value: Any, x: Tensor) -> list[Any]:
    """An entry for each spatial axis, from a list of them or from one for all."""
    values = list(value) if isinstance(value, list | tuple) else [value] * x.rank
    if len(values) != x.rank:
        raise ValueError(f"{value} is not for {x.rank} axes")
    return values


def _listed(shapes: list[tuple[int, ...]]) -> str:
    return " and ".join("×".join(map(str, shape)) or "()" for shape in shapes) or "none"


def whole(value: Any, least: int = 0) -> int:
    """A size, a stride or a count from the file."""
    if value != int(value) or not least <= value <= MAX_CHANNELS:
        raise ValueError(f"{value!r} is no whole number from {least} to {MAX_CHANNELS}")
    return int(value)


def real(value: Any) -> float:
    """A number from the file. Keras 2 wrote some as arrays."""
    number = float(value["value"] if isinstance(value, dict) else value)
    if not math.isfinite(number):
        raise ValueError(f"{number} is not finite")
    return number


def per_channel(constant: Any, x: Tensor) -> Array:
    """One value for each channel, from a constant that NumPy's rules would broadcast against x."""
    values = np.asarray(constant, np.float32)
    if not np.isfinite(values).all():
        raise ValueError("a constant is not finite")
    varying = [x.axis(axis - values.ndim) for axis, length in enumerate(values.shape) if length != 1]
    if varying not in ([], ["c"]):
        raise WrongAxes("it has a constant that differs from pixel to pixel")
    return np.broadcast_to(values.ravel(), x.channels).copy()
