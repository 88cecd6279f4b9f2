"""Slides, OME-Zarr and objects through `unetcl infer`. Other libraries write and read the files."""

import csv
import json
import shutil
import sys
from pathlib import Path

import ngff_zarr
import nibabel
import numpy as np
import ome_types
import pytest
import shapely
import tifffile
import zarr
from scipy import ndimage

from tests.batch import zoo
from tests.batch.commands import counts, infer, scratch, use_model  # noqa: F401
from tests.graph.networks import RandomGraph
from tests.images.files import Pillow, noise, read
from unetcl.graph import Window, ops
from unetcl.images import write
from unetcl.images.read import open_image

Y, X = np.mgrid[:40, :50]
DISCS = (np.hypot(Y - 20, X - 14) < 10) | (np.hypot(Y - 20, X - 31) < 10)
CELLS = DISCS * np.uint8(200)


def rows(stem="a"):
    with open(f"results/{stem}_objects.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def enlarged(values, factor):
    return np.kron(values, np.ones((factor, factor), values.dtype))


def save_slide(kind):
    """Levels of 0.25, 1 and 2 µm, of which the second is CELLS."""
    levels = enlarged(CELLS, 4), CELLS, CELLS[::2, ::2]
    with tifffile.TiffWriter("a.tif", ome=kind == "ome") as file:
        if kind == "ome":
            file.write(
                levels[0], subifds=2, tile=(16, 16), metadata={"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
            )
        else:
            notes = {
                "description": "Aperio Image Library v1\n200x160|AppMag = 40|MPP = 0.25",
                "metadata": None,
            }
            file.write(levels[0], tile=(16, 16), **notes)
            file.write(noise(8, 10), **notes)  # the thumbnail
        for level in levels[1:]:
            file.write(level, tile=(16, 16), subfiletype=int(kind == "ome"), metadata=None)


@pytest.mark.parametrize("kind", ["ome", "svs"])
@pytest.mark.parametrize("choice", [("--level", 1), ("--spacing", 1), ("--spacing", 1.01)])
def test_the_magnification_is_chosen_and_the_mask_carries_it(kind, choice):
    save_slide(kind)
    infer("a.tif", "--no-dump", "--polygons", *choice)
    with tifffile.TiffFile("results/a_mask.tif") as file:
        assert np.array_equal(file.asarray() > 0, DISCS)
        assert file.pages[0].get_resolution(tifffile.RESUNIT.MICROMETER) == pytest.approx((1, 1))
    assert (rows()[0]["unit"], float(rows()[0]["size"])) == ("µm", DISCS.sum())
    (feature,) = json.loads(Path("results/a_objects.geojson").read_text())["features"]
    assert shapely.geometry.shape(feature["geometry"]).area == 16 * DISCS.sum()  # as QuPath counts


@pytest.mark.parametrize("spacing", [0.4, 0.625, 2.5])
def test_a_spacing_between_levels_is_resampled_as_pillow_does(spacing):
    values = noise(40, 50, dtype="f4")
    tifffile.imwrite("a.tif", values, ome=True, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    expected = np.array(
        Pillow.fromarray(values).resize((round(25 / spacing), round(20 / spacing)), Pillow.BILINEAR)
    )
    with open_image("a.tif", 1, spacing=spacing) as image:
        np.testing.assert_allclose(image.read()[..., 0], expected, atol=1e-3)
        assert np.array_equal(image.read(0, Window(2, 3, 7, 8)), image.read()[2:7, 3:8])
        assert image.metadata.pixel_size == pytest.approx((spacing, spacing), rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a.tif", "--level", 3], "no level 3, only 0 (160×200), 1 (40×50), 2 (20×25)"),
        (["a.tif", "--level", 1, "--spacing", 1], "Give one"),
        (["b.npy", "--spacing", 1], "does not state its pixel size, so --spacing cannot be used. Leave"),
        (["b.npy", "--format", "png"], "cannot hold the 2 frames"),
        (["a.tif", "--channels", "DAPI"], "no channels called 'DAPI'"),
    ],
)
def test_what_cannot_be_chosen_is_refused(arguments, words):
    save_slide("ome")
    np.save("b.npy", noise(2, 1, 8, 9))
    assert words in infer(*arguments, "--no-dump", status=2).stderr


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.parametrize("frames", [1, 2])
def test_a_large_mask_is_a_valid_ome_pyramid(monkeypatch, classes, frames):
    monkeypatch.setattr(write, "_LARGE", 1000)
    mask = noise(frames, 300, 1101) % max(classes, 2)
    notes = {"axes": "TYX", "unit": "um", "finterval": 30}
    tifffile.imwrite("a.tif", mask, imagej=True, resolution=(4, 2), metadata=notes)
    with open_image("a.tif", 1) as image:
        write.write_mask(Path("m.tif"), mask, classes, image.metadata)
    with tifffile.TiffFile("m.tif") as file:
        ome_types.validate_xml(file.ome_metadata)
        pixels = ome_types.from_xml(file.ome_metadata).images[0].pixels
        assert (pixels.physical_size_x, pixels.physical_size_y, pixels.size_t) == (0.25, 0.5, frames)
        assert pixels.time_increment == 30
        for step, level in zip((1, 2, 4), file.series[0].levels, strict=True):
            assert np.array_equal(
                level.asarray(), mask[:, ::step, ::step].squeeze() * (255 if classes == 1 else 1)
            )


def test_each_series_has_its_own_pixel_size_or_a_notice_tells():
    def save(*series):
        with tifffile.TiffWriter("a.tif", ome=True) as file:
            for values, side in series:
                file.write(values, metadata={"PhysicalSizeX": side, "PhysicalSizeY": side})

    save((CELLS[:9], 7), (CELLS, 0.5))
    infer("a.tif", "--no-dump")
    assert ome_types.from_tiff("results/a_mask.tif").images[0].pixels.physical_size_x == 0.5
    save((CELLS, 7), (CELLS, 0.5))
    assert "differ in pixel size" in infer("a.tif", "--no-dump").stderr
    assert ome_types.from_tiff("results/a_mask.tif").images[0].pixels.physical_size_x is None


@pytest.mark.parametrize("flavour", ["ome", "imagej"])
def test_channels_go_by_name_and_each_gets_a_mean(flavour):
    names = ["=GFP <b>", "DAPI"]
    notes = {"axes": "CYX"} | ({"Channel": {"Name": names}} if flavour == "ome" else {"Labels": names})
    tifffile.imwrite("a.tif", np.stack([X.astype("u1"), CELLS]), metadata=notes, **{flavour: True})
    infer("a.tif", "--no-dump", "--channels", "dapi", "--split", "--instances")
    numbers = tifffile.imread("results/a_instances.tif")
    assert [row["object"] for row in rows()] == ["1", "2"] and np.array_equal(numbers > 0, DISCS)
    for row in rows():
        assert float(row["mean_=GFP <b>"]) == pytest.approx(X[numbers == int(row["object"])].mean())
        assert row["mean_DAPI"] == "200"
    overlay = np.array(Pillow.open("results/a_overlay.png"))
    assert overlay[20, 14].tolist() != overlay[20, 31].tolist()


def test_each_label_has_objects_of_its_own():
    net = RandomGraph(2)
    net.add(ops.Affine(np.float32([10, 10]), np.float32([-5, -5])), net.input)
    use_model(net.graph())
    labels = np.stack([DISCS, (X > 25) & (Y > 18) | (X + Y == 0)])
    np.save("a.npy", labels)
    infer("a.npy", "--no-dump", "--multi-label", "--instances", "--min-size", 2)
    labels[1, 0, 0] = False
    assert np.array_equal([np.array(Pillow.open(f"results/a_mask_{n}.png")) > 0 for n in (0, 1)], labels)
    assert [(row["class"], int(row["area"])) for row in rows()] == [
        ("0", DISCS.sum()),
        ("1", labels[1].sum()),
    ]
    assert np.array_equal(tifffile.imread("results/a_instances.tif"), labels * np.reshape([1, 2], (2, 1, 1)))


def test_a_nifti_has_objects_in_3d_and_an_overlay_of_three_slices():
    voxels = np.zeros((16, 32, 8), np.uint8)
    voxels[2:6, 20:28, 5:8] = 200
    affine = np.array([[-2, 0, 0, 50], [0, 1, 0, -10], [0, 0, 4, 7], [0, 0, 0, 1]])
    nibabel.Nifti1Image(voxels, affine).to_filename("a.nii.gz")
    infer("a.nii.gz", "--no-dump", "--objects")
    (row,) = rows()
    assert [row[name] for name in ("area", "depth", "unit", "size")] == ["96", "3", "mm", "768"]
    assert [float(row[f"position_{axis}"]) for axis in "xyz"] == [43, 13.5, 31]
    shown = np.array(Pillow.open("results/a_overlay.png")).any(-1)
    boxes = [
        (y.start, y.stop, x.start % 520, x.stop % 520)
        for y, x in ndimage.find_objects(ndimage.label(shown)[0])
    ]
    # 16 pixels to the mm. The box is at the patient's right, front and top.
    assert sorted(boxes) == [(0, 192, 320, 448), (0, 192, 320, 448), (64, 192, 320, 448)]


def test_a_tiffs_frames_stand_alone_unless_it_is_called_a_volume():
    tifffile.imwrite("a.tif", np.stack([CELLS] * 2), imagej=True, metadata={"axes": "ZYX"})
    infer("a.tif", "--no-dump", "--objects")
    assert [(row["z"], row["depth"]) for row in rows()] == [("0", "1"), ("1", "1")]
    infer("a.tif", "--no-dump", "--objects", "--axes", "zyx")
    assert [(row["z"], row["depth"]) for row in rows()] == [("0", "2")]


def save_store(path, version, values, dims="tczyx"):
    scale = {"t": 30, "c": 1, "z": 2, "y": 0.5, "x": 0.25}
    units = {"t": "second"} | dict.fromkeys("zyx", "micrometer")
    image = ngff_zarr.to_ngff_image(
        values, dims, {d: scale[d] for d in dims}, {d: 3.0 * (d == "x") for d in dims}, axes_units=units
    )
    ngff_zarr.to_ngff_zarr(path, ngff_zarr.to_multiscales(image, [], chunks=16), version=version)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr_gives_a_label_image_with_its_axes_and_scale(version):
    values = noise(2, 2, 3, 20, 600)
    values[:, 1] = 0
    values[1, 1, 1:, 4:9, 500:530] = 200
    save_store("a.zarr", version, values)
    before = contents("a.zarr")
    infer("a.zarr/", "--no-dump", "--channels", 1, "--objects")
    assert contents("a.zarr") == before
    given, made = (
        ngff_zarr.from_ngff_zarr(path, validate=True) for path in ("a.zarr", "results/a_mask.zarr")
    )
    for name in "dims", "scale", "translation", "axes_units":
        assert getattr(made.images[0], name) == getattr(given.images[0], name)
    for step, level in zip((1, 2), made.images, strict=True):
        assert np.array_equal(np.asarray(level.data), values[:, 1:, :, ::step, ::step] > 0)
    notes = dict(zarr.open_group("results/a_mask.zarr", mode="r").attrs)
    ngff_zarr.validate(notes, version, model="label")
    (row,) = rows()
    assert [row[name] for name in ("t", "seconds", "depth", "size", "position_x")] == [
        "1",
        "30",
        "2",
        "75",
        "131.625",
    ]


def test_stores_in_a_folder_resume_and_are_replaced_whole():
    save_store("in/a.zarr", "0.5", CELLS, "yx")
    save_store("in/b.ome.zarr", "0.4", CELLS, "yx")
    assert (counts("in", "-r"), counts("in/*")) == ((2, 0, 0), (0, 2, 0))
    array = next(
        node for _, node in zarr.open_group("in/a.zarr").members(None) if isinstance(node, zarr.Array)
    )
    array[:] = 0
    assert counts("in") == (1, 1, 0)
    assert not zarr.open_array("results/a_mask.zarr/0")[:].any()
    shutil.rmtree("results/b.ome_mask.zarr/0")
    assert counts("in") == (1, 1, 0)
    assert np.array_equal(zarr.open_array("results/b.ome_mask.zarr/0")[:], DISCS)


def test_any_image_can_get_a_zarr_mask_and_without_the_extra_it_is_named(monkeypatch):
    tifffile.imwrite("a.tif", np.stack([CELLS] * 2), ome=True, metadata={"axes": "ZYX", "PhysicalSizeX": 0.5})
    infer("a.tif", "--no-dump", "--format", "zarr")
    (level,) = ngff_zarr.from_ngff_zarr("results/a_mask.zarr", validate=True).images
    assert level.scale == {"z": 1, "y": 0.5, "x": 0.5} and np.array_equal(np.asarray(level.data), [DISCS] * 2)
    monkeypatch.setitem(sys.modules, "zarr", None)
    for arguments in ["results/a_mask.zarr"], ["a.tif", "--format", "zarr"]:
        assert 'pip install "unetcl[zarr]"' in infer(*arguments, status=2).stderr


def test_a_dicom_folder_is_told_how_to_convert():
    Path("series").mkdir()
    Path("series/IM0001").write_bytes(bytes(128) + b"DICM")
    assert "dcm2niix" in infer("series", status=2).stderr


def test_stores_that_cannot_be_used():
    zarr.create_array("a.zarr", data=CELLS)
    assert "never changed" in infer("a.zarr", "-o", "a.zarr/labels", status=2).stderr
    zarr.create_group("plate.zarr", attributes={"ome": {"plate": {}}})
    assert "is a plate" in infer("plate.zarr", status=2).stderr
    zarr.create_array("b.zarr", data=CELLS, zarr_format=2)
    notes = json.loads(Path("b.zarr/.zarray").read_text()) | {"compressor": {"id": "pickle"}}
    Path("b.zarr/.zarray").write_text(json.dumps(notes))
    assert "pickle" in infer("b.zarr", status=2).stderr
    zarr.create_array("c.zarr", data=CELLS)
    Path("c.zarr/c/0/0").write_bytes(b"cut")
    assert "damaged" in infer("c.zarr", status=2).stderr


def test_a_real_store_that_bends_the_rules(test_data):
    store = test_data / "volumes/idr0062.zarr"
    values = zarr.open_array(store / "2", mode="r")[1]
    assert np.array_equal(read(store, 1, pick=["Dapi"])[..., 0], values)
    use_model(zoo.passing())
    infer(store, "--no-dump", "--channels", "Dapi", "--preprocess", "none", "--std", 1001)
    (level,) = ngff_zarr.from_ngff_zarr("results/idr0062_mask.zarr", validate=True).images
    assert np.array_equal(np.asarray(level.data)[0], values > 500) and level.scale["x"] == 1.4415926138560835


def test_split_parts_real_nuclei_and_leaves_single_ones_whole(test_data):
    probabilities = np.load(test_data / "models/nuclei_broad/expected.npy")[..., 0]
    np.save("a.npy", probabilities > 0)
    infer("a.npy", "--no-dump", "--no-overlay", "--split", "--instances")
    numbers, (clumps, _) = (
        tifffile.imread("results/a_instances.tif"),
        ndimage.label(probabilities > 0, np.ones((3, 3))),
    )
    assert clumps.max() == 66 and 76 <= len(rows()) <= 82
    for clump in np.unique(clumps)[1:]:
        hull = shapely.MultiPoint(np.argwhere(clumps == clump)).convex_hull.buffer(0.5)
        if (clumps == clump).sum() > 0.96 * hull.area:
            assert len(np.unique(numbers[clumps == clump])) == 1


def test_a_stack_whose_time_runs_faster_than_its_slices_keeps_its_order_in_zarr():
    stack = np.random.default_rng(0).integers(0, 256, (2, 3, 12, 16), np.uint8)
    tifffile.imwrite("a.tif", stack, ome=True, photometric="minisblack", metadata={"axes": "ZTYX"})
    infer("a.tif", "--no-dump", "--format", "zarr")
    np.testing.assert_array_equal(zarr.open("results/a_mask.zarr")["0"][:], stack.swapaxes(0, 1) > 127)


@pytest.mark.parametrize(("times", "interval"), [([0, 2.1, 4], 'TimeIncrement="2.0"'), ([0, 1, 9], None)])
def test_the_times_of_ome_planes_give_the_interval_if_they_are_even(times, interval):
    notes = {"axes": "TYX", "Plane": {"DeltaT": times}}
    tifffile.imwrite("a.tif", np.zeros((3, 12, 16), "u1"), ome=True, photometric="minisblack", metadata=notes)
    said = infer("a.tif", "--no-dump").stderr
    written = tifffile.tiffcomment("results/a_mask.tif")
    assert interval in written if interval else "not evenly" in said and "TimeIncrement" not in written


def test_imagejs_units_are_free_text_and_its_step_may_be_negative():
    for name, unit in ("a", "micrometers"), ("b", "furlong"):
        notes = {"axes": "ZYX", "unit": unit, "spacing": -2}
        tifffile.imwrite(f"{name}.tif", np.zeros((2, 12, 16), "u1"), imagej=True, metadata=notes)
        assert ("furlong" in infer(f"{name}.tif", "--no-dump").stderr) == (name == "b")
    with tifffile.TiffFile("results/a_mask.tif") as mask:
        assert (mask.imagej_metadata["unit"], mask.imagej_metadata["spacing"]) == ("um", 2)


def test_no_result_goes_into_a_store_of_which_a_part_is_read():
    zarr.open_group("a.zarr", mode="w").create_array("raw", data=CELLS)
    assert "never changed" in infer("a.zarr/raw", "-o", "a.zarr/out", status=2).stderr
    assert not Path("a.zarr/out").exists()
