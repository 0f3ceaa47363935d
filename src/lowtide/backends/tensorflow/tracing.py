"""Traces a function."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from lowtide.backends.protocol import Call
from lowtide.backends.tensorflow import devices, open_sizes, private
from lowtide.backends.tensorflow.emit.segmented import CompiledTrace
from lowtide.backends.tensorflow.emit.staged import StagedTrace
from lowtide.backends.tensorflow.emit.trace import Trace
from lowtide.backends.tensorflow.graphdef import functions
from lowtide.errors import LowtideError, UnsupportedError
from lowtide.graph.ir import MOST_OPERATIONS
from lowtide.notices import caution
from lowtide.runtime import one_program
from lowtide.runtime.user_code import trace_error

_NEEDS_A_VALUE = ("symbolic tf.Tensor", "symbolic `tf.Tensor`", "SymbolicTensor", "eager execution")


def concrete_function(flat: Callable[..., Any], call: Call, xla: bool = False) -> Any:
    """Trace a function of the call's tensors."""
    specs = [
        tf.TensorSpec(None if tensor.shape.rank is None else shape, tensor.dtype)
        for tensor, shape in zip(call.tensors, call.shapes, strict=True)
    ]
    return bounded_function(flat, specs, xla)


def bounded_function(
    flat: Callable[..., Any], specs: Sequence[tf.TensorSpec], xla: bool = False
) -> Any:
    def bounded(*tensors: tf.Tensor) -> Any:
        count = itertools.count()

        def check() -> None:
            if next(count) == MOST_OPERATIONS:
                raise UnsupportedError(
                    f"This step has over {MOST_OPERATIONS:,} operations, more than lowtide plans. "
                    "A Python loop is unrolled as it is traced: write it with lowtide.scan, which "
                    "traces one round."
                )

        with private.counting_operations(check):
            return flat(*tensors)

    return tf.function(bounded, autograph=False, jit_compile=xla or None).get_concrete_function(
        *specs
    )


def trace(fn: Callable[..., Any], call: Call, repeatable: bool = False, xla: bool = False) -> Trace:
    def flat(*tensors: tf.Tensor) -> Any:
        args, kwargs = call.rebuild(tensors)
        return converted(*args, **kwargs)

    converted = private.with_autograph(fn)
    if call.symbolic and private.is_compiling():
        caution("inside another function's jit_compile, XLA undoes the plan. Move it to this one.")
    with explaining_failure(), private.noting_replicas() as replicas:
        concrete = concrete_function(flat, call, xla)
        replicas = replicas or private.mirrored_devices(concrete)
        if xla and replicas:
            caution("under a distribution strategy, a planned step runs without jit_compile.")
        # XLA ignores the seeds of stateful draws, so two of its runs could not be compared.
        if xla and not replicas and not (repeatable and _draws(concrete)):
            is_staged = one_program.is_used(on_gpu=devices.current().gpu)
            return (StagedTrace if is_staged else CompiledTrace)(concrete, repeatable)
        return Trace(concrete_function(flat, call) if xla else concrete, repeatable, replicas)


def with_open_sizes(fn: Callable[..., Any], call: Call, xla: bool) -> Trace | None:
    """Trace a call whose shapes have None in them. Returns None if `fn` needs those sizes."""
    with open_sizes.noting_readers() as readers:
        try:
            traced = trace(fn, call, xla=xla)
        except Exception:  # a trace with all sizes raises it again, unless they were the cause
            return None
    return None if readers and not call.is_declared_open else traced


def _draws(concrete: Any) -> bool:
    return any(functions.random_nodes(concrete.graph.as_graph_def()))


@contextmanager
def explaining_failure() -> Iterator[None]:
    try:
        yield
    except LowtideError:
        raise
    except Exception as error:
        reason = next((line for line in str(error).splitlines() if _needs_a_value(line)), None)
        if reason is None:
            raise
        reason = reason.strip().replace("\x1b[1m", "").replace("\x1b[0m", "")
        raise trace_error(error, reason) from error


def _needs_a_value(line: str) -> bool:
    return any(phrase in line for phrase in _NEEDS_A_VALUE)
