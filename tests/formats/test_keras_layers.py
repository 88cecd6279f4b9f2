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
    """Reads a model of layers in a row, each (class, name, settings, weights...), on 4×6×2 images.

    `arguments` are the keyword arguments of each call.
    """

    def read(*layers, version="2.4.0", inputs=("image",), arguments=None, **options):
        start = {"class_name": "InputLayer", "config": {"batch_input_shape": [None, 4, 6, 2]}}
        entries = [{**start, "name": name} for name in inputs]
        with h5py.File(tmp_path / "model.h5", "w") as file:
            for kind, name, settings, *weights in layers:
                nodes = [[[entries[-1]["name"], 0, 0, arguments or {}]]]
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


CAST = {
    "dtype": "float32",
    "constants": {},
    "node_def": {"op": "Cast", "attr": {"DstT": {"type": "DT_INT32"}}},
}
LAMBDA = ("Lambda", "custom", {"function": ["4wEAAAAAAAAA", None, None], "function_type": "lambda"})


@pytest.mark.parametrize(
    ("rule", "expected", "scaling"),
    [
        ("identity", X, "unit"),
        ("scale:1/255", X / 255, "none"),
        ("affine:1/127.5,-1", X / 127.5 - 1, "none"),
        ("affine:2,-1", 2 * X - 1, "unit"),
        ("repeat:3", X.repeat(3, 1), "unit"),
        ("slice:...,1:", X[:, 1:], "unit"),
        ("slice:[:, 1:-1, :4, ::-1]", X[:, ::-1, 1:-1, :4], "unit"),
        ("slice:...,0", X[:, :1], "unit"),
        ("tanh", np.tanh(X), "unit"),
        ("nearest:2", X.repeat(2, 2).repeat(2, 3), "unit"),
    ],
)
def test_lambda_rules(chain, rule, expected, scaling):
    source = chain(LAMBDA, lambdas={"custom": rule})
    np.testing.assert_allclose(output(source), expected, rtol=1e-6, atol=1e-7)
    assert source.recipe.preprocessing.method == scaling


@pytest.mark.parametrize(
    "rule", ["scale", "scale:1/0", "scale:nan", "scale:1e99", "repeat:0.5", "slice:a", "x / 255"]
)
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
            ("UpSampling2D", "smooth", {"interpolation": "lanczos3"}),
            ("Reshape", "innocent", {"target_shape": [96, 1]}),
        )
    for part in "4 of", "'custom'", "'memory' (ConvLSTM2D)", "'wavy'", "'sine'", "'smooth'", "'lanczos3'":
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
        ([("MaxPooling2D", "p", {"dilation_rate": 2})], "setting 'dilation_rate'"),
        ([("Resizing", "r", {"height": 2, "width": 2, "antialias": True})], "setting 'antialias'"),
        ([("LayerNormalization", "n", {"rms_scaling": True}, [1, 1])], "setting 'rms_scaling'"),
        ([("BatchNormalization", "b", {"mode": 1}, *np.ones((4, 2)))], "its mode is 1"),
        ([("Rescaling", "r", {"scale": 2, "dtype": "uint8"})], "its dtype is 'uint8'"),
        ([("TensorFlowOpLayer", "c", CAST)], "casts to DT_INT32"),
        ([("GlobalAveragePooling2D", "g", {})], "classifier"),
    ],
)
def test_what_would_be_misread_is_refused(chain, layers, message):
    with pytest.raises(ModelError, match=message):
        chain(*layers)


@pytest.mark.parametrize(
    ("layer", "arguments", "message"),
    [
        (("Softmax", "s", {}), {"mask": [True, False]}, "call argument 'mask'"),
        (
            ("TFOpLambda", "m", {"function": "math.reduce_max"}),
            {"axis": -1, "initial": 0},
            "argument 'initial'",
        ),
        (("TFOpLambda", "s", {"function": "nn.silu"}), {"beta": 2}, "beta is 2"),
        (("TFOpLambda", "s", {"function": "compat.v1.nn.softmax"}), {"dim": 1}, "over pixels"),
        (("TFOpLambda", "c", {"function": "convert_to_tensor"}), {"dtype": "int32"}, "casts to int32"),
    ],
)
def test_an_argument_that_changes_the_result_is_never_ignored(chain, layer, arguments, message):
    with pytest.raises(ModelError, match=message):
        chain(layer, arguments=arguments)


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("Softmax", {"axis": None}, "over pixels"),  # with no axis it covers them all
        ("Cast", {"dtype": "int32"}, "casts to int32"),
        ("ConvertToTensor", {"dtype": "uint8"}, "casts to uint8"),
    ],
)
def test_the_settings_of_an_operation_of_keras_3_are_not_ignored(kind, config, message, tmp_path):
    path = unpack("keras3-plain.weights.h5.json", tmp_path)
    model = json.loads(path.read_text())
    dropout = next(layer for layer in model["config"]["layers"] if layer["class_name"] == "Dropout")
    dropout.update(module="keras.src.ops.nn", class_name=kind, config=config)
    dropout["inbound_nodes"][0]["kwargs"] = {}
    path.write_text(json.dumps(model))
    with pytest.raises(ModelError, match=message):
        read_keras(unpack("keras3-plain.weights.h5", tmp_path), ReadOptions(str(path)))


