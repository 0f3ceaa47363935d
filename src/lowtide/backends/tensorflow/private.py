"""Every use of TensorFlow's private interfaces, each with the reason that it is needed."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.core.function.polymorphism import function_type
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import op_def_registry
from tensorflow.python.grappler import cluster, item, tf_optimizer
from tensorflow.python.ops import handle_data_util, resource_variable_ops
from tensorflow.python.util import _pywrap_util_port

# GraphDef and NodeDef have public names, but the message for a function has none.
FunctionDef = function_pb2.FunctionDef


def op_definition(name: str) -> Any:
    """An operation's signature, or None. Nothing public says what is stateful."""
    return op_def_registry.get(name)


def uses_onednn() -> bool:
    """oneDNN decides kernels' scratch and the CPU's allocator, and its default varies."""
    return bool(_pywrap_util_port.IsMklEnabled())


def resource_spec(handle: tf.Tensor) -> tuple[int, Any] | None:
    """The dtype and shape proto behind a resource handle, for shape inference."""
    data = handle_data_util.get_resource_handle_data(handle)
    if data is None or len(data.shape_and_type) != 1:
        return None
    return data.shape_and_type[0].dtype, data.shape_and_type[0].shape


def function_config() -> Any:
    """A copy of the options that tf.function would run with, the user's settings included."""
    options = context.context().function_call_options
    return tf.compat.v1.ConfigProto.FromString(options.config_proto_serialized)


def run_grappler(meta_graph: Any, config: Any, device: str) -> Any:
    """Optimise a graph. Publicly that happens only as it runs, too late to plan for."""
    named = device_properties_pb2.NamedDevice(name=device)
    named.properties.type = tf.DeviceSpec.from_string(device).device_type
    # A virtual cluster opens no session and leaves the allocators alone.
    return tf_optimizer.OptimizeGraph(
        config, meta_graph, verbose=False, cluster=cluster.Cluster(devices=[named])
    )


def infer_shapes(meta_graph: Any) -> dict[str, list[Any]]:
    """Each node's output properties. Importing the graph to get them is ten times slower."""
    return dict(item.Item(meta_graph).GetOpProperties())


def memory_limit(device: str) -> int:
    """The size of a device's pool, which get_memory_info leaves out."""
    spec = tf.DeviceSpec.from_string(device)
    name = f"/device:{spec.device_type}:{spec.device_index}"
    devices = device_lib.list_local_devices(context.context().config)
    return next(int(found.memory_limit) for found in devices if found.name == name)


def with_autograph(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Convert `fn` as tf.function would. tf.autograph.to_graph takes only plain functions."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    converted: Callable[..., Any] = autograph.convert(recursive=True, conversion_ctx=enabled)(fn)
    return converted


def record_operation(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    variables: Sequence[tf.Variable],
    backward: Callable[..., Any],
) -> None:
    """Put an operation on the active tapes. tf.custom_gradient leaks through a registry."""
    if record.could_possibly_record():
        for variable in variables:
            resource_variable_ops.variable_accessed(variable)
        record.record_operation("Lowtide", list(outputs), list(inputs), backward)


class Function:
    """A FunctionDef, known to the runtime for as long as this object lives.

    The public way, importing a GraphDef into a tf.function, builds a Python object for every
    node and then lets Grappler undo the plan.
    """

    def __init__(self, definition: Any, library: Sequence[Any], optimize: bool) -> None:
        self._types = [argument.type for argument in definition.signature.output_arg]
        self._atomic = _register(definition, [_register(body, []) for body in library])
        config = function_config()
        config.graph_options.rewrite_options.disable_meta_optimizer |= not optimize
        self._options = context.FunctionCallOptions(config_proto=config)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Run it, or add a call to the graph being built. No tape records either."""
        name = self._atomic.name
        if not tf.executing_eagerly():
            tf.compat.v1.get_default_graph()._add_function_recursive(self._atomic)
            config = self._options.config_proto_serialized
            call = atomic_function.partitioned_call_op(name, inputs, True, self._types, config)
            return list(call.outputs)
        runtime = context.context()
        previous, runtime.function_call_options = runtime.function_call_options, self._options
        try:
            return list(runtime.call_function(name, list(inputs), len(self._types)) or ())
        finally:
            runtime.function_call_options = previous


def _register(definition: Any, children: list[Any]) -> Any:
    runtime = context.context()
    runtime.add_function_def(definition)
    return atomic_function.AtomicFunction(
        definition.signature.name, runtime, function_type.FunctionType([]), children
    )
