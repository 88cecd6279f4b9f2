"""The record and jobs that add up a tensor which is already in memory. See sums.cl."""

from typing import NamedTuple

import numpy as np

from unetcl.backends.opencl.families.nvidia.general import records
from unetcl.backends.opencl.families.nvidia.general.records import filled
from unetcl.backends.opencl.families.nvidia.general.work import Jobs, Space, tensor_fields
from unetcl.backends.opencl.planning.plan import Memory, Tensor
from unetcl.graph.blocks import Scaling
from unetcl.graph.shape import ceil_div

JOB_PIXELS = 1024, 8192  # the least and the most, of planes, where rows allow


class Sum(NamedTuple):
    scaling: Scaling
    source: Tensor

    @property
    def memories(self) -> tuple[list[Memory], list[Memory]]:
        return [self.source.memory], []

    def describe(self, space: Space) -> Jobs:
        scaling, fields, (batch, _, height, width) = (
            self.scaling,
            tensor_fields(self.source),
            self.source.shape,
        )
        planes = fields["planes"]
        wanted = int(np.clip(planes * fields["pixels"] // space.multiprocessors, *JOB_PIXELS))
        # One plane to a job, unless that would be too little: then the job's threads share several.
        together = next((n for n in (1, 2, 4, 8) if n * height * width >= wanted or n >= planes), 16)
        rows, sharing = min(height, ceil_div(wanted, together * width)), 16 // together
        layout = records.layout_card([(slot // sharing, slot % sharing, sharing) for slot in range(16)])
        address = space.address(self.source.memory)
        layer = filled(
            records.LAYER, kind=records.SUM, output=address, totals=space.totals(scaling), **fields
        )

        image, top = (np.indices((batch, ceil_div(height, rows))).reshape(2, -1).T * (1, rows)).T
        count, (band, part) = (
            np.minimum(rows, height - top),
            np.indices((len(top), ceil_div(planes, together))).reshape(2, -1),
        )
        sample, each = image // scaling.slices, len(top) // scaling.samples
        places = {"image": image[band], "sample": sample[band], "first": top[band], "count": count[band]}
        jobs = filled(
            records.JOB, len(band), plane=part * together, **places, **space.record([layer, layout])
        )
        first_row, first_band = image * height + top, np.arange(scaling.samples) * each
        space.paths.add("sums of a stored tensor")
        return Jobs(
            jobs,
            band,
            [(self.source.memory, first_row, first_row + count - 1)],
            {scaling: np.stack([first_band, first_band + each - 1])},
            *space.cycles(len(jobs), 6000 + rows * width * together),
            sample,
        )
