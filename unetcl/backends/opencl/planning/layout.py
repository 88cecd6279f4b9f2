"""How tensors lie in device memory."""

import math
from typing import NamedTuple

import numpy as np

from unetcl.graph.shape import Array, Shape, ceil_div


class Layout(NamedTuple):
    """[channel / lanes][batch][row][column][lanes], with no borders. A volume's slices lie in the batch.

    The lanes past the last channel hold zero: every kernel writes them so, and may rely on it.
    """

    lanes: int  # 1, 2, 4, 8 or 16
    half: bool = False  # stored as fp16

    @property
    def dtype(self) -> type[np.floating]:
        return np.float16 if self.half else np.float32

    @property
    def defines(self) -> dict[str, int]:
        return {"LANES": self.lanes, "HALF": int(self.half)}

    def blocks(self, channels: int) -> int:
        return ceil_div(channels, self.lanes)

    def vectors(self, shape: Shape) -> int:
        return self.blocks(shape.channels) * shape.batch * shape.depth * shape.height * shape.width

    def nbytes(self, shape: Shape) -> int:
        return self.vectors(shape) * self.lanes * (2 if self.half else 4)

    def pack(self, x: Array) -> Array:
        """From NCHW or NCDHW."""
        blocked = pad_axis(x, 1, self.lanes).reshape(len(x), -1, self.lanes, *x.shape[2:])
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(blocked.transpose(1, 0, *range(3, blocked.ndim), 2), self.dtype)

    def unpack(self, stored: Array, shape: Shape) -> Array:
        """To float32 of this shape, but with the padding lanes still there as further channels."""
        blocked = stored.reshape(-1, shape.batch, math.prod(shape.size), self.lanes).transpose(1, 0, 3, 2)
        return np.ascontiguousarray(blocked, np.float32).reshape(shape.batch, -1, *shape.size)


PLANAR = Layout(1)  # for outputs of few channels, where lanes would be mostly padding


def pad_axis(array: Array, axis: int, multiple: int) -> Array:
    """Append zeros along an axis, up to a multiple."""
    if not (missing := -array.shape[axis] % multiple):
        return array
    zeros = np.zeros(
        [missing if index == axis else size for index, size in enumerate(array.shape)], array.dtype
    )
    return np.concatenate([array, zeros], axis)
