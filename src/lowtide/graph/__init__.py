"""A traced step as plain data, with no framework in it."""

from lowtide.graph.ir import MADE, Allocator, Graph, Op, Piece, SliceLoop, Value, Work

__all__ = ["MADE", "Allocator", "Graph", "Op", "Piece", "SliceLoop", "Value", "Work"]
