"""Sizes and regions of tensors. The spatial axes are rows and columns, after the slices of a volume."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Size = tuple[int, ...]  # a number for each spatial axis


class _Numbers(tuple[int, ...]):
    __slots__ = ()

    def __new__(cls, *numbers: int) -> Any:
        return super().__new__(cls, numbers)

    def __getnewargs__(self) -> tuple[int, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{tuple(self)}"


class Shape(_Numbers):
    """N×C×H×W, or N×C×D×H×W for volumes."""

    __slots__ = ()

    def __str__(self) -> str:
        return "×".join(map(str, self))

    @property
    def batch(self) -> int:
        return self[0]

    @property
    def channels(self) -> int:
        return self[1]

    @property
    def size(self) -> Size:
        return self[2:]

    @property
    def rank(self) -> int:
        return len(self) - 2

    @property
    def depth(self) -> int:
        """An image is one slice."""
        return self[2] if len(self) == 5 else 1

    @property
    def height(self) -> int:
        return self[-2]

    @property
    def width(self) -> int:
        return self[-1]

    @property
    def axes(self) -> str:
        return "N×C×D×H×W" if len(self) == 5 else "N×C×H×W"

    @property
    def stacked(self) -> "Shape":
        """The slices of all volumes as one batch of images, which is how a device holds them."""
        return (
            self if len(self) == 4 else Shape(self.batch * self.depth, self.channels, self.height, self.width)
        )

    def _replace(self, **changes: int) -> "Shape":
        """With another batch, channels, height or width, as for a named tuple."""
        numbers = list(self)
        for name, value in changes.items():
            numbers[{"batch": 0, "channels": 1, "height": -2, "width": -1}[name]] = value
        return Shape(*numbers)


class Window(_Numbers):
    """The start on each axis, then the stop on each, which is excluded: (top, left, bottom, right), or
    (front, top, left, back, bottom, right) in a volume."""

    __slots__ = ()

    @classmethod
    def of(cls, spans: Iterable[tuple[int, ...]]) -> "Window":
        """From a (start, stop) for each axis."""
        starts, stops = zip(*spans, strict=True)
        return cls(*starts, *stops)

    @classmethod
    def whole(cls, shape: Shape) -> "Window":
        return cls(*(0,) * shape.rank, *shape.size)

    @property
    def rank(self) -> int:
        return len(self) // 2

    @property
    def starts(self) -> Size:
        return self[: self.rank]

    @property
    def stops(self) -> Size:
        return self[self.rank :]

    @property
    def spans(self) -> list[tuple[int, int]]:
        return by_axis(self)

    @property
    def size(self) -> Size:
        return tuple(stop - start for start, stop in self.spans)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*span) for span in self.spans)

    @property
    def top(self) -> int:
        return self[self.rank - 2]

    @property
    def left(self) -> int:
        return self[self.rank - 1]

    @property
    def bottom(self) -> int:
        return self[-2]

    @property
    def right(self) -> int:
        return self[-1]

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def plane(self) -> "Window":
        """The rows and columns alone."""
        return Window(self.top, self.left, self.bottom, self.right)


def by_axis(ends: tuple[int, ...]) -> list[tuple[int, int]]:
    """A window or a padding as a pair for each axis, which is how numpy.pad takes it."""
    half = len(ends) // 2
    return list(zip(ends[:half], ends[half:], strict=True))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
