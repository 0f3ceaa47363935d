"""Runs TensorFlow's graph optimiser before planning, so that what is planned is what runs."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import private, shape_inference
from lowtide.backends.tensorflow.devices import Device
from lowtide.backends.tensorflow.nodes import KEEP, is_cut
from lowtide.backends.tensorflow.shapes import is_known
from lowtide.errors import UnsupportedError

_CYCLIC = {"Switch", "Merge", "Enter", "Exit", "NextIteration", "RefSwitch", "VariableV2"}


def optimize(
    graph_def: Any, inputs: Sequence[tf.Tensor], keep: Sequence[str], device: Device, fuse: bool
) -> tuple[Any, shape_inference.Shapes]:
    """The graph folded, pruned, fused and with calls inlined, and each node's output shapes.

    Fused kernels are for a CPU: which exist on a GPU is settled at run time, and XLA has none.
    """
    placeholders = {tensor.op.name: index for index, tensor in enumerate(inputs)}
    meta_graph = shape_inference.meta_graph(graph_def, [*keep, *placeholders])
    # Fusion and the choice between implementations look at a node's device.
    default = f"/job:localhost/replica:0/task:0{device.name}"
    for proto in list(meta_graph.graph_def.node):
        proto.device = proto.device or default
        proto.attr.pop("_class", None)
        if (index := placeholders.get(proto.name)) is not None:
            described = argument_type(inputs[index])
            shape_inference.declare_argument(meta_graph.graph_def, proto, index, *described)
    functions = meta_graph.graph_def.library.function
    for protos in (meta_graph.graph_def.node, *(function.node_def for function in functions)):
        for proto in filter(is_cut, protos):
            proto.attr[KEEP].b = True
    optimized = private.run_grappler(meta_graph, _config(fuse), default)
    for proto in optimized.node:
        if proto.op in _CYCLIC:
            raise UnsupportedError(
                f"The step contains the TensorFlow 1 operation {proto.op} ({proto.name}), which "
                "lowtide cannot plan. Leave control flow v2 and resource variables switched on."
            )
        if proto.device == default:
            proto.device = ""
    meta_graph.graph_def.CopyFrom(optimized)
    inferred = shape_inference.graph_shapes(meta_graph)
    # Grappler drops the traced shapes, which also hold what set_shape declared.
    traced = {proto.name: proto for proto in graph_def.node}
    for proto in optimized.node:
        if not all(map(is_known, inferred[proto.name])) and proto.name in traced:
            proto.attr["_output_shapes"].CopyFrom(traced[proto.name].attr["_output_shapes"])
    return optimized, inferred


def argument_type(tensor: tf.Tensor) -> tuple[int, Any, bool]:
    """The dtype and shape proto of a tensor or of the variable behind it, and which it is."""
    dtype, resource = tensor.dtype.as_datatype_enum, tensor.dtype == tf.resource
    behind = private.resource_spec(tensor) if resource else None
    return *(behind or (dtype, tensor.shape.as_proto())), resource


def _config(fuse: bool) -> Any:
    config = private.function_config()
    # Naming this executor keeps cond and while_loop as single operations.
    config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
    options = config.graph_options.rewrite_options
    options.min_graph_nodes = -1
    options.memory_optimization = options.NO_MEM_OPT
    options.layout_optimizer = options.OFF
    if not fuse:
        options.remapping = options.OFF
    return config
