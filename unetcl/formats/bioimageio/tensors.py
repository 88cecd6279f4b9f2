"""A description's inputs and outputs, the same for formats 0.3, 0.4 and 0.5."""

import re
from typing import NamedTuple

import numpy as np

from unetcl.errors import ModelError
from unetcl.formats.bioimageio.package import Package
from unetcl.formats.fields import Field
from unetcl.graph.shape import Array

_DEFAULT_IDS = {"batch": "batch", "channel": "channel", "space": "x", "time": "time", "index": "index"}


class Axis(NamedTuple):
    id: str
    letter: str  # b, c, or z, y or x
    size: int | None  # the only one, or the least; None where it follows another tensor's
    fixed: bool
    halo: int


class Tensor(NamedTuple):
    id: str
    axes: tuple[Axis, ...]
    steps: Field
    dtype: str  # in which the steps end
    test: Field  # with its source, and perhaps its checksum
    field: Field

    @property
    def layout(self) -> str:
        return "".join(axis.letter for axis in self.axes)

    @property
    def spatial(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.letter not in "bc"]

    @property
    def channels(self) -> int | None:
        return next((axis.size for axis in self.axes if axis.letter == "c"), 1)


def version_of(description: Field) -> int:
    """The minor number."""
    field = description["format_version"]
    version = (
        re.fullmatch(r"0\.([345])(\.\d+)*", str(field.value))
        if isinstance(field.value, str | float)
        else None
    )
    if description["type"].text("model") != "model":
        description["type"].refuse("model")
    return int(version[1]) if version else field.refuse("a bioimage.io format from 0.3 to 0.5")


def tensors(description: Field, kind: str) -> list[Tensor]:
    """`kind` is "inputs" or "outputs". An output that is no image is left out, as it is of the graph."""
    modern, found = version_of(description) == 5, []
    tests = [] if modern else list(description[f"test_{kind}"])
    for number, field in enumerate(description[kind]):
        steps = field["preprocessing" if kind == "inputs" else "postprocessing"]
        if modern:
            dtype = field["data"].each()[0]["type"].text("float32") if field["data"].value else "float32"
            name, axes, test = field["id"].text(kind[:-1]), _axes(field["axes"]), field["test_tensor"]
        else:
            name, axes, dtype = field["name"].text(), _older_axes(field), "float32"
            test = field.holding({"source": tests[number].value} if number < len(tests) else None)
        if kind == "inputs" or sum(not axis.letter for axis in axes) > 1:
            found.append(Tensor(name, _lettered(axes, field["axes"]), steps, dtype, test, field))
    return found or description[kind].refuse("a list of tensors that holds an image")


def read_test(package: Package, tensor: Tensor) -> Array:
    """The tensor's test values, with the batch first and the channels last."""
    if not (tensor.test and (file := package.checked(tensor.test))):
        raise ModelError(f"The package lacks the test tensor of {tensor.id!r}.")
    layout = tensor.layout
    try:
        values = np.array(np.load(file, mmap_mode="r"), np.float32)  # a header's size allocates nothing
    except (ValueError, TypeError, EOFError, SyntaxError):
        raise ModelError(f"{file.name} is damaged, or is no array of numbers.") from None
    if values.ndim != len(layout) or not values.size:
        raise ModelError(
            f"{file.name} has the shape {values.shape}, but the axes of {tensor.id!r} are {layout}."
        )
    for letter in "bc":
        if letter not in layout:
            values, layout = values[..., None], layout + letter
    return np.moveaxis(values, (layout.index("b"), layout.index("c")), (0, -1))


def _axes(fields: Field) -> list[Axis]:
    axes = []
    for field in fields:
        kind, size = field["type"].text(), field["size"]
        least, fixed = None, True
        if kind == "channel" and isinstance(field["channel_names"].value, list):
            least = len(list(field["channel_names"]))
        elif isinstance(size.value, dict) and size["min"]:
            least, fixed = size["min"].count(), size["step"].count(0) == 0
        elif not isinstance(size.value, dict):
            least = size.count(None)
        letter = {"batch": "b", "channel": "c"}.get(kind, "")
        axes.append(
            Axis(field["id"].text(_DEFAULT_IDS.get(kind, kind)), letter, least, fixed, field["halo"].count(0))
        )
    return axes


def _older_axes(field: Field) -> list[Axis]:
    letters, shape = field["axes"].text(), field["shape"]
    count = len(letters)
    sizes, steps = shape, shape.holding(None)
    if isinstance(shape.value, dict):
        sizes, steps = shape["min"], shape["step"]
    columns = zip(letters, sizes.each(count), steps.each(count), field["halo"].each(count), strict=True)
    return [
        Axis(letter, letter if letter in "bc" else "", size.count(None), not step.count(0), halo.count(0))
        for letter, size, step, halo in columns
    ]


def _lettered(axes: list[Axis], field: Field) -> tuple[Axis, ...]:
    """Axes that are not named z, y and x, such as time, get those letters by their order."""
    ids = [axis.id for axis in axes if not axis.letter]
    letters = iter(ids if sorted(ids) == sorted("zyx"[-len(ids) :]) else "zyx"[-len(ids) :])
    others = [axis.letter for axis in axes if axis.letter]
    if len(ids) not in (2, 3) or len(set(others)) < len(others):
        field.refuse("those of an image or a volume: two or three, beside the batch and the channels")
    return tuple(axis._replace(letter=axis.letter or next(letters)) for axis in axes)
