"""NIfTI, and TIFF and .npy as volumes."""

import gzip
import zlib
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from tests.images.files import noise, read
from unetcl.errors import InputError
from unetcl.images import canvas
from unetcl.images.detect import is_image_name, stem_of
from unetcl.images.read import open_image
from unetcl.images.write import mask_suffix, mask_writer, probability_writer, write_mask

AFFINE = np.array([[0, 0, -2.5, 90], [-0.5, 0, 0, 10], [0, 0.75, 0, -30], [0, 0, 0, 1]])


def nifti(path, voxels, affine=AFFINE, kind=nibabel.Nifti1Image, order="<", **fields):
    image = kind(voxels, affine, kind.header_class(endianness=order), dtype=voxels.dtype)
    for name, value in fields.items():
        image.header[name] = value
    image.to_filename(path)
    return path


def volumes(path, channels=1, **options):
    with open_image(path, channels, volume=True, **options) as image:
        return np.stack([image.read_volume(index) for index in range(image.frames // image.depth)])


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize(("dtype", "order"), [("u1", "<"), ("i2", "<"), ("i2", ">"), ("f8", ">")])
def test_a_nifti_is_the_transpose_of_nibabels_and_its_mask_lies_on_it(tmp_path, name, kind, dtype, order):
    path = nifti(tmp_path / name, voxels := noise(5, 6, 7, dtype=dtype), kind=kind, order=order)
    with open_image(path, 1, volume=True) as image:
        assert image.dtype == ("f4" if dtype == "f8" else dtype)
        assert np.array_equal(image.read_volume()[..., 0], voxels.T)
        box = slice(2, 5), slice(1, 6), slice(3, 4)
        assert np.array_equal(image.read_volume(0, box)[..., 0], voxels.T[box])
        assert image.spacing == (2.5, 0.75, 0.5)
        assert np.array_equal(image.metadata.affine, AFFINE)
        write_mask(
            out := tmp_path / f"m{mask_suffix(image)}", (voxels.T > 99).astype("u1"), 1, image.metadata
        )
    mask = nibabel.load(out)
    assert out.name == "m.nii.gz" and mask.get_data_dtype() == np.uint8
    assert np.array_equal(mask.dataobj, voxels > 99)
    assert np.array_equal(mask.affine, AFFINE) and mask.header.get_zooms() == (0.5, 0.75, 2.5)


def test_slope_and_intercept_apply_to_the_image_and_not_to_its_mask(tmp_path):
    image = nibabel.Nifti1Image(noise(5, 6, 7) * 2.5 - 1024, AFFINE, dtype=np.int16)
    image.to_filename(path := tmp_path / "a.nii.gz")
    np.testing.assert_allclose(volumes(path)[0, ..., 0].T, nibabel.load(path).get_fdata(), rtol=1e-6)
    with open_image(path, 1) as opened:
        write_mask(tmp_path / "m.nii.gz", labels := noise(7, 6, 5, dtype="u2") % 300, 300, opened.metadata)
    assert np.array_equal(nibabel.load(tmp_path / "m.nii.gz").get_fdata(), labels.T)


@pytest.mark.parametrize(("channels", "shape"), [(4, (1, 7, 6, 5, 4)), (1, (4, 7, 6, 5, 1))])
def test_the_fourth_axis_is_channels_or_time_as_the_model_needs(tmp_path, channels, shape):
    path = nifti(tmp_path / "a.nii", voxels := noise(5, 6, 7, 4))
    found = volumes(path, channels)
    assert found.shape == shape
    assert np.array_equal(found.squeeze(), voxels.T if channels == 1 else np.moveaxis(voxels.T, 0, 3))


@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 1), (5, 6, 7, 2)])
def test_a_mask_has_the_shape_of_its_nifti(tmp_path, shape):
    with open_image(nifti(tmp_path / "a.nii", voxels := noise(*shape)), 1) as image:
        frames = np.stack([image.read(frame)[..., 0] for frame in range(image.frames)])
        write_mask(tmp_path / "m.nii.gz", frames, 256, image.metadata)
    assert np.array_equal(nibabel.load(tmp_path / "m.nii.gz").dataobj, voxels)


def test_a_colour_nifti(tmp_path):
    rgb = noise(5, 6, 7, 3)
    path = nifti(tmp_path / "a.nii", rgb.view([("R", "u1"), ("G", "u1"), ("B", "u1")])[..., 0])
    assert np.array_equal(read(path), rgb.transpose(2, 1, 0, 3))


def test_several_files_are_one_cases_channels(tmp_path):
    parts = noise(5, 6, 7), noise(5, 6, 7, dtype="i2", seed=1)
    paths = [nifti(tmp_path / f"case_000{n}.nii.gz", part) for n, part in enumerate(parts)]
    assert np.array_equal(volumes(paths, 2)[0], np.stack([part.T for part in parts], -1))
    nifti(paths[1], parts[1], np.eye(4))
    with pytest.raises(InputError, match="different affines"):
        volumes(paths, 2)
    nifti(paths[1], parts[1][:4])
    with pytest.raises(InputError, match=r"is 7×6×4, but .* is 7×6×5"):
        volumes(paths, 2)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_damaged_nifti_gets_a_clear_error(tmp_path, name, capfd):
    path = nifti(tmp_path / name, noise(9, 10, 11))
    data, random = path.read_bytes(), np.random.default_rng(0)
    for length in range(1, len(data), 37):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="damaged or cut short"):
            volumes(path)
    plain = np.frombuffer(gzip.decompress(data) if name.endswith("gz") else data, np.uint8)
    for _ in range(200):
        changed = plain.copy()
        changed[random.integers(0, 130, 2)] = random.integers(0, 256, 2)
        path.write_bytes(gzip.compress(changed.tobytes()) if name.endswith("gz") else changed)
        try:
            volumes(path)
        except InputError as error:
            assert name in str(error) and "report" not in str(error)
    assert capfd.readouterr().err == ""


