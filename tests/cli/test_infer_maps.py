"""Maps through `unetcl infer`. GDAL writes the inputs and reads the results."""

import csv
import errno
import json
import os
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import tifffile
from click.testing import CliRunner
from rasterio.control import GroundControlPoint
from rasterio.features import rasterize
from rasterio.shutil import copy
from rasterio.vrt import WarpedVRT
from rasterio.warp import transform_geom
from rio_cogeo.cogeo import cog_validate

from tests.batch import zoo
from tests.batch.commands import counts, infer, listing, scratch, use_model  # noqa: F401
from tests.images.files import Pillow, noise, read, save_map
from unetcl.cli import main
from unetcl.graph import ops
from unetcl.images.maps import gdal, write_cog

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
Y, X = np.mgrid[:40, :50]
RING = np.isin(np.hypot(Y - 20, X - 32).round(), range(5, 12))
SCENE, VALID = np.where(RING, 200, 60).astype(np.uint8), X >= 15


def mask_of(source, name="mask"):
    """The result and where it is valid, after a check that GDAL puts it where the source is."""
    with rasterio.open(source) as given, rasterio.open(f"results/{Path(source).stem}_{name}.tif") as made:
        assert (made.crs, made.transform) == (given.crs, given.transform)
        return made.read(1), made.dataset_mask() > 0


def rows(stem="a"):
    with open(f"results/{stem}_objects.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def shapes(stem="a"):
    features = json.loads(Path(f"results/{stem}_objects.geojson").read_text())["features"]
    return [shapely.geometry.shape(feature["geometry"]) for feature in features]


def vrt(source, more=""):
    Path("a.vrt").write_text(
        '<VRTDataset rasterXSize="50" rasterYSize="40"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        f"<SourceFilename>{source}</SourceFilename></SimpleSource>{more}</VRTRasterBand></VRTDataset>"
    )


def with_value(dtype, value, scale=1, name="a.tif", **profile):
    values = np.where(VALID, SCENE.astype(float) * scale, value).astype(dtype)
    return lambda: save_map(name, values, **{"nodata": value} | profile)


def with_mask(internal):
    def save():
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal):
            return save_map("a.tif", np.where(VALID, SCENE, 255).astype("u1"), VALID)

    return save


def with_alpha(name):
    bands = np.uint8([np.where(VALID, SCENE, 255)] * 3 + [VALID * 255])
    return lambda: save_map(name, bands, **({"photometric": "RGB", "alpha": "YES"} if "tif" in name else {}))


def with_colour():
    save_map(
        "a.tif", np.uint8([np.where(VALID, SCENE, value) for value in (255, 254, 253)]), photometric="RGB"
    )
    with rasterio.open("a.tif", "r+") as file:
        file.update_tags(NODATA_VALUES="255 254 253")
    return "a.tif"


def with_palette():
    save_map("a.tif", np.where(VALID, RING, 9).astype("u1"), nodata=9, photometric="PALETTE")
    with rasterio.open("a.tif", "r+") as file:
        file.write_colormap(1, {0: (60,) * 3, 1: (200,) * 3, 9: (255,) * 3})
    return "a.tif"


def through_vrt(save):
    return lambda: copy(os.rename(save(), "b.tif") or "b.tif", "a.vrt", driver="VRT") or "a.vrt"


MARKS = {
    "byte": with_value("u1", 255),
    "word": with_value("u2", 65535, 257),
    "signed": with_value("i2", 32767),
    "float": with_value("f4", 3.4028234663852886e38),
    "rounded by ArcGIS": with_value("f4", np.finfo("f4").min, nodata=-3.40282e38),
    "rounded": with_value("f4", 9999.123, nodata=9999.12),
    "lerc": with_value("f4", np.nan, compress="LERC_ZSTD"),
    "double": with_value("f8", 9999.9),
    "nan": with_value("f4", np.nan),
    "unmarked nan": with_value("f4", np.nan, nodata=None),
    "sidecar value": with_value("u1", 255, profile="BASELINE"),
    "png": with_value("u1", 255, name="a.png"),
    "erdas": with_value("u1", 255, name="a.img", driver="HFA"),
    "envi": with_value("f4", 9999, name="a.dat", driver="ENVI"),
    "internal mask": with_mask(True),
    "sidecar mask": with_mask(False),
    "alpha": with_alpha("a.tif"),
    "png alpha": with_alpha("a.png"),
    "colour": with_colour,
    "palette": with_palette,
    "vrt value": through_vrt(with_value("u1", 255)),
    "vrt mask": through_vrt(with_mask(True)),
    "vrt alpha": through_vrt(with_alpha("a.tif")),
}


