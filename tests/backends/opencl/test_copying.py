import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unetcl.backends.opencl.runtime.copying import LARGEST_PIECE, PAGE, way_to_stream


@pytest.fixture(params=[1, 4], scope="module")
def threads(request):
    before = cv2.getNumThreads()
    cv2.setNumThreads(request.param)
    yield cv2.getNumThreads()
    cv2.setNumThreads(before)


@settings(max_examples=15)
@given(st.integers(1, 300_000), st.booleans(), st.sampled_from([1, -1, 2]))
def test_the_pieces_copy_every_byte_in_order_and_no_other(threads, size, large, stride):
    size += large * 3 * LARGEST_PIECE
    source = np.random.default_rng(size).integers(0, 256, size * abs(stride), np.uint8)[::stride]
    source.flags.writeable = False
    target = np.full(size + PAGE, 7, np.uint8)
    copies, pieces = zip(*way_to_stream(size), strict=True)
    assert (copies[-1] is not np.copyto) == (large and threads >= 4)
    assert [piece.start for piece in pieces] == [0, *(piece.stop for piece in pieces[:-1])]
    for copy, piece in zip(copies, pieces, strict=True):
        assert piece.start % PAGE == 0
        copy(target[piece], source[piece])
    np.testing.assert_array_equal(target, np.concatenate([source, np.full(PAGE, 7)]))
