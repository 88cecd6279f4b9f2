import numpy as np
import pytest

from unetcl.backends.engine import RunSpec
from unetcl.backends.numpy import NumpyEngine
from unetcl.formats import demo
from unetcl.formats.recipe import Preprocessing
from unetcl.graph.cost import parameters
from unetcl.images.sample import draw_sample


@pytest.fixture(scope="module")
def source():
    return demo.open_demo()


def test_the_demo_is_the_full_network_in_under_a_megabyte(source):
    assert demo.TRAINED.stat().st_size < 1_000_000
    assert (sum(map(parameters, source.graph)), len(source.graph.layers)) == (31_466_753, 85)
    assert source.recipe.preprocessing == Preprocessing("zf", "bgr")
    assert "not the published" in source.notes[0]


def test_the_large_kernels_are_whole_glorot_draws_from_their_seeds(source):
    limit = np.sqrt(6 / (9 * (64 + 128)))
    expected = np.random.RandomState(5).uniform(-limit, limit, (3, 3, 64, 128)).astype(np.float32)
    np.testing.assert_array_equal(source.graph["conv2d_5"].op.weights, expected.transpose(3, 2, 0, 1))


def test_the_demo_finds_ellipses_that_it_was_not_trained_on(source):
    images, masks = (np.stack(arrays) for arrays in zip(*map(draw_sample, range(2)), strict=True))
    found = NumpyEngine(source.graph).run(images, RunSpec((1 / 256,), (-0.5,), threshold=0.5))
    assert 2 * (found & masks).sum() / (found.sum() + masks.sum()) > 0.99
