"""A TIFF mask from blocks that arrive in any order."""

import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tifffile

from unetcl.graph.shape import Array
from unetcl.images.raster import Metadata
from unetcl.images.tiff_metadata import writer_options


@contextmanager
def tiff_blocks(
    path: Path, shape: tuple[int, int, int], block: tuple[int, int], palette: Array | None, metadata: Metadata
) -> Iterator[Callable[[tuple[int, int, int], Array], None]]:
    """Yields `store((frame, top, left), pixels)`. Blocks as wide as the image are strips, and others tiles.

    tifffile pulls its data while ours is pushed, so the compressed blocks wait in a nameless file.
    """
    frames, height, width = shape
    tiled = block[1] < width
    spans = np.zeros((frames, -(-height // block[0]), -(-width // block[1]), 2), np.int64)  # offset, length
    with tempfile.TemporaryFile(dir=path.parent, prefix=".unetcl-") as spool:

        def store(place: tuple[int, int, int], pixels: Array) -> None:
            if tiled and pixels.shape != block:
                pixels = np.pad(pixels, [(0, block[0] - pixels.shape[0]), (0, block[1] - pixels.shape[1])])
            frame, top, left = place
            spans[frame, top // block[0], left // block[1]] = (
                spool.tell(),
                spool.write(zlib.compress(pixels.data, 1)),
            )

        def stored() -> Iterator[bytes]:
            for offset, length in spans.reshape(-1, 2):
                spool.seek(offset)
                yield spool.read(length)

        yield store
        big = spool.tell() + spans.nbytes + 1024 * frames > 2**32 - 2**25
        flavour, options = writer_options(metadata, shape, tiled or big)
        options |= {"tile": block} if tiled else {"rowsperstrip": block[0]}
        if palette is None:
            options["photometric"] = "minisblack"
        else:
            options["colormap"] = palette.T.astype(np.uint16) * 257
            options["photometric"] = None if flavour["imagej"] else "palette"
        with tifffile.TiffWriter(path, bigtiff=big, **flavour) as tiff:
            tiff.write(stored(), dtype="uint8", compression="zlib", software="unetcl", **options)
