"""How tensors lie in device memory."""

from typing import NamedTuple

import numpy as np

from unetcl.graph.shape import Array, Shape, ceil_div


class Layout(NamedTuple):
    """[channel / lanes][batch][row][column][lanes], with no borders.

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
        return self.blocks(shape.channels) * shape.batch * shape.height * shape.width

    def nbytes(self, shape: Shape) -> int:
        return self.vectors(shape) * self.lanes * (2 if self.half else 4)

    def pack(self, x: Array) -> Array:
        """From NCHW."""
        batch, _, height, width = x.shape
        blocked = pad_axis(x, 1, self.lanes).reshape(batch, -1, self.lanes, height, width)
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(blocked.transpose(1, 0, 3, 4, 2), self.dtype)

    def unpack(self, stored: Array, shape: Shape) -> Array:
        """To NCHW float32, with the padding lanes still there as further channels."""
        batch, _, height, width = shape
        blocked = stored.reshape(-1, batch, height, width, self.lanes).transpose(1, 0, 4, 2, 3)
        return np.ascontiguousarray(blocked, np.float32).reshape(batch, -1, height, width)


PLANAR = Layout(1)  # for outputs of few channels, where lanes would be mostly padding


def pad_axis(array: Array, axis: int, multiple: int) -> Array:
    """Append zeros along an axis, up to a multiple."""
    missing = -array.shape[axis] % multiple
    return (
        np.pad(array, [(0, missing * (index == axis)) for index in range(array.ndim)]) if missing else array
    )
