"""Lambda rules, messages about unsupported layers, and layers that no installed Keras still writes."""

import json
import marshal

import h5py
import numpy as np
import pytest

from tests.formats.keras_fixtures import seeded_image, unpack
from unetcl.backends.numpy import NumpyEngine
from unetcl.errors import InputError, ModelError
from unetcl.formats.keras import read_keras
from unetcl.formats.source import ReadOptions

X = seeded_image((2, 4, 6))


@pytest.fixture
def chain(tmp_path):
    """Reads a model of layers in a row, each (class, name, settings, weights...), on 4×6×2 images."""

    def read(*layers, version="2.4.0", inputs=("image",), **options):
        start = {"class_name": "InputLayer", "config": {"batch_input_shape": [None, 4, 6, 2]}}
        entries = [{**start, "name": name} for name in inputs]
        with h5py.File(tmp_path / "model.h5", "w") as file:
            for kind, name, settings, *weights in layers:
                nodes = [[[entries[-1]["name"], 0, 0, {}]]]
                entries.append({"class_name": kind, "name": name, "config": settings, "inbound_nodes": nodes})
                group = file.create_group(f"model_weights/{name}")
                group.update({f"w{index}": np.float32(array) for index, array in enumerate(weights)})
                group.attrs["weight_names"] = list(group)
            ends = {"input_layers": [[n, 0, 0] for n in inputs], "output_layers": [[layers[-1][1], 0, 0]]}
            config = {"class_name": "Functional", "config": {"layers": entries, **ends}}
            file.attrs.update(model_config=json.dumps(config), keras_version=version)
            file["model_weights"].attrs["layer_names"] = [layer[1] for layer in layers]
        return read_keras(tmp_path / "model.h5", ReadOptions(**options))

    return read


def output(source, x=X):
    return list(NumpyEngine(source.graph).layers(x))[-1][1]


LAMBDA = ("Lambda", "custom", {"function": ["4wEAAAAAAAAA", None, None], "function_type": "lambda"})


@pytest.mark.parametrize(
    ("rule", "expected", "scaling"),
    [
        ("identity", X, "unit"),
        ("scale:1/255", X / 255, "none"),
        ("affine:1/127.5,-1", X / 127.5 - 1, "none"),
        ("affine:2,-1", 2 * X - 1, "unit"),
        ("repeat:3", X.repeat(3, 1), "unit"),
        ("tanh", np.tanh(X), "unit"),
        ("nearest:2", X.repeat(2, 2).repeat(2, 3), "unit"),
    ],
)
def test_lambda_rules(chain, rule, expected, scaling):
    source = chain(LAMBDA, lambdas={"custom": rule})
    np.testing.assert_allclose(output(source), expected, rtol=1e-6, atol=1e-7)
    assert source.recipe.preprocessing.method == scaling


@pytest.mark.parametrize("rule", ["scale", "scale:1/0", "scale:nan", "scale:1e99", "repeat:0.5", "x / 255"])
def test_a_bad_rule_lists_the_good_ones(chain, rule):
    with pytest.raises(InputError, match="identity, scale:A"):
        chain(LAMBDA, lambdas={"custom": rule})


def test_a_rule_for_no_layer_lists_the_lambdas(chain):
    with pytest.raises(InputError, match=r"'typo'.*'custom'"):
        chain(LAMBDA, lambdas={"typo": "identity"})


def test_a_rule_does_not_discard_weights(chain):
    with pytest.raises(ModelError, match="'gain'"):
        chain(("Gain", "gain", {}, [2.0]), lambdas={"gain": "identity"})


def test_bytecode_is_never_unmarshalled(tmp_path, monkeypatch):
    path = unpack("keras3-attention.keras", tmp_path)
    monkeypatch.setattr(marshal, "loads", lambda *_: pytest.fail("bytecode was loaded"))
    with pytest.raises(ModelError, match="--lambda scale=scale:1/255") as caught:
        read_keras(path, ReadOptions())
    assert "cannot run 1 of" in str(caught.value)


