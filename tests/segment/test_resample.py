import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel import Nifti1Image, orientations
from scipy import ndimage

from unetcl.formats.steps import Statistic
from unetcl.graph import Window
from unetcl.segment import resample, volume
from unetcl.segment.crop import around, nonzero_box, outside
from unetcl.segment.measure import measured
from unetcl.segment.volume import Orientation, Volume, orientation_to, whole

sizes, seeds = st.tuples(*[st.integers(1, 9)] * 3), st.integers(0, 99)


@pytest.fixture(autouse=True, scope="module")
def small_parts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(volume, "_PART", 20)
        yield


@given(st.integers(1, 60), st.integers(1, 60), st.sampled_from([1, 3]))
def test_interpolation_is_scipys_zoom(before, after, order):
    values = np.random.default_rng(before).random(before)
    taps = resample.interpolation((np.arange(after) + 0.5) * before / after - 0.5, before, order)
    expected = ndimage.zoom(values, after / before, order=order, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(taps.apply(values, 0), expected, atol=1e-5)


@given(sizes, seeds, st.floats(0.02, 0.9))
def test_the_crop_is_scipys_filled_mask_and_its_box(size, seed, share):
    values = np.random.default_rng(seed).random((*size, 2)) < share / 1.5
    filled = ndimage.binary_fill_holes(values.any(-1))
    np.testing.assert_array_equal(outside(Volume.of(values)), ~filled)
    box = nonzero_box(Volume.of(values))
    assert box.slices == (ndimage.find_objects(filled.astype(int)) or [whole(size).slices])[0]
    covered = np.zeros(size, int)
    for part in box, *around(box, size):
        covered[part.slices] += 1
    assert (covered == 1).all()


@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3), st.sampled_from(["RAS", "PIL"]))
def test_orientation_is_nibabels(order, signs, code):

    affine, values = np.diag([*signs, 1.0])[[*order, 3]], np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    moves = orientations.ornt_transform(orientations.io_orientation(affine), orientations.axcodes2ornt(code))
    expected = np.asarray(Nifti1Image(values, affine).as_reoriented(moves).dataobj).T
    turn = orientation_to(code, affine)
    box = Window(1, 0, 1, *expected.shape)
    np.testing.assert_array_equal(
        turn.gather(Volume.of(values.T[..., None]), box)[..., 0], expected[box.slices]
    )


@given(sizes, seeds, st.booleans(), st.sampled_from(["linear", "inverted_cdf"]))
def test_percentiles_taken_piece_by_piece_are_numpys(size, seed, joint, method):
    values = np.random.default_rng(seed).standard_normal((*size, 3), np.float32)
    statistic = Statistic((1, 3), joint, percentiles=(10, 75), method=method)
    expected = np.percentile(
        values[..., 1:], (10, 75), (0, 1, 2, 3)[: 3 + joint], method=method, keepdims=True
    )
    np.testing.assert_allclose(measured(statistic, Volume.of(values), Orientation()), expected, atol=1e-6)
