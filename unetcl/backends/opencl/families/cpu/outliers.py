"""Where Winograd's rounding would show.

A tile's rounding errors follow its largest input. They stand out once a clip has taken the large values away.
"""

from collections.abc import Container

from unetcl.graph import Graph, ops
from unetcl.graph.blocks import ConvBlock
from unetcl.graph.operands import is_clip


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


def loses_outliers(block: ConvBlock, before_clips: Container[str]) -> bool:
    """Whether the block reads values that no clip has bounded yet, and one bounds its results."""
    clipped = is_clip(block.activation) or block.name in before_clips
    return clipped and not all(source.clipped for source in block.sources)
