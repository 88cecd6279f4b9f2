"""Files that real Keras wrote, in every version and format, give the outputs that it computed."""

import numpy as np
import pytest

from tests.formats.keras_fixtures import FOLDER, seeded_image, unpack
from unetcl.backends import open_engine
from unetcl.formats.keras import read_keras
from unetcl.formats.recipe import Preprocessing
from unetcl.formats.source import ReadOptions
from unetcl.graph import ops

NAMES = sorted(path.stem for path in FOLDER.glob("*.npz"))


def read(name, folder, **options):
    if (FOLDER / f"{name}.json.xz").exists():
        options["architecture"] = str(unpack(f"{name}.json", folder))
    if "attention" in name:
        options["lambdas"] = {"scale": "scale:1/255"}
    return read_keras(unpack(name, folder), ReadOptions(**options))


def error(name, graph, device="numpy"):
    expected = np.load(FOLDER / f"{name}.npz")
    x = seeded_image(expected["shape"]) * (255 if "plain" in name or "attention" in name else 1)
    first = "channels_first" in name or "keras_1" in name
    layers = dict(open_engine(graph, device).layers(x if first else np.moveaxis(x, -1, 1).copy()))
    output = np.concatenate([layers[layer][0] for layer in graph.outputs])
    output = output if "keras_1" in name else np.moveaxis(output, 0, -1)
    if expected["output"].ndim == 2:  # Keras flattened it
        output = output.reshape(-1, output.shape[-1])
    assert output.shape == expected["output"].shape
    return np.abs(output - expected["output"]).max() / np.abs(expected["output"]).max()


def test_every_writer_has_fixtures():
    writers = {name.split("-")[0] for name in NAMES}
    assert writers == {"keras1_theano", "keras2_theano", "keras2_tf1", "tf_keras_2_3", "tf_keras", "keras3"}


@pytest.mark.parametrize("name", NAMES)
def test_output_matches_keras(name, tmp_path):
    assert error(name, read(name, tmp_path).graph) < 1e-4


@pytest.mark.parametrize("name", ["keras3-attention.keras", "tf_keras-operations.h5", "keras3-volume.keras"])
def test_composed_layers_match_keras_on_opencl(name, device, tmp_path):
    assert error(name, read(name, tmp_path).graph, device) < 1e-4


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("keras3-plain.keras", Preprocessing("none")),
        ("keras3-attention.h5", Preprocessing("none")),
        ("keras3-assorted.keras", Preprocessing("unit")),  # its Normalization is made for 0 to 1
        ("keras3-caffe.keras", Preprocessing("none")),
        ("tf_keras-valid.h5", Preprocessing("unit")),
        ("keras3-zf_unet.keras", Preprocessing("zf", "bgr")),
        ("keras3-zf_unet.weights.h5", Preprocessing("zf", "bgr")),
    ],
)
def test_default_scaling(name, expected, tmp_path):
    assert read(name, tmp_path).recipe.preprocessing == expected


def test_keras_3_weights_alone_give_the_layers_of_the_whole_model(tmp_path):
    bare, whole = (
        dict(
            open_engine(read(f"keras3-zf_unet.{end}", tmp_path).graph, "numpy").layers(
                seeded_image((5, 32, 32))
            )
        )
        for end in ("weights.h5", "keras")
    )
    assert list(bare) == list(whole)
    assert all(np.array_equal(bare[name], whole[name]) for name in whole)


def test_source_describes_the_file(tmp_path):
    source = read("keras3-plain.weights.h5", tmp_path)
    assert (source.name, source.trained_size, source.notes) == ("keras3-plain", (32, 48), ())
    assert read("keras3-residual.keras", tmp_path).trained_size is None


def test_each_keras_layer_is_one_layer_of_the_graph(tmp_path):
    names = ["input_1", "conv2d", "max_pooling2d", "conv2d_1", "cropping2d", "conv2d_transpose"]
    assert read("tf_keras-valid.h5", tmp_path).graph.layers == [*names, "concatenate", "conv2d_2"]


@pytest.mark.parametrize("name", ["keras1_theano-keras_1.hdf5.h5", "keras2_theano-zf_unet.hdf5.h5"])
def test_theano_flip_is_told_and_can_be_overridden(name, tmp_path):
    assert "--no-flip-kernels" in read(name, tmp_path).notes[0]
    unflipped = read(name, tmp_path, flip_kernels=False)
    assert unflipped.notes == ()
    assert error(name, unflipped.graph) > 1e-3


def test_bilinear_rule_of_tensorflow_1_is_told_and_can_be_overridden(tmp_path):
    name = "keras2_tf1-sequential.h5"
    assert "TensorFlow 1" in read(name, tmp_path).notes[0]
    graph = read(name, tmp_path, lambdas={"up_sampling*": "bilinear"}).graph
    assert [(n.op.rule, n.op.scale) for n in graph if isinstance(n.op, ops.Resize)] == [
        ("half_pixel", (2, 3))
    ]


@pytest.mark.parametrize("name", ["keras3-attention.keras", "keras3-operations.keras"])
def test_size_in_the_file_is_no_limit(name, tmp_path):
    graph = read(name, tmp_path).graph
    layers = dict(open_engine(graph, "numpy").layers(seeded_image((3, 20, 14))))
    assert layers[graph.outputs[0]].shape[2:] == ((20, 14) if "attention" in name else (17, 13))