def test_one_message_lists_every_obstacle_and_nothing_else(chain):
    conv = {"filters": 1, "kernel_size": 1, "use_bias": False, "activation": "sine"}
    with pytest.raises(ModelError) as caught:
        chain(
            LAMBDA,
            ("ConvLSTM2D", "memory", {}, [1.0]),
            ("Conv2D", "wavy", conv, np.ones((1, 1, 7, 1))),
            ("UpSampling2D", "smooth", {"interpolation": "bicubic"}),
            ("Reshape", "innocent", {"target_shape": [96, 1]}),
        )
    for part in "4 of", "'custom'", "'memory' (ConvLSTM2D)", "'wavy'", "'sine'", "'smooth'", "'bicubic'":
        assert part in str(caught.value)
    assert "innocent" not in str(caught.value)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([("Reshape", "r", {"target_shape": [2, 24]})], "mixes pixels and channels"),
        ([("Softmax", "s", {"axis": 1})], "over pixels"),
        ([("Flatten", "f", {}), ("Dense", "d", {"units": 1}, np.ones((48, 1)), [0])], "mixes pixels"),
        ([("PReLU", "p", {}, np.ones((4, 6, 2)))], "slope for each pixel"),
        ([("BatchNormalization", "b", {"axis": 2}, *np.ones((4, 6)))], "not that of the channels"),
        ([("GlobalAveragePooling2D", "g", {})], "classifier"),
    ],
)
def test_what_would_be_misread_is_refused(chain, layers, message):
    with pytest.raises(ModelError, match=message):
        chain(*layers)


def test_a_second_input_is_named(chain):
    with pytest.raises(ModelError, match=r"2 inputs .*'weight_map'"):
        chain(("Dropout", "d", {}), inputs=("image", "weight_map"))


@pytest.mark.parametrize("axis", [-1, None])
def test_instance_norm_of_keras_contrib(chain, axis):
    gamma, beta = np.array([[2.0, 3.0], [0.5, -1.0]])[:, : 2 if axis else 1]
    source = chain(("InstanceNormalization", "n", {"axis": axis, "epsilon": 0.1}, gamma, beta))
    over = (2, 3) if axis else (1, 2, 3)
    normal = (X - X.mean(over, keepdims=True)) / (X.std(over, keepdims=True) + 0.1)
    np.testing.assert_allclose(output(source), normal * gamma[:, None, None] + beta[:, None, None], atol=1e-5)


def test_batch_norm_of_early_keras_1_holds_the_standard_deviation(chain):
    layer = ("BatchNormalization", "b", {"epsilon": 0.5}, [1, 1], [0, 0], [0, 0], [3.5, 3.5])
    np.testing.assert_allclose(output(chain(layer, version="1.0.5")), X / 4, rtol=1e-6)
    np.testing.assert_allclose(output(chain(layer, version="1.2.2")), X / 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("version", "rule"), [("2.3.1", "asymmetric"), ("2.2.4-tf", "half_pixel"), ("2.4.0", "half_pixel")]
)
def test_bilinear_rule_follows_the_version(chain, version, rule):
    source = chain(("UpSampling2D", "up", {"interpolation": "bilinear"}), version=version)
    assert source.graph["up"].op.rule == rule


def test_batch_norm_that_has_seen_raw_pixels_needs_no_scaling(chain):
    for mean, method in (110, "none"), (0.4, "unit"):
        layer = ("BatchNormalization", "bn_data", {}, [1, 1], [0, 0], [mean, mean], [1, 1])
        assert chain(layer).recipe.preprocessing.method == method


def test_op_layer_of_early_tensorflow_2(chain):
    layer = (
        "TensorFlowOpLayer",
        "tf_op_layer_truediv",
        {"node_def": {"op": "RealDiv"}, "constants": {"1": 4.0}},
    )
    np.testing.assert_allclose(output(chain(layer)), X / 4)


def test_pooled_features_are_spread_over_any_size(chain):
    source = chain(
        ("GlobalAveragePooling2D", "pool", {}),
        ("Reshape", "cell", {"target_shape": [1, 1, 2]}),
        ("UpSampling2D", "spread", {"size": [4, 6]}),
    )
    x = seeded_image((2, 5, 3))
    np.testing.assert_allclose(
        output(source, x), np.broadcast_to(x.mean((2, 3), keepdims=True), x.shape), 1e-6
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("quoted", [False, True])
def test_architecture_as_editors_and_scripts_save_it(encoding, quoted, tmp_path):
    path = unpack("tf_keras-plain.hdf5.h5.json", tmp_path)
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
    path.write_bytes((json.dumps(text) if quoted else text).encode(encoding))
    source = read_keras(unpack("tf_keras-plain.hdf5.h5", tmp_path), ReadOptions(str(path)))
    assert source.graph.outputs == ("conv2d_4",)


def test_weights_of_a_model_built_twice_are_matched_by_order(tmp_path):
    path, weights = (unpack(f"tf_keras-plain.hdf5.h5{end}", tmp_path) for end in (".json", ""))
    expected = output(read_keras(weights, ReadOptions(str(path))), seeded_image((3, 8, 8)))
    path.write_text(path.read_text().replace('"conv2d', '"again_conv2d'))
    assert np.array_equal(
        output(read_keras(weights, ReadOptions(str(path))), seeded_image((3, 8, 8))), expected
    )