@pytest.mark.parametrize("mark", MARKS)
def test_no_data_stays_out_of_statistics_and_objects_and_is_no_data_in_the_results(mark):
    source = MARKS[mark]()
    infer(source, "--no-dump", "--preprocess", "minmax", "--instances", "--probabilities", "--format", "tif")
    for name, on in ("mask", 255), ("instances", 1):
        values, valid = mask_of(source, name)
        assert np.array_equal(valid, VALID) and np.array_equal(values, RING * on)
    values, valid = mask_of(source, "prob")
    assert np.array_equal(valid, VALID)
    np.testing.assert_allclose(values[:, 17:], 1 / (1 + np.exp(np.where(RING, -5, 5)))[:, 17:], rtol=1e-4)
    assert [int(row["area"]) for row in rows()] == [RING.sum()]


@pytest.mark.parametrize("suffix", ["tif", "vrt"])
def test_alpha_after_several_bands_is_no_data(suffix):
    with rasterio.open(save_map("a.tif", np.uint16([SCENE] * 5 + [VALID * 65535])), "r+") as file:
        file.colorinterp = [*file.colorinterp[:5], rasterio.enums.ColorInterp.alpha]
    copy("a.tif", "a.vrt", driver="VRT")
    np.testing.assert_array_equal(read(f"a.{suffix}", 5)[0], np.dstack([np.where(VALID, SCENE, np.nan)] * 5))


def test_a_warped_mosaic_with_an_address_in_its_notes():
    with rasterio.open(save_map("b.tif", SCENE), "r+") as file:
        file.update_tags(LICENCE="https://example.org/licence")
    with rasterio.open("b.tif") as file, WarpedVRT(file, crs="EPSG:4326", add_alpha=True) as warped:
        copy(warped, "a.vrt", driver="VRT")
        expected = warped.read(1) > 127, warped.dataset_mask() > 0
    infer("a.vrt", "--no-dump")
    values, valid = mask_of("a.vrt")
    assert np.array_equal((values > 0, valid), expected)


def test_dumps_of_a_scene_with_no_data_compare_well():
    infer(with_value("u2", 65535, 257)())
    assert np.array_equal(mask_of("a.tif")[1], VALID)
    assert CliRunner().invoke(main, ["compare"]).exit_code == 0


def test_a_dark_pixel_with_one_band_at_the_no_data_value_is_data(tmp_path):
    save_map("a.tif", np.uint8([[[0, 0]], [[9, 0]], [[7, 0]]]), nodata=0, photometric="RGB")
    np.testing.assert_array_equal(read("a.tif")[0, 0], [[0, 9, 7], [np.nan] * 3])


def test_a_stack_that_loses_its_axes_to_its_no_data_says_so():
    stack, nodata = np.ones((2, 3, 8, 8), np.uint8), [(42113, "s", 0, "0", True)]
    tifffile.imwrite("a.tif", stack, imagej=True, metadata={"axes": "TZYX"}, extratags=nodata)
    assert "without its axes" in infer("a.tif").stderr


def test_a_scene_that_is_all_no_data_and_a_stack_with_some():
    save_map("a.tif", 0 * SCENE, nodata=0)
    infer("a.tif", "--no-dump", "--preprocess", "zscore")
    assert not mask_of("a.tif")[1].any()
    stack = np.stack([SCENE * VALID, SCENE * ~VALID])
    tifffile.imwrite("b.tif", stack, extratags=[(42113, "s", 0, "0", False)], photometric="minisblack")
    infer("b.tif", "--no-dump", "--probabilities")
    assert np.array_equal(np.isnan(np.load("results/b_prob.npy")[..., 0]), stack == 0)
    assert np.array_equal(np.isnan(read("results/b_mask.tif", 1)[..., 0]), stack == 0)
    assert np.array_equal(tifffile.imread("results/b_mask.tif") > 0, stack == 200)


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("a.tif", {"profile": "BASELINE", "tfw": "YES"}),
        ("a.png", {"worldfile": "YES"}),
        ("a.jpg", {"quality": 100}),
        ("a.jp2", {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100}),
    ],
)
def test_a_place_beside_or_within_a_picture_is_kept_or_its_loss_is_told(monkeypatch, name, profile):
    save_map(name, SCENE, **profile)
    infer(name, "--no-dump")
    assert np.array_equal(mask_of(name)[0], RING * 255)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert 'pip install "unetcl[geo]"' in infer(name, "--no-dump", "-o", "other").stderr


def test_without_the_extra_a_geotiff_works_and_the_rest_names_it(monkeypatch):
    with_mask(True)()
    vrt("a.tif")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "rasterio", None)
        infer("a.tif", "--no-dump", "--objects")
        for arguments in ["a.vrt"], ["a.tif", "--polygons"]:
            assert 'pip install "unetcl[geo]"' in infer(*arguments, "--no-dump", status=2).stderr
    assert np.array_equal(mask_of("a.tif")[1], VALID)


