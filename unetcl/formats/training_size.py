"""The layers that tie a network's answer to the size of the images that it was trained on."""

from contextlib import suppress

from unetcl.errors import ShapeError
from unetcl.graph import Graph, Node, Shape, ops
from unetcl.graph.shape import Size

_MOST_CELLS = 8  # on an axis, that adaptive pooling leaves in pyramids such as PSPNet's


def frozen_pool(graph: Graph, trained_size: Size | None) -> str | None:
    """The first pooling that looks like an adaptive one whose window an exporter has fixed.

    On an image of another size it averages another share of the image than it did in training.
    """
    pools = [(node, node.op) for node in graph if isinstance(node.op, ops.Pool) and _is_wide(node.op)]
    if pools and trained_size:
        with suppress(ShapeError):
            shapes = graph.shapes(Shape(1, graph.input_channels, *trained_size))
            return _first([node for node, _ in pools if min(shapes[node.name].size) <= _MOST_CELLS])
    return _first([node for node, pool in pools if max(pool.kernel) >= _MOST_CELLS])


def patch_notice(graph: Graph, trained_size: Size | None, global_layer: str | None) -> str | None:
    """For a run on a whole image that is not of the trained size, or may not be.

    Where that size is unknown, a global mean alone earns no notice: half of all encoders have one.
    """
    norm = _first([node for node in graph if isinstance(node.op, ops.GroupNorm)])
    if layer := global_layer if trained_size else norm:
        cause = f"Layer {layer!r} depends on the whole image"
    elif layer := frozen_pool(graph, trained_size):
        cause = f"Layer {layer!r} pools over a window that suits one size of image"
    else:
        return None
    if not trained_size:
        return (
            f"{cause}. If the model was trained on patches, run it on patches: give their size with --patch."
        )
    patch = "x".join(map(str, trained_size))
    return (
        f"{cause}, and the model was made for {patch} pixels. "
        f"If it was trained on patches, run it on patches: --patch {patch}."
    )


def _is_wide(pool: ops.Pool) -> bool:
    """Whether its windows lie side by side, and are larger than those that a network shrinks by."""
    return pool.stride == pool.kernel and max(pool.kernel) > (2 if pool.kind == "average" else 4)


def _first(nodes: list[Node]) -> str | None:
    return (nodes[0].part_of or nodes[0].name) if nodes else None
