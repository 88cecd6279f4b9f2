"""How an ONNX file may be stored, what it says about its pixels, and all that is refused."""

import contextlib
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats import onnx_fixtures
from tests.formats.onnx_models import FREE, Net, helper, normal, onnx, read
from unetcl.errors import ModelError
from unetcl.formats.onnx import read_onnx
from unetcl.formats.source import ReadOptions

WEIGHTS = normal(2, 4, 3, 3)


def convolution(weights=WEIGHTS, **options):
    net = Net(**options)
    net.Conv("x", weights, name="head")
    return net


def external(location, **entries):
    model = convolution().model()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


@pytest.mark.parametrize("kind", ["FLOAT16", "DOUBLE", "BFLOAT16"])
def test_other_floats_become_float32(tmp_path, kind):
    kind = getattr(onnx.TensorProto, kind)
    stored = WEIGHTS.astype(helper.tensor_dtype_to_np_dtype(kind))
    weights = read(tmp_path, convolution(stored, kind=kind)).graph["head"].op.weights
    assert weights.dtype == np.float32
    assert np.array_equal(weights, stored.astype(np.float32))


def test_weights_listed_as_inputs_and_nodes_out_of_order(tmp_path):
    net = convolution()
    net.Relu("Conv_0")
    model = net.model()
    model.graph.input.insert(0, helper.make_tensor_value_info("constant_0", 1, WEIGHTS.shape))
    model.graph.node.reverse()
    assert read(tmp_path, model).graph.layers == ["x", "head", "Relu"]


def test_external_data_beside_the_model(tmp_path):
    (tmp_path / "weights.bin").write_bytes(b"skip" + WEIGHTS.tobytes())
    graph = read(tmp_path, external("weights.bin", offset=4, length=WEIGHTS.nbytes)).graph
    assert np.array_equal(graph["head"].op.weights, WEIGHTS)


