"""The CPU kernels' methods, prologues, statistics and depth taps against NumPy, on each vector width."""

from functools import partial

import numpy as np
import pytest

from tests.backends.opencl.families.cpu.processors import (
    assert_right,
    engine_for,
    kernels_of,
    needs_cpu,
    patchy,
    pixels_of,
)
from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.families.cpu import scalings
from unetcl.errors import InputError
from unetcl.graph import Window, ops
from unetcl.graph.builder import RandomGraph

pytestmark = needs_cpu
WIDTHS = pytest.mark.parametrize("vector_width", [4, 8, 16])
SWISH = ops.Activation("swish")


def paths_of(engine, pixels):
    return engine.planner.tuned(pixels.shape, pixels.dtype, RunSpec()).paths["cpu"]


def normed(net, x, activation=None):
    count = net.channels[x]
    x = net.add(ops.GroupNorm(1 + net.normal(count, scale=0.3), net.normal(count), count), x)
    return net.add(activation or ops.PRelu(net.normal(count)), x)


def random_layer(rng, rank):
    """One convolution of any geometry, with any of the neighbours that fuse into it."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def each_axis(*choices):
        return tuple(pick(*choices) for _ in range(rank))

    net, kind = RandomGraph(3, rank=rank), pick("dense", "sparse", "narrow", "planar", "grouped", "depthwise")
    inputs, outputs, groups = {
        "dense": ([pick(5, 16, 27) for _ in range(pick(1, 2, 6))], pick(6, 32, 53), 1),
        "sparse": ([pick(64, 120) for _ in range(pick(1, 2))], pick(64, 96, 155), 1),
        "narrow": ([pick(7, 32), 9], pick(1, 2, 3), 1),
        "planar": ([pick(1, 4), 2], pick(2, 4, 20), 1),
        "grouped": pick(([24], 36, 6), ([66], 70, 2), ([5], 15, 5)),
        "depthwise": ([21], 21, 21),
    }[kind]
    net.conv(net.input, 16)  # unused, but the first convolution's width chooses the layout
    sources = [net.conv(net.input, channels, (1,) * rank) for channels in inputs]
    before = pick(net.relu, lambda x: normed(net, x, ops.Activation("relu")))
    if kind != "sparse":
        before = pick(before, lambda x: normed(net, x), lambda x: normed(net, x, SWISH))
    sources = [before(x) for x in sources]
    x = net.add(ops.Concat(), *sources) if sources[1:] else sources[0]
    options = {"kernel": each_axis(1, 2, 3), "stride": each_axis(1, 1, 2, 3), "groups": groups}
    options["dilation"] = each_axis(1, 1, 1, 2) if rank == 3 else each_axis(1, 1, 2, 10)
    convolve = partial(net.conv, x, outputs, **options)
    if pick(0, 0, 1):
        convolve = partial(net.conv_transpose, x, outputs, crop=each_axis(0, 1) + each_axis(0, -1), **options)
    y = net.add(ops.Binary("add"), normed(net, convolve()), convolve()) if pick(0, 1) else convolve()
    pick(net.relu, lambda y: net.batch_norm(net.add(SWISH, y)), lambda y: normed(net, y))(y)
    return net.graph()


@WIDTHS
@pytest.mark.parametrize("rank", [2, 3])
def test_direct_methods_take_any_geometry(vector_width, rank):
    rng, paths = np.random.default_rng([vector_width, rank]), set()
    for _ in range(24):
        engine = engine_for(random_layer(rng, rank), vector_width)
        pixels = pixels_of(2, *rng.integers(4, 9, rank - 1), rng.integers(4, 80 if rank == 2 else 20), 3)
        assert_right(engine, pixels)
        paths |= paths_of(engine, pixels)
    assert {f"direct: {name}" for name in ("dense", "sparse", "narrow", "depthwise", "scaling")} <= paths


@WIDTHS
def test_sparse_method_skips_neither_a_lone_value_nor_a_nan(vector_width):
    net = RandomGraph(120)
    net.conv(net.relu(net.input), 160, (1, 1))
    engine, pixels = engine_for(net.graph(), vector_width), -np.ones((1, 11, 11, 120), np.float32)
    pixels.reshape(-1, 120)[np.arange(120), np.arange(120)] = 3
    assert "direct: sparse" in paths_of(engine, pixels)
    assert_right(engine, pixels, tolerance=1e-6)
    assert_right(engine, pixels, RunSpec(window=Window(2, 3, 9, 8)), tolerance=1e-6)
    pixels[0, -1, -1, -1] = np.nan
    with pytest.raises(InputError, match="NaN"):
        engine.run(pixels, RunSpec())


def normed_level(rank, width=32):
    """Statistics from each kernel, of a tensor that is cut into several parts and of one that is not."""
    net = RandomGraph(1, rank=rank)
    skip = normed(net, net.conv(normed(net, net.conv(net.input, width)), width))
    low = normed(net, net.conv(normed(net, net.conv(skip, width, stride=(2,) * rank)), width))
    x = normed(net, net.conv(net.add(ops.Concat(), net.conv_transpose(low, width), skip), width))
    normed(net, net.conv(x, 2))
    return net.graph()


@pytest.mark.parametrize("size", [(44, 62), (6, 26, 38)])
def test_statistics_depend_on_neither_threads_nor_batch(size):
    graph, pixels = normed_level(len(size)), pixels_of(2, *size, 1)
    expected = np.concatenate([assert_right(engine_for(graph, threads=1), each[None]) for each in pixels])
    for threads in 2, 3, 64:
        assert engine_for(graph, threads=threads).run(pixels, RunSpec()).tobytes() == expected.tobytes()


@WIDTHS
@pytest.mark.parametrize("few", [0, 1 << 15])
def test_a_norm_is_merged_by_its_layer_or_else_by_a_launch(monkeypatch, vector_width, few):
    monkeypatch.setattr(scalings, "_FEW_PARTIALS", few)
    net = RandomGraph(3)
    x = normed(net, net.conv(net.input, 21))
    x = net.add(ops.GroupNorm(1 + net.normal(21, scale=0.3), net.normal(21), 3), net.conv(x, 21))
    net.conv(x, 5)
    engine, pixels = engine_for(net.graph(), vector_width, threads=16), pixels_of(3, 44, 62, 3)
    assert ("merge_moments" in kernels_of(engine, pixels)) == (not few)
    assert_right(engine, pixels)


@WIDTHS
@pytest.mark.parametrize(("kernel", "size"), [(1, (37, 45)), (3, (37, 45)), (3, (5, 6))])
def test_a_gate_takes_one_launch(vector_width, kernel, size):
    net = RandomGraph(20)
    x = net.conv(net.input, 35, (kernel, kernel))
    hidden = net.relu(net.conv(net.add(ops.GlobalPool("average"), x), 19, (1, 1)))
    gate = net.add(ops.Activation("hard_sigmoid", 1 / 6, 0.5), net.conv(hidden, 35, (1, 1)))
    net.conv(net.add(ops.Binary("multiply"), gate, x), 16)
    engine = engine_for(net.graph(), vector_width)
    pixels = pixels_of(3, *size, 20) + pixels_of(3, 1, 1, 20)
    assert {"gate", "dense", "merge_moments"} & set(kernels_of(engine, pixels)) == {"gate"}
    assert_right(engine, pixels)


def test_statistics_keep_their_precision_on_a_flat_image_with_a_large_mean():
    net = RandomGraph(1)
    x = net.conv(net.input, 32)
    normed(net, net.conv(normed(net, x), 32))
    assert_right(engine_for(net.graph()), 100 + patchy(1, 70, 300, 1))


@WIDTHS
@pytest.mark.parametrize(
    ("inputs", "outputs", "options"),
    [
        (70, 32, {}),  # several chunks of a ring
        (40, 160, {}),  # raw weights
        (20, 32, {"kernel": (5, 3, 3), "padding": (1, 1, 1, 0, 1, 1)}),
        (20, 32, {"stride": (2, 1, 1)}),
        (20, 32, {"dilation": (2, 1, 1)}),
        (20, 64, {"kernel": (1, 3, 3)}),
    ],
)
def test_winograd_takes_depth_taps_whether_or_not_its_batches_roll(vector_width, inputs, outputs, options):
    net = RandomGraph(inputs, rank=3)
    net.relu(net.conv(net.input, outputs, **options))
    engine = engine_for(net.graph(), vector_width, threads=3)
    for size in (5, 7, 9), (5, 31, 43):
        pixels = pixels_of(2, *size, inputs)
        assert "winograd: depth" in paths_of(engine, pixels)
        assert_right(engine, pixels)


@WIDTHS
@pytest.mark.parametrize("transposed", [False, True])
def test_winograd_splits_a_stride_of_two_into_phases(vector_width, transposed):
    rng = np.random.default_rng([vector_width, transposed])
    for trial in range(12):
        rank = 3 if trial % 3 == 2 and not transposed else 2
        net, options = RandomGraph(70, rank=rank), {"kernel": tuple(rng.integers(3, 5, rank).tolist())}
        x = normed(net, net.input) if trial % 2 else net.input
        ends = tuple(rng.integers(0, 2, 2 * rank).tolist())
        if transposed:
            y = net.conv_transpose(net.add(ops.Concat(), x, net.input), 29, crop=ends, **options)
        else:
            y = net.conv(x, 29, stride=(2,) * rank, padding=ends, **options)
        if trial % 4 > 1:  # the same layer again, with the first as its residual
            y = net.add(ops.Binary("add"), net.relu(y), net.add(net.nodes[-2].op, *net.nodes[-2].inputs))
        normed(net, y) if trial % 2 else net.add(SWISH, y)
        engine = engine_for(net.graph(), vector_width)
        size = rng.integers(16, 50, 2) if transposed else rng.integers(35, 80, 2) // (rank - 1)
        pixels = pixels_of(2, *[10] * (rank - 2), *size, 70)
        assert f"winograd: {'transposed' if transposed else 'strided'}" in paths_of(engine, pixels)
        assert_right(engine, pixels)
        if rank == 2:
            assert_right(
                engine, pixels, RunSpec(window=Window(*rng.integers([0, 0, 8, 8], [8, 8, 16, 16]).tolist()))
            )


def test_winograd_joins_six_sources_of_a_volume():
    net = RandomGraph(3, rank=3)
    low = net.relu(net.conv(net.input, 9, stride=(1, 2, 2)))
    sources = [normed(net, net.conv(net.input, channels), SWISH) for channels in (5, 8, 40, 17)]
    grown = net.add(ops.Resize("nearest", (1.0, 2.0, 2.0)), low)
    net.conv(net.add(ops.Concat(), grown, *sources, grown), 32)
    engine, pixels = engine_for(net.graph()), pixels_of(1, 4, 26, 30, 3)
    assert "winograd: upsampled" in paths_of(engine, pixels)
    assert_right(engine, pixels)


def test_a_hot_pixel_does_not_spoil_its_neighbours_behind_a_clip():
    net, relu6 = RandomGraph(16), ops.Activation("clip", 0, 6)
    x = net.add(relu6, net.conv(net.input, 32))
    net.add(relu6, net.conv(net.add(ops.Pool("max", (2, 2), (2, 2)), x), 32))
    engine, pixels = engine_for(net.graph()), pixels_of(1, 30, 30, 16)
    pixels[0, 5::13, 5::13, 0] = 1e4
    assert_right(engine, pixels)
    assert "winograd" in kernels_of(engine, pixels)  # once the outliers are gone


def test_a_hot_pixel_does_not_spoil_its_neighbours_behind_a_clip_further_on():
    net = RandomGraph(16)
    x = net.conv(net.relu(net.conv(net.input, 32)), 32, (1, 1))
    net.conv(net.add(ops.Activation("clip", 0, 6), x), 32)
    engine, pixels = engine_for(net.graph()), pixels_of(1, 30, 30, 16)
    pixels[0, 5::13, 5::13, 0] = 1e4
    assert_right(engine, pixels)
    assert "winograd" in kernels_of(engine, pixels)


def test_a_clip_at_the_end_or_in_a_gate_leaves_the_layers_before_it_to_winograd():
    net, clip = RandomGraph(16), ops.Activation("clip", 0, 1)
    x = net.relu(net.conv(net.input, 32))
    gate = net.add(clip, net.conv(net.add(ops.GlobalPool("average"), x), 32, (1, 1)))
    net.add(clip, net.conv(net.add(ops.Binary("multiply"), x, gate), 8, (1, 1)))
    assert "winograd" in kernels_of(engine_for(net.graph()), pixels_of(1, 30, 30, 16))


def test_swish_is_precise_from_tiny_values_to_huge_ones():
    net = RandomGraph(1)
    net.add(SWISH, net.add(ops.Conv(np.ones((1, 1, 1, 1), "f4"), np.zeros(1, "f4")), net.input))
    x = np.geomspace(1e-20, 1e20, 4001).astype(np.float32) * np.float32([[-1], [1]])
    found = engine_for(net.graph()).run(x[None, ..., None], RunSpec())[0, ..., 0]
    exact = x * np.exp(-np.logaddexp(0, -x.astype(np.float64)))
    np.testing.assert_allclose(found[abs(x) < 1], exact[abs(x) < 1], rtol=4e-7)
    np.testing.assert_allclose(found, exact, rtol=4e-7, atol=1e-7)
