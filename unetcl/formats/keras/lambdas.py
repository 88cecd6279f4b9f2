"""What the user says a layer does. A Lambda's own bytecode is never looked at."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from unetcl.errors import InputError
from unetcl.formats.keras import activations, shaping
from unetcl.formats.keras.config import Layer, Network
from unetcl.formats.keras.site import Site, Tensor, Unsupported, whole
from unetcl.graph import ops

Rule = Callable[[Site], Tensor]

RESIZES = {
    "nearest": ops.Resize("nearest"),
    "bilinear": ops.Resize("linear", rule="half_pixel"),
    "bicubic": shaping.interpolation("bicubic"),
    "bilinear_tf1": ops.Resize("linear", rule="asymmetric"),
    "bilinear_aligned": ops.Resize("linear", rule="align_corners"),
}
FORMS = (
    "identity, scale:A, affine:A,B (for A*x + B), repeat:N, a slice such as slice:...,0:3, "
    f"an activation such as relu6, or one of {', '.join(RESIZES)} with :FACTOR"
)


def user_rules(network: Network, lambdas: dict[str, str]) -> dict[Layer, Rule]:
    """The rule for each layer that the user named, exactly or with wildcards."""
    rules: dict[Layer, Rule] = {}
    layers = [layer for layer in network.walk() if layer.kind != "InputLayer"]
    for pattern, text in sorted(lambdas.items(), key=lambda item: "*" not in item[0]):
        named = [layer for layer in layers if layer.name == pattern or fnmatchcase(layer.name, pattern)]
        if not named:
            known = ", ".join(repr(layer.name) for layer in layers if layer.kind == "Lambda") or "none"
            raise InputError(
                f"--lambda names {pattern!r}, but no layer has that name. Lambda layers: {known}."
            )
        try:
            rules |= dict.fromkeys(named, _parse(text))
        except (ValueError, ArithmeticError):
            raise InputError(f"--lambda {pattern}={text} is not understood. A rule is {FORMS}.") from None
    return rules


def _number(text: str) -> float:
    top, _, bottom = text.partition("/")
    if not abs(number := float(top) / float(bottom or 1)) < activations.LARGEST:
        raise ValueError(text)
    return number


def _parse(text: str) -> Rule:
    name, _, rest = text.strip().lower().partition(":")
    if name == "slice":
        keys = [_key(part.strip()) for part in rest.strip().removeprefix("[").removesuffix("]").split(",")]
        return lambda site: _slice(site, keys, text)
    match name, [_number(part) for part in rest.split(",") if rest]:
        case "identity", []:
            return lambda site: site.x
        case "scale", [scale]:
            return lambda site: site.affine(site.x, scale)
        case "affine", [scale, shift]:
            return lambda site: site.affine(site.x, scale, shift)
        case "repeat", [times]:
            count = whole(times, 1)
            return lambda site: site.add(
                ops.Channels(tuple(np.arange(site.x.channels).repeat(count).tolist())), site.x
            )
        case _, [] if name in (*activations.NAMED, "softmax"):
            return lambda site: activations.activate(site, site.x, name)
        case _, [] if name in RESIZES:  # to the size of a second input
            return lambda site: _resize_like(site, RESIZES[name])
        case _, [factor] if name in RESIZES:
            count = whole(factor, 1)
            return lambda site: shaping.enlarge(site, site.x, RESIZES[name], (count,) * site.x.rank)
    raise ValueError(text)


def _key(text: str) -> Any:
    """What stands between two commas of a Python subscript."""
    if text == "...":
        return ...
    if text.count(":") > 2:
        raise ValueError(text)
    return (
        slice(*(int(end) if end.strip() else None for end in text.split(":"))) if ":" in text else int(text)
    )


def _slice(site: Site, keys: list[Any], text: str) -> Tensor:
    try:
        return shaping.subscript(site, site.x, keys)
    except (Unsupported, ValueError, IndexError) as reason:
        axes = ", ".join(("n", *site.x.axes)).upper()
        raise InputError(
            f"--lambda {site.name}={text} does not fit that layer's input, whose axes are {axes}, with "
            f"{site.x.channels} channels: {reason}."
        ) from None


def _resize_like(site: Site, op: ops.Resize) -> Tensor:
    if len(site.inputs) == 2:
        return site.add(op, *site.inputs)
    if "size" not in site.config:
        raise InputError(
            f"Layer {site.name!r} has no second input to take a size from. Add a factor, as in :2."
        )
    return shaping.enlarge(site, site.x, op, site.sizes("size"))
