"""Runs a schedule on a canvas: load a slab, add its windows, and finish what no later window reaches."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from unetcl.backends.canvas import Canvas, Pass, Taps, View
from unetcl.graph.placement import Place
from unetcl.graph.shape import Array, Size, Window
from unetcl.segment.ending import Ending
from unetcl.segment.schedule import Schedule, Stretch
from unetcl.segment.threads import ordered_map
from unetcl.segment.volume import parts
from unetcl.segment.windows import Span

RESULT_VALUES = 1 << 20  # in a piece of the result
Slabs = Callable[
    [Window], tuple[Array, list[Pass]]
]  # what a box of the network's input is made from, and how


class Finished(NamedTuple):
    box: Window
    mask: Array | None
    values: Array | None


def _box(ranges: Iterator[range]) -> Window:
    return Window.of((one.start, one.stop) for one in ranges)


def blended(
    canvas: Canvas,
    slabs: Slabs,
    back: Sequence[Taps],
    schedule: Schedule,
    flips: Sequence[tuple[int, ...]],
    half: bool,
    ending: Ending,
    window_done: Callable[[], None],
) -> Iterator[Finished]:
    """Boxes that cover the result once, on the network's axes."""
    depth, *across = schedule.axes
    blocks = [(slab, rows, columns) for rows, columns in product(*across) for slab in depth]
    loaded = ordered_map(slabs, [_box(one.source for one in block) for block in blocks], min(len(blocks), 2))
    voxels = RESULT_VALUES // canvas.classes if ending.activation else 4 * RESULT_VALUES
    weights, cleared = schedule.windows.weights and schedule.windows.weights(), 0
    for block in blocks:
        slab, rows, columns = block
        if slab is depth[0]:
            canvas.start((schedule.sums_size[0], len(rows.sums), len(columns.sums)), weights, half)
            cleared = 0
        canvas.load(*next(loaded))
        canvas.clear(range(max(cleared, slab.sums.start), slab.sums.stop))
        cleared = slab.sums.stop
        for spans in product(*(one.spans for one in block)):
            _add(canvas, block, spans, flips, schedule.windows.whole)
            window_done()
        origins = 0, rows.sums.start, columns.sums.start
        for box in parts(_box(one.target for one in block), voxels):
            taps = list(map(Taps.part, back, (range(*span) for span in box.spans), origins))
            mask = canvas.finish(taps, ending.decision) if ending.decision else None
            yield Finished(box, mask, canvas.finish(taps, ending.activation) if ending.activation else None)


def _add(
    canvas: Canvas,
    block: Sequence[Stretch],
    spans: Sequence[Span],
    flips: Sequence[tuple[int, ...]],
    whole: Size | None,
) -> None:
    """Run one window, and add the part of it that lies in the block's sums."""
    axes = list(zip(block, spans, strict=True))
    inside = [slice(max(one.sums.start - span.start, 0), one.sums.stop - span.start) for one, span in axes]
    views = []
    for flipped in flips:
        sides = [span.sides[axis in flipped] for axis, span in enumerate(spans)]
        source = (
            np.maximum(side.source - one.source.start, -1) for side, one in zip(sides, block, strict=True)
        )
        kept = (side.kept[part] for side, part in zip(sides, inside, strict=True))
        place = Place(tuple(side.begin for side in sides[-len(whole) :]), whole) if whole else None
        views.append(View(tuple(source), tuple(kept), place))
    z, y, x = (max(span.start, one.sums.start) for one, span in axes)
    canvas.add(
        views, (z, y - block[1].sums.start, x - block[2].sums.start), tuple(part.start for part in inside)
    )
