"""A damaged or hostile Keras file gets a clear error, and nothing else."""

import json
import zipfile
from contextlib import suppress

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.keras_fixtures import unpack
from unetcl.errors import ModelError, UnetclError
from unetcl.formats.keras import read_keras
from unetcl.formats.source import ReadOptions
from unetcl.graph import Shape

KERNEL = "model_weights/conv2d_1/conv2d_1/kernel:0"
SHAPE = (3, 3, 4, 5)


@pytest.fixture
def model(tmp_path):
    return unpack("tf_keras-valid.h5", tmp_path)


def refused(path, message, **options):
    with pytest.raises(ModelError, match=message) as caught:
        read_keras(path, ReadOptions(**options))
    assert "\n" not in str(caught.value)


def replace_kernel(path, make):
    with h5py.File(path, "r+") as file:
        del file[KERNEL]
        make(file)


@pytest.mark.parametrize("name", ["tf_keras-valid.h5", "keras3-valid.keras"])
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.99])
def test_truncated(name, kept, tmp_path):
    path = unpack(name, tmp_path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    refused(path, "truncated or damaged")


def test_attribute_type_that_crashes_hdf5(model):
    content = bytearray(model.read_bytes())
    content[content.index(b"model_config\0\0\0\0\x19") + 17] = 0x4B  # neither a string nor a sequence
    model.write_bytes(content)
    refused(model, "model_config is not text")


def test_heap_that_makes_hdf5_loop(model):
    content = bytearray(model.read_bytes())
    first_entry = content.index(b"GCOL") + 16
    content[first_entry : first_entry + 16] = bytes(16)
    model.write_bytes(content)
    refused(model, "heap of strings")


def test_missing_file(tmp_path):
    refused(tmp_path / "none.h5", "Cannot read")


def test_hdf5_of_something_else(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["images"] = np.zeros((2, 8, 8))
    refused(tmp_path / "data.h5", "holds no Keras layers")


def test_weights_of_another_shape_name_the_layer_and_both_shapes(model):
    replace_kernel(model, lambda file: file.create_dataset(KERNEL, data=np.ones((3, 3, 4, 6))))
    refused(model, "'conv2d_1' needs weights of shape 3×3×4×5 and 5, but the file has 3×3×4×6 and 5")


@pytest.mark.parametrize("weights", ["tf_keras-plain.hdf5.h5", "keras3-plain.weights.h5"])
def test_architecture_of_another_model_names_a_layer(weights, tmp_path):
    architecture = unpack("tf_keras-sequential.hdf5.h5.json", tmp_path)
    refused(unpack(weights, tmp_path), "[Ll]ayer '(conv2d|batch_norm)", architecture=str(architecture))


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_weights_that_are_not_finite(model, value):
    replace_kernel(model, lambda file: file.create_dataset(KERNEL, data=np.full(SHAPE, value)))
    refused(model, "'conv2d_1' .* NaN or infinite")


def test_weights_that_are_text(model):
    replace_kernel(model, lambda file: file.create_dataset(KERNEL, data=np.full(SHAPE, b"x")))
    refused(model, "'conv2d_1' .* other than numbers")


@pytest.mark.parametrize("how", ["link", "storage", "virtual"])
def test_other_files_are_not_read(model, how, tmp_path):
    other, raw = str(tmp_path / "other.h5"), tmp_path / "raw"
    with h5py.File(other, "w") as file:
        file["kernel"] = np.ones(SHAPE, "f4")
    np.ones(SHAPE, "f4").tofile(raw)

    def point_away(file):
        if how == "link":
            file[KERNEL] = h5py.ExternalLink(other, "kernel")
        elif how == "storage":
            file.create_dataset(KERNEL, SHAPE, "f4", external=[(str(raw), 0, raw.stat().st_size)])
        else:
            layout = h5py.VirtualLayout(SHAPE, "f4")
            layout[:] = h5py.VirtualSource(other, "kernel", SHAPE)
            file.create_virtual_dataset(KERNEL, layout)

    replace_kernel(model, point_away)
    refused(model, "another file")


@pytest.mark.parametrize("shape", [SHAPE, (3, 3, 1 << 20, 1 << 20)])
def test_weights_that_are_declared_but_not_there(model, shape):
    replace_kernel(model, lambda file: file.create_dataset(KERNEL, shape, "f4", chunks=(1, 1, 2, 2)))
    refused(model, "'conv2d_1' .* does not hold")


def test_one_stored_chunk_does_not_vouch_for_terabytes(model):
    def sparse(file):
        file.create_dataset(KERNEL, (3, 3, 1 << 20, 1 << 20), "f4", chunks=(1, 1, 2, 2))[0, 0, 0, 0] = 1

    replace_kernel(model, sparse)
    refused(model, "'conv2d_1' .* does not hold")


def test_zip_bomb(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.keras", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("config.json", "{}")
        with archive.open("model.weights.h5", "w") as member:
            for _ in range(100):
                member.write(bytes(1 << 20))
    refused(tmp_path / "bomb.keras", "would unpack to 104,857,600 bytes")


def test_zip_of_something_else(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("model.h5", "")
    refused(tmp_path / "model.zip", "unzip it first")


@pytest.mark.parametrize(
    ("content", "message"),
    [("class_name: Model", "is not JSON"), ("[" * 100_000, "is not JSON"), ("[1]", "lists no layers")],
    ids=["yaml", "deep", "list"],
)
def test_architecture_that_is_none(model, content, message, tmp_path):
    (tmp_path / "a.json").write_text(content)
    refused(model, message, architecture=str(tmp_path / "a.json"))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    names = [
        "tf_keras-operations.h5",
        "keras3-assorted.h5",
        "keras2_tf1-nested.h5",
        "keras1_theano-keras_1.h5",
    ]
    return [unpack(name, folder) for name in [*names, "keras3-valid.keras"]]


def read_or_refuse(path, **options):
    with suppress(UnetclError):
        graph = read_keras(path, ReadOptions(**options)).graph
        assert graph.shapes(Shape(1, graph.input_channels, 32, 48)).keys() >= set(graph.outputs)


@settings(max_examples=60)
@given(st.integers(0, 1 << 32))
def test_changed_bytes_give_a_model_or_a_clear_error(samples, seed):
    rng = np.random.default_rng(seed)
    source = samples[rng.integers(len(samples))]
    content = np.frombuffer(source.read_bytes(), np.uint8).copy()
    content[rng.choice(np.flatnonzero(content), 3)] = rng.integers(256, size=3)
    content.tofile(source.with_name("changed"))
    read_or_refuse(source.with_name("changed"))


def places(value):
    """Every (container, key) of parsed JSON, but for settings that only training reads."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if not str(key).endswith(("initializer", "regularizer", "constraint", "dtype")):
            yield value, key
            if isinstance(item, dict | list):
                yield from places(item)


ODD_VALUES = [None, True, 0, -1, 2, 1 << 40, 0.5, float("nan"), "", "conv2d", [], [0, 0], [[1]], {}]


@settings(max_examples=150)
@given(st.integers(0, 1 << 32))
def test_changed_settings_give_a_model_or_a_clear_error(samples, seed):
    rng = np.random.default_rng(seed)
    source = samples[rng.integers(len(samples) - 1)]
    with h5py.File(source) as file:
        config = json.loads(file.attrs["model_config"])
    choices = list(places(config))
    container, key = choices[rng.integers(len(choices))]
    container[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    source.with_name("changed.json").write_text(json.dumps(config))
    read_or_refuse(source, architecture=str(source.with_name("changed.json")))
