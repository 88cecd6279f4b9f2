"""How a model is meant to be run, as plain data.

A model file, a package's description and the flags all become one Recipe, and nothing that follows knows
which. A new field needs a default that changes nothing: stored recipes and resume records leave it out.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

Method = Literal["zf", "unit", "none", "zscore", "minmax", "percentile", "imagenet"]


@dataclass(frozen=True)
class Preprocessing:
    """How pixels become the network's input. `mean` and `std` apply after `method`."""

    method: Method = "unit"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Recipe:
    # Before the network
    preprocessing: Preprocessing = Preprocessing()
    resize: bool = False  # to the trained size, and the output back before it is decided
    # Round the network
    tta: bool = False  # the mean over every combination of flips
    flip_axes: tuple[int, ...] | None = None  # the spatial axes that `tta` flips; None is all
    # After the network
    heads: tuple[str, ...] = ()  # outputs, by name or number; none leaves the choice to unetcl
    activation: Literal["auto", "sigmoid", "softmax", "none"] = "auto"
    multi_label: bool = False  # each channel is a mask of its own
    threshold: float | None = None  # None is 0.5 for one channel, and the likeliest class for several

    def overridden(self, **given: Any) -> "Recipe":
        """With these fields, its own or its preprocessing's. None stands for a flag that was not given."""
        given = {name: value for name, value in given.items() if value is not None}
        scaling = {name: given.pop(name) for name in _names(Preprocessing) & given.keys()}
        return replace(self, preprocessing=replace(self.preprocessing, **scaling), **given)


def _names(kind: Any) -> set[str]:
    return {field.name for field in fields(kind)}


FIELDS = _names(Recipe) - {"preprocessing"} | _names(Preprocessing)  # what `overridden` takes


def changed_fields(instance: Any) -> dict[str, Any]:
    """A dataclass's fields that differ from their defaults."""
    values = {field: getattr(instance, field.name) for field in fields(instance)}
    return {field.name: value for field, value in values.items() if value != field.default}
