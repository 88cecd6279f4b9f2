"""Tensors in strips, with no GPU: what the copy engine stores must be where the loaders look for it."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.opencl.families.nvidia.test_records import SHAPES, locate, offset_of, signed
from tests.backends.opencl.families.nvidia.test_tables import HOPPER, launch_of
from unetcl.backends.opencl.families.nvidia.only3x3.records import JOB, LAYER
from unetcl.graph.builder import random_unet
from unetcl.validate.block_cases import block_cases

ARENA = 1 << 56


def tables_of(launch):
    return map(signed, np.split(launch.args[0].values, [launch.args[1] * LAYER.itemsize]), (LAYER, JOB))


def name_of(image, y, x):
    return (image * 1000 + y) * 1000 + x


def staged_pixels(layer, job, left):
    """The names of the pixels in the staging buffer, then of the pooled ones; -1 for padding."""
    grid, patches = layer["grid"], SHAPES[job["shape"]][0]
    tile, pooled = np.full(128 * patches, -2), np.full(32 * patches, -2)
    consumer, warp, patch, row, column = np.indices((2, 4, patches, 2, 8)).reshape(5, -1)
    dx, dy = offset_of(patch[:, None], grid["patch"]).T
    down = (
        job["top"] + consumer * grid["consumer_rows"] + warp * grid["warp_rows"] + row * grid["spacing"] + dy
    )
    image, y, real = locate(grid["rows"], grid["batch"], down, x := left + dx + column)
    steps = layer["staging"][0]
    first = layer["staging"]["first"][consumer] + warp * steps["warp"] + offset_of(patch, steps["patch"])
    place = first + (column | column // 2 << 16)
    tile[place + row * steps["row"] & 0xFFFF] = np.where(real, name_of(image, y, x), -1)
    if steps["tensors"] == 1:
        return [tile]
    pooled[place >> 16] = np.where(real, name_of(image, y // 2, x // 2), -1)
    return [tile, pooled]


@given(
    st.sampled_from([20, 32, 48, 64]),
    st.tuples(st.integers(1, 3), st.integers(1, 30), st.integers(1, 20)),
    st.sampled_from([0, 0, 1, 2, 3]),
    st.sampled_from([1, 3]),
)
def test_the_loaders_find_what_the_copy_engine_stored(width, size, pick, units):
    shape, hardware = (size[0], 4 * size[1], 4 * size[2]), HOPPER._replace(compute_units=units)
    launch, _ = launch_of(random_unet(width, 2), "wgmma_3x3", "fp16", shape, pick, hardware)
    layers, jobs = tables_of(launch)
    arena, in_strips = np.full(launch.args[5].nbytes // 16, -2), set()
    for job in jobs:
        layer = layers[job["layer"]]
        grid, outputs = layer["grid"], layer["outputs"]
        assert bool(grid["strip"]) == bool(layer["staging"]["tensors"].all())
        for tile in range(job["tiles"] if grid["strip"] else 0):
            assert job["consumers"] == 2
            left = job["left"] + tile * grid["tile_width"]
            first = left // grid["tile_width"] * grid["strip"] + job["top"] * grid["tile_width"]
            planes = range(
                job["first_output"] // 8, min((job["first_output"] + outputs) // 8, grid["planes"])
            )
            for address, staging, share in zip(
                layer["address"], staged_pixels(layer, job, left), (1, 4), strict=False
            ):
                in_strips.add(address)
                for plane in planes:
                    start = (address - ARENA) // 16 + (plane * grid["pixels"] + first) // share
                    assert (
                        start >= 0
                        and (arena[start : start + len(staging)] == -2).all()
                        and staging.min() > -2
                    )
                    arena[start : start + len(staging)] = staging

    for layer in layers:
        for source, address in zip(layer["source"], layer["address"][2:], strict=False):
            order, rows = source["order"], source["rows"]
            assert bool(order["strip"]) == (address in in_strips)
            if order["strip"]:
                plane, image, y, x = np.ix_(
                    *map(range, (source["planes"], shape[0], rows["height"], rows["width"]))
                )
                pixel = (image * order["period"] + y) * order["pitch"] + x
                pixel += x // order["pitch"] * (order["strip"] - order["pitch"])
                found = arena[(address - ARENA) // 16 + plane * order["pixels"] + pixel]
                assert (found == name_of(image, y, x)).all()


def test_the_self_test_reaches_the_staging_buffer_with_both_shapes_a_pool_and_several_tiles():
    case = next(case for case in block_cases() if "large tiles" in case.name)
    batch, _, height, width = case.shape
    hardware = HOPPER._replace(compute_units=case.units)
    layers, jobs = tables_of(
        launch_of(case.graph()[0], "wgmma_3x3", "fp16", (batch, height, width), 0, hardware)[0]
    )
    tensors = layers["staging"]["tensors"][jobs["layer"], 0]
    assert {(2, 1), (2, 2), (4, 1), (4, 2)} <= set(zip(jobs["shape"], tensors, strict=True))
    assert jobs["tiles"][tensors > 0].max() > 1
