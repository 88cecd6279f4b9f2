"""The records and jobs of pointwise ops, pools and resizes. See map.cl."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.general import records
from unetcl.backends.opencl.families.nvidia.general.build import UNIT, Build
from unetcl.backends.opencl.families.nvidia.general.packing import beyond_slope, coefficient_units, slope_of
from unetcl.backends.opencl.families.nvidia.general.records import filled
from unetcl.backends.opencl.families.nvidia.general.work import (
    Jobs,
    Resource,
    Space,
    one_band_each,
    tensor_fields,
)
from unetcl.backends.opencl.planning.plan import Memory, Tensor
from unetcl.backends.opencl.planning.terms import activation_argument
from unetcl.graph import ops
from unetcl.graph.blocks import MapBlock, Prologue, Scaling
from unetcl.graph.shape import Array, ceil_div

BINARY_KINDS = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
COPY, MAX_POOL, AVERAGE_POOL, RESIZE = 0, 7, 8, 9
LEAST_ROOM = 3072  # units, for the boxes
LARGEST_POOL = 256  # pixels in a window, which one thread goes through
DEEPEST_POOL = 4  # slices in a window
JOB_PIXELS = 512, 16384  # the least and the most, of the output's planes
JOB_CYCLES, BYTES_A_CYCLE = 4000, 20  # that a job takes to start; that it then moves
WIDEST_BOX = 128
LONGEST_STRIP = 16  # rows of a resize that one thread goes down


def _prologues(block: MapBlock) -> list[tuple[Prologue | None, int]]:
    """With their channels: each source's, and then the result's slopes."""
    sloped = block.activation and slope_of(block.activation) is not None
    slopes = Prologue((block.name, "slopes"), activation=block.activation) if sloped else None
    return [*((each.prologue, each.shape.channels) for each in block.sources), (slopes, block.shape.channels)]


def _slices(block: MapBlock) -> int:
    """That each source gives to one of the output."""
    return block.depth.taps if block.depth else 1


def _room(block: MapBlock, build: Build) -> int:
    coefficients = sum(coefficient_units(channels) for each, channels in _prologues(block) if each)
    return build.local_units - build.workspace() - coefficients


def can_map(block: MapBlock, build: Build) -> bool:
    op = block.op
    if isinstance(op, ops.Resize) and op.mode not in ("nearest", "linear"):
        return False
    if isinstance(op, ops.Pool) and math.prod(op.kernel) * _slices(block) > LARGEST_POOL:
        return False
    curved = any(each.prologue and beyond_slope(each.prologue.activation) for each in block.sources)
    return not curved and _slices(block) <= DEEPEST_POOL and _room(block, build) >= LEAST_ROOM


def _reach(block: MapBlock, axis: int) -> tuple[Array, Array]:
    """For each position of the output: the first and the last that it reads, which may lie outside."""
    op, at = block.op, np.arange(block.shape.size[axis])
    if isinstance(op, ops.Resize):
        first, last, _ = op.taps(axis, *block.sizes)
        return first, last
    if isinstance(op, ops.Pool):
        first = at * op.stride[axis] - op.pads(block.sources[0].shape)[axis]
        return first, first + op.kernel[axis] - 1
    return at, at


class Box(NamedTuple):
    planes: int
    rows: int
    columns: int

    @property
    def fields(self) -> tuple[int, ...]:
        return *self[1:], *(ceil_div(1 << 31, side) for side in self[1:]), math.prod(self)


class _Cut(NamedTuple):
    """A way to cut a map into jobs."""

    cycles: float  # of them all, in whole waves
    job_cycles: float
    box: Box  # of a job, in the output
    read: Box  # and in the sources


def _cut(block: MapBlock, space: Space, reaches: list[tuple[Array, Array]], pixels: int) -> _Cut | None:
    """Into boxes of at most so many pixels, if those fit local memory."""
    batch, channels, height, width = block.shape
    planes, build = ceil_div(channels, 8), space.build

    def even(size: int, most: int) -> int:
        return ceil_div(size, ceil_div(size, max(1, most)))

    def span(first: Array, last: Array, side: int) -> int:
        starts = np.arange(0, len(first), side)
        return int(np.max(np.maximum.reduceat(last, starts) + 1 - first[starts]))

    columns = even(width, min(WIDEST_BOX, pixels // 4))
    rows = even(height, pixels // columns)
    box = Box(even(planes, pixels // (rows * columns)), rows, columns)
    read = Box(box.planes, span(*reaches[0], rows), span(*reaches[1], columns))
    staged = len(block.sources) * _slices(block) * math.prod(read) * build.pixel_bytes
    if staged // UNIT + rows + columns > _room(block, build):
        return None
    jobs = batch * math.prod(map(ceil_div, (planes, height, width), box))
    job_cycles = JOB_CYCLES + (staged + math.prod(box) * build.pixel_bytes) / BYTES_A_CYCLE
    return _Cut(ceil_div(jobs, space.multiprocessors) * job_cycles, job_cycles, box, read)


def _best_cut(block: MapBlock, space: Space, reaches: list[tuple[Array, Array]]) -> _Cut:
    """A few jobs more than there are multiprocessors would take twice as long."""
    batch, channels, height, width = block.shape
    share = batch * ceil_div(channels, 8) * height * width // space.multiprocessors
    pixels = int(np.clip(share, *JOB_PIXELS))
    while not _cut(block, space, reaches, pixels):
        pixels //= 2
    cuts = (_cut(block, space, reaches, int(pixels * more)) for more in (0.65, 1, 1.05, 1.1, 1.2, 1.35, 1.5))
    return min(filter(None, cuts))


class Map(NamedTuple):
    block: MapBlock
    sources: list[Tensor]
    scalings: Mapping[Scaling, Memory]  # that it reads
    output: Tensor

    @property
    def memories(self) -> tuple[list[Memory], list[Memory]]:
        return [*(tensor.memory for tensor in self.sources), *self.scalings.values()], [self.output.memory]

    def describe(self, space: Space) -> Jobs:
        block, (batch, channels, height, width) = self.block, self.block.shape
        reaches = [_reach(block, axis) for axis in (0, 1)]
        _, job_cycles, box, read = _best_cut(block, space, reaches)
        image, top = (np.indices((batch, ceil_div(height, box.rows))).reshape(2, -1).T * (1, box.rows)).T
        source_top, sample = reaches[0][0][top], image // block.slices
        depth = block.depth
        source_image = sample * depth.inputs + image % depth.outputs * depth.stride if depth else image

        reads: list[tuple[Resource, Array, Array]] = []
        prologues, tables, end = [], [], space.build.workspace()
        for prologue, count in _prologues(block):
            tables.append(end if prologue else 0)
            if prologue:
                memory = self.scalings[prologue.scaling] if prologue.scaling else None
                card, resource = space.prologue(prologue, count, memory, end)
                prologues.append(card)
                reads += [(resource, sample, sample)] if resource else []
                end += coefficient_units(count)
        sources = []
        operands = zip(block.sources, self.sources, tables, strict=False)
        for (source, tensor, table), front in itertools.product(operands, range(_slices(block))):
            how = {
                "coefficients": table,
                "doubled": source.upsampled,
                "front": front,
                "one_channel": tensor.shape.channels < channels,
            }
            sources.append(
                filled(
                    records.MAP_SOURCE,
                    tensor=space.address(tensor.memory),
                    at=end,
                    **how,
                    **tensor_fields(tensor),
                )
            )
            end += math.prod(read) * space.build.pixel_bytes // UNIT
            rows = [
                np.clip(y >> source.upsampled, 0, tensor.shape.height - 1)
                for y in (source_top, source_top + read.rows - 1)
            ]
            above = (source_image + front) * tensor.shape.height
            reads.append((tensor.memory, above + rows[0], above + rows[1]))
        layer = filled(
            records.LAYER,
            kind=records.MAP,
            output=space.address(self.output.memory),
            segments=len(sources),
            prologues=len(prologues),
            activation=activation_argument(beyond_slope(block.activation)),
            steps=bool(block.activation or channels % 8),
            channels=channels,
            **tensor_fields(self.output),
        )
        op = filled(
            records.MAP_OP,
            sources=read.fields,
            slopes=tables[-1],
            tables=end,
            **{"output": box.fields} | self._op(space, box),
        )
        record = space.record([layer, op, *prologues, *sources])

        counts = len(top), ceil_div(width, box.columns), ceil_div(channels, 8 * box.planes)
        band, left, plane = (np.indices(counts).reshape(3, -1).T * (1, box.columns, box.planes)).T
        places = {
            "image": image[band],
            "sample": sample[band],
            "first": top[band],
            "count": left,
            "plane": plane,
        }
        jobs = filled(
            records.JOB,
            len(band),
            slice=source_top[band],
            weights=source_image[band],
            source_plane=reaches[1][0][left],
            **places,
            **record,
        )
        band_of_row = np.repeat(np.arange(len(top)), np.minimum(box.rows, height - top))
        space.paths.add(f"map: {type(block.op).__name__}" + " of slices" * (_slices(block) > 1))
        return Jobs(
            jobs,
            band,
            reads,
            {self.output.memory: one_band_each(band_of_row)},
            *space.cycles(len(jobs), job_cycles),
        )

    def _op(self, space: Space, box: Box) -> dict[str, Any]:
        op, shape = self.block.op, self.sources[0].shape
        if isinstance(op, ops.Resize):
            strip = int(np.clip(math.prod(box) // space.build.threads, 1, min(box.rows, LONGEST_STRIP)))
            strips = box._replace(rows=ceil_div(box.rows, strip))
            fields = {"op": RESIZE, "output": strips.fields, "strip": strip, "height": box.rows}
            for axis, name in enumerate(("rows", "columns")):
                first, second, weight = op.taps(axis, *self.block.sizes)
                table = np.rec.fromarrays([first, second, weight, 0 * first], records.BETWEEN)
                fields[name] = space.table_address(
                    np.pad(table.view(np.int32).reshape(-1, 4), [(0, box[1 + axis]), (0, 0)], "edge")
                )
            return fields
        if isinstance(op, ops.Pool):
            above, left, below, right = op.pads(shape) if op.count_padding else (0, 0, 0, 0)
            return {
                "op": MAX_POOL if op.kind == "max" else AVERAGE_POOL,
                "counted": (-above, -left, shape.height + below, shape.width + right),
                "window": (*op.kernel, *op.stride),
            }
        return {"op": 1 + BINARY_KINDS.index(op.kind) if isinstance(op, ops.Binary) else COPY}
