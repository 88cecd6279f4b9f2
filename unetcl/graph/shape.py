"""Sizes and regions of tensors. Every tensor has four axes."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]


class Shape(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int

    def __str__(self) -> str:
        return "×".join(map(str, self))


class Window(NamedTuple):
    """Rows top..bottom and columns left..right; the ends are excluded."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def whole(cls, shape: Shape) -> "Window":
        return cls(0, 0, shape.height, shape.width)

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def width(self) -> int:
        return self.right - self.left


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
