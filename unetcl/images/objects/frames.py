"""Where the planes of a mask lie among an image's frames."""

import math
from typing import NamedTuple

from unetcl.images.raster import Metadata


class Planes(NamedTuple):
    """Planes run over volumes, then over the labels of a multi-label mask, and fastest over slices."""

    metadata: Metadata
    depth: int = 1  # 1 where each frame has objects of its own
    labels: int | None = None  # how many masks a multi-label model gives

    def plane(self, frame: int, label: int) -> int:
        return (frame // self.depth * (self.labels or 1) + label) * self.depth + frame % self.depth

    def frame(self, plane: int) -> int:
        return plane // (self.depth * (self.labels or 1)) * self.depth + plane % self.depth

    def class_of(self, plane: int, value: int) -> int:
        return plane // self.depth % self.labels if self.labels else value

    def time_and_slice(self, frame: int) -> tuple[int, int]:
        """All of a stack's axes but Z count as time."""
        if self.depth > 1:
            return divmod(frame, self.depth)
        sizes, names = [size for _, size in self.metadata.stack], [name for name, _ in self.metadata.stack]
        if "Z" not in names:
            return frame, 0
        inner, depth = math.prod(sizes[names.index("Z") + 1 :]), sizes[names.index("Z")]
        return frame // (inner * depth) * inner + frame % inner, frame // inner % depth
