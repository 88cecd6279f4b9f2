"""A convolution's records and jobs. See mainloop.cl."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.general import records
from unetcl.backends.opencl.families.nvidia.general.build import CONSUMERS, UNIT, Build
from unetcl.backends.opencl.families.nvidia.general.cost import cost
from unetcl.backends.opencl.families.nvidia.general.lowering import Group, Lowering
from unetcl.backends.opencl.families.nvidia.general.packing import (
    beyond_slope,
    coefficient_units,
    pack_convolution,
)
from unetcl.backends.opencl.families.nvidia.general.records import CARD_UNITS, filled
from unetcl.backends.opencl.families.nvidia.general.taps import NO_PLANE, Halo, Piece
from unetcl.backends.opencl.families.nvidia.general.tiling import (
    Mainloop,
    Segment,
    TileShape,
    grid_of,
    mainloops,
)
from unetcl.backends.opencl.families.nvidia.general.work import (
    Jobs,
    Resource,
    Space,
    one_band_each,
    tensor_fields,
)
from unetcl.backends.opencl.planning.plan import Memory, Tensor
from unetcl.backends.opencl.planning.terms import activation_argument
from unetcl.graph.blocks import Scaling
from unetcl.graph.shape import Array, ceil_div

EARLY_STAGES = 2  # whose weights a job asks for before it waits for its inputs


@lru_cache(256)
def _sharing(halo: Halo, planes: int, threads: int, regions: int) -> tuple[Array, int]:
    """Each thread's first pixel of the halo, and the rows that all of them take at once."""
    passes = ceil_div(halo.rows, min(threads // (planes * halo.columns), 31))
    rows = ceil_div(halo.rows, passes)
    plane, row, column = np.indices((planes, rows, halo.columns)).reshape(3, -1)
    table = np.full(threads, -1, np.int32)
    table[: len(row)] = (
        plane * regions * halo.region + halo.position(row, column) | row << 14 | column << 19 | plane << 26
    )
    return table, rows


def _taps(piece: Piece, halo: Halo, chunks: int, build: Build) -> Array:
    """[chunk][tap][weights, pixels]"""
    row, column, second, block = np.array(piece.taps).T
    pixels = halo.position(row, column)
    to_second = halo.position(row, second) - pixels if piece.thin else halo.region
    steps = [len(piece.blocks) * build.block_units, piece.planes(build) * build.regions * halo.region]
    first = np.stack([32 * block | 8 << 16, pixels | to_second << 16], 1)
    return (first + np.arange(chunks)[:, None, None] * steps).astype(np.uint32)


class _Tables:
    """Those after a record's cards. Segments that are alike share them."""

    def __init__(self, start: int) -> None:
        self.end = start
        self.arrays: list[Array] = []
        self._starts: dict[bytes, int] = {}

    def add(self, values: Array) -> int:
        if (key := values.tobytes()) not in self._starts:
            self._starts[key] = self.end
            self.arrays.append(values)
            self.end += ceil_div(len(key), UNIT)
        return self._starts[key]


class Convolution(NamedTuple):
    lowering: Lowering
    shape: TileShape
    sources: list[Tensor]  # one for each of the lowering's operands
    scalings: Mapping[Scaling, Memory]  # that it reads
    output: Tensor
    pooled: Tensor | None
    hurried: bool = False  # it runs while the host copies

    @property
    def memories(self) -> tuple[list[Memory], list[Memory]]:
        written = [tensor.memory for tensor in (self.output, self.pooled) if tensor]
        return [*(tensor.memory for tensor in self.sources), *self.scalings.values()], written

    def cycles(self, multiprocessors: int) -> float:
        estimate = cost(self.lowering, self.shape, multiprocessors)
        assert estimate
        return estimate.cycles

    def describe(self, space: Space) -> Jobs:
        lowering, shape, block = self.lowering, self.shape, self.lowering.block
        estimate = cost(lowering, shape, space.multiprocessors, self.hurried)
        assert estimate
        weights = space.constant(lowering.key, lowering.units, lambda: pack_convolution(lowering))
        (down, across), (batch, _, height, _) = grid_of(lowering, shape), block.shape
        band_rows = max(1, estimate.run // across)  # of tiles
        in_image, runs = ceil_div(down, band_rows), ceil_div(across, estimate.run)
        slices = block.depth.outputs if block.depth else 1
        prologues, needed = self._prologues(space)

        tables, bands = [], []
        for group in lowering.groups:
            images = np.flatnonzero(np.arange(batch) % slices % lowering.phases_z == group.phase_z)
            counts = len(images), in_image, runs, len(lowering.first_planes) >> shape.wide
            image, band, run, tile = np.indices(counts).reshape(4, -1)
            image, tile = images[image], tile << shape.wide
            in_band = np.minimum(band_rows, down - band * band_rows) * across
            jobs = filled(
                records.JOB,
                len(image),
                image=image,
                sample=image // slices,
                slice=image % slices // lowering.phases_z,
                first=band * band_rows * across + run * in_band // runs,
                count=(run + 1) * in_band // runs - run * in_band // runs,
                plane=lowering.first_planes[tile],
                source_plane=lowering.source_planes[0][tile] if block.conv.groups > 1 else 0,
                weights=weights + group.start + tile * group.size,
            )
            partials = 0
            if shape.splits > 1:
                space.paths.add("split-K")
                each = (shape.splits - 1) * shape.rows * CONSUMERS
                partials = space.address(Memory(len(jobs) * each * UNIT))
                jobs["partials"] = np.arange(len(jobs)) * each
                jobs["partials_counter"] = space.state(len(jobs)) + np.arange(len(jobs))
            for split, loop in enumerate(mainloops(lowering, group, shape)):
                layer = self._layer(space, group, loop, split)
                # Where there is no wait, more than the first stages' weights would hold up their pixels.
                waits = len(jobs) * shape.splits * len(lowering.groups) <= space.multiprocessors
                layer["early"] = min(layer["slots"][0], space.build.producer_warps if waits else EARLY_STAGES)
                record = self._record(space, layer, self._layout(group, partials), prologues, loop)
                tables.append(table := jobs.copy())
                for name, value in record.items():
                    table[name] = value
                table["counter"] = jobs["partials_counter"] * (split + 1 < shape.splits)
                bands.append(image * in_image + band)

        rows = band_rows * shape.height * lowering.phases[0]  # of the output, in a band
        band_of_row = one_band_each(
            (np.arange(batch)[:, None] * in_image + np.arange(height) // rows).ravel()
        )
        writes: dict[Resource, Array] = {self.output.memory: band_of_row}
        if self.pooled:
            writes[self.pooled.memory] = band_of_row[:, ::2]
        samples = np.arange(batch * in_image) // (slices * in_image)
        if block.scaling:
            writes[block.scaling] = (
                np.arange(batch // slices) + np.array([[0], [1]])
            ) * slices * in_image - [[0], [1]]
        reads = [
            *self._reads(in_image, band_rows * shape.height),
            *((each, samples, samples) for each in needed),
        ]
        all_jobs = np.concatenate(tables), np.concatenate(bands)
        return Jobs(*all_jobs, reads, writes, *estimate[:2], samples if block.scaling else None)

    def _reads(self, in_image: int, grid_rows: int) -> list[tuple[Resource, Array, Array]]:
        """Rows below the last real one make sums that are thrown away, but a zero weight may meet them."""
        lowering, depth = self.lowering, self.lowering.block.depth
        image, band = np.divmod(np.arange(lowering.block.shape.batch * in_image), in_image)
        spans: dict[tuple[int, int], tuple[int, int, int]] = {}
        for term in (term for group in lowering.groups for term in group.terms):
            piece = term.piece
            top, bottom = piece.origin[0], piece.origin[0] + (piece.span[0] - 1) * piece.step[0]
            _, above, below = spans.get((term.source, term.front), (0, top, bottom))
            spans[term.source, term.front] = piece.stride[0], min(top, above), max(bottom, below)
        reads: list[tuple[Resource, Array, Array]] = []
        for (source, front), (stride, top, bottom) in spans.items():
            tensor, there = self.sources[source], image
            if depth:
                slices, step = lowering.slices_of(source)
                z = np.clip(image % depth.outputs // lowering.phases_z * step + front, 0, slices - 1)
                there = image // depth.outputs * slices + z
            height = tensor.shape.height
            first, last = band * grid_rows * stride + top, ((band + 1) * grid_rows - 1) * stride + bottom
            first, last = (there * height + y.clip(0, height - 1) for y in (first, last))
            reads.append((tensor.memory, first, last))
        return reads

    def _prologues(self, space: Space) -> tuple[dict[int, Array], list[Resource]]:
        """The cards of the operands that have one, and what those read."""
        cards, needed = {}, []
        for index, operand in enumerate(self.lowering.operands):
            if prologue := operand.prologue:
                memory = self.scalings[prologue.scaling] if prologue.scaling else None
                cards[index], resource = space.prologue(prologue, operand.shape.channels, memory, 0)
                needed += [resource] if resource else []
        return cards, needed

    def _layer(self, space: Space, group: Group, loop: Mainloop, split: int) -> Array:
        lowering, shape, block = self.lowering, self.shape, self.lowering.block
        activation = beyond_slope(block.activation)
        is_relu = block.activation and block.activation.kind == "relu"
        rectifies = is_relu and space.build.half and not (block.after or block.scaling)
        steps = {
            records.RECTIFIES: rectifies,
            records.SLOPES: not activation and (block.activation or block.prelu),
            records.ACTIVATES: activation,
            records.RESCALES: block.after
            or (activation and block.shape.channels % 8),  # which zeroes the padding
            records.POOLS: self.pooled,
            records.SUMS_UP: block.scaling,
        }
        # If the stages divide the slots, each slot keeps its weights from one tile to the next.
        kept = 0 if shape.alternate else loop.slots // loop.stages * loop.stages
        slots = kept if kept >= min(loop.slots, 3) else loop.slots
        return filled(
            records.LAYER,
            kind=records.CONVOLUTION,
            output=space.address(self.output.memory),
            pooled=space.address(self.pooled.memory) if self.pooled else 0,
            segments=len(loop.segments),
            stages=loop.stages,
            slot_size=loop.slot_size,
            slots=slots,
            reloads=slots if slots == kept else 1 << 30,
            phases_y=lowering.phases[0],
            phases_x=lowering.phases[1],
            tile_height=shape.height,
            tile_width=shape.width,
            tiles_across=grid_of(lowering, shape)[1],
            second_weights=group.size * shape.wide,
            activation=activation_argument(activation),
            steps=sum(step for step, taken in steps.items() if taken),
            totals=space.totals(block.scaling),
            splits=shape.splits,
            split=split,
            turns=shape.turns,
            second_x=shape.width - 8,
            second_y=shape.rows * shape.alternate,
            **tensor_fields(self.output),
        )

    def _layout(self, group: Group, partials: int) -> Array:
        step = self.lowering.tile_planes * self.shape.wide
        second = [slot._replace(plane=min(slot.plane + step, NO_PLANE)) for slot in group.slots]
        return records.layout_card([*group.slots, *second], partials)

    def _record(
        self, space: Space, layer: Array, layout: Array, prologues: dict[int, Array], loop: Mainloop
    ) -> dict[str, int]:
        """The workspace has the coefficients, and then the ring."""
        read = {segment.term.source for segment in loop.segments}
        prologues = {source: card for source, card in prologues.items() if source in read}
        tables = _Tables(CARD_UNITS * (2 + len(prologues) + 2 * len(loop.segments)))
        segments = [self._segment(space, segment, tables) for segment in loop.segments]
        end, cards = space.build.workspace(tables.end), {}
        for source, card in prologues.items():
            own = [segment for segment in loop.segments if segment.term.source == source]
            cards[source] = card = card.copy()
            if self.lowering.block.conv.groups == 1 and not self.lowering.is_residual(source):
                planes = own[0].term.piece.planes(space.build)
                card["first"] = planes * min(segment.first_chunk for segment in own)
                stop = planes * max(
                    segment.first_chunk + segment.stages * segment.stage_chunks for segment in own
                )
                card["stop"] = min(stop, card["stop"][0])
            card["coefficients"], end = end, end + coefficient_units(int(card["channels"][0]))
        for card, segment in zip(segments, loop.segments, strict=True):
            card["coefficients"] = (
                cards[segment.term.source]["coefficients"] if segment.term.source in cards else 0
            )
        layer["prologues"], layer["ring"] = len(cards), ceil_div(end, 8) * 8
        assert layer["ring"] + layer["slots"] * layer["slot_size"] <= space.build.local_units
        taken = {
            "alternate stages": self.shape.alternate,
            "producers in turns": self.shape.turns > 1,
            "shortcut": self.lowering.block.shortcut,
            "pool of phases": self.lowering.pools_phases,
            "deepened source": "deepened" in self.lowering.block.features,
            "large record": tables.end > space.build.small_record,
        }
        space.paths.update(path for path, is_taken in taken.items() if is_taken)
        return space.record([layer, layout, *cards.values(), *segments], tables.arrays)

    def _segment(self, space: Space, segment: Segment, tables: _Tables) -> Array:
        lowering, build, wide = self.lowering, space.build, self.shape.wide
        term, halo, piece = segment.term, segment.halo, segment.term.piece
        tensor, planes = self.sources[term.source], segment.stage_planes(build)
        shares, rows = _sharing(halo, planes, build.sharers(self.shape.turns), build.regions)
        y_step, (slices, slice_step) = rows * piece.step[0], lowering.slices_of(term.source)
        chunk_size, halo_size, fields = (
            segment.chunk_size(build),
            segment.halo_size(build),
            tensor_fields(tensor),
        )
        chunks = segment.stage_chunks, segment.chunks - (segment.stages - 1) * segment.stage_chunks
        operands = [
            (
                halo_size + group * wide * chunks[0] * chunk_size,
                group * (self.shape.width - 8),
                *(count * len(piece.taps) * (segment.only in (None, group)) for count in chunks),
            )
            for group in (0, 1)
        ]
        return filled(
            records.SEGMENT,
            tensor=space.address(tensor.memory),
            stride_y=piece.stride[0],
            stride_x=piece.stride[1],
            top=piece.origin[0],
            left=piece.origin[1],
            step_y=piece.step[0],
            step_x=piece.step[1],
            reach=halo.rows * piece.step[0],
            doubled=lowering.operands[term.source].upsampled,
            sharing=(
                ceil_div(halo.rows, rows),
                UNIT * rows * halo.pitch,
                y_step,
                y_step * tensor.shape.width * build.pixel_bytes,
            ),
            shares=tables.add(shares),
            operands=operands,
            stage_bytes=fields["pixels"] * planes * build.pixel_bytes,
            stage_planes=planes,
            stages=segment.stages,
            taps=tables.add(_taps(piece, halo, chunks[0], build)),
            row=piece.stride[0] // piece.step[0] * halo.pitch,
            region=halo.region,
            weights=term.weights + segment.first_chunk * chunk_size,
            halo_size=halo_size,
            stage_size=chunks[0] * chunk_size,
            last_size=chunks[1] * chunk_size,
            front=term.front,
            slices=slices,
            slice_step=slice_step,
            plane=segment.first_chunk * piece.planes(build) + (segment.only or 0) * lowering.tile_planes,
            on_output=lowering.is_residual(term.source),
            chunk_size=chunk_size,
            **fields,
        )