def test_large_results_are_cloud_optimized():
    scene, valid = np.tile(SCENE, (15, 22)), np.tile(VALID, (15, 22))
    save_map("a.tif", scene * valid, nodata=0, tiled=True)
    infer(
        "a.tif",
        "--no-dump",
        "--no-overlay",
        "--instances",
        "--probabilities",
        "--format",
        "tif",
        "--tile",
        384,
    )
    for name in "mask", "instances", "prob":
        assert cog_validate(f"results/a_{name}.tif", strict=True, quiet=True) == (True, [], [])
        values, known = mask_of("a.tif", name)
        assert np.array_equal(values > 0.5, scene == 200) and np.array_equal(known, valid)
    with rasterio.open("results/a_mask.tif", overview_level=0) as half:
        assert np.array_equal(half.read(1) > 0, scene[::2, ::2] == 200)
        assert np.array_equal(half.dataset_mask() > 0, valid[::2, ::2])
    assert not list(Path("results").rglob(".unetcl-*"))


@pytest.mark.parametrize("lost", [3, 20_000, 900_000])
def test_a_cog_that_a_full_disk_cuts_short_is_an_error(lost):
    resource = pytest.importorskip("resource")
    with rasterio.open(source := save_map(Path("a.tif"), noise(1100, 1100), tiled=True), "r+") as file:
        file.build_overviews([2, 4])
    write_cog(Path("whole.tif"), source, 512)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("whole.tif") - lost, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            write_cog(Path("cut.tif"), source, 512)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.ENOSPC


def test_smaller_probabilities_cover_the_same_ground():
    use_model(zoo.passing(ops.Pool("average", (2, 2), (2, 2))))
    with_value("u1", 255)()
    infer("a.tif", "--no-dump", "--probabilities", "--format", "tif")
    with rasterio.open("a.tif") as given, rasterio.open("results/a_prob.tif") as made:
        assert made.bounds == given.bounds
        assert np.array_equal(made.dataset_mask() > 0, VALID[1::2, 1::2])


@pytest.mark.parametrize("kind", ["internal", "external", "vrt"])
def test_an_overview_is_a_level(kind):
    save_map("a.tif", np.kron(SCENE, np.ones((8, 8), "u1")))
    with rasterio.Env(TIFF_USE_OVR=kind == "external"), rasterio.open("a.tif", "r+") as file:
        file.build_overviews([2])
    source = "a.tif" if kind != "vrt" else copy("a.tif", "a.vrt", driver="VRT") or "a.vrt"
    for choice in ["--level", 1], ["--spacing", 20]:
        infer(source, "--no-dump", *choice)
        with rasterio.open("a.tif") as given, rasterio.open("results/a_mask.tif") as made:
            assert made.bounds == given.bounds and np.array_equal(
                made.read(1), np.kron(RING, np.full((4, 4), 255))
            )


def test_objects_have_their_size_and_place_on_the_map_and_outlines_in_degrees():
    with rasterio.open(save_map("a.tif", np.stack([noise(40, 50), SCENE])), "r+") as file:
        file.descriptions = "red", "near infrared"
        transform = file.transform
    infer("a.tif", "--no-dump", "--polygons", "--channels", "Near Infrared")
    ((row,), (shape,)) = rows(), shapes()
    found = [row[name] for name in ("unit", "size", "position_x", "position_y", "mean_near infrared")]
    assert found == ["m", str(100 * RING.sum()), "500325", "3999795", "200"]
    assert shape.is_valid and shape.exterior.is_ccw and not shape.interiors[0].is_ccw
    assert (shape.centroid.x, shape.centroid.y) == pytest.approx((15.0036, 36.1429), abs=1e-3)
    drawn = rasterize([transform_geom("EPSG:4326", "EPSG:32633", shape)], RING.shape, transform=transform)
    assert np.array_equal(drawn, RING)


def test_an_outline_is_cut_at_the_antimeridian():
    save_map("a.tif", SCENE, crs="EPSG:32760", transform=rasterio.Affine(10, 0, 819130, 0, -10, 8118200))
    infer("a.tif", "--no-dump", "--polygons")
    (shape,) = shapes()
    assert shape.is_valid and shape.bounds[::2] == (-180, 180) and shape.area < 1e-5


def test_control_points_are_kept_and_place_the_outlines():
    points = [GroundControlPoint(y, x, 10 + x / 100, 50 - y / 100) for y in (0, 40) for x in (0, 50)]
    save_map("a.tif", SCENE, crs="EPSG:4326", transform=None, gcps=points)
    infer("a.tif", "--no-dump", "--polygons")
    with rasterio.open("results/a_mask.tif") as made:
        assert [(point.x, point.y) for point in made.gcps[0]] == [(point.x, point.y) for point in points]
    assert shapes()[0].bounds == pytest.approx((10.21, 49.68, 10.44, 49.91))


