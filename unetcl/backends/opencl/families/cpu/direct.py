"""Launches of kernels/cpu/direct.cl, whose opening comment explains grid, phases, lines and steps."""

from itertools import product
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.cpu import launch
from unetcl.backends.opencl.families.cpu.tile import RegisterTile, choose_tile
from unetcl.backends.opencl.planning.layout import PLANAR, pad_axis
from unetcl.backends.opencl.planning.plan import Constant, Plan, Table
from unetcl.graph import Window, ops
from unetcl.graph.blocks import ConvBlock, is_dense
from unetcl.graph.shape import Array, ceil_div

FEW_CHANNELS = 3  # an image of no more is read one channel at a time, since vectors would be mostly padding
_MAX_SHIFT = 8  # taps further apart than this get lines of their own
_PATCH_COLUMNS = 96
_PATCH_BYTES = 96 << 10  # of a patch's lines: a fraction of the second-level cache


class Tap(NamedTuple):
    """One pixel of a source that a phase reads at grid position (0, 0)."""

    source: int
    y: int
    x: int
    rows: list[int]  # of the kernel; several where an upsample makes them read the same pixel
    columns: list[int]


class Pointwise(tuple[int, ...]):
    """The Layer of a convolution whose every output pixel reads just the same pixel of one source."""


def accepts(block: ConvBlock) -> bool:
    conv = block.conv
    plain = isinstance(conv, ops.Conv) and conv.stride == (1, 1)
    upsampled = any(source.upsampled for source in block.sources)
    return conv.groups == 1 and (plain or not upsampled) and not (block.pool or block.head)


def output_strides(block: ConvBlock) -> tuple[int, ...]:
    """Output pixels from one grid position to the next, which is also the number of phases on each axis."""
    if isinstance(block.conv, ops.ConvTranspose):
        return block.conv.stride
    return (2, 2) if any(source.upsampled for source in block.sources) else (1, 1)


def source_strides(block: ConvBlock, source: int) -> tuple[int, ...]:
    if isinstance(block.conv, ops.ConvTranspose) or block.sources[source].upsampled:
        return 1, 1
    return block.conv.stride if output_strides(block) == (1, 1) else (2, 2)


