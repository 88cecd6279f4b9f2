from unetcl.graph import Shape
from unetcl.graph.builder import RandomGraph
from unetcl.graph.cost import flops, parameters


def test_costs_match_sums_done_by_hand():
    net = RandomGraph(4)
    conv = net.conv(net.input, 6, (3, 2), groups=2, stride=(2, 1))
    up = net.conv_transpose(conv, 5)
    norm = net.batch_norm(up)
    graph = net.graph()
    shapes = graph.shapes(Shape(1, 4, 10, 7))
    assert flops(graph[conv], shapes) == 2 * (6 * 5 * 7) * (2 * 3 * 2)
    assert flops(graph[up], shapes) == 2 * (5 * 10 * 14) * 6  # each output meets one tap of each channel
    assert [parameters(graph[name]) for name in (net.input, conv, up, norm)] == [0, 78, 125, 20]
