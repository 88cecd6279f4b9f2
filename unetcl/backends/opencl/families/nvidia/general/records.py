"""The structs of records.cl and of the files that add cards to it."""

from typing import Any

import numpy as np

from unetcl.graph.shape import Array

CONVOLUTION, MAP, SUM, NORM, DENSE, RELAY, IMPORT, DELIVER = range(1, 9)
CONSTANT, FROM_SCALING, FROM_TOTALS = range(3)
SLOPES, ACTIVATES, RESCALES, POOLS, SUMS_UP, RECTIFIES = 1, 2, 4, 8, 16, 32
MOST_STAGES, MOST_TILES, BUFFERS = 6, 16, 16
TABLES, WEIGHTS, ARENA = 1, 2, 3  # the first buffers; the rest are tensors that other launches use too
FIRST_SET = 32  # word of the state
TICKET_WORDS = 32  # at the start of each set
CARD_UNITS = 8
PARAMETER_UNITS = 64  # before each tile's weights


def _fields(kind: str, names: str) -> list[Any]:
    return [(name, kind) for name in names.split()]


def _card(*fields: Any, cards: int = 1) -> np.dtype[np.void]:
    used = np.dtype(list(fields)).itemsize
    return np.dtype([*fields, ("padding", "u1", 128 * cards - used)])


JOB = np.dtype(
    [
        ("record", "u4"),
        *_fields("u2", "record_size cards"),
        *_fields("u4", "waits wait_count counter image sample"),
        ("slice", "i4"),
        *_fields("u4", "first count spare plane source_plane weights partials partials_counter"),
    ]
)
TOTALS = np.dtype([*_fields("u4", "at channels"), ("quantum", "f4", 2)])
LAYER = _card(
    *_fields("u8", "output pooled"),
    *_fields("u4", "kind segments prologues stages height width pixels planes ring slot_size"),
    *_fields("u2", "slots early"),
    ("reloads", "u4"),
    *_fields("u2", "phases_y phases_x tile_height tile_width"),
    *_fields("u4", "tiles_across second_weights"),
    ("activation", "i4, f4, f4"),
    ("steps", "u4"),
    ("totals", TOTALS),
    *_fields("u4", "channels splits split"),
    *_fields("u1", "second_x second_y turns"),
)
LAYOUT = _card(*_fields("u8", "partials unused"), ("slots", "u2, u1, u1", 16), ("merged", "u2", 16))
PROLOGUE = _card(
    *_fields("u8", "scaling constants"),
    *_fields("u4", "kind channels group coefficients"),
    ("totals", TOTALS),
    ("share", "f8"),
    ("epsilon", "f4"),
    *_fields("u4", "per_group first stop"),
)
SEGMENT = _card(
    *_fields("u8", "tensor unused"),
    *_fields("u4", "height width pixels planes"),
    *_fields("i4", "stride_y stride_x top left step_y step_x reach doubled"),
    ("operands", "u4", (2, 4)),
    ("sharing", "u4", 4),
    ("slice_step", "u4"),
    ("spare", "u4", 3),
    ("stage_bytes", "u8"),
    *_fields("u4", "stage_planes stages taps row coefficients region weights halo_size stage_size last_size"),
    *_fields("i4", "front slices"),
    *_fields("u4", "plane on_output chunk_size shares"),
    cards=2,
)
MAP_OP = _card(
    *_fields("u8", "rows columns"),
    *((name, "i4", 4) for name in ("counted", "window")),
    *((name, "u4", 5) for name in ("output", "sources")),
    *_fields("u4", "op slopes tables strip height"),
)
MAP_SOURCE = _card(
    *_fields("u8", "tensor unused"),
    *_fields("u4", "height width pixels planes at coefficients doubled one_channel front"),
)
DENSE_CARD = _card(
    *_fields("u8", "weights unused"),
    *_fields("u4", "width channels lanes rows inputs staged"),
    ("activation", "i4, f4, f4"),
)
IMPORT_CARD = _card(*_fields("u8", "pixels unused"), *_fields("i4", "type height width top left"))
DELIVERY = _card(
    *_fields("u8", "source unused"),
    *_fields("u4", "sigmoid mask"),
    ("threshold", "f4"),
    *_fields("u4", "top left height width"),
)
BETWEEN = np.dtype("i4, i4, f4, i4")


def filled(dtype: np.dtype[np.void], count: int = 1, /, **fields: Any) -> Array:
    values = np.zeros(count, dtype)
    for name, value in fields.items():
        values[name] = value
    return values


def layout_card(slots: list[tuple[int, int, int]], partials: int = 0) -> Array:
    """`slots` are a plane and two more numbers for each half of a warp."""
    planes = [slot[0] for slot in slots]
    merged = [
        sum(1 << n for n, other in enumerate(planes) if other == plane) * (planes.index(plane) == index)
        for index, plane in enumerate(planes)
    ]
    return filled(LAYOUT, partials=partials, slots=np.array(slots, "u2, u1, u1"), merged=merged)
