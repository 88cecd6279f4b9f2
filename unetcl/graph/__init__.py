"""A network as a typed list of ops. It knows nothing of files or devices."""

from unetcl.graph.graph import Graph, Node
from unetcl.graph.shape import Shape, Window

__all__ = ["Graph", "Node", "Shape", "Window"]
