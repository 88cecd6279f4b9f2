"""Objects, in tiles so small that most of them cross a border. SciPy, Shapely and GDAL are the references."""

import csv
import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.features import rasterize
from scipy import ndimage

from tests.images.files import noise
from unetcl.errors import InputError
from unetcl.images.canvas import scratch
from unetcl.images.objects import numbering, outlines, parts, table, writing
from unetcl.images.objects.frames import Planes
from unetcl.images.read import open_image


def objects_of(folder, mask, tile=(1000,) * 3, image=None, name="a.npy", **rules):
    """Everything that is written of a D×H×W mask. Without `image`, the intensities are noise."""
    values = noise(*mask.shape, 2)
    if image is None:
        with open(image := folder / name, "wb") as file:
            np.save(file, values)
    files = writing.ObjectFiles(folder / "o.csv", folder / "o.tif", folder / "o.json")
    rules, cleaned = numbering.Rules(**rules), np.zeros_like(mask)

    def found(classes, numbers, frame, window, valid):
        cleaned[frame][window.slices] = classes[0]

    with (
        pytest.MonkeyPatch.context() as patch,
        open_image(image, 2 if image.name == name else 1, volume=image.name == name) as opened,
        scratch(mask.shape, mask.dtype, folder) as canvas,
    ):
        for module in numbering, writing:
            patch.setattr(module, "TILE", (1, *tile[1:]))
        patch.setattr(numbering, "VOLUME_TILE", tile)
        patch.setattr(outlines, "_BATCH", 7)
        patch.setattr(table, "_VALUES_AT_ONCE", 400)
        canvas.write(mask, (0, 0, 0))
        writing.write_objects(files, canvas, opened, Planes(opened.metadata, rules.depth), rules, found)
    with open(files.table, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return SimpleNamespace(
        rows=rows,
        numbers=tifffile.imread(files.instances).reshape(mask.shape),
        features=json.loads(files.polygons.read_text())["features"],
        cleaned=cleaned,
        values=values,
    )


def blobs(shape, seed, blur=1.0):
    """Two classes, with holes, islands in holes, and pixels that touch only at a corner."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), blur)
    return np.uint8(field > 0) + 2 * np.uint8(field < -field.std())


def balls(shape, *spheres, step=1):
    grid = np.indices(shape) * np.reshape([step, 1, 1], (3, 1, 1, 1))
    inside = [((grid.T - centre).T ** 2).sum(0) <= radius**2 for *centre, radius in spheres]
    return np.any(inside, 0).astype(np.uint8)


TILES = st.tuples(st.integers(1, 4), st.integers(5, 16), st.integers(5, 16))


@given(
    tile=TILES,
    seed=st.integers(0, 99),
    blur=st.sampled_from([0, 1]),
    depth=st.sampled_from([1, 4]),
    min_size=st.sampled_from([0, 3]),
)
@settings(max_examples=12)
def test_objects_are_right_across_tile_borders(tmp_path_factory, tile, seed, blur, depth, min_size):
    mask = blobs((4, 17, 22), seed, blur)
    found = objects_of(tmp_path_factory.mktemp("objects"), mask, tile, depth=depth, min_size=min_size)
    touching = np.ones((3, 3, 3), bool)
    touching[::2] = depth > 1
    expected = []
    for kind in 1, 2:
        labels, count = ndimage.label(mask == kind, touching)
        expected += [(kind, *np.nonzero(labels == n + 1)) for n in range(count)]
    expected = [each for each in expected if len(each[1]) >= min_size]
    expected.sort(key=lambda o: (o[1][0] // depth, o[0], o[1][0], o[2][0], o[3].min(), o[3][0]))

    numbers = np.zeros(mask.shape, int)
    for number, (row, (kind, z, y, x)) in enumerate(zip(found.rows, expected, strict=True), 1):
        numbers[z, y, x] = number
        right = {"frame": z[0], "object": number, "class": kind, "area": len(z), "z": z[0]}
        right |= {"left": x.min(), "top": y.min(), "width": np.ptp(x) + 1, "height": np.ptp(y) + 1}
        right |= {
            "centroid_x": x.mean(),
            "centroid_y": y.mean(),
            "centroid_z": z.mean(),
            "depth": np.ptp(z) + 1,
        }
        right |= {f"mean_{band}": found.values[z, y, x, band].mean() for band in (0, 1)}
        assert {name: float(row[name]) for name in right} == pytest.approx(right, abs=0.0051)
    assert np.array_equal(found.numbers, numbers)
    assert np.array_equal(found.cleaned, mask * (numbers > 0))

    drawn = np.zeros(mask.shape, np.int32)
    for feature in found.features:
        shape, about = shapely.geometry.shape(feature["geometry"]), feature["properties"]
        assert shape.is_valid, shapely.is_valid_reason(shape)
        assert shape.area == (numbers[about["frame"]] == about["object"]).sum()
        assert all(part.exterior.is_ccw for part in shapely.get_parts(shape))
        rasterize([(shape, about["object"])], out=drawn[about["frame"]])
    assert np.array_equal(drawn, numbers)


def test_an_island_in_a_hole_keeps_its_own_hole(tmp_path):
    y, x = np.abs(np.mgrid[-6:7, -6:7])
    mask = np.isin(np.maximum(y, x), (2, 3, 5, 6)).astype(np.uint8)
    mask[2, 2], mask[2, 3], mask[3, 2] = 1, 0, 0  # joins the island to the ring, by a corner
    (feature,) = objects_of(tmp_path, mask[None]).features
    shape = shapely.geometry.shape(feature["geometry"])
    assert shape.is_valid and [len(part.interiors) for part in shape.geoms] == [1, 1]


def test_an_empty_mask_gives_empty_files(tmp_path):
    found = objects_of(tmp_path, np.zeros((1, 5, 6), np.uint8), split=True)
    assert (found.rows, found.features, found.numbers.any()) == ([], [], False)


def test_more_objects_than_sixteen_bits_hold(tmp_path):
    mask = np.zeros((1, 520, 520), np.uint8)
    mask[0, ::2, ::2] = 1
    with scratch(mask.shape, "u1", tmp_path) as canvas, scratch(mask.shape, "u4", tmp_path) as spare:
        canvas.write(mask, (0, 0, 0))
        numbers = numbering.Objects(canvas, spare, numbering.Rules()).read(np.s_[0:1, 0:520, 0:520])
    assert np.array_equal(numbers[0, ::2, ::2].ravel(), np.arange(260**2) + 1)


def test_memory_grows_only_with_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(numbering, "TILE", (1, 128, 128))

    def peak(side):
        shape = 1, side, side
        with scratch(shape, "u1", tmp_path, 128) as canvas, scratch(shape, "u4", tmp_path, 128) as spare:
            canvas.write(
                np.tile(np.pad(np.ones((1, 2, 2), "u1"), [(0, 0), (1, 1), (1, 1)]), (side // 4,) * 2),
                (0, 0, 0),
            )
            tracemalloc.start()
            count = numbering.Objects(canvas, spare, numbering.Rules()).count
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert count == side**2 // 16
        return most

    assert peak(2048) - peak(1024) < 64 * (2048**2 - 1024**2) // 16


def test_a_table_that_cannot_fit_is_refused(tmp_path):
    with pytest.raises(InputError, match="--max-memory"):
        objects_of(tmp_path, blobs((1, 50, 50), 0), room=100)


@pytest.mark.parametrize("step", [0.5, 1, 2.5])
def test_heights_are_euclidean_distances(step):
    mask = blobs((9, 30, 40), 0, 3)
    expected = sum(ndimage.distance_transform_edt(mask == kind, (step, 1, 1)) for kind in (1, 2))
    np.testing.assert_allclose(parts.heights(mask, step, 4), np.minimum(expected, 4), rtol=1e-6)


def test_split_parts_touching_discs_at_their_neck_and_leaves_single_shapes_whole(tmp_path):
    mask = balls((1, 90, 140), (0, 20, 20, 12), (0, 20, 41, 12), (0, 36, 52, 10), (0, 70, 20, 14))
    y, x = np.mgrid[:90, :140]
    mask[0] |= ((x + y - 160) / 38) ** 2 + ((x - y - 50) / 12) ** 2 < 1  # a long, slanting ellipse
    numbers = objects_of(tmp_path, mask, split=True).numbers[0]
    assert np.array_equal(numbers > 0, mask[0]) and numbers.max() == 5
    assert len({numbers[20, 20], numbers[20, 41], numbers[36, 52]}) == 3
    assert set(numbers[:34, :30].ravel()) == {0, numbers[20, 20]}
    assert set(numbers[:26, 32:70].ravel()) == {0, numbers[20, 41]}


def test_split_leaves_ellipses_of_any_slant_whole(tmp_path):
    random, (y, x) = np.random.default_rng(0), np.mgrid[-32:32, -32:32]

    def ellipse():
        long, turn, (dy, dx) = random.uniform(5, 28), random.uniform(0, np.pi), random.random(2)
        turned = (x + dx + 1j * (y + dy)) * np.exp(1j * turn)
        return np.hypot(turned.real, turned.imag * random.uniform(1, 3.5)) < long

    mask = np.block([[ellipse() for _ in range(10)] for _ in range(10)]).astype(np.uint8)
    assert objects_of(tmp_path, mask[None], split=True).numbers.max() == 100


def test_split_parts_balls_that_touch_across_thick_slices(tmp_path):
    mask = balls((22, 26, 26), (12, 12, 12, 10), (30, 12, 12, 10), step=2)
    numbers = objects_of(tmp_path, mask, depth=22, split=True, z_step=2).numbers
    assert numbers.max() == 2 and numbers[:11].max() == 1 and 1 not in numbers[11:]


@given(tile=TILES, seed=st.integers(0, 99), volume=st.booleans())
@settings(max_examples=6)
def test_split_does_not_depend_on_the_tiles(tmp_path_factory, tile, seed, volume):
    mask, folder = blobs((6, 18, 20) if volume else (1, 50, 60), seed, 2.5), tmp_path_factory.mktemp("split")
    whole = objects_of(folder, mask, depth=len(mask), split=True).numbers
    assert np.array_equal(objects_of(folder, mask, tile, depth=len(mask), split=True).numbers, whole)


def test_sizes_and_positions_are_in_the_files_own_units_with_time_and_z_apart(tmp_path):
    mask = np.zeros((2, 3, 10, 12), np.uint8)
    mask[1, 1:, 2:4, 3:7] = 1
    notes = {"axes": "TZYX", "unit": "nm", "spacing": 900, "finterval": 30}
    tifffile.imwrite(
        path := tmp_path / "a.tif", mask * 7, imagej=True, resolution=(1 / 200, 1 / 100), metadata=notes
    )
    names = "frame", "t", "z", "unit", "size", "position_x", "position_y", "position_z", "seconds", "mean_0"

    def cells(**rules):
        rows = objects_of(tmp_path, mask.reshape(6, 10, 12), image=path, **rules).rows
        return [" ".join(row[name] for name in names) for row in rows]

    assert cells() == ["4 1 1 nm 160000 1000 300 900 30 7", "5 1 2 nm 160000 1000 300 1800 30 7"]
    assert cells(depth=3) == ["4 1 1 nm 288000000 1000 300 1350 30 7"]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1.png", "'=1+1.png"),
        ("-a.png", "'-a.png"),
        (" @a", "' @a"),
        ('a,"b"\n', 'a,"b"\n'),
        ("細胞.png", "細胞.png"),
    ],
)
def test_names_stay_text(tmp_path, name, cell):
    found = objects_of(tmp_path, blobs((1, 9, 9), 0), name=name)
    assert {row["image"] for row in found.rows} == {cell}
    assert {feature["properties"]["image"] for feature in found.features} == {name}
