"""What an ONNX value can be while a model is traced, and a node with its inputs.

The model is traced at several input sizes at once, the probes. Only shapes flow through its layers, but
its arithmetic on shapes is really computed, for each probe.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unetcl.graph.ops import Pads
from unetcl.graph.shape import Array, Size

Probe = Size  # an input's size
Dims = dict[Probe, tuple[int, ...]]  # a value's ONNX shape at each probe


class Unsupported(Exception):
    """Why a node cannot be read. `label` is set where the fault lies with an earlier node."""

    def __init__(self, reason: str, label: str | None = None) -> None:
        self.reason, self.label = reason, label


@dataclass(frozen=True)
class Varying:
    """Numbers that depend on the input's size. Those that do not are plain arrays."""

    at: dict[Probe, Array]


@dataclass(frozen=True)
class Image:
    """Anything that is computed from the pixels."""

    dims: Dims

    @property
    def rank(self) -> int:
        return len(next(iter(self.dims.values())))


@dataclass(frozen=True)
class Tensor(Image):
    """A node's output, as ONNX sees it. Transposing and reshaping change only this view."""

    node: str
    order: str  # the letters of its axes, from the slowest to the fastest; one of length 1 may be absent
    curves: dict[str, Array] = field(default_factory=dict)  # see pointwise.py
    compact: "Tensor | None" = None  # the same, before it was repeated along some axes


@dataclass(frozen=True)
class Pending(Image):
    """Has no op of its own, but may become part of one with the nodes that follow."""

    source: Tensor
    problem: Unsupported  # what to say if it does not


@dataclass(frozen=True)
class Padded(Pending):
    """Padded or cropped by amounts that no Pad op gives."""

    amounts: dict[Probe, Pads]
    mode: Any
    value: float


@dataclass(frozen=True)
class Repeated(Pending):
    """Repeated along axes of length 1: half of a nearest-neighbour upsampling."""


@dataclass(frozen=True)
class Line(Pending):
    """One slice, row or column of a tensor that was split into all of them."""

    axis: int
    place: int


@dataclass(frozen=True)
class Stacked(Pending):
    """Tensors joined along a new axis, which a sum, mean or maximum may remove again."""

    axis: int
    others: list[Tensor]
    joined: Tensor | None  # the same as one node's channels, if the new axis stands just before those


@dataclass(frozen=True)
class Curve(Pending):
    """Half of an activation that is spelled out."""

    curves: dict[str, Array]


@dataclass(frozen=True)
class Decision(Pending):
    """An ArgMax or LogSoftmax over the channels, which can be left out at the model's end."""


@dataclass(frozen=True)
class Unknown:
    """Follows from a node that could not be read."""

    is_image: bool


@dataclass(frozen=True)
class Unread:
    """An output that no rule gives, such as a pool's indices. It is in the way only if it is used."""

    problem: Unsupported


@dataclass(frozen=True)
class Call:
    """An ONNX node. An input that was left out is None."""

    op: str
    label: str  # for messages
    name: str  # for its layer
    opset: int
    attributes: dict[str, Any]
    inputs: list[Any]
    outputs: int
    is_step: bool = False  # what is added for it leads towards its layer, and is not dumped

    def as_step(self, is_step: bool = True) -> "Call":
        return replace(self, is_step=self.is_step or is_step)

    @property
    def is_training(self) -> bool:
        """Of a batch norm. Before opset 14, only the outputs for its running statistics show it."""
        return bool(self.get("training_mode", self.opset < 14 and self.outputs > 1))

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def tensor(self, index: int = 0) -> Tensor:
        value = self.inputs[index]
        if isinstance(value, Stacked) and value.joined:
            return value.joined
        if isinstance(value, Pending):
            raise value.problem
        if not isinstance(value, Tensor):
            raise Unsupported(f"its input {index + 1} must be computed from the image")
        return value

    def known(self, index: int, attribute: str = "", probe: Probe | None = None) -> Any:
        """An input's array, or the attribute that held it in older opsets, or None."""
        if attribute in self.attributes:
            return np.array(self.attributes[attribute])
        value = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(value, Varying) and probe:
            return value.at[probe]
        if isinstance(value, Varying | Image):
            cause = "size" if isinstance(value, Varying) else "pixels"
            raise Unsupported(f"its input {index + 1} must be constant, but depends on the image's {cause}")
        return value

    def integers(self, index: int, attribute: str = "", probe: Probe | None = None) -> list[int]:
        """As `known`, for a list that is empty if it was left out."""
        values = self.known(index, attribute, probe)
        return [] if values is None else [int(value) for value in values.ravel().tolist()]

    def floats(self, index: int, shape: tuple[int, ...] | None = None) -> Array:
        """Weights. Given a shape, they must have it, and are zeros if left out."""
        values = self.known(index)
        if values is None and shape is not None:
            return np.zeros(shape, np.float32)
        if values is None or not values.size or shape not in (None, values.shape):
            found = "missing" if values is None else f"of shape {values.shape}"
            raise Unsupported(f"its input {index + 1} is {found}, but must hold {shape or 'some'} values")
        return np.asarray(values, np.float32)

    def ints(self, attribute: str, count: int, default: int | None = None, least: int = 1) -> Any:
        """An attribute as a tuple of that many whole numbers."""
        values = self.get(attribute) or [default] * count
        if len(values) != count or not all(isinstance(n, int) and least <= n < 1 << 16 for n in values):
            raise Unsupported(
                f"its {attribute} are {values}, but must be {count} numbers from {least} to 65535"
            )
        return tuple(values)

    def number(self, attribute: str, default: float) -> float:
        return shortest(self.get(attribute, default))


def shortest(value: Any) -> float:
    """A float32 as the shortest decimal that gives it: 0.1, not 0.10000000149."""
    return float(str(np.float32(np.asarray(value).item())))
