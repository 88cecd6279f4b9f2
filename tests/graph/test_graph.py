import numpy as np
import pytest

from unetcl.errors import ModelError, ShapeError
from unetcl.graph import Graph, Node, Shape, ops
from unetcl.graph.builder import RandomGraph, random_unet

INPUT = Node("image", ops.Input(3))
RELU = ops.Activation("relu")


def conv(kernel, **options):
    return ops.Conv(np.zeros((5, 3, *kernel), np.float32), np.zeros(5, np.float32), **options)


@pytest.mark.parametrize(
    ("nodes", "outputs", "message"),
    [
        ([Node("a", RELU, ("image",))], ["a"], "exactly one image input"),
        ([INPUT, Node("second", ops.Input(1))], ["second"], "exactly one image input"),
        ([INPUT, Node("image", RELU, ("image",))], ["image"], "Two layers are named 'image'"),
        ([INPUT, Node("a", RELU, ("b",)), Node("b", RELU, ("a",))], ["b"], "'a' reads 'b'"),
        ([INPUT], ["missing"], "not among its layers"),
        ([INPUT], [], "not among its layers"),
    ],
)
def test_malformed_graph_is_refused(nodes, outputs, message):
    with pytest.raises(ModelError, match=message):
        Graph(tuple(nodes), tuple(outputs))


@pytest.mark.parametrize(
    ("op", "size"),
    [
        (conv((3, 5)), (8, 9)),
        (conv((3, 3), stride=(2, 3), padding="same"), (5, 5)),
        (conv((3, 3), dilation=(2, 1), padding=(1, 0, 0, 2)), (7, 13)),
        (ops.ConvTranspose(np.zeros((5, 3, 3, 2)), np.zeros(5), (2, 3), (1, 0, 0, -1)), (20, 39)),
        (ops.Pool("max", (3, 2), (2, 2)), (4, 6)),
        (ops.Pool("max", (3, 2), (2, 2), ceil_mode=True), (5, 7)),
        (ops.Resize("linear", (1.5, 0.5)), (15, 6)),
        (ops.Pad((1, -2, 3, 0)), (14, 11)),
        (ops.GlobalPool("max"), (1, 1)),
    ],
)
def test_output_size_of_10_by_13(op, size):
    assert op.output_shape(Shape(2, 3, 10, 13))[2:] == size


def test_same_padding_puts_the_odd_pixel_last_and_same_lower_first():
    shape = Shape(1, 3, 10, 13)
    assert conv((2, 4), padding="same").pads(shape) == (0, 1, 1, 2)
    assert conv((2, 4), padding="same_lower").pads(shape) == (1, 2, 0, 1)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (conv((3, 3), padding="same", dilation=(1, 2**31 - 1)), "window of 4,294,967,295 pixels"),
        (conv((3, 3), padding="same", dilation=(1025, 1)), "padding of 1,025 pixels"),
        (conv((3, 3), stride=(2**31 - 1, 1)), "stride of 2,147,483,647 pixels"),
        (ops.Pool("max", (2, 2), (2, 2), (0, 5000, 0, 0)), "padding of 5,000 pixels"),
        (ops.ConvTranspose(conv((2, 2)).weights, conv((2, 2)).bias, crop=(0, 0, -9999, 0)), "crop of 9,999"),
        (ops.Pad((2**30, 0, -(2**30), 0)), "padding of 1,073,741,824 pixels"),
    ],
)
def test_an_absurd_window_is_refused_by_name(op, message):
    with pytest.raises(ModelError, match=f"'odd' has a {message}"):
        Graph((INPUT, Node("odd", op, ("image",))), ("odd",))


def test_wide_but_real_windows_are_accepted():
    wide = Node("wide", conv((3, 3), padding="same", dilation=(1024, 512)), ("image",))
    whole = Node("whole", ops.Pool("average", (4096, 4096), (4096, 4096)), ("wide",))
    assert Graph((INPUT, wide, whole), ("whole",)).shapes(Shape(1, 3, 4096, 4096))["whole"][2:] == (1, 1)


def test_shape_error_names_the_layer_and_both_shapes():
    with pytest.raises(ShapeError, match=r"'concat_\d+' cannot take 1×8×6×8 and 1×4×7×8"):
        random_unet(4, 1).shapes(Shape(1, 3, 7, 8))


def test_shape_error_names_the_layer_that_a_node_is_part_of():
    nodes = INPUT, Node("inner", conv((7, 7)), ("image",), "block"), Node("block", RELU, ("inner",))
    with pytest.raises(ShapeError, match=r"'block'.*nothing would be left"):
        Graph(nodes, ("block",)).shapes(Shape(1, 3, 6, 20))


def test_wrong_channel_count_is_a_shape_error():
    with pytest.raises(ShapeError, match=r"1×4×8×8.*3 channels"):
        random_unet(4, 1).shapes(Shape(1, 4, 8, 8))


def test_only_axes_of_length_one_are_broadcast():
    net = RandomGraph(4)
    net.add(ops.Binary("add"), net.input, net.add(ops.Pad((0, 0, 0, 1)), net.input))
    with pytest.raises(ShapeError, match="equal in both, or 1"):
        net.graph().shapes(Shape(1, 4, 3, 3))
    with pytest.raises(ValueError, match="equal in both, or 1"):
        ops.Binary("add").output_shape(Shape(1, 4, 3, 3), Shape(1, 2, 3, 3))


def test_an_op_without_its_geometry_cannot_be_defined():
    with pytest.raises(TypeError, match="Flip must define output_size, reach, step, inset"):

        class Flip(ops.Op):
            def output_channels(self, *channels):
                return channels[0]


def test_images_and_volumes_do_not_stand_in_for_each_other():
    with pytest.raises(ShapeError, match=r"1×3×8×8 \(N×C×H×W\): it is made for 3 spatial axes"):
        random_unet(4, 1, rank=3).shapes(Shape(1, 3, 8, 8))
    with pytest.raises(ValueError, match=r"'stride' cannot be \[2, 2\] for a window of 3 axes"):
        ops.Pool("max", (2, 2, 2), (2, 2))


def test_random_unet_has_the_parameters_of_zf_unet_224():
    arrays = [value for node in random_unet() for value in vars(node.op).values() if hasattr(value, "size")]
    assert sum(array.size for array in arrays) == 31_466_753


def test_op_cannot_be_changed_and_shows_its_fields():
    op = ops.Activation("clip", beta=6.0)
    with pytest.raises(AttributeError):
        op.beta = 1.0
    assert repr(op) == "Activation(kind='clip', alpha=0.0, beta=6.0)"
