"""The CPU kernels against NumPy, beyond the self-test: other processors, threads and methods."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.opencl.families.cpu.processors import (
    assert_right,
    engine_for,
    kernels_of,
    needs_cpu,
    patchy,
    pixels_of,
)
from unetcl.backends.engine import RunSpec
from unetcl.backends.opencl.families.cpu import scatter, winograd
from unetcl.backends.opencl.planning.plan import Table
from unetcl.errors import InputError
from unetcl.graph import Window, ops
from unetcl.graph.builder import RandomGraph

pytestmark = needs_cpu
POOL = ops.Pool("max", (2, 2), (2, 2))


@pytest.fixture
def scatter_narrow(monkeypatch):
    monkeypatch.setattr(scatter, "LEAST_CHANNELS", 1)


def stored_relu(net, x):
    """A ReLU that a convolution writes, and that its readers therefore do not compute as they load."""
    count = net.channels[x]
    return net.relu(
        net.add(ops.Conv(np.ones((count, 1, 1, 1), "f4"), np.zeros(count, "f4"), groups=count), x)
    )


def every_kernel(width):
    """Each kind of convolution, raw weights, a pool, an upsample, a residual and a head."""
    net = RandomGraph(3)
    skip = net.relu(net.conv(net.relu(net.conv(net.input, width)), width))
    x = net.relu(net.conv(net.add(POOL, skip), 5 * width))
    x = net.relu(net.conv(net.add(ops.Resize("nearest"), stored_relu(net, net.add(POOL, x))), width))
    x = net.relu(net.conv(x, 4 * width))
    x = net.relu(net.conv_transpose(net.conv(x, width, stride=(2, 2)), width))
    x = net.add(ops.Binary("add"), net.conv(net.conv(x, width, (3, 5), groups=width), width), x)
    x = net.add(ops.Concat(), net.add(ops.Resize("nearest"), x), skip)
    net.conv(net.batch_norm(net.relu(net.conv(x, width))), 2, (1, 1))
    return net.graph()


@pytest.mark.parametrize(
    ("vector_width", "width", "tile"),
    [
        pytest.param(4, 30, (4, 4, 6), id="NEON"),
        pytest.param(4, 8, (4, 4, 6), id="NEON narrow"),
        pytest.param(8, 30, (8, 2, 6), id="AVX2"),
        pytest.param(8, 7, (8, 2, 6), id="AVX2 narrow"),
        pytest.param(16, 30, (16, 2, 12), id="AVX-512"),
        pytest.param(16, 14, (16, 2, 12), id="AVX-512 narrow"),
    ],
)
def test_every_register_tile_is_right(scatter_narrow, vector_width, width, tile):
    engine, pixels = engine_for(every_kernel(width), vector_width), pixels_of(2, 20, 52, 3)
    plan = engine.planner.tuned(pixels.shape, pixels.dtype, RunSpec())
    last = dict(plan.launches[-2].program.defines)
    assert (last["LANES"], last["VECTORS"], last["ROWS"]) == tile
    assert ("winograd: narrow" in plan.paths["cpu"]) == (width < 30)
    assert "scatter" in kernels_of(engine, pixels)
    assert_right(engine, pixels)


@pytest.mark.parametrize("width", [51, 52, 53])
def test_an_intel_server_skips_other_zeros_and_gets_the_same_bits(width):
    net = RandomGraph(3)
    x = net.relu(net.conv(net.relu(net.conv(net.input, 64)), 64))
    net.conv(x, 160, (1, 1))
    pixels, results = patchy(1, 40, width, 3), set()
    for name, skips in ("Intel(R) Xeon(R)", False), ("AMD EPYC", True):
        engine = engine_for(net.graph(), 16, name=name)
        paths = engine.planner.tuned(pixels.shape, pixels.dtype, RunSpec()).paths["cpu"]
        assert ("winograd: skipping" in paths) == skips and "direct: sparse" in paths
        results.add(assert_right(engine, pixels).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("first", [8, 16], ids=["8 lanes", "16 lanes"])
def test_an_intel_servers_broad_tile_on_rows_of_any_length(first):
    net = RandomGraph(3)
    net.conv(net.conv(net.conv(net.input, first), 109, (1, 1)), 70, (5, 2))
    engine = engine_for(net.graph(), 16, name="Intel(R) Xeon(R)")
    assert "direct: broad" in engine.planner.tuned((1, 8, 8, 3), np.float32, RunSpec()).paths["cpu"]
    for width in range(2, 16):
        assert_right(engine, pixels_of(2, 7, width, 3))


def test_bits_depend_on_neither_threads_nor_batch(scatter_narrow):
    graph, pixels = every_kernel(30), patchy(3, 28, 76, 3)
    expected = np.concatenate([engine_for(graph, threads=1).run(image[None], RunSpec()) for image in pixels])
    for threads in 1, 2, 3, 64:
        assert engine_for(graph, threads=threads).run(pixels, RunSpec()).tobytes() == expected.tobytes()


def test_chains_of_layers_never_read_ahead_or_from_the_last_run(scatter_narrow):
    alone, chained = (engine_for(every_kernel(30), threads=n) for n in (1, 16))
    images = pixels_of(40, 1, 28, 36, 3)
    assert "chained" in chained.planner.tuned(images[0].shape, np.float32, RunSpec()).paths["cpu"]
    for pixels in images:
        assert chained.run(pixels, RunSpec()).tobytes() == alone.run(pixels, RunSpec()).tobytes()
    assert_right(chained, images[0])


@pytest.mark.parametrize("window", [None, Window(7, 2, 21, 17)])
def test_no_cut_into_patches_changes_a_pixels_partner(scatter_narrow, window):
    """The source's rows have an odd length, so pairs reach from one into the next."""
    net = RandomGraph(70)
    net.conv(net.add(ops.Resize("nearest"), stored_relu(net, net.input)), 16)
    pixels, job = pixels_of(1, 13, 9, 70), RunSpec(window=window)
    results = {
        assert_right(engine_for(net.graph(), threads=n), pixels, job).tobytes() for n in (1, 2, 3, 5, 64)
    }
    assert len(results) == 1


