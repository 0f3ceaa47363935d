"""Functions that the runtime knows, and calls from them into Python."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.core.function.polymorphism import function_type
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.ops import (
    script_ops,
)

from lowtide.backends.tensorflow.private.graphs import function_config

# GraphDef and NodeDef have public names, but the message for a function has none.
FunctionDef = function_pb2.FunctionDef

# The public `sync_devices` calls it, but only after it has asked other workers' devices too.
async_wait = context.async_wait


def memory_of(tensor: tf.Tensor) -> np.ndarray:
    """Return an eager tensor's own memory. numpy() copies it, and memoryview knows no bfloat16."""
    return np.asarray(tensor._numpy())


_callbacks: weakref.WeakSet["Callback"] = weakref.WeakSet()


def may_call_python() -> bool:
    """Whether the runtime's threads could call any Python function other than a `Callback`."""
    own = {callback.token for callback in _callbacks.copy()}
    return not own.issuperset(script_ops._py_funcs._funcs.copy())


class Callback(script_ops.EagerFunc):  # type: ignore[misc]
    """A Python function that nodes can call by `token`, for as long as this object lives.

    tf.py_function needs a graph under construction, and holds its arguments for a gradient.
    """

    def __init__(self, fn: Callable[..., Any], tensors: bool) -> None:
        self._fn = fn
        self.op = "EagerPyFunc" if tensors else "PyFunc"
        self.token: str = script_ops._py_funcs.insert(self if tensors else fn)
        _callbacks.add(self)

    def __call__(self, device: str, token: str, args: Sequence[tf.Tensor]) -> Any:
        return self._fn(*args)


class Function:
    """A FunctionDef, known to the runtime for as long as this object lives.

    The public way, importing a GraphDef into a tf.function, builds a Python object for every
    node and then lets Grappler undo the plan.
    """

    def __init__(self, definition: Any, library: Sequence[Any], optimize: bool) -> None:
        self._types = [argument.type for argument in definition.signature.output_arg]
        self._atomic = _register(definition, [_register(body, []) for body in library])
        self.name: str = definition.signature.name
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
