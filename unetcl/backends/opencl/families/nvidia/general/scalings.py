"""The records and jobs that turn a tensor's totals into a scaling. See scalings.cl."""

from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.general import records
from unetcl.backends.opencl.families.nvidia.general.build import CONSUMERS, UNIT
from unetcl.backends.opencl.families.nvidia.general.records import filled
from unetcl.backends.opencl.families.nvidia.general.work import Jobs, Resource, Space, Work, one_band_each
from unetcl.backends.opencl.planning.plan import SCALING_LANES, Memory
from unetcl.backends.opencl.planning.terms import activation_argument
from unetcl.graph.blocks import Prologue, Scaling
from unetcl.graph.shape import Array, ceil_div

WIDEST_GATE = 8000  # channels: a job holds them, and at least one row of weights
DENSE_FLOATS = 10_000  # of weights in a job
JOB_CYCLES = 2500


def can_finish(scaling: Scaling) -> bool:
    return all(layer.weights.shape[1] <= WIDEST_GATE for layer in scaling.dense)


def finishing(scaling: Scaling, memory: Memory) -> list[Work]:
    """What follows the totals."""
    if scaling.norm:
        return [Norm(scaling, memory)]
    hidden = [Memory(scaling.samples * 2 * _pitch(len(layer.bias)) * 4) for layer in scaling.dense[:-1]]
    sources: list[Memory | None] = [None, *hidden]
    return [
        DenseLayer(scaling, n, *ends) for n, ends in enumerate(zip(sources, [*hidden, memory], strict=True))
    ]


def _pitch(channels: int) -> int:
    return ceil_div(channels, SCALING_LANES) * SCALING_LANES


def _jobs(source: Resource, output: Memory, samples: int, firsts: Array, **fields: Any) -> Jobs:
    """A band for each sample."""
    bands, every = np.arange(samples).repeat(len(firsts)), np.arange(samples)
    fields = {name: np.resize(value, len(bands)) for name, value in fields.items()}
    jobs = filled(records.JOB, len(bands), sample=bands, first=np.tile(firsts, samples), **fields)
    return Jobs(jobs, bands, [(source, every, every)], {output: one_band_each(every)}, JOB_CYCLES, JOB_CYCLES)


class Norm(NamedTuple):
    scaling: Scaling
    output: Memory

    @property
    def memories(self) -> tuple[list[Memory], list[Memory]]:
        return [], [self.output]

    def describe(self, space: Space) -> Jobs:
        scaling, channels = self.scaling, self.scaling.shape.channels
        card, _ = space.prologue(Prologue((scaling.name,), scaling), channels, None, 0)
        layer = filled(records.LAYER, kind=records.NORM, output=space.address(self.output))
        record = space.record([layer, filled(records.LAYOUT), card])
        return _jobs(
            scaling, self.output, scaling.samples, np.arange(0, _pitch(channels), CONSUMERS), **record
        )


class DenseLayer(NamedTuple):
    scaling: Scaling
    index_in_gate: int
    source: Memory | None  # or else the totals
    output: Memory

    @property
    def memories(self) -> tuple[list[Memory], list[Memory]]:
        return [self.source] if self.source else [], [self.output]

    def describe(self, space: Space) -> Jobs:
        scaling, dense = self.scaling, self.scaling.dense[self.index_in_gate]
        (outputs, inputs), pitch = dense.weights.shape, _pitch(len(dense.bias))
        width = inputs // 4 * 4 + 4

        def pack() -> Array:
            rows = np.zeros((pitch, width), np.float32)
            rows[:outputs, :inputs], rows[:outputs, -1] = dense.weights, dense.bias
            return rows

        weights = space.constant((scaling.name, self.index_in_gate), pitch * width * 4 // UNIT, pack)
        lanes = min(32, 1 << (width // 64).bit_length())
        rows = max(1, min(CONSUMERS // lanes, DENSE_FLOATS // width))
        reading = (
            {"kind": records.FROM_SCALING, "scaling": space.address(self.source)} if self.source else None
        )
        card = filled(records.PROLOGUE, channels=inputs, **(reading or space.statistics(scaling)))
        layer = filled(
            records.LAYER,
            kind=records.DENSE,
            output=space.address(self.output),
            width=width,
            tile_width=lanes,
            ring=space.build.workspace(),
            activation=activation_argument(dense.activation),
            channels=outputs,
        )
        record, firsts = space.record([layer, filled(records.LAYOUT), card]), np.arange(0, pitch, rows)
        fields = {"count": np.minimum(rows, pitch - firsts), "weights": weights + firsts * width * 4 // UNIT}
        space.paths.add("gate")
        return _jobs(self.source or scaling, self.output, scaling.samples, firsts, **fields, **record)
