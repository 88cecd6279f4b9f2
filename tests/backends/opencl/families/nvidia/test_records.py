"""The tensor-core kernel's index arithmetic, with no GPU: NumPy follows the records as the kernel does."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl.families.nvidia.only3x3.records import JOB, LAYER
from unetcl.backends.opencl.planning.family import choose_families
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.graph.builder import random_unet

# Patches, outputs and columns: the cases in consumers.cl.
SHAPES = [(1, 32, 32), (2, 32, 32), (4, 32, 64), (1, 64, 64), (2, 64, 64)]


def offset_of(patch, steps):
    return (patch & 1) * steps[0] + (patch >> 1) * steps[1]


def locate(rows, batch, row, x):
    """Image and row in it, and whether the pixel is real."""
    image, y = np.divmod(row, rows["period"])
    return image, y, (row >= 0) & (image < batch) & (y < rows["height"]) & (x >= 0) & (x < rows["width"])


def load_stage(layer, source, job, left, chunk, values, weights):
    """[16 bytes][8 halves]"""
    steps, start, shift = source["steps"], source["start"][0], source["upsampled"]
    row, column = np.divmod(np.arange(steps["plane"]), steps["pitch"])
    x = left + column - 1 >> shift
    image, y, real = locate(source["rows"], len(values), (job["top"] >> shift) + row - 1, x)
    stage = np.full((start["bytes"] // 16, 8), np.nan, np.float32)
    halo, channels = np.zeros((len(real), 16)), values[:, 16 * chunk : 16 * chunk + 16]
    halo[real, : channels.shape[1]] = channels[image[real], :, y[real], x[real]]
    stage[: 2 * len(halo)] = np.concatenate([halo[:, :8], halo[:, 8:]])
    first = (
        source["weights"]
        + (chunk * layer["groups"] + job["first_output"] * layer["columns"] // 8) * steps["group"]
    )
    stage[start["weights"] :] = weights[first : first + len(stage) - start["weights"]]
    return stage


def matrix(stage, start, k_step, row_step, rows):
    at = start + np.arange(rows) // 8 * row_step + np.arange(rows) % 8
    return np.concatenate([stage[at], stage[at + k_step]], 1)


def multiply(stage, source, consumer, count, columns):
    """[pixel of a patch][the columns of each product in turn]"""
    start, steps = source["start"][consumer], source["steps"]
    sums = np.zeros((count, 64, columns))
    for n, row, column in np.ndindex(count, start["tap_rows"], 3):
        first = start["first"] + offset_of(n, steps["patch"]) + row * steps["taps"] + column
        a = matrix(stage, first, steps["channels"], steps["row"], 64)
        sums[n] += a @ matrix(stage, start["weights"] + 16 * (3 * row + column), 8, steps["group"], columns).T
    return np.concatenate(sums, 1)


def emulate(layer, jobs, inputs, weights, out):
    grid, (warp, row, x) = layer["grid"], np.indices((4, 2, 8)).reshape(3, -1)
    for job, tile, consumer in (
        (j, n, t) for j in jobs for n in range(j["tiles"]) for t in range(j["consumers"])
    ):
        patches, outputs, columns = SHAPES[job["shape"]]
        left, sums = job["left"] + tile * grid["tile_width"], 0
        for step in range(job["steps"]):
            index = int(step >= job["first_steps"])
            source, chunk = layer["source"][index], job["first_chunk"] + step
            chunk -= index * layer["source"][0]["chunks"]
            stage = load_stage(layer, source, job, left, chunk, inputs[index], weights)
            sums += multiply(stage, source, consumer, patches * outputs // columns, columns)
        if columns > outputs:  # SUM swaps a patch's two rows with a product's two halves
            sums = sums.reshape(4, 2, 8, 2, 2, 32).swapaxes(1, 4).reshape(64, 128)
        column = np.arange(outputs)
        channel = (
            job["first_output"] + column // 32 * 32 + column % 8 // 2 * 8 + column % 32 // 8 * 2 + column % 2
        )
        for patch in range(patches):
            dx, dy = offset_of(patch, grid["patch"])
            down = consumer * grid["consumer_rows"] + warp * grid["warp_rows"] + row * grid["spacing"] + dy
            image, y, real = locate(grid["rows"], len(out), job["top"] + down, left + dx + x)
            if job["line"] >= 0:
                np.testing.assert_array_equal(job["line"] + down, image * grid["rows"]["height"] + y)
            place = image[real, None], channel, y[real, None], (left + dx + x)[real, None]
            out[place] += sums[real, patch * outputs : (patch + 1) * outputs]


def signed(records, dtype):
    """The records with every field an int64, so that arithmetic does not wrap."""

    def widened(field):
        if field.names:
            return np.dtype([(name, widened(field[name])) for name in field.names])
        return np.dtype((widened(field.base), field.shape)) if field.shape else np.dtype(np.int64)

    return records.view(dtype).astype(widened(dtype))


@settings(max_examples=8)
@given(
    st.sampled_from([(5, 2), (24, 1), (40, 1), (64, 1), (72, 1)]),
    st.tuples(st.integers(1, 3), st.integers(1, 12), st.integers(1, 10)),
    st.integers(0, 50),
    st.sampled_from([1, 132]),
)
def test_the_records_and_weights_compute_every_convolution(network, size, pick, units):
    graph, shape = random_unet(*network), (size[0], 4 * size[1], 4 * size[2], 3)
    hardware = Hardware("gpu", compute_units=units, max_allocation=1 << 34, nvidia_capability=(9, 0))
    (family,) = choose_families(hardware, "fp16", ["wgmma_3x3"])
    family.setting = lambda block: (variants := family.variants(block))[pick % len(variants)]
    planner = Planner(graph, hardware, "fp16", [family])
    plan = planner.tuned(shape, np.uint8, RunSpec())
    tables, count, _, _, constant = plan.launches[0].args[:5]
    layers, jobs = map(signed, np.split(tables.values, [count * LAYER.itemsize]), (LAYER, JOB))
    weights = constant.make().view(np.float16).reshape(-1, 8)

    x = np.random.default_rng(0).standard_normal(shape, np.float32).transpose(0, 3, 1, 2)
    tensors = dict(NumpyEngine(graph).layers(x))
    blocks = [step for step, family in planner.steps(plan.shapes) if family]
    for number, (block, layer) in enumerate(zip(blocks, layers, strict=True)):
        batch, channels, height, width = block.shape
        found = np.zeros((batch, channels + 31 & -32, height, width))
        emulate(
            layer, jobs[jobs["layer"] == number], [tensors[s.name] for s in block.sources], weights, found
        )
        found, expected = (
            np.maximum(found[:, :channels] + block.bias()[:, None, None], 0),
            tensors[block.output],
        )
        assert np.abs(found - expected).max() <= 2e-3 * np.abs(expected).max(), block.name
