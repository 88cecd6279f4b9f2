"""Calls a function's rule with the arguments in the file. One that its signature lacks is refused."""

import inspect
from collections.abc import Callable
from typing import Any

from unetcl.formats.keras.settings import refuse_unknown
from unetcl.formats.keras.site import Site

# TensorFlow's and Keras 3's names for an argument, by the one that the rules use.
_SYNONYMS = {
    synonym: name
    for name, synonyms in {
        "axis": "dim reduction_indices",
        "high": "clip_value_max x_max",
        "keepdims": "keep_dims",
        "key": "slice_spec",
        "low": "clip_value_min x_min",
        "method": "interpolation",
        "negative_slope": "alpha",
        "paddings": "pad_width",
        "perm": "axes",
        "shape": "newshape",
        "x": "x1",
        "y": "x2 bias",
    }.items()
    for synonym in synonyms.split()
}
# These change no value. Resizing fills only what `pad_to_aspect_ratio` adds, which is refused.
_IDLE = ("name", "num", "num_split", "out_type", "fill_mode", "fill_value")


def call_function(rule: Callable[..., Any], site: Site, args: list[Any], kwargs: dict[str, Any]) -> Any:
    known = inspect.signature(rule).parameters
    refuse_unknown(
        "argument", kwargs, [*known, *_IDLE, *(key for key in _SYNONYMS if _SYNONYMS[key] in known)]
    )
    given = {key if key in known else _SYNONYMS.get(key, key): value for key, value in kwargs.items()}
    return rule(
        site, *args, **{key: value for key, value in given.items() if key in known and value is not None}
    )