@pytest.mark.parametrize(
    ("version", "settings", "arguments", "own"),
    [
        ("2.4.0", {}, {"training": True}, True),
        ("2.4.0", {}, {"training": False}, False),
        ("2.4.0", {"trainable": False}, {"training": True}, False),
        ("2.2.4", {"trainable": False}, {"training": 1}, True),
        ("1.2.2", {"mode": 2}, {}, True),
    ],
)
def test_batch_norm_in_training_mode_uses_each_images_own_statistics(
    chain, version, settings, arguments, own
):
    layer = ("BatchNormalization", "b", {"epsilon": 0.25, **settings}, [2, 2], [1, 1], [3, 3], [0.75, 0.75])
    source, x = chain(layer, version=version, arguments=arguments), np.concatenate([X, 5 * X])
    mean, variance = (x.mean((2, 3), keepdims=True), x.var((2, 3), keepdims=True)) if own else (3, 0.75)
    np.testing.assert_allclose(output(source, x), 2 * (x - mean) / np.sqrt(variance + 0.25) + 1, atol=1e-5)
    assert any("training mode" in note for note in source.notes) == own


def test_dropout_in_training_mode_is_left_out_with_a_note(chain):
    assert "random" in chain(("Dropout", "d", {}), arguments={"training": True}).notes[0]
    assert not chain(("Dropout", "d", {})).notes


def test_flatten_puts_channels_that_come_first_last(chain):
    flat = ("Permute", "p", {"dims": [3, 1, 2]}), ("Flatten", "f", {"data_format": "channels_first"})
    assert np.array_equal(output(chain(*flat, ("Reshape", "r", {"target_shape": [4, 6, 2]}))), X)
    with pytest.raises(ModelError, match="mixes pixels and channels"):
        chain(*flat, ("Reshape", "r", {"target_shape": [2, 4, 6]}))


def test_bfloat16_weights(chain, tmp_path):
    chain(("Dense", "d", {"units": 1, "use_bias": False}, [[0], [0]]))
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        del file["model_weights/d/w0"]
        file["model_weights/d/w0"] = np.array([[0x3FC0], [0xC000]], "<u2").view("V2")  # 1.5 and -2
    source = read_keras(tmp_path / "model.h5", ReadOptions())
    np.testing.assert_allclose(output(source), 1.5 * X[:, :1] - 2 * X[:, 1:], atol=1e-6)


def test_an_input_that_only_the_loss_reads_is_not_fed(chain):
    assert chain(("Dropout", "d", {}), inputs=("weight_map", "image")).graph.input_channels == 2


def test_attention_is_refused_in_one_line(chain):
    with pytest.raises(ModelError, match=r"\A.*attention between pixels, first in layer 'a'.*\Z"):
        chain(LAMBDA, ("MultiHeadAttention", "a", {}), arguments={"value": ["image", 0, 0]})


def test_scaling_is_offered_only_for_a_lambda_that_reads_the_image(chain):
    for layers, offered in ([LAMBDA], True), ([("ReLU", "r", {}), LAMBDA], False):
        with pytest.raises(ModelError, match="--lambda custom=RULE") as caught:
            chain(*layers)
        assert ("1/255" in str(caught.value)) == offered


@pytest.mark.parametrize("rule", ["slice:0:1", "slice:...,5", "slice::,::2", "slice::,:,:,:,1:"])
def test_a_slice_that_does_not_fit_names_the_axes(chain, rule):
    with pytest.raises(InputError, match="axes are N, H, W, C, with 2 channels"):
        chain(LAMBDA, lambdas={"custom": rule})


def test_only_an_architecture_that_fits_is_offered(tmp_path):
    weights = unpack("tf_keras-plain.hdf5.h5", tmp_path)
    unpack("keras3-sequential.weights.h5.json", tmp_path)
    with pytest.raises(ModelError, match=r"--architecture model\.json"):
        read_keras(weights, ReadOptions())
    (stardist := tmp_path / "config.json").write_text('{"n_dim": 2, "n_channel_in": 1, "n_rays": 32}')
    for options in ReadOptions(), ReadOptions(str(stardist)):
        with pytest.raises(ModelError, match=r"StarDist.*keras_model\.save") as caught:
            read_keras(weights, options)
        assert "--architecture" not in str(caught.value)
    unpack("tf_keras-plain.hdf5.h5.json", tmp_path)
    with pytest.raises(ModelError, match=r"--architecture .*tf_keras-plain\.hdf5\.h5\.json"):
        read_keras(weights, ReadOptions())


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
