"""The records and jobs that turn a tensor's totals into a scaling. See scalings.cl."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.general import records
from unetcl.backends.opencl.families.nvidia.general.build import CONSUMERS, UNIT, Build
from unetcl.backends.opencl.families.nvidia.general.records import WEIGHTS, filled
from unetcl.backends.opencl.families.nvidia.general.work import Jobs, Resource, Space, Work, one_band_each
from unetcl.backends.opencl.planning.plan import SCALING_LANES, Memory
from unetcl.backends.opencl.planning.terms import activation_argument
from unetcl.graph.blocks import Dense, Prologue, Scaling
from unetcl.graph.shape import Array, ceil_div

WIDEST_GATE = 8000  # channels: a job holds them, and at least one row of weights
DENSE_FLOATS = 10_000  # of weights in a job
JOB_CYCLES = 2500


def can_finish(scaling: Scaling) -> bool:
    return all(layer.weights.shape[1] <= WIDEST_GATE for layer in scaling.dense)


def finishing(scaling: Scaling, memory: Memory, build: Build) -> list[Work]:
    """What follows the totals."""
    if scaling.norm:
        return [Norm(scaling, memory)]
    count = len(scaling.dense)
    if count == 2 and _is_small(scaling.dense[0], scaling.dense[1], build):
        return [DenseLayers(scaling, range(2), None, memory)]
    hidden = [Memory(scaling.samples * 2 * _pitch(len(layer.bias)) * 4) for layer in scaling.dense[:-1]]
    ends = zip([None, *hidden], [*hidden, memory], strict=True)
    return [DenseLayers(scaling, range(n, n + 1), *each) for n, each in enumerate(ends)]


def _is_small(first: Dense, second: Dense, build: Build) -> bool:
    """Whether each job of the second layer has room to compute the first for itself, which saves a wait."""
    floats = (_width(second) + 1) * (_width(first) + 1) + DENSE_FLOATS
    return _width(second) <= CONSUMERS and 4 * floats <= UNIT * (build.local_units - build.workspace())


def _width(dense: Dense) -> int:
    return dense.weights.shape[1] // 4 * 4 + 4


def _packed(dense: Dense, count: int) -> Array:
    rows, (outputs, inputs) = np.zeros((count, _width(dense)), np.float32), dense.weights.shape
    rows[:outputs, :inputs], rows[:outputs, -1] = dense.weights, dense.bias
    return rows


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


class DenseLayers(NamedTuple):
    """Layers of a gate. Jobs share out the last, and each computes all of any before it."""

    scaling: Scaling
    numbers: range
    source: Memory | None  # or else the totals
    output: Memory

    @property
    def memories(self) -> tuple[list[Memory], list[Memory]]:
        return [self.source] if self.source else [], [self.output]

    def describe(self, space: Space) -> Jobs:
        scaling, cards, end = self.scaling, [], space.build.workspace()
        for number in self.numbers:
            dense = scaling.dense[number]
            width, count = _width(dense), _pitch(len(dense.bias) + 1)
            weights = space.constant(
                (scaling.name, number), count * width * 4 // UNIT, partial(_packed, dense, count)
            )
            lanes = min(32, 1 << (width // 64).bit_length())
            whole = _width(scaling.dense[number + 1]) if number + 1 in self.numbers else 0
            while lanes * whole > space.build.threads:
                lanes //= 2
            rows = whole or max(1, min(CONSUMERS // lanes, DENSE_FLOATS // width))
            fields = {
                "width": width,
                "lanes": lanes,
                "rows": whole,
                "inputs": end,
                "staged": end + width // 4,
            }
            cards.append(
                filled(
                    records.DENSE_CARD,
                    weights=WEIGHTS << 56 | UNIT * weights,
                    channels=len(dense.bias),
                    activation=activation_argument(dense.activation),
                    **fields,
                )
            )
            end += (rows + 1) * width // 4
        reading = (
            {"kind": records.FROM_SCALING, "scaling": space.address(self.source)}
            if self.source
            else space.statistics(scaling)
        )
        card = filled(records.PROLOGUE, channels=scaling.dense[self.numbers[0]].weights.shape[1], **reading)
        output = space.address(self.output)
        layer = filled(records.LAYER, kind=records.DENSE, output=output, prologues=1, segments=len(cards))
        record = space.record([layer, filled(records.LAYOUT), card, *cards])
        firsts = np.arange(0, pitch := _pitch(len(dense.bias)), rows)
        space.paths.add("gate" if len(cards) > 1 else "gate by layers")
        counts = np.minimum(rows, pitch - firsts)
        return _jobs(self.source or scaling, self.output, scaling.samples, firsts, count=counts, **record)
