"""What the general kernel is compiled for."""

from typing import NamedTuple

from unetcl.backends.opencl.planning.plan import Program

CONSUMERS = 256  # the threads of a work-group that multiply
UNIT = 16  # bytes: local memory and weights are counted in these
CONTEXTS, CONTEXT_UNITS = 160, 144  # see records.cl: where they start, and the size of one without its record


class Build(NamedTuple):
    wgmma: bool
    half: bool

    @property
    def threads(self) -> int:
        return 512 if self.half else 384

    @property
    def producer_warps(self) -> int:
        return (self.threads - CONSUMERS) // 32

    def sharers(self, turns: int = 2) -> int:
        """Pixels of a halo that the producers take at once, if they share each stage or take turns."""
        return 256 // turns if self.half else 64

    @property
    def local_units(self) -> int:
        """All of Hopper's local memory, or of a consumer Ampere's, less what the driver takes."""
        return (227 if self.wgmma else 98) * 1024 // UNIT - 8

    @property
    def small_record(self) -> int:
        """The units of the largest that is read while the job before it runs."""
        return 224 if self.wgmma else 112

    def workspace(self, record: int = 0) -> int:
        """The first unit of local memory that is free for a job whose record has this many."""
        own = CONTEXT_UNITS + record if record > self.small_record else 0
        return CONTEXTS + 2 * (CONTEXT_UNITS + self.small_record) + own

    @property
    def chunk_planes(self) -> int:
        return 2 if self.half else 1

    @property
    def regions(self) -> int:
        """Units of a stage for each pixel of a plane."""
        return 1 if self.half else 4

    @property
    def pixel_bytes(self) -> int:
        return 16 if self.half else 32

    @property
    def block_units(self) -> int:
        """16 rows of weights for one chunk."""
        return 32 if self.half else 64

    @property
    def program(self) -> Program:
        return Program.of(
            "nvidia/general/network.cl",
            LANES=1,
            HALF=self.half,
            WGMMA=self.wgmma,
            LOCAL_BYTES=self.local_units * UNIT,
            SMALL_RECORD=self.small_record,
        )
