"""Where a kernel's rounding would show.

Rounding errors follow the largest input. They stand out once a clip has taken the large values away.
"""

from unetcl.graph import ops
from unetcl.graph.graph import Graph


def is_clip(op: ops.Op | None) -> bool:
    return isinstance(op, ops.Activation) and op.kind == "clip"


def before_inner_clips(graph: Graph) -> set[str]:
    """The tensors whose pixels reach a clip that a convolution follows.

    A clip at the network's end only trims a result that was trained to lie within it.
    """
    convolved: set[str] = set()
    found: set[str] = set()
    for node in reversed(graph.nodes):
        if node.name in convolved or isinstance(node.op, ops.Conv | ops.ConvTranspose):
            convolved.update(node.inputs)
        reaches = node.name in found or (is_clip(node.op) and node.name in convolved)
        if reaches and not isinstance(node.op, ops.GlobalPool):
            found.update(node.op.operands(node.inputs))
    return found
