"""A recipe in a line or two, for the user to hold against the training's."""

import re
from collections.abc import Sequence

from unetcl.formats.source import Source
from unetcl.formats.steps import Step
from unetcl.segment.network import Network
from unetcl.segment.preprocess import describe


def sized(size: Sequence[float]) -> str:
    return "×".join(f"{side:g}" for side in size)


def _names(steps: Sequence[Step]) -> str:
    """ScaleRange as scale_range."""
    names = (re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(step).__name__).lower() for step in steps)
    return ", ".join(dict.fromkeys(names))


def describe_scaling(source: Source) -> str:
    recipe = source.recipe
    clip = "clipped to [{:g}, {:g}], then ".format(*recipe.clip) if recipe.clip else ""
    if recipe.before:
        return f"{clip}the model's own ({_names(recipe.before)})"
    over = f", measured on each {recipe.statistics}" * bool(recipe.statistics)
    return clip + describe(recipe.preprocessing, source.graph.input_channels) + over


def describe_steps(network: Network) -> str:
    """Empty for an image that goes through the network as it is."""
    recipe, patch, rank = network.recipe, network.patch, network.graph.rank
    overlap = 0.5 if recipe.overlap is None else recipe.overlap
    joining = f"less a halo of {sized(network.halo)}" if network.halo else f"that overlap by {overlap:g}"
    flips = 2 ** (rank if recipe.flip_axes is None else len(recipe.flip_axes))
    steps = (
        recipe.orient and f"turned to {recipe.orient}",
        recipe.axes and f"axes {recipe.axes[3 - rank :] if recipe.axes[0] == 'z' else recipe.axes}",
        recipe.crop and "cropped to what is not zero",
        recipe.spacing and f"spacing {sized(recipe.spacing)}",
        patch and f"windows of {sized(patch)} {joining}",
        recipe.tta and f"{flips} flips",
        recipe.after and f"then {_names(recipe.after)}",
        recipe.regions and f"regions labelled {', '.join(map(str, recipe.regions))}",
    )
    return "; ".join(step for step in steps if isinstance(step, str))
