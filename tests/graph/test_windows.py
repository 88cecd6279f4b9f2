import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graph.networks import SHAPE, networks, tensors_of
from unetcl.backends.numpy import evaluate
from unetcl.graph import Shape, Window, ops
from unetcl.graph.builder import RandomGraph
from unetcl.graph.windows import needed_windows


def only(values, window):
    """NaN outside the window."""
    inside = np.s_[..., window.top : window.bottom, window.left : window.right]
    kept = np.full_like(values, np.nan)
    kept[inside] = values[inside]
    return kept


@settings(max_examples=100)
@given(networks(), st.integers(0, 9), st.integers(0, 13), st.integers(1, 3))
def test_nothing_outside_the_windows_reaches_the_wanted_output(graph, top, left, size):
    wanted, expected = Window(top, left, top + size, left + size), tensors_of(graph)
    windows = needed_windows(graph, graph.shapes(SHAPE), wanted)
    tensors = {}
    for node in graph:
        if node.name in windows:
            value = evaluate(node.op, *map(tensors.get, node.inputs)) if node.inputs else expected[node.name]
            tensors[node.name] = only(value, windows[node.name])
    np.testing.assert_array_equal(tensors[graph.outputs[0]], only(expected[graph.outputs[0]], wanted))


def test_window_grows_by_each_kernel_and_stride_and_no_more():
    net = RandomGraph(1)
    first = net.conv(net.input, 1, (3, 5))
    net.conv(first, 1, stride=(2, 1), padding=(1, 1, 1, 1))
    graph = net.graph()
    windows = needed_windows(graph, graph.shapes(Shape(1, 1, 40, 40)), Window(5, 0, 7, 10))
    assert (windows[first], windows[net.input]) == ((9, 0, 14, 11), (8, 0, 15, 13))


def test_a_global_op_needs_its_whole_input():
    net = RandomGraph(1)
    net.add(ops.Binary("multiply"), net.input, net.add(ops.GlobalPool("max"), net.input))
    graph = net.graph()
    assert needed_windows(graph, graph.shapes(Shape(1, 1, 8, 9)), Window(2, 2, 3, 3))[net.input] == (
        0,
        0,
        8,
        9,
    )
