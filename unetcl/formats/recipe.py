"""How a model is meant to be run, as plain data.

A model file, a package's description and the flags all become one Recipe, and nothing that follows knows
which. A new field needs a default that changes nothing: stored recipes and resume records leave it out.
"""

import math
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Literal

from unetcl.errors import InputError
from unetcl.formats.steps import Step

Method = Literal["zf", "unit", "none", "zscore", "minmax", "percentile", "imagenet"]


@dataclass(frozen=True)
class Preprocessing:
    """How pixels become the network's input. `mean` and `std` apply after `method`."""

    method: Method = "unit"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Resampling:
    """How a volume reaches a spacing, and its outputs come back. All but the convention is nnU-Net's."""

    convention: Literal["monai", "nnunet"] = "monai"
    orders: tuple[Literal[0, 1, 3], Literal[0, 1, 3]] = (1, 1)  # of the spline: on fine axes, on a coarse one
    orders_back: tuple[Literal[0, 1], Literal[0, 1]] = (1, 1)
    separate: bool | None = None  # whether the coarsest axis is treated so; None goes by the anisotropy
    separate_back: bool | None = None
    # The spacing of every file but NIfTI, whatever it says of itself, unless a JSON file lies beside it.
    assumed: tuple[float, float, float] | None = None
    in_millimetres: bool = False  # a NIfTI's spacing is converted, as SimpleITK does it


@dataclass(frozen=True)
class Recipe:
    """Sizes, spacings and axis numbers are on the network's axes."""

    preprocessing: Preprocessing = Preprocessing()  # after `clip`
    # Before the network
    layout: str | None = None  # the axes of a .npy file, such as "bczyx"
    channel_files: bool = False  # case_0000, case_0001 and so on are one image
    orient: str | None = None  # where a NIfTI's x, y and z are to point, such as "RAS"
    axes: str | None = None  # the order of a file's axes that the model takes, such as "zyx"
    transpose: tuple[int, ...] = ()  # from the model's axes to the network's
    crop: bool = False  # to the box round the voxels that are not zero
    masked: tuple[int, ...] = ()  # channels in which the zeros round those voxels count for nothing
    clip: tuple[float, float] | None = None
    statistics: Literal["frame", "stack"] | None = None  # None is a stack for a 3-D network, else a frame
    before: tuple[Step, ...] = ()
    spacing: tuple[float, ...] | None = None
    resampling: Resampling = Resampling()
    resize: bool = False  # to the trained size, and the output back before it is decided
    # Round the network
    patch: tuple[int, ...] | None = None  # the size of overlapping windows
    overlap: float | None = None  # a share of the patch; None is a half
    windows: Literal["monai", "nnunet"] = "monai"  # whose positions and weights the patches have
    half_sums: bool = False  # blend in fp16, which decides the voxels in a volume's corners
    halo: tuple[int, ...] | None = None  # outputs to drop at a tile's edges, where no tile can be exact
    tta: bool = False  # the mean over every combination of flips
    flip_axes: tuple[int, ...] | None = None  # the spatial axes that `tta` flips; None is all
    # After the network
    heads: tuple[str, ...] = ()  # outputs, by name or number; none leaves the choice to unetcl
    activation: Literal["auto", "sigmoid", "softmax", "none"] = "auto"
    after: tuple[Step, ...] = ()  # its channels count through all the outputs
    multi_label: bool = False  # each channel is a mask of its own
    regions: tuple[int, ...] = ()  # the label that each channel writes, later ones over earlier
    threshold: float | None = None  # None is 0.5 for one channel, and the likeliest class for several

    def __post_init__(self) -> None:
        if problem := _problem(self):
            raise ValueError(problem)

    def overridden(self, **given: Any) -> "Recipe":
        """With these fields, its own or its preprocessing's. None stands for a flag that was not given."""
        given = {name: value for name, value in given.items() if value is not None}
        scaling = {name: given.pop(name) for name in _names(Preprocessing) & given.keys()}
        if scaling.keys() & {"method", "mean", "std"}:  # the model's own scaling gives way
            given |= {"before": (), "masked": ()}
        if given.get("activation") == "auto":  # which leaves it to the model
            del given["activation"]
        if "activation" in given:
            given["after"] = ()
        try:
            return replace(self, preprocessing=replace(self.preprocessing, **scaling), **given)
        except ValueError as problem:
            raise InputError(f"{problem}.".replace("the", "The", 1)) from None


def _problem(recipe: Recipe) -> str | None:
    orient, patch, overlap, spacing = recipe.orient, recipe.patch, recipe.overlap, recipe.spacing
    clip = recipe.clip
    letters = orient and sorted(orient.translate(str.maketrans("LPI", "RAS")))
    needs = {
        "orient": (orient is None or letters == list("ARS"), "one each of L or R, P or A, and I or S: RAS"),
        "axes": (recipe.axes is None or sorted(recipe.axes) == list("xyz"), "xyz or zyx"),
        "transpose": (sorted(recipe.transpose) in ([], [0, 1, 2]), "an order of 0, 1 and 2"),
        "clip": (clip is None or (len(clip) == 2 and clip[0] < clip[1]), "a low and a higher number"),
        "statistics": (recipe.statistics in (None, "frame", "stack"), "frame or stack"),
        "spacing": (
            spacing is None or (1 <= len(spacing) <= 3 and all(0 < s < math.inf for s in spacing)),
            "one positive number, or one for each axis",
        ),
        "patch": (patch is None or (1 <= len(patch) <= 3 and min(patch) >= 1), "HxW or DxHxW"),
        "overlap": (
            overlap is None or (isinstance(overlap, Real) and 0 <= overlap < 1),
            "at least 0, and below 1",
        ),
        "halo": (min(recipe.halo or [0]) >= 0, "0 or more on each axis"),
        "regions": (all(0 <= label < 256 for label in recipe.regions), "labels below 256"),
    }
    wrong = (name for name, (met, _) in needs.items() if not met)
    return next(
        (f"the {name} is {getattr(recipe, name)!r}, but must be {needs[name][1]}" for name in wrong), None
    )


def _names(kind: Any) -> set[str]:
    return {field.name for field in fields(kind)}


FIELDS = _names(Recipe) - {"preprocessing"} | _names(Preprocessing)  # what `overridden` takes


def changed_fields(instance: Any) -> dict[str, Any]:
    """A dataclass's fields that differ from their defaults."""
    values = {field: getattr(instance, field.name) for field in fields(instance)}
    return {field.name: value for field, value in values.items() if value != field.default}
