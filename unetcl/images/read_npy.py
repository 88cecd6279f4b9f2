"""NumPy's .npy files, whose axes are told from their shape."""

from typing import BinaryIO

from numpy.lib import format as npy

from unetcl.images.raster import Metadata, Raster, Request, StoredArray, Unreadable, times, unread


def read_npy(file: BinaryIO, request: Request) -> Raster:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    # Checked first, so that a hopeless header is refused for what it says and not for the file's length.
    raster = Raster(shape, array_axes(shape, request), dtype, unread, "array")
    raster.check()
    if "Z" in raster.axes:
        stack = ("Q", raster.size("F")), ("Z", raster.size("Z"))
        raster.metadata = Metadata(stack=tuple(axis for axis in stack if axis[1] > 1))
    stored = StoredArray(file, file.tell(), shape[::-1] if fortran_order else shape, dtype)
    raster.read = (lambda box: stored.read(box[::-1]).T) if fortran_order else stored.read
    return raster


def array_axes(shape: tuple[int, ...], request: Request) -> str:
    layout = (request.layout or "").upper()
    if len(layout) != len(shape):
        layout = layout.replace("B", "")
    if layout and len(layout) == len(shape):
        # The model's spatial axes keep their order, whatever it calls them.
        spatial = iter("ZYX"[3 - sum(axis in "ZYX" for axis in layout) :])
        return "".join(next(spatial) if axis in "ZYX" else "C" if axis == "C" else "F" for axis in layout)
    if request.labels and len(shape) == 3 and shape[2] > 4:
        return "ZYX"
    if request.volume or len(shape) == 5:
        return _volume_axes(shape, request.channels)
    return _image_axes(shape, request.channels)


def _volume_axes(shape: tuple[int, ...], channels: int | None) -> str:
    if len(shape) == 3:
        return "ZYX"
    if len(shape) not in (4, 5):
        raise Unreadable(
            f"holds an array of shape {times(shape)}, but a 3-D model takes D×H×W, D×H×W×C or N×C×D×H×W."
        )
    return "F" * (len(shape) - 4) + ("CZYX" if _bands_first(shape[-4], shape[-1], channels) else "ZYXC")


def _bands_first(first: int, last: int, channels: int | None) -> bool:
    return first == channels or (last != channels and first <= last)


def _image_axes(shape: tuple[int, ...], channels: int | None) -> str:
    if len(shape) == 2:
        return "YX"
    if len(shape) not in (3, 4):
        raise Unreadable(f"holds an array of shape {times(shape)}, but H×W, H×W×C or N×C×H×W is needed.")
    first, last = shape[-3], shape[-1]
    if len(shape) == 4:
        return "FCYX" if _bands_first(first, last, channels) else "FYXC"
    if (first == channels) != (last == channels):
        return "CYX" if first == channels else "YXC"
    # Nothing fits the model, or both ends do. A few values at one end only are surely the bands.
    few = 4 if channels == 1 else 32
    if max(shape) == 1 or last <= few < first or last < first <= few:
        return "YXC"
    if first < last and channels != 1:
        return "CYX"
    raise Unreadable(
        f"has the shape {times(shape)}, which is ambiguous: it could be H×W×C, C×H×W or N×H×W"
        + (f", and the model takes {channels}" if channels else "")
        + ". Save it with four axes, as N×C×H×W."
    )
