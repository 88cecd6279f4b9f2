"""From blended outputs to results: how much of that the device can do, and what is left for the host."""

import math
from typing import NamedTuple

from unetcl.backends.canvas import Activation, Decision
from unetcl.formats.recipe import Recipe
from unetcl.formats.steps import Sigmoid, Softmax, Step
from unetcl.segment.network import Network
from unetcl.segment.pixels import Request

_ACTIVATIONS: dict[tuple[type, ...], Activation] = {(): "none", (Sigmoid,): "sigmoid", (Softmax,): "softmax"}


class Ending(NamedTuple):
    decision: Decision | None  # with which the device makes the mask
    activation: Activation | None  # with which it gives values, if any are wanted
    steps: tuple[Step, ...]  # that the host applies to those

    @classmethod
    def of(cls, network: Network, recipe: Recipe, request: Request) -> "Ending":
        decision = _decision(network, recipe) if request.mask else None
        if decision and not request.probabilities:
            return cls(decision, None, ())
        activation = _activation(network.after, network.classes)
        return cls(decision, activation or "none", () if activation else network.after)


def _activation(steps: tuple[Step, ...], channels: int) -> Activation | None:
    """What the steps do to the first channels, if that is no more than an activation of them all."""
    steps = tuple(step for step in steps if step.channels[0] < channels)
    alike = all(step.channels == (0, channels) for step in steps)
    return _ACTIVATIONS.get(tuple(map(type, steps))) if alike else None


def _decision(network: Network, recipe: Recipe) -> Decision | None:
    """An activation keeps the order of the values, so a mask needs none."""
    count = network.mask_channels
    activation = _activation(network.after, count)
    if recipe.multi_label or activation is None:
        return None
    if count > 1 and recipe.threshold is None and not recipe.regions:
        return Decision(count)
    threshold = 0.5 if recipe.threshold is None else recipe.threshold
    labels = recipe.regions or (*(0,) * (count - 1), 1)
    if activation == "sigmoid" and 0 < threshold < 1:
        return Decision(count, labels, math.log(threshold / (1 - threshold)))
    return Decision(count, labels, threshold) if activation == "none" else None
