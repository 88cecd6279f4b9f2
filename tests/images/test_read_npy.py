import numpy as np
import pytest

from tests.images.files import noise, read
from unetcl.errors import InputError


@pytest.mark.parametrize(
    ("shape", "axes", "channels"),
    [
        ((8, 9), "YX", 1),
        ((8, 9), "YX", 3),
        ((8, 9, 1), "YXC", 3),
        ((1, 8, 9), "CYX", 1),
        ((1, 8, 9), "CYX", 3),
        ((8, 9, 20), "YXC", 20),
        ((20, 8, 9), "CYX", 20),
        ((2, 3, 8, 9), "NCYX", 3),
        ((1, 3, 8, 3), "NCYX", 3),
        ((2, 1, 80, 90), "NCYX", 3),
        ((2, 8, 9, 3), "NYXC", 3),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_axes_follow_from_the_shape(tmp_path, shape, axes, channels, order):
    array = noise(*shape, dtype=np.uint16)
    np.save(tmp_path / "a.npy", array.astype(">u2", order=order))
    missing = "".join(axis for axis in "NYXC" if axis not in axes)
    expected = np.einsum(f"{axes}{missing}->NYXC", array.reshape(shape + (1,) * len(missing)))
    assert np.array_equal(
        read(tmp_path / "a.npy", channels), np.broadcast_to(expected, (*expected.shape[:3], channels))
    )


@pytest.mark.parametrize(
    ("array", "channels", "words"),
    [
        (np.zeros((3, 8, 3)), 3, "3×8×3, which is ambiguous.*N×C×H×W"),
        (np.zeros((10, 64, 64)), 1, "ambiguous"),
        (np.zeros((100, 64, 64)), 3, "ambiguous"),
        (np.zeros((80, 90, 4)), 3, "has 4 channels, but the model takes 3"),
        (np.zeros((8, 9, 3)), 1, "has 3 channels, but the model takes 1"),
        (np.zeros(5), 1, "shape 5,"),
        (np.zeros(()), 1, "a single number"),
        (np.zeros((0, 5)), 1, "no pixels"),
        (np.zeros((4, 5), complex), 1, "complex128"),
        (np.array([[{}]]), 1, "object"),
        (np.full((4, 5), np.nan), 1, "no finite pixel"),
        (np.full((4, 5), 1e300), 1, "no finite pixel"),
    ],
)
def test_arrays_that_cannot_be_used(tmp_path, array, channels, words):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=words):
        read(tmp_path / "a.npy", channels)


@pytest.mark.parametrize("size", [(80, 90), (25, 37)])
def test_bands_are_chosen_from_either_end(tmp_path, size):
    pixels = noise(*size, 20)
    for array in pixels, np.moveaxis(pixels, 2, 0):
        np.save(tmp_path / "a.npy", array)
        assert np.array_equal(read(tmp_path / "a.npy", 3, "bgr", [5, 1, 9])[0], pixels[..., [5, 1, 9]])


def test_booleans_are_black_and_white(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[True, False]]))
    assert read(tmp_path / "a.npy", 1).ravel().tolist() == [255, 0]
