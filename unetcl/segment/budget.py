"""Chooses tiles and batches that fit the device and the memory limit."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from unetcl.errors import DeviceMemoryError, InputError
from unetcl.graph import Shape
from unetcl.graph.shape import Size, ceil_div
from unetcl.memory import default_limit, resident_bytes
from unetcl.segment.network import Network, Runner
from unetcl.segment.tiling import OVERLAP, Tiling

log = logging.getLogger("unetcl")
# The sides that tiles take. Larger ones are hardly faster, and fixed ones keep memory the same for any image.
SIDES = (2048, 1792, 1536, 1280, 1024, 896, 768, 640, 512, 384, 256, 192, 128, 96, 64, 32)
_WHOLE_PIXELS = 2432**2  # no more than the largest tile with a wide halo
_WHOLE_VOXELS = 256**3
_BATCH_PIXELS = {"gpu": 1 << 21, "cluster": 1 << 20}  # and 1 << 18 on a processor
_IMAGE_SHARE = 0.2  # of the spare memory, kept for decoded images and their masks
_CHOICES_KEPT = 128
_READ_FOR_A_GPU = 5
_LIBRARIES = 32 << 20  # codecs and built kernels, which load later
_COMPILER = 128 << 20
_PACKED, _PACKING = 1.2, 1.3  # multiples of the weights' size: once they are packed, and more meanwhile
_LEAST_SPARE = 128 << 20


class Budget:
    """`runs` is how many runs the runner does at once, and `reserved` the bytes of other processes."""

    def __init__(
        self, network: Network, runner: Runner, max_memory: int | None, runs: int = 1, reserved: int = 0
    ) -> None:
        self.network, self.runner, self.runs, self.max_memory = network, runner, runs, max_memory
        # Beside those that run, one is read. A GPU is so quick that several must be.
        self.tiles_under_way = runs + (_READ_FOR_A_GPU if runner.kind == "gpu" else 1)
        weights = sum(node.op.weights.nbytes for node in network.graph if hasattr(node.op, "weights"))
        self._fixed = resident_bytes() + reserved + _LIBRARIES + int(_PACKED * weights)
        spare = (max_memory or default_limit()) - self._fixed
        # Empty caches take more, unless allowing for that would leave next to nothing.
        building = _COMPILER + int(_PACKING * weights) if runner.kind in ("cpu", "gpu") else 0
        self._spare = max(spare - building, min(spare, _LEAST_SPARE))
        if max_memory and 0 < spare < self._spare + building:
            log.warning("The memory limit is tight: a run that has to build kernels first may exceed it.")
        self._too_many = math.inf  # pixels in the smallest run that the device has refused
        self.canvas_limit = math.inf  # bytes, lowered when the device has refused a canvas
        self._chosen: dict[tuple[Any, ...], Any] = {}

    @property
    def image_bytes(self) -> int:
        """What decoded images and their results may take together."""
        return max(int(_IMAGE_SHARE * self._spare), 0)

    def bytes_under_way(self, size: Size) -> int:
        """What an image's inputs and outputs take on their way to and from the runner, at most."""
        pixels = min(math.prod(size), _WHOLE_PIXELS * self.tiles_under_way)
        return 8 * pixels * (self.network.graph.input_channels + self.network.classes)

    def room(self, held: int) -> int:
        """What one image's work may take beside the `held` bytes."""
        return self._spare - max(held, self.image_bytes)

    def refused(self, shape: Shape) -> None:
        """The device had no room for this input: choose smaller ones from now on."""
        self._too_many = min(0.9 * self._too_many, 0.75 * shape.batch * math.prod(shape.size))
        self._chosen = {}

    def tiling(self, height: int, width: int, tile: int | None = None, held: int = 0) -> Tiling:
        """The image whole, or in the largest tiles that fit beside `held` bytes; `tile` is their side."""
        return self._remembered(self._tiling, height, width, tile, held if held > self.image_bytes else 0)

    def batch(self, size: Size, most: int | None = None) -> int:
        """How many inputs of this size to run at once: as many as fit of `most`, or as many as pay."""
        return self._remembered(self._batch, size, most)

    def _remembered(self, choose: Callable[..., Any], *arguments: Any) -> Any:
        chosen = self._chosen = self._chosen if len(self._chosen) < _CHOICES_KEPT else {}
        if (key := (choose.__name__, *arguments)) not in chosen:
            chosen[key] = choose(*arguments)
        return chosen[key]

    def _tiling(self, height: int, width: int, tile: int | None, held: int) -> Tiling:
        geometry = self.network.geometry
        stride = math.lcm(*geometry.stride)
        room = self.room(held)
        tiled = partial(Tiling, geometry, height, width, alike=self.runner.ignores_windows)
        tiling = tiled(side=tile)
        large = tile is None and height * width > _WHOLE_PIXELS
        if large and not geometry.is_global:
            tiling = tiled(side=ceil_div(SIDES[0], stride) * stride)
        below = min(tile or math.inf, max(height, width))
        sides = sorted({side for wanted in SIDES if (side := ceil_div(wanted, stride) * stride) < below})
        while True:
            shape = self._shape(1, tiling.largest_input())
            carried = 4 * self.network.classes * int(OVERLAP * shape.height) * width if tiling.blended else 0
            if self._fits(shape, room - carried):
                return tiling
            if not sides or geometry.fixed_size:
                break
            tiling = tiled(side=sides.pop())
        self.check_least(shape, held, carried + self._cost(shape))
        return tiling

    def check_least(self, shape: Shape, held: int, work: int) -> None:
        """Refuse an image whose smallest pieces, of this shape and so many bytes, are past a hard limit."""
        if not self.device_takes(shape):
            raise DeviceMemoryError(
                f"{self.runner.description} has too little memory for {self.network.name}, even in "
                "the smallest tiles. Close other programs that use it, or choose another device."
            )
        needed = self._fixed + held + work
        if self.max_memory and needed > self.max_memory:
            advice = " Tiled TIFF and .npy files are read piece by piece, and need less." * (
                held > needed / 4
            )
            raise InputError(
                f"{self.network.name} needs about {ceil_div(needed, 1 << 20)}M for this image, even "
                f"in the smallest tiles, but the memory limit is {self.max_memory >> 20}M. Raise it.{advice}"
            )

    def _batch(self, size: Size, most: int | None) -> int:
        pixels = math.prod(size)
        paying = min(_BATCH_PIXELS.get(self.runner.kind, 1 << 18) // pixels, 64)
        whole = _WHOLE_PIXELS if len(size) == 2 else _WHOLE_VOXELS
        count = min(most, whole // pixels) if most else 1 << max(paying.bit_length() - 1, 0)
        while count > 1 and not self._fits(self._shape(count, size), self._spare - self.image_bytes):
            count = ceil_div(count, 2)
        return max(count, 1)

    def _shape(self, batch: int, size: Size) -> Shape:
        return Shape(batch, self.network.graph.input_channels, *size)

    def _fits(self, shape: Shape, room: int) -> bool:
        tensors = 4 * sum(map(math.prod, self.network.graph.shapes(shape).values()))
        surely_free = room if self.runner.kind == "cpu" else min(room, 1 << 30)
        if 4 * tensors < surely_free and self._too_many == math.inf:  # too small to plan for
            return True
        return self._cost(shape) <= room and self.device_takes(shape)

    def device_takes(self, shape: Shape) -> bool:
        return shape.batch * math.prod(shape.size) <= self._too_many and self.runner.fits(shape)

    def _cost(self, shape: Shape) -> int:
        """Resident bytes: the inputs and outputs under way, and the buffers that no GPU holds."""
        values = shape.batch * math.prod(shape.size) * (shape.channels + self.network.classes)
        return 8 * values * self.tiles_under_way + self.network_bytes(shape)

    def network_bytes(self, shape: Shape) -> int:
        """The resident share of the network's buffers."""
        return 0 if self.runner.kind in ("gpu", "cluster") else int(1.1 * self.runner.bytes_needed(shape))