@pytest.mark.parametrize("vector_width", [4, 8, 16])
def test_scatter_takes_any_share_of_zeros_in_either_pixel_of_a_pair(vector_width):
    net = RandomGraph(515)
    net.conv(stored_relu(net, net.input), 30)
    shares = np.float32([0, 0.01, 0.03, 0.3, 0.5, 0.97, 1])
    shares = np.stack(np.meshgrid(shares, shares), -1).reshape(-1, 1, 2, 1)
    pixels = np.abs(pixels_of(49, 1, 2, 515)) * (np.random.default_rng(0).random((49, 1, 2, 515)) < shares)
    engine = engine_for(net.graph(), vector_width)
    assert kernels_of(engine, pixels)[-2] == "scatter"
    assert_right(engine, pixels, tolerance=1e-5)


@pytest.mark.parametrize("threads", [2, 3, 64])
def test_workers_that_share_transformed_inputs_never_use_the_last_images(threads):
    net = RandomGraph(200)
    net.conv(net.input, 160)
    alone, together = (engine_for(net.graph(), threads=n) for n in (1, threads))
    images = pixels_of(40, 1, 14, 14, 200)
    launches = together.planner.tuned(images[0].shape, np.float32, RunSpec()).launches
    assert isinstance(launches[-2].stages[-1][-1], Table)  # the states of the shared blocks
    for pixels in images:
        assert together.run(pixels, RunSpec()).tobytes() == alone.run(pixels, RunSpec()).tobytes()
    assert_right(together, images[0])


@given(st.integers(0, 35), st.integers(0, 43), st.integers(1, 30), st.integers(1, 30))
def test_window_never_reads_what_was_left_unwritten(top, left, height, width):
    window = Window(top, left, min(top + height, 36), min(left + width, 44))
    assert_right(engine_for(every_kernel(16)), pixels_of(1, 36, 44, 3), RunSpec(window=window))


@pytest.mark.parametrize("way", ["dense", "skipping", "raw"])
@pytest.mark.parametrize("size", [4, 6])
@pytest.mark.parametrize("upsampled", [(), (0,), (0, 1)])
def test_every_winograd_method_on_every_kind_of_edge(monkeypatch, size, way, upsampled):
    monkeypatch.setattr(winograd, "_SMALL_BATCH", 0 if way == "skipping" else 1000)
    raw = way == "raw"
    monkeypatch.setattr(winograd, "choose_method", lambda *_: winograd.Method(size, raw, chunk=16, batch=12))
    net = RandomGraph(3)
    sources = [net.conv(net.input, channels) for channels in (40, 14)]
    sources = [
        net.add(ops.Resize("nearest"), net.add(POOL, x)) if i in upsampled else x
        for i, x in enumerate(sources)
    ]
    net.relu(net.conv(net.add(ops.Concat(), *sources), 30))
    engine, step = engine_for(net.graph()), 2 if upsampled else 1
    for height in range(step, 9, step):
        for width in range(26, 32, step):
            assert_right(engine, pixels_of(2, height, width, 3))


@pytest.mark.parametrize("vector_width", [4, 8, 16])
@pytest.mark.parametrize("upsampled", [False, True])
def test_a_lone_value_among_zeros_is_never_skipped(vector_width, upsampled):
    """Wherever it lies in a tile, a group or a chunk; and neither is a NaN."""
    net = RandomGraph(140)
    net.relu(net.conv(net.add(ops.Resize("nearest"), net.input) if upsampled else net.input, 64))
    engine, rng = engine_for(net.graph(), vector_width, threads=1), np.random.default_rng(0)
    assert "winograd: skipping" in engine.planner.tuned((2, 21, 41, 140), np.float32, RunSpec()).paths["cpu"]
    for value in *rng.standard_normal(4), np.nan:
        pixels = np.where(rng.random((2, 21, 41, 140)) < 0.5, np.float32(0), np.float32(-0.0))
        pixels[(*(rng.integers(n, size=60) for n in pixels.shape[:3]), rng.permutation(140)[:60])] = value
        if np.isnan(value):
            with pytest.raises(InputError, match="NaN"):
                engine.run(pixels, RunSpec())
        else:
            assert_right(engine, pixels)


