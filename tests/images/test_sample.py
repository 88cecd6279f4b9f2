import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from unetcl.images.sample import draw_sample

seeds = st.integers(0, 2**32 - 1)


@given(seeds, st.integers(1, 400), st.integers(1, 400))
def test_any_size_gives_the_same_image_each_time_and_some_foreground(seed, height, width):
    image, mask = draw_sample(seed, height, width)
    assert (image.shape, mask.shape) == ((height, width, 3), (height, width))
    assert (image.dtype, mask.dtype, mask.max()) == (np.uint8, np.uint8, 1)
    np.testing.assert_array_equal(draw_sample(seed, height, width)[0], image)


@given(seeds)
def test_the_mask_marks_a_lighter_ellipse_on_a_dark_ground(seed):
    image, mask = draw_sample(seed)
    ground, colour = (np.median(image[mask == value], axis=0) for value in (0, 1))
    assert (ground <= 100).all() and (colour > ground).all()
    assert np.pi * 10**2 / 8 < mask.sum() < np.pi * 57**2
    assert (image != np.where(mask[..., None], colour, ground)).any(-1).mean() <= 0.1
