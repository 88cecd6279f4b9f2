import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batch import zoo
from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.errors import ModelError
from unetcl.graph import Window, ops
from unetcl.graph.builder import RandomGraph, random_unet
from unetcl.graph.geometry import Geometry
from unetcl.graph.placement import Place


def test_zf_unet_has_a_stride_of_32_and_a_halo_of_192():
    geometry = Geometry.of(random_unet(width=1))
    assert (geometry.stride, geometry.halo, geometry.is_global) == ((32, 32), (192, 192), False)
    assert geometry.fit(224, 224) == (0, 0, 0, 0)
    assert geometry.fit(101, 75) == (0, 0, 27, 21)
    assert geometry.fit(1, 1) == (0, 0, 31, 31)


def test_ronnebergers_unet_needs_572_pixels_for_388():
    net, skips = RandomGraph(1), []

    def block(x):
        return net.conv(net.conv(x, 1, **zoo.VALID), 1, **zoo.VALID)

    x = net.input
    for _ in range(4):
        skips.append(block(x))
        x = net.add(zoo.POOL, skips[-1])
    for skip, cut in zip(skips[::-1], (4, 16, 40, 88), strict=True):
        x = net.add(ops.Concat(), net.add(ops.Pad((-cut,) * 4), skip), net.conv_transpose(block(x), 1))
    block(x)
    assert Geometry.of(net.graph()).fit(388, 388) == (92, 92, 92, 92)


@pytest.mark.parametrize("make", [zoo.plain, zoo.residual, zoo.valid, zoo.attention])
def test_the_receptive_field_is_as_far_as_a_nan_spreads_back(make):
    graph = make()
    geometry = Geometry.of(graph)
    height, width = (axis.regular(96) for axis in geometry.axes)
    x = np.zeros((height, 1, height, width), np.float32)
    x[np.arange(height), 0, np.arange(height)] = np.nan  # one row in each image
    reached = np.isnan(dict(NumpyEngine(graph).layers(x))[graph.outputs[0]]).any((1, 3))
    rows = [np.flatnonzero(reached[:, row]) for row in range(36, 44)]
    assert geometry.receptive_field[0] == max(found[-1] - found[0] + 1 for found in rows)


@given(st.sampled_from(zoo.LOCAL), st.integers(1, 70), st.integers(1, 70))
def test_every_size_is_padded_to_one_that_runs_and_is_covered(make, height, width):
    geometry = Geometry.of(graph := make())
    output = NumpyEngine(graph).run(zoo.noise(1, height, width, 1), RunSpec(pads=geometry.fit(height, width)))
    assert output.shape[1] * geometry.axes[0].step >= height
    assert output.shape[2] * geometry.axes[1].step >= width


def test_a_size_that_the_model_takes_is_not_padded():
    assert Geometry.of(zoo.padded_to_skip()).fit(37, 50) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    "op",
    [
        ops.GroupNorm(np.ones(1, np.float32), np.zeros(1, np.float32), 1),
        ops.Resize("nearest", size=(8, 8)),
    ],
)
def test_a_layer_that_sees_the_whole_input_makes_the_model_global(op):
    graph = zoo.passing(op)
    geometry = Geometry.of(graph)
    assert (geometry.global_layer, geometry.halo, geometry.receptive_field) == (graph.outputs[0], None, None)


def test_a_classifier_is_refused():
    with pytest.raises(ModelError, match="one value for a whole image"):
        Geometry.of(zoo.passing(ops.GlobalPool("average")))


def test_an_absurd_stride_is_refused_at_once():
    net = RandomGraph(1)
    net.conv(net.input, 1, stride=(65535, 1))
    with pytest.raises(ModelError, match="65535 times"):
        Geometry.of(net.graph())


def anisotropic(rule):
    """A volume's network that shrinks and reaches differently on each axis."""
    net = RandomGraph(1, rank=3)
    skip = net.conv(net.input, 2, (1, 3, 2))
    x = net.conv(net.add(ops.Pool("max", (1, 2, 2), (1, 2, 2)), skip), 2, (3, 1, 3), stride=(2, 1, 2))
    x = net.add(ops.CubicResize(scale=(2, 1, 2), rule=rule), net.add(ops.Pad((1, 0, 0, -1, 0, 0), "edge"), x))
    net.conv(net.add(ops.Concat(), net.add(ops.PixelShuffle((1, 2, 2)), net.conv(x, 4, (2, 1, 1))), skip), 1)
    return net.graph()


def test_a_volumes_axes_each_have_their_own_stride():
    geometry = Geometry.of(anisotropic("half_pixel"))
    assert geometry.stride == geometry.smallest == (2, 2, 4)
    assert geometry.fit(5, 6, 7) == (0, 0, 0, 1, 0, 1)


@pytest.mark.parametrize("rule", ["half_pixel", "align_corners"])
def test_a_block_of_a_volume_with_its_halo_gives_what_the_whole_does(rule):
    geometry = Geometry.of(graph := anisotropic(rule))
    axes = list(zip(geometry.stride, geometry.halo, strict=True))
    size = tuple(2 * halo + 4 * stride for stride, halo in axes)
    volume, engine = zoo.noise(1, *size, 1), NumpyEngine(graph)
    block = Window.of((stride, 2 * halo + 2 * stride) for stride, halo in axes)
    wanted = Window.of((halo + stride, halo + 2 * stride) for stride, halo in axes)
    within = Window.of((halo, halo + stride) for stride, halo in axes)
    found = engine.run(
        volume[(slice(None), *block.slices)], RunSpec(window=within, place=Place(block.starts, size))
    )
    expected = engine.run(volume, RunSpec(window=wanted))  # BLAS may sum the two in different orders
    np.testing.assert_allclose(found, expected, atol=1e-6 * np.abs(expected).max())


def test_a_pyramid_of_adaptive_pools_takes_any_size_and_one_in_the_main_path_only_its_own():
    net = RandomGraph(1)
    pooled = net.add(ops.AdaptivePool("average", (3, 2)), net.input)
    net.add(ops.Concat(), net.input, net.add(ops.Resize("nearest"), pooled, net.input))
    pyramid = Geometry.of(net.graph(), (6, 4))
    assert (pyramid.global_layer, pyramid.fixed_size) == (pooled, None)
    net.add(ops.Concat(), net.input, net.add(ops.Resize("nearest"), pooled))
    assert Geometry.of(net.graph(), (6, 4)).fixed_size == (6, 4)


def test_a_model_of_free_size_that_resizes_to_its_own_and_back_takes_any_size():
    net = RandomGraph(1)
    small = net.add(ops.Resize("linear", size=(8, 8)), net.input)
    net.add(ops.Resize("linear"), net.conv(small, 2), net.input)
    free = Geometry.of(net.graph())
    assert (free.global_layer, free.fixed_size, free.fit(21, 50)) == (small, None, (0, 0, 0, 0))
    assert Geometry.of(net.graph(), (16, 24)).fixed_size == (16, 24)