def test_model_and_data_may_both_be_links_into_a_download_cache(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    for name, content in ("model.onnx", external("data").SerializeToString()), ("data", WEIGHTS.tobytes()):
        (blobs / name[::-1]).write_bytes(content)
        (snapshot / name).symlink_to(blobs / name[::-1])
    assert np.array_equal(read_onnx(snapshot / "model.onnx", ReadOptions()).graph["head"].op.weights, WEIGHTS)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    (outside := tmp_path / "other.bin").write_bytes(WEIGHTS.tobytes())
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(outside)
    with pytest.raises(ModelError, match="outside the model's folder"):
        read(folder, external({"relative": "../other.bin", "absolute": outside, "link": "link"}[way]))


def test_external_data_that_is_missing_or_short(tmp_path):
    with pytest.raises(ModelError, match=r"'weights\.bin', which is missing"):
        read(tmp_path, external("weights.bin"))
    (tmp_path / "weights.bin").write_bytes(WEIGHTS.tobytes()[:-1])
    with pytest.raises(ModelError, match=r"needs bytes 0 to 288 of 'weights\.bin', which has 287"):
        read(tmp_path, external("weights.bin"))


def test_sizes_declared_beyond_the_file(tmp_path):
    model = convolution().model()
    model.graph.initializer[0].dims[0] = 1 << 40
    with pytest.raises(ModelError, match="'constant_0' does not hold the numbers"):
        read(tmp_path, model)
    net = Net()
    net.Conv("x", net.ConstantOfShape([1 << 20, 4, 1 << 10, 3]))
    with pytest.raises(ModelError, match="far beyond the file's size"):
        read(tmp_path, net)
    net = Net()
    net.Pad("x", net.ConstantOfShape(net.Mul(net.Shape("x"), 64)))
    with pytest.raises(ModelError, match="far beyond the file's size"):
        read(tmp_path, net)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_name_their_layer(tmp_path, value):
    with pytest.raises(ModelError, match="'head' has weights that are NaN or infinite"):
        read(tmp_path, convolution(np.where(WEIGHTS > 1, value, WEIGHTS)))


def test_weights_that_do_not_fit_name_their_layer(tmp_path):
    with pytest.raises(ModelError, match=r"'head' cannot take 1×3×8×8 .* for 4 channels"):
        read(tmp_path, convolution(dims=(1, 3, 8, 8)))


def test_one_message_lists_every_node_in_the_way_and_no_other(tmp_path):
    net = Net()
    net.Cos("x", name="unused")
    x = net.Relu(net.Sin("x", name="first"))
    x = net.Resize(x, "", "", net.Max(net.Shape(x), 1), mode="area", name="second")
    net.Warp(net.Floor(net.Conv(x, WEIGHTS), name="third"), domain="custom", name="fourth")
    with pytest.raises(ModelError) as error:
        read(tmp_path, net)
    listed = [line.split(":")[0].strip() for line in str(error.value).splitlines()[1:-1]]
    assert listed == ["'first' (Sin)", "'second' (Resize)", "'third' (Floor)", "'fourth' (custom.Warp)"]


def to_a_multiple(net):
    pads = net.Mul(net.Mod(net.Neg(net.Shape("x")), 32), [0, 0, 1, 1])
    return net.Relu(net.Pad("x", net.Concat([0, 0, 0, 0], pads, axis=0)))


SQUARE = (1, 4, 4, 4)  # on which no mix-up of axes shows in the shapes
REFUSED = {
    "not over the channels alone": (SQUARE, 11, lambda n: n.Softmax("x", axis=1)),
    "not over the channels": (SQUARE, 13, lambda n: n.Softmax("x")),
    "laid out as 1×C×W×H": (SQUARE, 13, lambda n: n.Conv(n.Transpose("x", perm=[0, 1, 3, 2]), WEIGHTS)),
    "rows and columns are swapped": (SQUARE, 13, lambda n: n.Transpose("x", perm=[0, 1, 3, 2])),
    "on different axes": (SQUARE, 13, lambda n: n.Mul("x", n.Sigmoid(n.Transpose("x", perm=[0, 1, 3, 2])))),
    "varies over more than the channels": (SQUARE, 13, lambda n: n.Add("x", normal(4))),
    "which is not the channels": (SQUARE, 13, lambda n: n.Concat("x", "x", axis=2)),
    "splits the channels": (SQUARE, 13, lambda n: n.Reshape("x", [1, 2, 8, 4])),
    "only some of the image's axes": (SQUARE, 13, lambda n: n.ReduceSum("x", [2])),
    "in their own order": (SQUARE, 13, lambda n: n.Slice("x", [3], [0], [2], [-1])),
    "pads the batch": (SQUARE, 13, lambda n: n.Pad("x", [1, 0, 0, 0, 0, 0, 0, 0])),
    "pads the channels": (SQUARE, 13, lambda n: n.Pad("x", [0, 1, 0, 0, 0, 0, 0, 0], mode="edge")),
    "attribute 'threshold' is not": (SQUARE, 13, lambda n: n.Relu("x", threshold=1.0)),
    "select_last_index is 1": (SQUARE, 13, lambda n: n.ArgMax("x", axis=1, select_last_index=1)),
    "only its first output": (
        SQUARE,
        13,
        lambda n: n.Relu(n.MaxPool("x", kernel_shape=[2, 2], outputs=2)[1]),
    ),
    "export a batch of one": (
        (2, 4, 4, 4),
        15,
        lambda n: n.BatchNormalization("x", *normal(4, 4), training_mode=1),
    ),
    "channels of each pixel": (SQUARE, 17, lambda n: n.LayerNormalization("x", normal(4))),
    "no adaptive pooling": (SQUARE, 13, lambda n: n.Relu(n.GatherND("x", [[0, 1]]))),
    r"\A.*attention between pixels.*\Z": (SQUARE, 13, lambda n: n.MatMul(n.Sin("x"), n.Cos("x"))),
    "only as a part of": (SQUARE, 13, lambda n: n.Mul("x", n.Erf("x"))),
    "into whole numbers": (SQUARE, 13, lambda n: n.Cast("x", to=7)),
    "training mode": (SQUARE, 13, lambda n: n.Dropout("x", 0.5, True)),
    "quantised": (SQUARE, 13, lambda n: n.QuantizeLinear("x", 0.1)),
    "export the model with a fixed size": (FREE, 13, to_a_multiple),
    "follows the image's size": (
        FREE,
        13,
        lambda n: n.MaxPool(to_a_multiple(n), kernel_shape=[32, 32], strides=[32, 32]),
    ),
    "has 1-D convolutions": ((1, 4, 8), 13, lambda n: n.Conv("x", WEIGHTS[..., 0])),
    "is 2-D, in a 3-D network": (
        (1, 4, 8, 8, 8),
        13,
        lambda n: n.Conv(n.Conv("x", normal(4, 4, 1, 1, 1)), WEIGHTS),
    ),
    "7 or newer": (FREE, 6, lambda n: n.Relu("x")),
    "newer than the onnx package": (FREE, 999, lambda n: n.Relu("x")),
    "nothing gives": (FREE, 13, lambda n: n.Add("x", "y")),
    "in a circle": (FREE, 13, lambda n: n.Add("x", "Add_0")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_read_rightly_is_refused(tmp_path, message):
    dims, opset, build = REFUSED[message]
    build(net := Net(dims, opset))
    with pytest.raises(ModelError, match=message):
        read(tmp_path, net)


def test_a_function_that_calls_itself_is_refused(tmp_path):
    net = Net()
    net.Again("x", domain="local")
    net.functions.append(helper.make_function("local", "Again", ["x"], ["Again_0"], net.nodes, []))
    with pytest.raises(ModelError, match="call themselves"):
        read(tmp_path, net)


def test_names_are_unique_and_no_paths(tmp_path):
    net, x = Net(), "x"
    for name in "../../etc/a b", "Act", "act", "", "", "\n", "/up/up.1/Tanh":
        x = net.Tanh(x, name=name)
    assert read(tmp_path, net).graph.layers[1:] == [
        "etc.a_b",
        "Act",
        "act_2",
        "Tanh",
        "Tanh_2",
        "layer",
        "up.1.Tanh",
    ]


def test_a_class_for_the_whole_image_is_left_out(tmp_path):
    net = convolution()
    source = read(tmp_path, net.model("Conv_0", net.Flatten(net.GlobalAveragePool("x"))))
    assert source.graph.outputs == ("head",)
    assert "no image" in source.notes[0]


@pytest.mark.parametrize(
    ("method", "start"),
    [
        ("unit", lambda n: "x"),
        ("unit", lambda n: n.Div(n.Sub("x", 0.45), 0.22)),
        ("unit", lambda n: n.Sub(n.Mul("x", 255.0), 110.0)),
        ("none", lambda n: n.Div("x", 255.0)),
        ("none", lambda n: n.Div(n.Sub("x", 127.5), 127.5)),
        ("none", lambda n: n.Sub(n.Gather("x", [2, 1, 0, 3], axis=1), 110.0)),
        ("none", lambda n: n.BatchNormalization("x", *np.float32([[1] * 4, [0] * 4, [120] * 4, [4000] * 4]))),
    ],
)
def test_a_model_that_rescales_for_itself_gets_pixels_as_they_are(tmp_path, method, start):
    net = Net()
    net.Conv(start(net), WEIGHTS)
    assert read(tmp_path, net).recipe.preprocessing.method == method


def test_an_input_of_bytes_must_be_cast_first(tmp_path):
    net = Net(kind=onnx.TensorProto.UINT8)
    net.Conv(net.Cast("x", to=1), WEIGHTS)
    assert read(tmp_path, net).recipe.preprocessing.method == "none"
    net.Cast(net.Add("x", "x"), to=1)
    with pytest.raises(ModelError, match="whole numbers"):
        read(tmp_path, net)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModelError, match=r'pip install "unetcl\[onnx\]"'):
        read(tmp_path, convolution())


@settings(max_examples=100)
@given(st.data())
def test_damage_gives_a_clear_error_or_a_model(tmp_path_factory, data):
    content = bytearray(onnx_fixtures.load("residual_script_static")[0].SerializeToString())
    path, places = tmp_path_factory.getbasetemp() / "damaged.onnx", st.integers(0, len(content) - 3)
    path.write_bytes(content[: data.draw(places)])
    with pytest.raises(ModelError):
        read_onnx(path, ReadOptions())
    content[data.draw(places)] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    with contextlib.suppress(ModelError):
        assert read_onnx(path, ReadOptions()).graph.outputs


def test_an_activation_with_the_image_as_a_surplus_input_is_named(tmp_path):
    net = Net()
    net.Relu(1.0, "x", name="odd")
    with pytest.raises(ModelError, match=r"odd.*do not fit"):
        read(tmp_path, net)


def test_every_attribute_of_the_standard_is_known_to_its_rule():
    """Those that are missing here are refused by name."""
    from unetcl.formats.onnx.attributes import KNOWN
    from unetcl.formats.onnx.walk import RULES

    schemas = [op for op in onnx.defs.get_all_schemas_with_history() if op.name in RULES and not op.domain]
    schemas = [op for op in schemas if 7 <= op.since_version <= 21]
    assert len(schemas) > 100
    assert not {
        (op.name, name) for op in schemas for name in op.attributes if name not in KNOWN.get(op.name, ())
    }
