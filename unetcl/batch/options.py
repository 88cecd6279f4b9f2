"""What `unetcl infer` was asked to do."""

from dataclasses import dataclass

from unetcl.backends.engine import Precision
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
    channels: tuple[int, ...] | None = None
    activation: str = "auto"
    threshold: float | None = None
    tile: int | None = None
    tta: bool = False
    resize: bool = False
    min_size: int = 0
    probabilities: bool = False
    objects: bool = False
    overlay: bool | None = None
    dump: bool | None = None

    @property
    def request(self) -> Request:
        return Request(True, self.probabilities, self.tile)

    @property
    def device_choice(self) -> DeviceChoice:
        return DeviceChoice(self.devices, self.precision, self.threads)


# The options that leave every result file as it is, within the precision's tolerance.
NEUTRAL = ("devices", "threads", "scheduler", "max_memory", "recursive", "dump")
