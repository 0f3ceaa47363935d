"""Runs TensorFlow's graph optimiser before planning, so that what is planned is what runs."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.devices import Device
from lowtide.backends.tensorflow.graphdef import shape_inference
from lowtide.backends.tensorflow.graphdef.directives import is_stateless_draw
from lowtide.backends.tensorflow.graphdef.nodes import KEEP, is_cut
from lowtide.backends.tensorflow.graphdef.shapes import is_known
from lowtide.backends.tensorflow.graphdef.sizing import Sizes
from lowtide.errors import UnsupportedError
from lowtide.notices import caution

_CYCLIC = {"Switch", "Merge", "Enter", "Exit", "NextIteration", "RefSwitch", "VariableV2"}


def optimize(
    graph_def: Any,
    inputs: Sequence[tf.Tensor],
    keep: Sequence[str],
    device: Device,
    fuse: bool,
    xla: bool = False,
    sizes: Sizes | None = None,
) -> tuple[Any, shape_inference.Shapes]:
    """Return the graph folded, pruned, fused and with calls inlined, and each node's output shapes.

    Fused kernels are for a CPU: which exist on a GPU is settled at run time, and XLA has none.
    `xla` says that the plain step would be compiled, and so would not pass through Grappler.
    `sizes` replace the traced shapes of some inputs.
    """
    placeholders = {tensor.op.name: index for index, tensor in enumerate(inputs)}
    meta_graph = shape_inference.meta_graph(graph_def, [*keep, *placeholders])
    # Fusion and the choice between implementations look at a node's device.
    default = f"/job:localhost/replica:0/task:0{device.name}"
    for proto in list(meta_graph.graph_def.node):
        proto.device = proto.device or default
        proto.attr.pop("_class", None)
        if (index := placeholders.get(proto.name)) is not None:
            described = argument_type(inputs[index], sizes)
            shape_inference.declare_argument(meta_graph.graph_def, proto, index, *described)
    is_for_xla = xla or private.is_compiling()
    functions = meta_graph.graph_def.library.function
    for protos in (meta_graph.graph_def.node, *(function.node_def for function in functions)):
        for proto in protos:
            # Folding a draw whose seed is constant would give it other numbers than XLA's.
            if is_cut(proto) or (is_for_xla and is_stateless_draw(proto.op)):
                proto.attr[KEEP].b = True
    config, capability = _config(fuse, xla), _capability(device)
    options = config.graph_options.rewrite_options
    if device.gpu and options.auto_mixed_precision == options.ON and not any(capability):
        caution(
            "a planned step gets no auto_mixed_precision on a GPU that is not NVIDIA's. Use a "
            "Keras mixed precision policy instead."
        )
    optimized = private.run_grappler(meta_graph, config, default, capability)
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


def argument_type(tensor: tf.Tensor, sizes: Sizes | None = None) -> tuple[int, Any, bool]:
    """Return the dtype and shape proto of a tensor or of its variable, and which it is."""
    dtype, resource = tensor.dtype.as_datatype_enum, tensor.dtype == tf.resource
    behind = private.resource_spec(tensor) if resource else None
    shape = tf.TensorShape((sizes or {}).get(tensor.op.name, tensor.shape))
    return *(behind or (dtype, shape.as_proto())), resource


def _capability(device: Device) -> tuple[int, int]:
    """Return a GPU's compute capability, or zeros if it has none."""
    if device.card:
        return device.card.capability
    visible = tf.config.get_visible_devices("GPU") if device.gpu else []
    if not visible:
        return 0, 0
    # There are more logical devices than cards if a card has been divided.
    index = min(tf.DeviceSpec.from_string(device.name).device_index, len(visible) - 1)
    details = tf.config.experimental.get_device_details(visible[index])
    major, minor = details.get("compute_capability") or (0, 0)
    return major, minor


def _config(fuse: bool, xla: bool) -> Any:
    config = private.function_config()
    # Naming this executor keeps cond and while_loop as single operations.
    config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"
    # A plan is never clustered, and Grappler fuses less if it expects that.
    optimizer_options = config.graph_options.optimizer_options
    optimizer_options.global_jit_level = optimizer_options.OFF
    options = config.graph_options.rewrite_options
    options.min_graph_nodes = -1
    options.memory_optimization = options.NO_MEM_OPT
    options.layout_optimizer = options.OFF
    # Otherwise a large Fill becomes a constant, and so does any mask that is made from it.
    options.experimental_disable_compressed_tensor_optimization = True
    if not fuse:
        options.remapping = options.OFF
    if xla:
        options.auto_mixed_precision = options.OFF
        options.auto_mixed_precision_mkl = options.OFF
        options.auto_mixed_precision_onednn_bfloat16 = options.OFF
    return config
