"""Windows and paddings that no trained network has. They would overflow indices, or fill memory."""

from unetcl.graph import ops

MOST_PIXELS = 1 << 16
MOST_PADDING = 1 << 10  # round a window's input, which NumPy pads in memory


def excess(op: ops.Op) -> str | None:
    """What is too large in this op, if anything."""
    sizes: list[tuple[str, tuple[int, ...], int]] = []
    if isinstance(op, ops.Sliding | ops.ConvTranspose):
        sizes += ("window", op.span, MOST_PIXELS), ("stride", op.stride, MOST_PIXELS)
    if isinstance(op, ops.Sliding):
        padding = tuple(span // 2 for span in op.span) if isinstance(op.padding, str) else op.padding
        sizes.append(("padding", padding, MOST_PADDING))
    elif isinstance(op, ops.ConvTranspose):
        sizes.append(("crop", op.crop, MOST_PADDING))
    elif isinstance(op, ops.Pad):
        sizes.append(("padding", op.pads, MOST_PIXELS))
    elif isinstance(op, ops.AdaptivePool):
        sizes.append(("size", tuple(filter(None, op.size)), MOST_PIXELS))
    elif isinstance(op, ops.PixelShuffle | ops.PixelUnshuffle):
        if min(op.factors, default=0) < 1:
            return "a factor below 1"
        sizes.append(("factor", op.factors, MOST_PADDING))
    for name, values, most in sizes:
        if (largest := max(map(abs, values), default=0)) > most:
            return f"a {name} of {largest:,} pixels, but {most:,} is the most that unetcl runs"
    return None
