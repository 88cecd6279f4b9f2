"""nnU-Net's way with files: case_0000, case_0001 and so on are the channels of one case."""

import os
import re
from pathlib import Path

from unetcl.errors import InputError, ModelError
from unetcl.formats.fields import read_json
from unetcl.segment.network import Network

_CHANNEL = re.compile(
    r"(?P<case>.*[^/\\])_(?P<channel>\d{4})(?P<ending>\.nii\.gz|\.\w+)", re.IGNORECASE | re.DOTALL
)


def renamed(path: str, mark: str) -> str:
    """With `mark` in place of the channel's number and its underscore."""
    return _CHANNEL.sub(lambda parts: parts["case"] + mark + parts["ending"], path)


def _channel(path: str, network: Network) -> int | None:
    parts = _CHANNEL.fullmatch(path) if network.recipe.channel_files else None
    return int(parts["channel"]) if parts else None


def other_channels(path: str, network: Network) -> tuple[str, ...]:
    """The files that follow a case's first, as far as the model has channels for them."""
    found: list[str] = []
    for channel in range(1, network.graph.input_channels) if _channel(path, network) == 0 else ():
        if not os.path.exists(other := renamed(path, f"_{channel:04}")):
            break
        found.append(other)
    return tuple(found)


def case_of(path: str, network: Network) -> str | None:
    """The first file of the case that this file is a channel of."""
    first, channel = renamed(path, "_0000"), _channel(path, network)
    return first if channel == 0 or (channel and path in other_channels(first, network)) else None


def _description(path: str) -> Path | None:
    """case.json, in which nnU-Net looks for a TIFF stack's spacing."""
    beside = Path(renamed(path, "")).with_suffix(".json")
    return beside if path.lower().endswith((".tif", ".tiff")) and beside.is_file() else None


def other_files(path: str, network: Network) -> tuple[str, ...]:
    """All that a case's result depends on, beside its first file."""
    described = _description(path) if network.recipe.channel_files else None
    return *other_channels(path, network), *([str(described)] if described else [])


def spacing_beside(path: str) -> tuple[float, ...] | None:
    if not (beside := _description(path)):
        return None
    try:
        return tuple(side.number(above=0) for side in read_json(beside)["spacing"].each(3))
    except (ModelError, OSError) as error:
        raise InputError(str(error)) from None
