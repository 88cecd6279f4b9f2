"""nnU-Net's crop: to the box round the voxels that are not zero, with their holes counted as inside."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from unetcl.graph.shape import Array, Window
from unetcl.segment.volume import Volume, whole


def _any_channel(values: Array) -> Array:
    return values[..., 0] != 0 if values.shape[-1] == 1 else (values != 0).any(-1)


def nonzero_box(volume: Volume) -> Window:
    """All of a volume that is zero throughout."""

    def projections(box: Window, values: Array) -> tuple[Window, Any]:
        found = _any_channel(values)
        rows = np.asarray(found.any(2))
        return box, (rows.any(1), rows.any(0), found.any((0, 1)))

    taken = [np.zeros(length, bool) for length in volume.size]
    for box, found in volume.each(projections):
        for axis, span in enumerate(box.slices):
            taken[axis][span] |= found[axis]
    return Window.of((int(axis.argmax()), len(axis) - int(axis[::-1].argmax())) for axis in taken)


def around(box: Window, size: tuple[int, ...]) -> Iterator[Window]:
    """Boxes that cover the rest of a volume."""
    spans, outer = box.spans, whole(size).spans
    for axis, (start, stop) in enumerate(spans):
        for span in (0, start), (stop, size[axis]):
            yield Window.of([*spans[:axis], span, *outer[axis + 1 :]])


def outside(volume: Volume) -> Array:
    """The zero voxels from which a path through zero voxels' faces leads out of the volume."""
    import cv2

    zero = np.empty(volume.size, bool)
    for box, found in volume.each(lambda box, values: (box, _any_channel(values))):
        zero[box.slices] = ~found
    out = np.zeros_like(zero)
    for face in np.s_[[0, -1]], np.s_[:, [0, -1]], np.s_[:, :, [0, -1]]:
        out[face] = zero[face]
    # A slice is flooded in its plane, and again whenever a neighbour has gained voxels.
    waiting = dict.fromkeys(range(len(zero)))
    while waiting:
        del waiting[z := next(iter(waiting))]
        count, patches = cv2.connectedComponents(zero[z].view(np.uint8), connectivity=4)
        reached = np.zeros(count, bool)
        reached[patches[zero[z] & out[max(z - 1, 0) : z + 2].any(0)]] = True
        if (reached[patches] != out[z]).any():
            out[z] = reached[patches]
            waiting |= dict.fromkeys(near for near in (z - 1, z + 1) if 0 <= near < len(zero))
    return out
