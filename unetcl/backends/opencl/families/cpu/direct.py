"""Launches of kernels/cpu/direct.cl, whose opening comment explains its grid, phases, sheets and steps."""

from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.cpu import arguments, launch, methods
from unetcl.backends.opencl.families.cpu import taps as geometry
from unetcl.backends.opencl.families.cpu.methods import FEW_CHANNELS, Kind, Method
from unetcl.backends.opencl.families.cpu.scalings import finish_scaling, merged_by_layer
from unetcl.backends.opencl.families.cpu.taps import Sheets
from unetcl.backends.opencl.families.cpu.tile import RegisterTile, wide_tile
from unetcl.backends.opencl.planning.layout import PLANAR
from unetcl.backends.opencl.planning.plan import Constant, Plan, Table
from unetcl.backends.opencl.planning.statistics import Partials
from unetcl.graph import Window, ops
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.shape import Array, Size, ceil_div

_STRIP = 8  # vectors, as in the kernel
_PATCH_BYTES = 128 << 10  # of a patch's sheets: a fraction of the second-level cache


def accepts(block: ConvBlock) -> bool:
    conv = block.conv
    plain = isinstance(conv, ops.Conv) and conv.stride == (1, 1)
    upsampled = any(source.upsampled for source in block.sources)
    one_group = conv.groups == 1 or len(block.sources) == 1
    return one_group and (plain or not upsampled) and not (block.pool or block.head)


class Cut(NamedTuple):
    """How the grid is cut into patches, and the panels into ranges."""

    rows: int
    columns: int
    ranges: int

    def patches(self, grid: Window) -> int:
        return ceil_div(grid.height, self.rows) * ceil_div(grid.width, self.columns)


def patch_limits(method: Method, position_bytes: int, tile: RegisterTile) -> tuple[int, int, int]:
    """A patch's positions and its columns at most, and what its columns should be a multiple of."""
    fitting = _PATCH_BYTES // position_bytes
    if method.kind == Kind.SPARSE:  # a step's weights are read once for a patch, so it may outgrow the cache
        return min(max(16 * fitting, 16), 128), 128, 2
    if method.kind == Kind.DENSE:
        return min(max(fitting, 4 * tile.rows), 1024), 256, tile.rows
    if method.planar:
        return 4096, 512, _STRIP * tile.lanes
    return min(max(fitting, 4 * _STRIP), 2048), 256, _STRIP


