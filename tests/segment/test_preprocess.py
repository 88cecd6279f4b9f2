import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.images.files import noise
from unetcl.errors import InputError
from unetcl.formats.recipe import Preprocessing
from unetcl.segment.preprocess import depth_warning, describe, fill_missing, fixed_scaling, measure_scaling
from unetcl.segment.statistics import Moments, percentiles

AXES = (0, 1)
FORMULAS = {
    "zf": lambda x: x / 256 - 0.5,
    "unit": lambda x: x / 255,
    "none": lambda x: x,
    "zscore": lambda x: (x - x.mean(AXES)) / x.std(AXES),
    "minmax": lambda x: (x - x.min(AXES)) / np.ptp(x, AXES),
    "percentile": lambda x: (x - np.percentile(x, 1, AXES)) / np.ptp(np.percentile(x, (1, 99.8), AXES), 0),
    "imagenet": lambda x: (x / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225),
}


def scaled(pixels, *args, **options):
    preprocessing = Preprocessing(*args, **options)
    scale, shift = fixed_scaling(preprocessing, pixels.dtype, pixels.shape[2]) or measure_scaling(
        preprocessing, lambda: np.array_split(pixels, 3)
    )
    return fill_missing(pixels, scale, shift)[0] * np.float32(scale) + np.float32(shift)


@pytest.mark.parametrize("method", FORMULAS)
def test_each_method_is_its_formula_at_every_depth(method):
    pixels = noise(20, 30, 3) // np.uint8([1, 2, 3])
    expected = FORMULAS[method](pixels.astype(float))
    forms = [pixels, pixels.astype("f4"), pixels * np.uint16(257), pixels / np.float32(255)]
    for form in forms[:2] if method == "none" else forms:
        np.testing.assert_allclose(scaled(form, method), expected, atol=1e-6)


def test_imagenet_follows_the_channel_order():
    rgb = noise(4, 5, 3)
    np.testing.assert_allclose(
        scaled(rgb[..., ::-1], "imagenet", "bgr")[..., ::-1], FORMULAS["imagenet"](rgb), atol=1e-6
    )


def test_mean_and_std_apply_after_the_method():
    pixels = noise(4, 5, 3)
    result = scaled(pixels, "unit", mean=(0.1, 0.2, 0.3), std=(0.5,))
    np.testing.assert_allclose(result, (pixels / 255 - (0.1, 0.2, 0.3)) / 0.5, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mean": (1, 2, 3)}, "--mean has 3 values.*takes 1"),
        ({"std": (0,)}, "--std holds a 0"),
        ({"mean": (np.nan,)}, "finite"),
        ({"method": "imagenet"}, "for 3 channels"),
    ],
)
def test_settings_that_cannot_work(options, words):
    with pytest.raises(InputError, match=words):
        scaled(noise(4, 5, 1), **options)


@pytest.mark.parametrize("method", ["zscore", "minmax", "percentile"])
@pytest.mark.parametrize("value", [np.uint8(0), np.uint16(60001), np.float32(0.1), np.float32(-3e30)])
def test_a_constant_image_becomes_zero(method, value):
    assert not scaled(np.full((7, 9, 2), value), method).any()


def test_a_few_spots_on_a_flat_ground_keep_their_scale():
    pixels = np.zeros((50, 50, 1), np.uint16)
    pixels[3, 4] = 900
    assert scaled(pixels, "percentile").max() == pytest.approx(1)


def test_missing_values_are_left_out_filled_and_counted():
    pixels = noise(6, 7, 3, dtype=np.float32)
    pixels[0, 0, :2], pixels[2, 3, 0], pixels[..., 2] = np.nan, np.inf, 5
    known = np.where(np.isfinite(pixels), pixels, np.nan)[..., :2].astype(float)
    expected = np.nan_to_num((known - np.nanmean(known, AXES)) / np.nanstd(known, AXES))
    np.testing.assert_allclose(scaled(pixels, "zscore")[..., :2], expected, atol=1e-6)
    assert fill_missing(pixels, (1, 1, 1), (0, 0, 0))[1] == 2
    assert np.isnan(pixels[0, 0, 0])


@pytest.mark.parametrize("method", ["zscore", "minmax", "percentile"])
def test_an_empty_channel_is_filled_and_an_empty_image_refused(method):
    pixels = noise(6, 7, 2, dtype=np.float32)
    pixels[..., 1] = np.nan
    assert not scaled(pixels, method)[..., 1].any()
    with pytest.raises(InputError, match="no finite pixel"):
        scaled(pixels[..., 1:], method)


@given(
    values=st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1, max_size=60),
    cuts=st.integers(1, 5),
    offset=st.sampled_from([0, 1e6]),
)
def test_statistics_equal_numpy_however_the_image_is_cut(values, cuts, offset):
    pixels = (np.float32(values) + np.float32(offset)).reshape(-1, 1, 1)
    pieces, exact = np.array_split(pixels, cuts), pixels.astype(float)
    moments, close = Moments(pieces), {"rtol": 1e-9, "atol": 1e-12 * np.abs(exact).max()}
    np.testing.assert_allclose([moments.mean, moments.deviation], [[exact.mean()], [exact.std()]], **close)
    wanted = (0, 1, 50, 99.8, 100)
    np.testing.assert_allclose(
        percentiles(lambda: pieces, wanted, moments)[:, 0], np.percentile(exact, wanted), **close
    )


def test_twelve_bit_data_is_noticed_only_where_it_matters():
    assert "4095 of 65535" in depth_warning(Preprocessing("unit"), np.uint16, 4095)
    assert depth_warning(Preprocessing("unit"), np.uint16, 40000) is None
    assert depth_warning(Preprocessing("zscore"), np.uint16, 4095) is None
    assert depth_warning(Preprocessing("zf"), np.uint8, 200) is None


def test_sixteen_bits_fed_unscaled_are_noticed():
    assert "--std 257" in depth_warning(Preprocessing("none"), np.uint16, 65535)
    assert depth_warning(Preprocessing("none"), np.uint16, 255) is None
    assert depth_warning(Preprocessing("none", std=(257,)), np.uint16, 65535) is None


def test_floats_outside_the_expected_range_are_noticed(caplog):
    scaled(noise(4, 5, 1, dtype=np.float32), "zf")
    assert not caplog.text
    scaled(noise(4, 5, 1, dtype=np.float32) / 256 - 0.5, "zf")
    assert "--preprocess none" in caplog.text


def test_description():
    assert describe(Preprocessing("zf", "bgr"), 3) == "zf (x/256 − 0.5), BGR"
    assert describe(Preprocessing(mean=(0.5, 1), std=(2,)), 2) == "unit (0 to 1), mean 0.5,1, std 2, 2 bands"
    assert describe(Preprocessing(), 3) == "unit (0 to 1), RGB"
    assert describe(Preprocessing(), 1) == "unit (0 to 1), grey"
