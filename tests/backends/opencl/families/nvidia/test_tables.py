"""The tensor-core families' weights and jobs, checked with no GPU by reading them as the kernel does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.backends.opencl.families.nvidia.only3x3 import packing
from unetcl.backends.opencl.families.nvidia.only3x3.records import JOB, LAYER, PIXELS
from unetcl.backends.opencl.families.nvidia.only3x3.tiling import Build
from unetcl.backends.opencl.families.nvidia.only3x3.transfers import (
    IMPORT_ROWS,
    MOST_PARCELS,
    describe_import,
)
from unetcl.backends.opencl.planning.family import choose_families
from unetcl.backends.opencl.planning.hardware import Hardware
from unetcl.backends.opencl.planning.plan import Pixels
from unetcl.backends.opencl.planning.planner import Planner
from unetcl.graph import Shape, ops
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.graph.fusion import fuse

HOPPER = Hardware("gpu", compute_units=132, max_allocation=1 << 34, nvidia_capability=(9, 0))


def from_bf16(raw):
    return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def matrices(section, build, outputs, taps):
    """[channel][tap][input] for each product that the kernel makes of a stage."""
    raw = section.reshape(-1, outputs // 8, 1 if build.half else 2, taps, 2, 8, 16)
    column = np.arange(outputs)
    channel = column // 32 * 32 + column % 8 // 2 * 8 + column % 32 // 8 * 2 + column % 2

    def ordered(values):  # [chunk][group][tap][half][row][k]
        return values.transpose(1, 4, 2, 0, 3, 5).reshape(outputs, taps, -1)[np.argsort(channel)]

    if build.half:
        return [ordered(raw[:, :, 0].view(np.float16))]
    small = from_bf16(raw[:, :, 0])
    return [ordered(raw[:, :, 1].view(np.float32)), ordered(small[:, :, :, :1]), ordered(small[:, :, :, 1:])]


@pytest.mark.parametrize(("half", "tolerance"), [(True, 2e-3), (False, 2e-6)])
@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 70))
def test_packed_weights_compute_the_convolution(half, tolerance, low, skip, outputs):
    net, build = RandomGraph(skip), Build(not half, half)
    small = net.conv(net.input, low, stride=(2, 2))
    joined = net.add(ops.Concat(), net.add(ops.Resize("nearest"), small), net.input)
    result = net.batch_norm(net.conv(joined, outputs))
    graph, x = net.graph(), net.normal(1, skip, 4, 6)
    tensors = dict(NumpyEngine(graph).layers(x))
    block = fuse(graph, graph.shapes(Shape(*x.shape)), [lambda block: True])[-1]
    *sections, parameters = packing.pack(block, build)
    assert [len(part) for part in (*sections, parameters)] == packing.section_sizes(block, build)

    bias = parameters.view(np.float32)
    found = np.zeros((len(bias), 4, 6)) + bias[:, None, None]
    for source, section in zip(block.sources, sections, strict=True):
        weights = matrices(section, build, len(bias), 12 if source.upsampled else 9)
        values = tensors[source.name][0].repeat(1 + source.upsampled, 2)
        values = np.pad(values, [(0, weights[0].shape[2] - len(values)), (1, 1), (1, 1)])
        high, rest = packing.split_tf32(values)
        parts = (
            [values.astype(np.float16)]
            if half
            else [high, *(from_bf16(packing.to_bf16(v)) for v in (values, rest))]
        )
        for y in range(4):
            rows = (
                [(y // 2 + y % 2 + n, 2 * (y % 2) + n) for n in (0, 1)]
                if source.upsampled
                else [(y + n, n) for n in range(3)]
            )
            for matrix, part in zip(weights, parts, strict=True):
                for row, taps in rows:
                    for column in range(3):
                        found[:, y] += (
                            matrix[:, 3 * taps + column].astype(float) @ part[:, row, column : column + 6]
                        )
    expected = tensors[result][0]
    assert np.abs(found[:outputs] - expected).max() <= tolerance * np.abs(expected).max()
    assert not found[outputs:].any()


def test_a_weight_beyond_fp16_is_packed_as_nan_which_no_relu_hides():
    net = RandomGraph(16)
    conv = net.conv(net.input, 64)
    graph = net.graph()
    graph[conv].op.weights[:3, 0, 0, 0] = -7e4, 7e4, 6e4
    (block,) = fuse(graph, graph.shapes(Shape(1, 16, 8, 8)), [lambda block: True])[-1:]
    packed = packing.pack(block, Build(True, True))[0].view(np.float16)
    assert (np.isnan(packed).sum(), np.isinf(packed).sum(), np.nanmax(packed)) == (2, 0, 6e4)


def launch_of(graph, name, precision, shape, pick=0, hardware=HOPPER):
    (family,) = choose_families(hardware, precision, [name])
    family.setting = lambda block: (variants := family.variants(block))[pick % len(variants)]
    return Planner(graph, hardware, precision, [family]).tuned((*shape, 3), np.uint8, RunSpec()).launches


def tile_of(layer):
    """Rows and columns, by the halo."""
    source = layer["source"][0]
    rows, columns = int(source["steps"]["plane"] // source["steps"]["pitch"]), int(source["steps"]["pitch"])
    return rows - 2 << int(source["upsampled"]), columns - 2


@given(
    st.sampled_from([("wgmma_3x3", "fp16"), ("wgmma_3x3", "fp32"), ("mma_3x3", "fp16")]),
    st.tuples(st.integers(1, 5), st.integers(1, 40), st.integers(1, 70)),
    st.integers(0, 50),
    st.sampled_from([2, 132]),
)
def test_every_job_waits_for_the_rows_it_reads_and_follows_their_jobs(kind, size, pick, units):
    batch, height, width = size[0], 4 * size[1], 4 * size[2]
    launch, _ = launch_of(
        random_unet(32, 2), *kind, (batch, height, width), pick, HOPPER._replace(compute_units=units)
    )
    tables, count, record = launch.args[0].values, launch.args[1], launch.args[11]
    layers, jobs = tables[: count * LAYER.itemsize].view(LAYER), tables[count * LAYER.itemsize :].view(JOB)

    def rows_of(geometry, top, stop):
        images, ys = np.divmod(np.arange(max(top, 0), stop), int(geometry["period"]))
        return {
            (int(n), int(y)) for n, y in zip(images, ys, strict=True) if n < batch and y < geometry["height"]
        }

    counts, writers, covered = {}, {}, [{} for _ in layers]
    for row in range(record["rows"]):
        counter = int(record["first_counter"]) + row // IMPORT_ROWS * 2
        counts[counter] = counts.get(counter, 0) + int(record["segments"])
        writers[layers[0]["address"][2], divmod(row, height)] = counter
    for job in jobs:
        layer, top = layers[job["layer"]], int(job["top"])
        tall, wide = tile_of(layer)
        for index, source in enumerate(layer["source"]):
            first, number = map(int, job["waits"][index])
            watched = range(first, first + 2 * number, 2)
            assert all(counts.get(counter) == layer["expected"][index] for counter in watched)
            if source["chunks"]:
                shift, rows = int(source["upsampled"]), int(layer["grid"]["rows"]["height"])
                needed = {
                    (image, y + tap >> shift)
                    for image, y in rows_of(layer["grid"]["rows"], top, top + tall)
                    for tap in (-1, 0, 1)
                    if 0 <= y + tap < rows
                }
                assert {writers[layer["address"][2 + index], row] for row in needed} <= set(watched)
        counter = int(job["counter"])
        for tile in range(job["tiles"]):
            place = top, int(job["left"]) + tile * wide, int(job["first_output"])
            assert covered[job["layer"]].get(place, 0) == job["first_chunk"] and job["steps"]
            covered[job["layer"]][place] = job["first_chunk"] + job["steps"]
        if job["split"] == layer["splits"] - 1:
            counts[counter] = counts.get(counter, 0) + int(job["tiles"])
            for image, y in rows_of(layer["grid"]["rows"], top, top + tall):
                writers[layer["address"][0], (image, y)] = writers[layer["address"][1], (image, y // 2)] = (
                    counter
                )

    delivery, last = launch.args[15], layers[-1]
    assert delivery["pixels"] == batch * height * width <= MOST_PARCELS * int(delivery["parcel"])
    for image, y in np.ndindex(batch, height):
        band = (image * int(last["grid"]["rows"]["period"]) + y + int(delivery["lift"])) // int(
            delivery["band"]
        )
        counter = int(delivery["first_counter"]) + 2 * band
        assert (writers[last["address"][0], (image, y)], counts[counter]) == (counter, delivery["expected"])

    for layer, tiles in zip(layers, covered, strict=True):
        rows, (tall, wide) = layer["grid"]["rows"], tile_of(layer)
        first_top = min(top for top, _, _ in tiles)
        assert -tall < first_top <= 0
        tops = range(first_top, (batch - 1) * int(rows["period"]) + int(rows["height"]), tall)
        lefts, firsts = (
            range(0, rows["width"], wide),
            range(0, 8 * layer["grid"]["planes"], layer["outputs"]),
        )
        chunks = layer["source"]["chunks"].sum()
        assert tiles == {(top, left, first): chunks for top in tops for left in lefts for first in firsts}


@given(st.integers(1, 4), st.integers(1, 3000), st.integers(0, 3), st.integers(1, 40))
def test_the_rows_that_are_imported_together_fit_in_local_memory(channels, width, pad, batch):
    record, shape = np.zeros((), PIXELS), Shape(batch, channels, 400, width + pad)
    pixels = Pixels(None, (batch, 400, width, channels), np.uint8, (0, 0, 0, pad), np.ones((2, channels)))
    describe_import(record, pixels, shape)
    segments, size, rows = (int(record[name]) for name in ("segments", "segment_width", "task_rows"))
    assert (segments - 1) * size < shape.width <= segments * size
    assert IMPORT_ROWS % rows == 0
    assert ((2 if pad else 1) * size * channels + 30) * rows <= 4096


def test_a_head_on_paired_upsampled_rows_is_delivered_from_the_band_that_writes_it():
    net = RandomGraph(3)
    wide = net.add(ops.Resize("nearest"), net.relu(net.conv(net.input, 32)))
    net.conv(net.relu(net.conv(wide, 32)), 1, (1, 1))
    launch, _ = launch_of(net.graph(), "wgmma_3x3", "fp16", (1, 256, 256))
    jobs, delivery = launch.args[0].values[2 * LAYER.itemsize :].view(JOB), launch.args[15]
    jobs = jobs[jobs["layer"] == 1]
    assert set(jobs["shape"]) == {2} and jobs["top"].min() == -1
    for row in jobs["top"].clip(0), (jobs["top"] + 31).clip(0, 511):
        band = (row + delivery["lift"]) // delivery["band"]
        np.testing.assert_array_equal(delivery["first_counter"] + 2 * band, jobs["counter"])


def test_the_whole_unet_is_one_launch_and_its_export():
    launches = launch_of(random_unet(8, 5), "wgmma_3x3", "fp16", (1, 224, 224))
    assert [launch.kernel for launch in launches] == ["convolutions", "export_result"]


def test_a_launch_is_cut_to_fit_the_largest_allocation():
    small = HOPPER._replace(max_allocation=16 << 20)
    launches = launch_of(random_unet(32, 2), "wgmma_3x3", "fp16", (1, 224, 224), hardware=small)[:-1]
    assert len(launches) > 1
    assert sum(launch.args[1] for launch in launches) == 10
    assert all(launch.args[5] is None or launch.args[5].nbytes <= 16 << 20 for launch in launches)


@pytest.mark.parametrize(
    ("capability", "precision", "names"),
    [
        ((9, 0), "fp16", ["wgmma_3x3", "wgmma", "mma_3x3", "mma", "portable"]),
        ((9, 0), "fp32", ["wgmma_3x3", "wgmma", "portable"]),
        ((8, 6), "fp16", ["mma_3x3", "mma", "portable"]),
        ((12, 0), "fp32", ["portable"]),
        ((7, 5), "fp16", ["portable"]),
        (None, "fp16", ["portable"]),
    ],
)
def test_families_follow_the_compute_capability(capability, precision, names, monkeypatch):
    monkeypatch.delenv("UNETCL_FAMILIES", raising=False)
    assert [
        family.name for family in choose_families(HOPPER._replace(nvidia_capability=capability), precision)
    ] == names