def test_a_changed_source_or_sidecar_is_segmented_again():
    Path("in").mkdir()
    copy(save_map("b.tif", SCENE), "in/a.vrt", driver="VRT")
    tifffile.imwrite("in/c.tif", SCENE)
    assert (counts("in"), counts("in")) == ((2, 0, 0), (0, 2, 0))
    save_map("b.tif", 255 - SCENE)
    Path("in/c.tfw").write_text("2\n0\n0\n-2\n1\n1\n")
    assert counts("in") == (2, 0, 0)
    os.remove("b.tif")
    assert "b.tif, which is missing" in infer("in/a.vrt", status=2).stderr


@pytest.fixture
def server():
    """A URL on loopback, which nothing may ask for."""
    calls = []

    def serve():
        while True:
            connection, _ = listener.accept()
            with connection:
                if (request := connection.recv(99)) == b"stop":
                    return
                calls.append(request)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve)).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/b.tif"
        with socket.create_connection(listener.getsockname()) as last:
            last.send(b"stop")
        thread.join()
    assert not calls


def test_no_file_leads_gdal_to_the_network(server):
    def refused(name="a.vrt"):
        return infer(name, "--no-dump", status=2).stderr

    for source in server, f"/vsicurl/{server}", f'NETCDF:"{server}":v':
        vrt(source)
        assert "local files only" in refused()
    os.rename("a.vrt", "inner.vrt")
    vrt("inner.vrt")
    assert "local files only" in refused()
    Path("tiles.xml").write_text(
        f'<GDAL_WMS><Service name="TiledWMS"><ServerUrl>{server}</ServerUrl></Service></GDAL_WMS>'
    )
    vrt("tiles.xml")
    assert "not an image" in refused() and "not an image" in refused("tiles.xml")
    Path("a.vrt").write_text(
        Path("a.vrt").read_text().replace("<SimpleSource>", '<SimpleSource sourcefilename="inner.vrt">')
    )
    Path("tiles.xml").write_bytes(Path(save_map("c.tif", SCENE)).read_bytes())
    assert "local files only" in refused()
    os.rename("inner.vrt", "c.tif.msk")
    assert "no TIFF" in refused("c.tif")
    with gdal():  # what no check of ours saw
        for name in f"/vsicurl/{server}", f"/vsicurl_streaming/{server}":
            with pytest.raises(rasterio.errors.RasterioIOError):
                rasterio.open(name)


@pytest.mark.parametrize("mark", ["alpha", "internal mask"])
def test_resampling_blends_no_no_data_into_the_scene(mark):
    infer(MARKS[mark](), "--no-dump", "--objects", "--spacing", 23)
    assert len(rows()) == 1


def test_overviews_that_a_gis_built_for_the_last_mask_do_not_pass_for_the_new_ones():
    infer(save_map("a.tif", SCENE), "--no-dump")
    with rasterio.Env(TIFF_USE_OVR=True), rasterio.open("results/a_mask.tif", "r+") as file:
        file.build_overviews([2])
    infer("a.tif", "--no-dump", "--threshold", 0)
    with rasterio.open("results/a_mask.tif") as file:
        assert file.read(1, out_shape=(20, 25)).all()
    assert "a_mask.outdated-1.tif.ovr" in listing()


def test_a_changed_header_of_a_raw_map_is_segmented_again():
    os.mkdir("in")
    save_map("in/a.bil", SCENE, driver="ENVI")
    assert counts("in") == (1, 0, 0)
    with open("in/a.hdr", "a") as header:
        header.write("data ignore value = 60\n")
    assert counts("in") == (1, 0, 0)


def test_a_place_that_a_result_cannot_hold_gets_a_notice():
    rotated = "+proj=ob_tran +o_proj=longlat +o_lat_p=40 +lon_0=10 +datum=WGS84"
    assert "coordinate system" in infer(save_map("a.tif", SCENE, crs=rotated), "--no-dump").stderr
    flags = "--no-dump", "--axes", "xyz", "--probabilities", "--format", "tif"
    assert "no place" in infer(save_map("b.tif", SCENE), *flags).stderr


@pytest.mark.parametrize(
    ("name", "encoding", "notice"),
    [("a.PGW", "ascii", None), ("a.pgw", "utf-8-sig", "no place on a map"), ("a.wld", "ascii", "a.prj")],
)
def test_a_world_file_as_people_save_it_is_kept_or_its_loss_is_told(name, encoding, notice):
    Pillow.fromarray(SCENE).save("a.png")
    Path(name).write_text("10\n0\n0\n-10\n500005\n3999995\n", encoding)
    if notice:
        Path("a.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt())
    said = infer("a.png", "--no-dump").stderr
    assert notice in said if notice else np.array_equal(mask_of("a.png")[0], RING * 255)
