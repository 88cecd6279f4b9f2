"""The structs of records.cl, pixels.cl and deliver.cl, and the layout of the kernel's state."""

import numpy as np

MAX_LAYERS = 32
FIRST_COUNTER = 128  # words of the state before it count jobs, segments and parcels taken, and bytes arrived
COUNTER_WORDS = 2  # one for even runs and one for odd


def _words(names: str) -> list[tuple[str, str]]:
    return [(name, "u4") for name in names.split()]


ROWS = np.dtype(_words("height width period per_period"))
ORDER = np.dtype(_words("period pitch strip pixels"))
START = np.dtype(_words("first weights bytes tap_rows"))
STEPS = np.dtype([("patch", "u4", 2), *_words("row channels taps group plane pitch")])
CONV_INPUT = np.dtype(
    [
        ("start", START, 2),
        ("steps", STEPS),
        ("rows", ROWS),
        ("order", ORDER),
        *_words("upsampled planes chunks weights"),
    ]
)
GRID = np.dtype(
    [
        ("rows", ROWS),
        *_words("batch planes pixels strip consumer_rows spacing warp_rows tile_width"),
        ("patch", "u4", (2, 2)),
    ]
)
STAGING_STEPS = np.dtype([*_words("tensors first warp row"), ("patch", "u4", 2)])
LAYER = np.dtype(
    [
        ("address", "u8", 5),
        *_words("lead splits"),
        ("source", CONV_INPUT, 2),
        ("grid", GRID),
        ("staging", STAGING_STEPS, 2),
        ("groups", "u4"),
        ("outputs", "u2"),
        ("columns", "u2"),
        *_words("per_pitch parameters parameter_rows after heads"),
        ("slope", "f4"),
        ("expected", "u4", 3),
        ("only_relu", "u2"),
        ("evict_first", "u2"),
    ]
)
JOB = np.dtype(
    [
        *_words("layer shape consumers tiles steps first_steps split"),
        ("line", "i4"),
        ("left", "u4"),
        ("top", "i4"),
        *_words("first_output first_chunk partials counter"),
        ("waits", "u4", (3, 2)),
    ]
)
PIXELS = np.dtype(
    [
        ("pixels", "i4", 4),
        ("to", "i4", 4),
        *_words("segments segment_width task_rows rows first_counter"),
        ("scaling", "f4", (2, 4)),
    ]
)
DELIVERY = np.dtype(
    [*_words("pixels parcel first_counter expected band lift sigmoid mask"), ("threshold", "f4")]
)
