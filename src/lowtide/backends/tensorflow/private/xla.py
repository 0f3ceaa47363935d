"""Asks XLA about a function that the runtime knows, and adds XLA's own operations to a graph.

The public experimental_get_compiler_ir takes only a tf.function. The questions raise ValueError
if XLA cannot do what is asked.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python.eager import context

MUST_COMPILE = "_XlaMustCompile"
"""The attribute that jit_compile sets on a function and on its calls."""


class XlaArguments(NamedTuple):
    """What a function is compiled for."""

    specs: Sequence[tf.TensorSpec]
    captured: Sequence[tf.Tensor]
    device: str


def translate(function: str, arguments: XlaArguments) -> None:
    """Turn a function into HLO, without compiling that."""
    _compiler_ir(function, arguments, "hlo_serialized")


def stablehlo(function: str, arguments: XlaArguments) -> str:
    """Return the text of a function as a StableHLO module."""
    return _compiler_ir(function, arguments, "stablehlo").decode()


def optimized_hlo(function: str, arguments: XlaArguments) -> Any:
    """Compile a function, and return its HloProto, which has the buffer assignment."""
    serialized = _compiler_ir(function, arguments, "optimized_hlo_proto_serialized")
    return hlo_pb2.HloProto.FromString(serialized)


def _compiler_ir(function: str, arguments: XlaArguments, stage: str) -> bytes:
    device = tf.DeviceSpec.from_string(arguments.device)
    ask = context.context().get_compiler_ir
    if "platform_name" in inspect.signature(ask).parameters:  # TensorFlow 2.15 has none
        ask = partial(ask, platform_name=None)
    found: bytes = ask(
        device_name=tf.DeviceSpec("localhost", 0, 0).make_merged_spec(device).to_string(),
        function_name=tf.compat.as_str(function),
        flat_args=list(arguments.specs),
        captured_inputs=list(arguments.captured),
        stage=stage,
    )
    return found


def dynamic_update_slice(array: tf.Tensor, piece: tf.Tensor, begin: tf.Tensor) -> tf.Tensor:
    """Write a piece in place under XLA, where the public operation needs a constant position."""
    return gen_xla_ops.xla_dynamic_update_slice(array, piece, begin)


def optimization_barrier(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Hide values from XLA's simplifications. No public function adds this operation."""
    return list(gen_xla_ops.xla_optimization_barrier(tensors))
