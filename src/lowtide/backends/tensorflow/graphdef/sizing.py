"""Works out the shapes in a graph with open sizes, for inputs of given sizes.

Such a graph computes many shapes from others. Importing it follows all of that in one pass, where
Grappler's inference takes a round of constant folding for each link.
"""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow.graphdef import nodes
from lowtide.backends.tensorflow.graphdef.shape_inference import Shapes

Sizes = Mapping[str, tuple[int, ...]]
"""Shapes by the names of a function's inputs."""


def as_if_sized(graph_def: Any, sizes: Sizes) -> tuple[Shapes, dict[str, Any]]:
    """Return each node's shapes, and the axes of each sum, which a gradient takes from shapes.

    Raises ValueError if the graph does not take inputs of these sizes.
    """
    ops = _imported(graph_def, sizes).get_operations()
    shapes = {op.name: [_dims(tensor.shape) for tensor in op.outputs] for op in ops}
    return shapes, {op.name: tf.get_static_value(op.inputs[1]) for op in ops if op.type == "Sum"}


def with_sizes(graph_def: Any, sizes: Sizes) -> Any:
    """Return a copy of a traced graph in which each shape that follows from `sizes` is constant."""
    graph, fixed = _imported(graph_def, sizes), _copy(graph_def)
    for proto in fixed.node:
        if proto.op != "Shape":
            continue
        shape = graph.get_operation_by_name(proto.name).inputs[0].shape
        if shape.is_fully_defined():
            dtype = tf.as_dtype(proto.attr["out_type"].type)
            value = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(shape.as_list(), dtype))
            types = nodes.attribute_type(dtype)
            proto.CopyFrom(nodes.new_node(proto.name, "Const", dtype=types, value=value))
    return fixed


def _imported(graph_def: Any, sizes: Sizes) -> tf.Graph:
    sized, graph = _copy(graph_def), tf.Graph()
    for proto in sized.node:
        proto.attr.pop("_class", None)
        if proto.name in sizes:
            proto.attr["shape"].shape.CopyFrom(tf.TensorShape(sizes[proto.name]).as_proto())
    with graph.as_default():
        tf.import_graph_def(sized, name="")
    return graph


def _copy(graph_def: Any) -> Any:
    copy = tf.compat.v1.GraphDef()
    copy.CopyFrom(graph_def)
    return copy


def _dims(shape: tf.TensorShape) -> tuple[int, ...] | None:
    return None if shape.rank is None else tuple(-1 if size is None else size for size in shape)