def test_a_wrong_checksum_is_noticed(tmp_path):
    data = bytearray(nifti(path := tmp_path / "a.nii.gz", noise(9, 10, 11)).read_bytes())
    data[-6] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        volumes(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (bytes(128) + b"DICM", "DICOM.*dcm2niix"),
        (b"II*\0".ljust(128, b"\0") + b"DICM", "DICOM"),
        (b"NRRD0004\n", "NRRD.*NIfTI"),
    ],
)
def test_other_medical_formats_are_told_how_to_convert(tmp_path, content, words):
    (tmp_path / "a").write_bytes(content + bytes(200))
    with pytest.raises(InputError, match=words):
        read(tmp_path / "a")


@pytest.mark.parametrize(
    ("axes", "channels", "layout"),
    [("ZYX", 1, None), ("CZYX", 2, None), ("ZYXC", 2, None), ("NCZYX", 2, None), ("ZCYXN", 2, "zcyxb")],
)
def test_an_array_is_never_reordered(tmp_path, axes, channels, layout):
    whole = noise(2 if "N" in axes else 1, 5, 6, 7, channels)
    np.save(tmp_path / "a.npy", np.einsum(f"NZYXC->{axes}", whole))
    assert np.array_equal(volumes(tmp_path / "a.npy", channels, layout=layout), whole)


@pytest.mark.filterwarnings("ignore:.*stored as RGB")
@pytest.mark.parametrize(
    ("axes", "depth", "options"),
    [
        ("ZYX", 5, {}),
        ("ZYX", 3, {"photometric": "rgb", "planarconfig": "separate"}),
        ("CZYX", 5, {}),
        ("CZYX", 3, {"photometric": "rgb", "planarconfig": "separate"}),
        ("ZYXC", 5, {}),
        ("TZCYX", 5, {"imagej": True, "metadata": {"axes": "TZCYX"}}),
        ("ZTYX", 5, {"ome": True, "metadata": {"axes": "ZTYX"}}),
    ],
)
def test_tiff_stacks_are_volumes(tmp_path, axes, depth, options):
    whole = noise(2 if "T" in axes else 1, depth, 9, 7, 2 if "C" in axes else 1)
    tifffile.imwrite(tmp_path / "a.tif", np.einsum(f"TZYXC->{axes}", whole), **options)
    assert np.array_equal(volumes(tmp_path / "a.tif", whole.shape[4]), whole)


@given(step=st.tuples(*[st.integers(3, 20)] * 3), seed=st.integers(0, 9))
def test_boxes_in_any_order_make_the_volume(tmp_path_factory, step, seed):
    folder, mask = tmp_path_factory.mktemp("boxes"), noise(11, 14, 9) % 5
    values = np.stack([mask, mask / 2], -1).astype("f4")
    corners = [np.multiply(cell, step) for cell in np.ndindex(*-(-np.array(mask.shape) // step))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(canvas, "_MOST_PARTS", 3)
        with (
            mask_writer(folder / "m.tif", mask.shape, 5) as masks,
            probability_writer(folder / "p.npy", values.shape) as floats,
            probability_writer(folder / "p.tif", values.shape) as planes,
        ):
            for z, y, x in np.random.default_rng(seed).permutation(corners).tolist():
                box = np.s_[z : z + step[0], y : y + step[1], x : x + step[2]]
                for write, whole in (masks, mask), (floats, values), (planes, values):
                    write(whole[box], y, x, z)
    assert np.array_equal(tifffile.imread(folder / "m.tif"), mask)
    assert np.array_equal(np.load(folder / "p.npy"), values)
    assert np.array_equal(tifffile.imread(folder / "p.tif"), np.moveaxis(values, 3, 1))


def test_names():
    assert is_image_name("a.NII.GZ") and not is_image_name("a.tar.gz")
    assert [stem_of(name) for name in ("x/a.b.nii.gz", "a.nii", "a.ome.zarr")] == ["a.b", "a", "a.ome"]


def test_a_large_mask_that_comes_across_its_slices_is_one_gzip_stream(tmp_path):
    mask = noise(20, 300, 600) % 7
    with (
        open_image(nifti(tmp_path / "a.nii.gz", mask.T), 1, volume=True) as image,
        mask_writer(tmp_path / "m.nii.gz", mask.shape, 7, image.metadata) as write,
    ):
        assert np.array_equal(image.read_volume()[..., 0], mask)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda x: write(mask[..., x : x + 7], 0, x), range(0, 600, 7)))
    stream = zlib.decompressobj(31)
    assert stream.decompress((tmp_path / "m.nii.gz").read_bytes())[352:] == mask.tobytes()
    assert stream.eof and not stream.unused_data
