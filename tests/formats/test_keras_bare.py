"""Weights without an architecture: each variant of the ZF_UNET family, and what is not of it."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from unetcl.backends.numpy import NumpyEngine
from unetcl.errors import ModelError
from unetcl.formats.keras import read_keras
from unetcl.formats.source import ReadOptions
from unetcl.formats.zf_unet import is_zf_unet, zf_unet_graph
from unetcl.graph import ops

NARROW = Path(__file__).parents[1] / "data" / "zf_unet" / "narrow_weights.h5"
X = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 3, 32, 64)).astype(np.float32)


@pytest.fixture
def layers():
    """The narrow file's layers in order: {layer: {role: array}}."""
    with h5py.File(NARROW) as file:
        return {
            layer: {
                name.decode().split("/")[1][:-2]: file[layer][name][()]
                for name in file[layer].attrs["weight_names"]
            }
            for layer in map(bytes.decode, file.attrs["layer_names"])
        }


def write(path, layers, weight_name="{layer}/{role}:0", chunk=None):
    with h5py.File(path, "w") as file:
        for layer, arrays in layers.items():
            group = file.create_group(layer)
            names = [weight_name.format(layer=layer, role=role) for role in arrays]
            group.attrs["weight_names"] = names
            for name, array in zip(names, arrays.values(), strict=True):
                group[name] = array
        if chunk:
            file.attrs.update(layer_names0=list(layers)[:chunk], layer_names1=list(layers)[chunk:])
        else:
            file.attrs["layer_names"] = list(layers)
    return path


def logits(graph):
    return list(NumpyEngine(graph).layers(X))[-2][1]


def same_as_narrow(graph, tolerance=1e-6):
    expected = logits(read_keras(NARROW, ReadOptions()).graph)
    return np.abs(logits(graph) - expected).max() <= tolerance * np.abs(expected).max()


def read(*args, **options):
    return read_keras(write(*args, **options), ReadOptions())


def test_numbers_start_anywhere_and_the_list_of_names_may_be_split(layers, tmp_path):
    renamed = {f"{n.rpartition('_')[0]}_{int(n.rpartition('_')[2]) + 95}": v for n, v in layers.items()}
    graph = read(tmp_path / "w.h5", renamed, chunk=30).graph
    assert graph.layers == list(renamed)
    assert same_as_narrow(graph)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-6), (">f4", 1e-6), ("f2", 1e-2)])
def test_other_number_types(layers, dtype, tolerance, tmp_path):
    cast = {name: {role: a.astype(dtype) for role, a in arrays.items()} for name, arrays in layers.items()}
    graph = read(tmp_path / "w.h5", cast).graph
    assert graph["conv2d_1"].op.weights.dtype == np.float32
    assert same_as_narrow(graph, tolerance)


def test_without_batch_norm(layers, tmp_path):
    for name in [name for name in layers if name.startswith("batch")]:
        norm, conv = layers.pop(name), layers[name.replace("batch_normalization", "conv2d")]
        gain = norm["gamma"] / np.sqrt(norm["moving_variance"] + 1e-3)
        conv.update(
            kernel=conv["kernel"] * gain, bias=(conv["bias"] - norm["moving_mean"]) * gain + norm["beta"]
        )
    graph = read(tmp_path / "w.h5", layers).graph
    assert is_zf_unet(graph)
    assert same_as_narrow(graph, 1e-5)


def test_dropout_after_each_block(layers, tmp_path):
    more = {}
    for name, arrays in layers.items():
        more |= {f"dropout_{name[-1]}": {}, name: arrays} if name.startswith("max") else {name: arrays}
    assert same_as_narrow(read(tmp_path / "w.h5", more).graph)


def test_keras_1_on_theano_stores_flipped_kernels_with_filters_first(layers, tmp_path):
    old = {}
    for name, arrays in layers.items():
        if "kernel" in arrays:
            arrays = {"W": arrays["kernel"][::-1, ::-1].transpose(3, 2, 0, 1), "b": arrays["bias"]}
        old[name.replace("conv2d", "convolution2d").replace("concatenate", "merge")] = arrays
    source = read(tmp_path / "w.h5", old, "{layer}_{role}")
    assert "Theano" in source.notes[0]
    assert same_as_narrow(source.graph)


def test_weights_of_the_multi_gpu_wrapper(layers, tmp_path):
    flat = {f"{name}/{role}": array for name, arrays in layers.items() for role, array in arrays.items()}
    trainable_first = dict(sorted(flat.items(), key=lambda item: "moving" in item[0]))
    wrapper = {
        "input_1": {},
        "lambda_1": {},
        "lambda_2": {},
        "ZF_UNET_224": trainable_first,
        "activation_23": {},
    }
    assert same_as_narrow(read(tmp_path / "w.h5", wrapper, "{role}:0").graph)


def test_file_that_lists_only_the_layers_with_weights(layers, tmp_path):
    assert same_as_narrow(read(tmp_path / "w.h5", {name: w for name, w in layers.items() if w}).graph)


def test_graph_from_named_parameters_has_the_layers_of_keras(layers):
    flat = {f"{name}/{role}": array for name, arrays in layers.items() for role, array in arrays.items()}
    graph = zf_unet_graph(dict(sorted(flat.items())))
    assert graph.layers == list(layers)
    assert same_as_narrow(graph)


def test_another_depth_is_read_with_a_note(layers, tmp_path):
    names = list(layers)
    cut = names[names.index("max_pooling2d_5") : names.index("up_sampling2d_2")]
    source = read(tmp_path / "w.h5", {name: layers[name] for name in names if name not in cut})
    assert sum(isinstance(node.op, ops.Pool) for node in source.graph) == 4
    assert "another depth" in source.notes[0]


@pytest.mark.parametrize(("old", "new"), [("activation", "leaky_re_lu"), ("max_pooling", "average_pooling")])
def test_a_lookalike_is_not_guessed(layers, old, new, tmp_path):
    with pytest.raises(ModelError, match="--architecture"):
        read(tmp_path / "w.h5", {name.replace(old, new): arrays for name, arrays in layers.items()})


@pytest.mark.parametrize(
    ("layer", "role", "shape"),
    [
        ("conv2d_7", "kernel", (3, 3, 5, 32)),
        ("conv2d_7", "kernel", (5, 5, 16, 32)),
        ("conv2d_7", "bias", (31,)),
        ("conv2d_23", "kernel", (4, 1)),
        ("batch_normalization_4", "beta", (7,)),
    ],
)
def test_weights_that_do_not_fit_name_their_layer(layers, layer, role, shape, tmp_path):
    layers[layer][role] = np.ones(shape, np.float32)
    with pytest.raises(ModelError, match=f"'{layer}'"):
        read(tmp_path / "w.h5", layers)
