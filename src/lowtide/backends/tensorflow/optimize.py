"""Runs TensorFlow's graph optimiser before planning, so that what is planned is what runs."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.devices import Device
from lowtide.backends.tensorflow.shapes import Dims, dims_of, is_known
from lowtide.errors import UnsupportedError

_CYCLIC = {"Switch", "Merge", "Enter", "Exit", "NextIteration", "RefSwitch", "VariableV2"}


def optimize(
    graph_def: Any, inputs: Sequence[tf.Tensor], keep: Sequence[str], device: Device
) -> tuple[Any, dict[str, list[Dims]]]:
    """The graph folded, pruned, fused and with calls inlined, and each node's output shapes."""
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=graph_def)
    placeholders = {tensor.op.name: (index, tensor) for index, tensor in enumerate(inputs)}
    meta_graph.collection_def["train_op"].node_list.value.extend([*keep, *placeholders])
    # Fusion and the choice between implementations look at a node's device.
    default = f"/job:localhost/replica:0/task:0{device.name}"
    for proto in list(meta_graph.graph_def.node):
        proto.device = proto.device or default
        proto.attr.pop("_class", None)
        if proto.name in placeholders:
            _make_argument(meta_graph.graph_def, proto, *placeholders[proto.name])
    optimized = private.run_grappler(meta_graph, _config(device), default)
    for proto in optimized.node:
        if proto.op in _CYCLIC:
            raise UnsupportedError(
                f"The step contains the TensorFlow 1 operation {proto.op} ({proto.name}), which "
                "lowtide cannot plan. Leave control flow v2 and resource variables switched on."
            )
        if proto.device == default:
            proto.device = ""
    meta_graph.graph_def.CopyFrom(optimized)
    inferred = {
        name: [dims_of(output.shape) for output in outputs]
        for name, outputs in private.infer_shapes(meta_graph).items()
    }
    # Grappler drops the traced shapes, which also hold what set_shape declared.
    traced = {proto.name: proto for proto in graph_def.node}
    for proto in optimized.node:
        if not all(map(is_known, inferred[proto.name])) and proto.name in traced:
            proto.attr["_output_shapes"].CopyFrom(traced[proto.name].attr["_output_shapes"])
    return optimized, inferred


def _make_argument(graph_def: Any, proto: Any, index: int, tensor: tf.Tensor) -> None:
    """Grappler distrusts a placeholder's shape, so declare it in ways that it accepts."""
    proto.ClearField("attr")
    proto.attr["T"].type = tensor.dtype.as_datatype_enum
    argument = proto
    if tensor.dtype != tf.resource:
        argument = graph_def.node.add()
        argument.CopyFrom(proto)
        argument.name += "/unshaped"
        proto.op = "EnsureShape"
        proto.input.append(argument.name)
        proto.attr["shape"].shape.CopyFrom(tensor.shape.as_proto())
    elif spec := private.resource_spec(tensor):
        argument.attr["_handle_dtypes"].list.type.append(spec[0])
        argument.attr["_handle_shapes"].list.shape.append(spec[1])
    argument.op = "_Arg"
    argument.attr["index"].i = index


def _config(device: Device) -> Any:
    config = private.function_config()
    # Naming this executor keeps cond and while_loop as single operations.
    config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
    options = config.graph_options.rewrite_options
    options.min_graph_nodes = -1
    options.memory_optimization = options.NO_MEM_OPT
    options.layout_optimizer = options.OFF
    if device.gpu:
        # Which nodes have a GPU kernel is settled only at run time.
        options.remapping = options.OFF
    return config