@pytest.mark.parametrize("order", [(0,), (0, 1), (1, 0)])
def test_scatter_adds_to_the_other_source_before_the_epilogue(scatter_narrow, monkeypatch, order):
    monkeypatch.setattr(scatter, "_PATCH_PIXELS", 12)
    monkeypatch.setattr(scatter, "_PATCH_COLUMNS", 4)
    net = RandomGraph(3)
    low = stored_relu(net, net.add(POOL, net.conv(net.input, 109)))
    sources = net.add(ops.Resize("nearest"), low), net.conv(net.input, 14)
    x = net.add(ops.Concat(), *(sources[i] for i in order)) if order[1:] else sources[0]
    x = net.add(ops.Binary("add"), net.relu(net.conv(net.input, 29)), net.batch_norm(net.conv(x, 29)))
    net.batch_norm(net.relu(x))
    engine = engine_for(net.graph())
    for height, width in (2, 2), (6, 14), (18, 26):
        pixels = patchy(2, height, width, 3)
        assert kernels_of(engine, pixels)[-1 - len(order) : -1] == ["winograd", "scatter"][-len(order) :]
        assert_right(engine, pixels)
    for window in Window(3, 5, 4, 6), Window(1, 2, 18, 23), Window(4, 7, 15, 26):
        assert_right(engine, pixels, RunSpec(window=window))


@pytest.mark.parametrize("size", [(1, 1), (7, 7), (2, 23)])
def test_scatter_takes_a_small_image_and_lets_a_nan_through(size):
    net = RandomGraph(515)
    net.conv(stored_relu(net, net.input), 29)
    engine, pixels = engine_for(net.graph()), pixels_of(2, *size, 515)
    assert kernels_of(engine, pixels)[-2] == "scatter"
    assert_right(engine, pixels, tolerance=1e-5)
    pixels = -np.abs(pixels)
    assert_right(engine, pixels, tolerance=1e-5)
    pixels[1, -1, -1, -1] = np.nan
    with pytest.raises(InputError, match="NaN"):
        engine.run(pixels, RunSpec())


@pytest.mark.parametrize("padding", [(0, 0, 0, 0), (2, 0, 1, 5)])
def test_winograd_takes_any_padding(padding):
    net = RandomGraph(20)
    net.add(POOL, net.conv(net.conv(net.input, 30, padding=padding), 30, padding=padding))
    engine, pixels = engine_for(net.graph()), pixels_of(2, 22, 40, 20)
    assert kernels_of(engine, pixels)[1:-1] == ["winograd", "winograd"]
    assert_right(engine, pixels)
    assert_right(engine, pixels, RunSpec(window=Window(3, 2, 8, 15)))


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        (ops.Activation("elu", 1.5, 1.0), lambda x: np.where(x < 0, 1.5 * np.expm1(x), x)),
        (ops.Activation("sigmoid"), lambda x: 1 / (1 + np.exp(-x))),
    ],
)
def test_inline_exponential_keeps_its_relative_precision(op, exact):
    net = RandomGraph(1)
    net.add(op, net.add(ops.Conv(np.ones((1, 1, 1, 1), np.float32), np.zeros(1, np.float32)), net.input))
    x = np.geomspace(1e-20, 80, 4000).astype(np.float32) * np.float32([[-1], [1]])
    found = engine_for(net.graph()).run(x[None, ..., None], RunSpec())[0, ..., 0]
    np.testing.assert_allclose(found, exact(x.astype(np.float64)), rtol=1e-6)


def test_a_large_result_shares_its_memory_with_the_layers_and_still_reports_a_nan(monkeypatch):
    graph, image = every_kernel(16), pixels_of(1, 20, 52, 3)

    def needed():
        return engine_for(graph).bytes_needed(RunSpec().input_shape(image.shape))

    alone = needed()
    monkeypatch.setattr("unetcl.backends.opencl.families.cpu.pixels.LARGE_RESULT", 0)
    assert needed() < alone
    engine = engine_for(graph)
    with pytest.raises(InputError, match="NaN"):
        engine.run(image * np.nan, RunSpec())
    assert_right(engine, image)


def test_denormals_count_as_zero_since_some_processors_are_slow_over_them():
    net = RandomGraph(1)
    net.add(ops.Conv(np.full((1, 1, 1, 1), 1e-40, np.float32), np.zeros(1, np.float32)), net.input)
    assert not engine_for(net.graph()).run(np.full((1, 4, 4, 1), 1e30, np.float32), RunSpec()).any()