def cut_work(
    images: int, grid: Window, limits: tuple[int, int, int], panels: int, workers: int, fixed: bool
) -> Cut:
    """With `fixed` the patches, and so their statistics, depend on neither threads nor batch size."""
    positions, most_columns, unit = limits
    across = ceil_div(grid.width, min(most_columns, positions))
    columns = min(grid.width, ceil_div(grid.width, across * unit) * unit)
    wanted = launch.TASKS_PER_WORKER * workers
    rows = max(1, positions // columns)
    if not fixed:
        rows = max(1, min(rows, images * grid.height * across * panels // wanted))
    rows = ceil_div(grid.height, ceil_div(grid.height, rows))
    return Cut(rows, columns, min(panels, ceil_div(4 * wanted, images * Cut(rows, columns, 1).patches(grid))))


class SheetLayout(NamedTuple):
    """How the sheets lie in a worker's scratch."""

    places: Array  # SheetPlace in the kernel
    offsets: list[Array]  # of each tap's steps
    halo: int
    pitch: int
    floats: int


def lay_out(
    reads: list[tuple[Sheets, Size]], channels: list[int], method: Method, cut: Cut, lanes: int
) -> SheetLayout:
    """`channels` says how many are read of each source."""
    halos: dict[Sheets, int] = {}
    for sheets, (down, _) in reads:
        halos[sheets] = max(halos.get(sheets, 0), down)
    halo, side = max(shift[1] for _, shift in reads), method.sheet_channels
    block_channels = 1 if method.planar else lanes
    pitch = ceil_div(cut.columns + halo, lanes) * lanes if method.planar else (cut.columns + halo) * side
    places, steps, rows, floats = [], {}, set(), 0
    for sheets, below in halos.items():
        size = (cut.rows + below) * pitch
        size += side * (size // side % 2 == 0 and not method.planar)  # spreads them over the cache's sets
        each = np.arange(ceil_div(channels[sheets.source], side) * side)
        at = floats + each // side * size + each % side
        steps[sheets] = at[: channels[sheets.source] : method.step_channels]
        floats += len(each) // side * size
        fetched = (row := (sheets.source, *sheets.origin[:2])) not in rows
        rows.add(row)
        places += [
            (sheets.source, block, *sheets.origin, below, start, fetched)
            for block, start in enumerate(at[::block_channels].tolist())
        ]
    offsets = [steps[sheets] + down * pitch + along * side for sheets, (down, along) in reads]
    return SheetLayout(np.array(places, np.int32), offsets, halo, pitch, floats)


def _scratch_vectors(
    method: Method, cut: Cut, laid: SheetLayout, tile: RegisterTile, stride: int
) -> list[int]:
    """A worker's needs: the sheets, their masks and the room. A last tile may read past its sheet."""
    lanes, side = tile.lanes, method.sheet_channels
    if method.kind == Kind.SPARSE:
        masks = ceil_div(2 * laid.floats // side + side, lanes)
        return [laid.floats // lanes, masks, (cut.rows * (cut.columns + 2) + 3) * max(method.widths) // lanes]
    return [
        laid.floats // lanes + max(tile.rows, _STRIP),
        0,
        2 * ceil_div(cut.columns * stride, lanes) + _STRIP,
    ]


def _is_planar(name: str, plan: Plan) -> bool:
    """Whether a tensor is, or else is the network's input and may as well be."""
    stored = plan.tensors.get(name)
    return stored.layout == PLANAR if stored else plan.shapes[name].channels <= FEW_CHANNELS


def emit(block: ConvBlock, plan: Plan) -> None:
    lanes, tile = plan.layout.lanes, wide_tile(plan.hardware.vector_width, plan.layout.lanes)
    planar = all(_is_planar(source.name, plan) for source in block.sources)
    method = methods.choose_method(block, tile, planar, broad=launch.has_slow_l3(plan.hardware))
    sources = arguments.joined(
        [
            arguments.conv_source(plan, block, source, method.planar, geometry.source_strides(block, index))
            for index, source in enumerate(block.sources)
        ]
    )
    target = arguments.conv_target(plan, block, planar=method.kind == Kind.NARROW)

    phases = geometry.phase_taps(block)
    taps = [tap for each in phases.values() for tap in each]
    reads = geometry.find_sheets(block, taps)
    firsts: Array | int = 0
    channels = [source.shape.channels for source in block.sources]
    if block.conv.groups > 1:
        firsts, span = methods.group_spans(block, method, lanes)
        channels = [1 if method.kind == Kind.DEPTHWISE else span]

    strides, (top, left, bottom, right) = geometry.output_strides(block), target.window
    grid = Window(
        top // strides[1], left // strides[2], ceil_div(bottom, strides[1]), ceil_div(right, strides[2])
    )
    samples, slices = block.shape.batch // target.slices, ceil_div(target.slices, strides[0])
    side = method.sheet_channels
    position_bytes = sum(4 * ceil_div(channels[sheets.source], side) * side for sheets in dict(reads))
    limits, panels = patch_limits(method, position_bytes, tile), len(method.widths)
    cut = cut_work(samples * slices, grid, limits, panels, plan.hardware.compute_units, bool(block.scaling))
    laid = lay_out(reads, channels, method, cut, lanes)
    stops = np.cumsum([0, *map(len, laid.offsets)])[np.cumsum([0, *map(len, phases.values())])]

    scratch, places = launch.scratch(plan, _scratch_vectors(method, cut, laid, tile, strides[2]))

    parts = slices * cut.patches(grid)
    partials = Partials.of(samples, block.shape.channels, parts) if block.scaling else None
    norm = merged_by_layer(block.scaling, partials, plan)
    output = target.arguments(parts, partials, norm)
    counts = method.kind, block.conv.groups > 1, len(laid.places), len(phases), stops[-1], panels
    pitches = laid.halo, laid.pitch, side
    # "same" padding, and so the taps, can depend on the image's size.
    reading = tuple((source.shape.channels, source.upsampled) for source in block.sources)
    key = block.nodes, "cpu direct", method, lanes, block.pads, geometry.depth_of(block).pad, reading
    launch.launch_workers(
        plan,
        "direct",
        block,
        tile.defines,
        samples * parts * cut.ranges,
        (*sources.fields, *output.fields, *grid, slices, *strides, *counts, *cut, *pitches, *places),
        scratch,
        *sources.pointers,
        *output.pointers,
        Table(laid.places),
        Table(np.column_stack([list(phases), stops[:-1], stops[1:]]).astype(np.int32)),
        Table(methods.panel_table(block, method, firsts, lanes)),
        Table(np.concatenate(laid.offsets).astype(np.int32)),
        Constant(key, lambda: methods.pack_weights(block, method, taps, lanes)),
    )
    name = f"{method.kind.name.lower()}{' of planar sources' * method.planar}"
    broad = method.kind == Kind.DENSE and method.widths[0] > tile.panel
    launch.note_paths(plan, "direct", norm=norm, broad=broad, **dict.fromkeys([name, *block.features], True))
    if block.scaling and partials and not norm:
        finish_scaling(block.scaling, partials, plan)