def _axis_taps(block: ConvBlock, source: int, axis: int, phase: int) -> dict[int, list[int]]:
    """The source positions that a phase reads on one axis, each with the kernel positions that weigh it."""
    conv, taps = block.conv, dict[int, list[int]]()
    for index in range(block.kernel[axis]):
        reach = index * conv.dilation[axis] - block.pads[axis]
        if isinstance(conv, ops.Conv):
            taps.setdefault((phase + reach) >> block.sources[source].upsampled, []).append(index)
        elif (phase - reach) % conv.stride[axis] == 0:
            taps[(phase - reach) // conv.stride[axis]] = [index]
    return dict(sorted(taps.items()))


def phase_taps(block: ConvBlock) -> dict[tuple[int, ...], list[Tap]]:
    """Each phase's first output pixel, and its taps."""
    return {
        phase: [
            Tap(source, y, x, rows, columns)
            for source in range(len(block.sources))
            for y, rows in _axis_taps(block, source, 0, phase[0]).items()
            for x, columns in _axis_taps(block, source, 1, phase[1]).items()
        ]
        for phase in product(*map(range, output_strides(block)))
    }


def pack_weights(block: ConvBlock, taps: list[Tap], tile: RegisterTile, source_lanes: int) -> Array:
    starts = np.cumsum([source.shape.channels for source in block.sources])[:-1]
    weights = np.split(block.weights(), starts, axis=1)
    matrices = [
        pad_axis(weights[tap.source][:, :, tap.rows][..., tap.columns].sum((2, 3)), 1, source_lanes)
        for tap in taps
    ]
    return tile.split_outputs(np.concatenate(matrices, axis=1)).transpose(0, 3, 1, 2)


def find_lines(block: ConvBlock, taps: list[Tap], source_lanes: int) -> tuple[Array, Array]:
    """The lines, as (source, block, y, x), and for each step its line and its shift along it."""
    lines: list[tuple[int, int, int, int]] = []
    reads: dict[tuple[int, int, int], list[tuple[int, int]]] = {}
    latest: dict[tuple[int, int, int], tuple[int, int]] = {}  # the first line and x that later taps may share
    for source, y, x in sorted({tap[:3] for tap in taps}):
        blocks = range(ceil_div(block.sources[source].shape.channels, source_lanes))
        stride = source_strides(block, source)[1]
        key = source, y, x % stride
        if key not in latest or x - latest[key][1] > _MAX_SHIFT * stride:
            latest[key] = len(lines), x
            lines += [(source, index, y, x) for index in blocks]
        first, start = latest[key]
        reads[source, y, x] = [(first + index, (x - start) // stride) for index in blocks]
    return np.array(lines, np.int32), np.array([read for tap in taps for read in reads[tap[:3]]], np.int32)


class Cut(NamedTuple):
    """How the grid is cut into patches, and the panels into ranges."""

    rows: int
    columns: int
    parts: int

    def tasks(self, batch: int, grid: Window) -> int:
        return batch * ceil_div(grid.height, self.rows) * ceil_div(grid.width, self.columns) * self.parts


def cut_work(
    batch: int, grid: Window, position_bytes: int, panels: int, tile: RegisterTile, workers: int
) -> Cut:
    positions = max(_PATCH_BYTES // position_bytes, 4 * tile.rows)
    across = ceil_div(grid.width, min(_PATCH_COLUMNS, positions))
    columns = min(grid.width, ceil_div(grid.width, across * tile.rows) * tile.rows)
    wanted = launch.TASKS_PER_WORKER * workers
    rows = max(1, min(positions // columns, grid.height, batch * grid.height * across * panels // wanted))
    patches = Cut(rows, columns, 1).tasks(batch, grid)
    return Cut(rows, columns, min(panels, ceil_div(4 * wanted, patches)))


def emit(block: ConvBlock, plan: Plan) -> None:
    layout = PLANAR if block.input_shape.channels <= FEW_CHANNELS else plan.layout
    sources = [plan.input(source.name, layout) for source in block.sources]
    epilogue, out = launch.epilogue(block, plan), plan.output(block.output)
    tile = choose_tile(plan.hardware.vector_width, plan.layout.lanes, out.shape.channels)

    phases, table, stop = phase_taps(block), [], 0
    for phase, taps in phases.items():
        start, stop = stop, stop + sum(layout.blocks(sources[tap.source].shape.channels) for tap in taps)
        table.append((*phase, start, stop))
    taps = [tap for taps in phases.values() for tap in taps]
    lines, steps = find_lines(block, taps, layout.lanes)
    # "same" padding, and so the taps, can depend on the image's size.
    key = (
        block.nodes,
        "cpu direct",
        tile[:2],
        layout.lanes,
        block.pads,
        tuple(s.upsampled for s in block.sources),
    )
    weights = Constant(key, lambda: pack_weights(block, taps, tile, layout.lanes))

    (down, along), (top, left, bottom, right) = output_strides(block), out.window
    grid = Window(top // down, left // along, ceil_div(bottom, down), ceil_div(right, along))
    panels, vector_bytes = tile.panels(out.shape.channels), 4 * layout.lanes
    cut = cut_work(
        out.shape.batch, grid, len(lines) * vector_bytes, panels, tile, plan.hardware.compute_units
    )
    length = (cut.columns + int(steps[:, 1].max())) | 1  # odd, to spread the lines over the cache's sets
    # A register tile that is not full reads on past its line.
    scratch, share = launch.scratch(plan, (cut.rows * len(lines) * length + tile.rows) * vector_bytes)

    described = [(*s.shape, *s.window, *source_strides(block, index)) for index, s in enumerate(sources)]
    layer: tuple[int, ...] = (*described[0], *described[-1], *out.shape, *out.window, *grid, down, along)
    layer += (len(phases), len(steps), len(lines), length, *cut, epilogue.rescale)
    alone = len(sources) == len(phases) == 1 and layout == plan.layout
    launch.launch_workers(
        plan,
        "direct",
        {**tile.defines, "ACTIVATION": epilogue.kind, "SOURCE_LANES": layout.lanes},
        cut.tasks(out.shape.batch, grid),
        Pointwise(layer) if is_dense(block.conv, (1, 1)) and not any(block.pads) and alone else layer,
        sources[0],
        sources[1] if sources[1:] else None,
        Table(lines),
        Table(np.array(table, np.int32)),
        Table(steps[:, 0] * length + steps[:, 1]),
        weights,
        *epilogue.args,
        out,
        scratch,
        share // vector_bytes,
    )
