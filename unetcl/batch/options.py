"""What `unetcl infer` was asked to do, beyond what the recipe says."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from unetcl.backends.engine import Precision
from unetcl.formats.recipe import changed_fields
from unetcl.formats.source import Source
from unetcl.segment.pixels import Request
from unetcl.segment.pool import DeviceChoice


@dataclass(frozen=True)
class Options:
    """Each field is the flag of that name, and is stored in run.json. None leaves the choice to unetcl."""

    devices: tuple[str, ...] = ()
    precision: Precision = "fp32"
    threads: int | None = None
    scheduler: str | None = None
    max_memory: int | None = None
    recursive: bool = False
    channels: tuple[int | str, ...] | None = None
    level: int | None = None
    format: str | None = None
    tile: int | None = None
    min_size: int = 0
    probabilities: bool = False
    objects: bool = False
    instances: bool = False
    split: bool = False
    polygons: bool = False
    overlay: bool | None = None
    dump: bool | None = None

    @property
    def request(self) -> Request:
        return Request(True, self.probabilities, self.tile)

    @property
    def lists_objects(self) -> bool:
        """The other files of objects refer to their table."""
        return self.objects or self.instances or self.split or self.polygons

    @property
    def finds_objects(self) -> bool:
        return self.lists_objects or self.min_size > 1

    @property
    def device_choice(self) -> DeviceChoice:
        return DeviceChoice(self.devices, self.precision, self.threads, self.max_memory)


# These leave every result as it is, within the precision's tolerance.
_NEUTRAL = {"devices", "threads", "scheduler", "max_memory", "recursive", "dump"}
# These add a file, and leave the others as they are.
_ADDING = {"probabilities", "objects", "instances", "polygons", "overlay"}
# Records of release 0.1.0 hashed these whatever their value. Others count where they are not the default.
_ALWAYS = {"precision", "channels", "activation", "threshold", "tile", "tta", "resize", "min_size"}
_ALWAYS |= {"probabilities", "objects", "overlay"}


class Settings(NamedTuple):
    """Hashes by which the record tells whether results are still current."""

    whole: str  # of the model, and all that decides which files there are and what they hold
    basis: str  # without the choice of files

    @classmethod
    def of(cls, source: Source, options: Options) -> "Settings":
        values = vars(options) | vars(source.recipe)
        changed = changed_fields(options) | changed_fields(source.recipe)
        names = (_ALWAYS | changed.keys()) - _NEUTRAL - {"preprocessing"}
        model: tuple[Any, ...] = source.sha256, source.graph.fingerprint, source.recipe.preprocessing
        if source.graph.outputs[1:]:  # release 0.1.0 took several outputs for classes
            model += ("heads",)

        def digest(names: set[str]) -> str:
            text = repr((*model, [(name, values[name]) for name in sorted(names)]))
            return hashlib.sha256(text.encode()).hexdigest()[:32]

        return cls(digest(names), digest(names - _ADDING))
