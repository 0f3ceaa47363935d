"""Every use of TensorFlow's private interfaces, each with the reason that it is needed."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.core.function.polymorphism import function_type
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context, core, imperative_grad, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import op_callbacks, op_def_registry, ops, random_seed
from tensorflow.python.grappler import cluster, item, tf_optimizer
from tensorflow.python.ops import (
    control_flow_util,
    gradients_util,
    handle_data_util,
    resource_variable_ops,
    script_ops,
)
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import _pywrap_util_port

# GraphDef and NodeDef have public names, but the message for a function has none.
FunctionDef = function_pb2.FunctionDef


@functools.lru_cache(maxsize=4096)
def op_definition(name: str) -> Any:
    """An operation's signature, or None. Nothing public says what is stateful."""
    return op_def_registry.get(name)


def uses_onednn() -> bool:
    """oneDNN decides kernels' scratch and the CPU's allocator, and its default varies."""
    return bool(_pywrap_util_port.IsMklEnabled())


def resource_spec(handle: tf.Tensor) -> tuple[int, Any] | None:
    """The dtype and shape proto behind a resource handle, for shape inference."""
    data = handle_data_util.get_handle_data(handle)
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


def with_callers_autograph(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Convert `fn` if the calling code is. The public tf_convert rewires a decorated function."""
    enabled = ag_ctx.control_status_ctx().status == ag_ctx.Status.ENABLED
    converted: Callable[..., Any] = autograph.convert(recursive=True, user_requested=False)(fn)
    return converted if enabled else fn


@contextmanager
def counting_operations(notice: Callable[[], None]) -> Iterator[None]:
    """Call `notice` before each operation is added to this graph."""
    graph = tf.compat.v1.get_default_graph()
    create = graph._create_op_internal

    def counted(*args: Any, **kwargs: Any) -> Any:
        notice()
        return create(*args, **kwargs)

    graph._create_op_internal = counted
    try:
        yield
    finally:
        del graph._create_op_internal


@contextmanager
def seeds_continued() -> Iterator[None]:
    """Every graph numbers its operations' seeds from zero, so two traces would draw alike."""
    graph, counts = tf.compat.v1.get_default_graph(), random_seed._graph_to_seed_dict
    outer, generator = graph.outer_graph, seed_generator() or graph  # set_seed makes a new one
    counts[graph] = max(counts.get(outer, 0), counts.get(generator, 0))
    yield
    counts[outer if outer.building_function else generator] = counts[graph]


@contextmanager
def replacing_results(replace: Callable[[tf.Operation], Any]) -> Iterator[None]:
    """Let `replace` give other results for each operation that this thread adds to any graph."""

    def callback(kind: Any, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        return replace(outputs[0].op) if outputs and tf.is_symbolic_tensor(outputs[0]) else None

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def enclosing_function(graph: tf.Graph) -> tf.Graph:
    """The graph itself, or for a branch or a loop's body the function that it is part of."""
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def set_attribute(op: tf.Operation, name: str, value: Any) -> None:
    op._set_attr(name, value)


def is_compiling() -> bool:
    """Whether the graph that is being traced will go through XLA."""
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def is_saving() -> bool:
    """An exported graph must hold nothing of ours."""
    return bool(save_context.in_save_context())


# Tapes. The public tf.custom_gradient leaks through a registry, and cannot see closed-over
# tensors or tell whether anything is watching.

stop_recording = record.stop_recording
eager_mode = context.eager_mode  # tf.init_scope would also pause the tapes
is_watched: Callable[[Sequence[tf.Tensor]], bool] = record.should_record_backprop
gradient_function = ops.get_gradient_function


def any_tape() -> bool:
    return bool(record.could_possibly_record())


def any_accumulator() -> bool:
    """Whether forward-mode differentiation is going on."""
    return bool(pywrap_tfe.TFE_Py_PackJVPs([])[0])


def record_operation(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Callable[..., Any]
) -> None:
    record.record_operation("Lowtide", list(outputs), list(inputs), backward)


def variables_accessed(variables: Sequence[tf.Variable]) -> None:
    for variable in variables:
        resource_variable_ops.variable_accessed(variable)


def variables_so_far(graph: tf.Graph) -> list[tf.Variable]:
    """`graph.variables` is filled only once tracing has ended."""
    return list(graph._watched_variables)


def count_tapes(tensors: Sequence[tf.Tensor]) -> int:
    """How many tapes watch any of `tensors`. Each takes a reference to what it records."""

    def marker(_: Any) -> None: ...

    probe, before = tf.constant(0.0), sys.getrefcount(marker)
    record_operation([probe], tensors, marker)
    return sys.getrefcount(marker) - before


def gradient_sources() -> list[Any]:
    """What the gradient that is being computed is with respect to. Its rules are not told."""
    names = {
        imperative_grad.imperative_grad.__code__: "sources",
        gradients_util._GradientsHelper.__code__: "xs",
    }
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code in names)
    return next((list(frame.f_locals[names[frame.f_code]]) for frame in frames), [])


def set_gradient(op: tf.Operation, gradient: Callable[..., Any]) -> None:
    op._gradient_function = gradient


def op_number(op: tf.Operation) -> int:
    """Larger for the later operations of a graph."""
    return int(op._id)


def copy_operation(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """The same operation on other inputs, in the current graph and on the current tapes."""
    attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
    dtypes = [tensor.dtype for tensor in op.outputs]
    with tf.device(op.device or None):
        graph = tf.compat.v1.get_default_graph()
        twin = graph._create_op_internal(
            op.type, list(inputs), dtypes, name=f"{op.name}/again", attrs=attributes
        )
    twin._gradient_function = op._gradient_function
    for new, old in zip(twin.outputs, op.outputs, strict=True):
        new.set_shape(old.shape)

    def backward(*upstream: Any) -> Any:
        rule = gradient_function(twin)
        found = rule(twin, *upstream) if rule else [None] * len(inputs)
        return found if isinstance(found, list | tuple) else [found]

    record_operation(twin.outputs, twin.inputs, backward)
    return twin


# Eager operations. Op callbacks come after the fact, too late to skip a variable's update or to
# answer in a kernel's place, so TensorFlow's entry points are replaced while a block runs.


def is_eager_tensor(value: Any) -> bool:
    return isinstance(value, ops.EagerTensor)


def tensor_id(tensor: tf.Tensor) -> int:
    """Never reused, and larger for later tensors."""
    return int(tensor._id)


def seed_generator() -> Any:
    """The random.Random from which eager operations get their seeds, once a seed is set."""
    return getattr(context.context(), "_rng", None)


@dataclass(frozen=True, slots=True)
class Operation:
    name: str
    inputs: Sequence[tf.Tensor]
    attributes: tuple[Any, ...]
    """Names and values in turn."""
    results: int
    run: Callable[[], list[tf.Tensor]]


class _Thread(threading.local):
    interceptor: Any = None
    hiding: list[int] | None = None
    """While outer tapes are paused: how many tapes the block itself has open."""


_thread = _Thread()
_hook_lock = threading.Lock()
_hook_users = 0
_originals: dict[str, Callable[..., Any]] = {}


def interceptor() -> Any:
    return _thread.interceptor


@contextmanager
def intercepting(handler: Any) -> Iterator[None]:
    """Send this thread's eager operations to `handler.execute` and `handler.recorded`."""
    previous, _thread.interceptor = _thread.interceptor, handler
    try:
        with _hooks_installed() if handler else nullcontext():
            yield
    finally:
        _thread.interceptor = previous


@contextmanager
def hidden_from_tapes() -> Iterator[None]:
    """Like stop_recording, but tapes opened inside work, and outer ones learn of variables."""
    previous, _thread.hiding = _thread.hiding, [0]
    try:
        with record.VariableWatcher() as watcher, stop_recording():
            yield
    finally:
        _thread.hiding = previous
    variables_accessed(watcher.watched_variables())


def _fast_path(*args: Any) -> Any:
    if _thread.interceptor is None:
        return _originals["TFE_Py_FastPathExecute"](*args)
    raise core._FallbackException  # the slow path converts the inputs and calls _execute


def _execute(handle: Any, device: str, name: Any, inputs: Any, attributes: Any, count: int) -> Any:
    def run() -> Any:
        return _originals["TFE_Py_Execute"](handle, device, name, inputs, attributes, count)

    handler = _thread.interceptor
    if handler is None or not all(map(is_eager_tensor, inputs)):
        return run()
    with intercepting(None), stop_recording():
        return handler.execute(
            Operation(tf.compat.as_str(name), inputs, attributes or (), count, run)
        )


def _record(name: str, outputs: Any, inputs: Any, *rest: Any) -> Any:
    if handler := _thread.interceptor:
        with intercepting(None):
            handler.recorded(outputs, inputs)
    return _originals["TFE_Py_TapeSetRecordOperation"](name, outputs, inputs, *rest)


def _counting_tapes(name: str, step: int) -> Callable[..., Any]:
    def hook(*args: Any) -> Any:
        if hiding := _thread.hiding:
            hiding[0] += step
            resume, pause = (
                pywrap_tfe.TFE_Py_TapeSetRestartOnThread,
                pywrap_tfe.TFE_Py_TapeSetStopOnThread,
            )
            (resume if hiding[0] > 0 else pause)()
        return _originals[name](*args)

    return hook


_HOOKS: dict[str, Callable[..., Any]] = {
    "TFE_Py_FastPathExecute": _fast_path,
    "TFE_Py_Execute": _execute,
    "TFE_Py_TapeSetRecordOperation": _record,
    "TFE_Py_TapeSetNew": _counting_tapes("TFE_Py_TapeSetNew", 1),
    "TFE_Py_TapeSetAdd": _counting_tapes("TFE_Py_TapeSetAdd", 1),
    "TFE_Py_TapeSetRemove": _counting_tapes("TFE_Py_TapeSetRemove", -1),
}


@contextmanager
def _hooks_installed() -> Iterator[None]:
    global _hook_users
    with _hook_lock:
        if not _hook_users:
            _originals.update((name, getattr(pywrap_tfe, name)) for name in _HOOKS)
            vars(pywrap_tfe).update(_HOOKS)
        _hook_users += 1
    try:
        yield
    finally:
        with _hook_lock:
            _hook_users -= 1
            if not _hook_users:
                vars(pywrap_tfe).update(_originals)


# Calls from a function into Python.


def memory_of(tensor: tf.Tensor) -> np.ndarray:
    """An eager tensor's own memory. numpy() copies it, and memoryview knows no bfloat16."""
    return np.asarray(tensor._numpy())


class Callback(script_ops.EagerFunc):  # type: ignore[misc]
    """A Python function that nodes can call by `token`, for as long as this object lives.

    tf.py_function needs a graph under construction, and holds its arguments for a gradient.
    """

    def __init__(self, fn: Callable[..., Any], tensors: bool) -> None:
        self._fn = fn
        self.op = "EagerPyFunc" if tensors else "PyFunc"
        self.token: str = script_ops._py_funcs.insert(self if tensors else fn)

    def __call__(self, device: str, token: str, args: Sequence[tf.Tensor]) -> Any:
        return self._fn(*args)


# Registered functions.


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


class _Atomic(atomic_function.AtomicFunction):  # type: ignore[misc]
    @property
    def graph(self) -> Any:
        raise AttributeError("graph")  # which tells as_graph_def to leave its nodes as they are


def _register(definition: Any, children: list[Any]) -> Any:
    runtime = context.context()
    runtime.add_function_def(definition)
    return _Atomic(definition.signature.name, runtime, function_type.FunctionType([]), children)
