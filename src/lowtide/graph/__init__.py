"""A traced step as plain data, with no framework in it."""

from lowtide.graph.ir import Graph, Op, Value

__all__ = ["Graph", "Op", "Value"]
