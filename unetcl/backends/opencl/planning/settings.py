"""The kernel settings that `unetcl tune` found, kept for each device and driver."""

import json
from pathlib import Path

from unetcl import cache
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.files import replacing
from unetcl.graph.blocks import ConvBlock

FORMAT_VERSION = 1
Setting = dict[str, int]


def path_for(hardware: Hardware) -> Path:
    return cache.entry("tuning", hardware.name, hardware.driver).with_suffix(".json")


def key_for(family: str, precision: str, block: ConvBlock) -> str:
    """Blocks of the same sizes share a setting, whichever model they are in."""
    sources = "+".join(f"{source.shape}{'↑' * source.upsampled}" for source in block.sources)
    conv, tail = block.conv, " pool" * bool(block.pool) + " head" * bool(block.head)
    window = f"{type(conv).__name__} {block.kernel} {conv.stride} {conv.dilation} {conv.groups}"
    return f"{family} {precision} {window} {sources} → {block.shape}{tail}"


def load(hardware: Hardware) -> dict[str, Setting]:
    """Nothing, if the file is missing, damaged or of another version."""
    try:
        stored = json.loads(path_for(hardware).read_bytes())
        return dict(stored["settings"]) if stored["format_version"] == FORMAT_VERSION else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def save(hardware: Hardware, settings: dict[str, Setting]) -> Path:
    """Add these to the stored settings."""
    record = {"format_version": FORMAT_VERSION, "device": hardware.name, "driver": hardware.driver}
    with replacing(path_for(hardware)) as temporary:
        temporary.write_text(json.dumps({**record, "settings": load(hardware) | settings}, indent=1))
    return path_for(hardware)
