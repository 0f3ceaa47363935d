"""Traces a function, and turns the trace into programs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from lowtide.backends.protocol import Call, Program
from lowtide.backends.tensorflow import functions, nodes, private
from lowtide.backends.tensorflow.disk_calls import swap_errors
from lowtide.backends.tensorflow.emit import Emitter
from lowtide.backends.tensorflow.functions import Assembler
from lowtide.backends.tensorflow.lowering import Lowered
from lowtide.backends.tensorflow.prepare import prepare
from lowtide.backends.tensorflow.tape import forbid_gradient
from lowtide.backends.tracing import trace_error
from lowtide.errors import LowtideError, UnsupportedError
from lowtide.graph import Graph
from lowtide.graph.ir import MOST_OPERATIONS
from lowtide.planning.schedule import Schedule, without_frees

_NEEDS_A_VALUE = ("symbolic tf.Tensor", "symbolic `tf.Tensor`", "SymbolicTensor", "eager execution")


def concrete_function(flat: Callable[..., Any], call: Call) -> Any:
    """Trace a function of the call's tensors."""
    specs = [
        tf.TensorSpec(None if tensor.shape.rank is None else shape, tensor.dtype)
        for tensor, shape in zip(call.tensors, call.shapes, strict=True)
    ]
    return bounded_function(flat, specs)


def bounded_function(flat: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> Any:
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

    return tf.function(bounded, autograph=False).get_concrete_function(*specs)


def trace(fn: Callable[..., Any], call: Call, repeatable: bool = False) -> "Trace":
    def flat(*tensors: tf.Tensor) -> Any:
        args, kwargs = call.rebuild(tensors)
        return converted(*args, **kwargs)

    converted = private.with_autograph(fn)
    with explaining_failure():
        return Trace(concrete_function(flat, call), repeatable)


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


@dataclass(frozen=True)
class _Variable:
    variable: tf.Variable

    @property
    def name(self) -> str:
        return str(self.variable.name).removesuffix(":0")

    def read(self) -> np.ndarray:
        return np.array(self.variable.numpy())

    def write(self, value: np.ndarray) -> None:
        self.variable.assign(value)


class Trace:
    def __init__(self, concrete: Any, repeatable: bool) -> None:
        self.concrete = concrete
        self._repeatable = repeatable
        self._traced = concrete.graph.as_graph_def(add_shapes=True)
        self._arguments = [tensor.op.name for tensor in concrete.inputs]
        self._results = [nodes.parse_port(tensor.name) for tensor in concrete.outputs]
        self._effects = [op.name for op in concrete.graph.control_outputs]
        if repeatable:
            functions.seed_all(self._traced)

    @property
    def graph(self) -> Graph:
        return self._optimized[0].graph

    def plain_peak(self) -> int | None:
        return None

    def dtypes(self) -> set[str]:
        return {tf.as_dtype(dtype).name for dtype in {s.dtype for s in self._optimized[0].specs}}

    def variables(self) -> list[_Variable]:
        return [_Variable(variable) for variable in self.concrete.graph.variables]

    def plain(self, stream: int) -> Program:
        seeded = any(map(functions.is_seeded, functions.random_nodes(self._traced)))
        if not seeded or not (stream or self._repeatable):
            return lambda tensors: self.concrete(*tensors)
        assembler = Assembler(nodes.library_of(self._traced))
        tensors = {
            (tensor.op.name, 0): assembler.argument(tensor.dtype.as_datatype_enum)
            for tensor in self.concrete.inputs
        }
        body = nodes.graph_body(self._traced, self._arguments, self._results)
        functions.copy_nodes(assembler, body.nodes, tensors)
        for port, tensor in zip(self._results, self.concrete.outputs, strict=True):
            assembler.result(tensors[port], tensor.dtype.as_datatype_enum)
        for name in self._effects:
            assembler.require(name)
        return self._program(assembler.finish(stream, optimize=True))

    def emit(self, schedule: Schedule, limit: int, stream: int, swap: str | None) -> Program:
        lowered, library = self._optimized
        emitter = Emitter(lowered, Assembler(library), swap)
        emitter.take(lowered.arguments)
        for step in without_frees(schedule):
            emitter.step(step)
        emitter.end_swapping()
        emitter.give(lowered.graph.outputs)
        return self._program(emitter.assembler.finish(stream, optimize=False))

    @cached_property
    def _optimized(self) -> tuple[Lowered, nodes.Library]:
        return prepare(self.concrete, self.concrete.inputs, self._traced)

    def _program(self, function: private.Function) -> Program:
        concrete = self.concrete

        def program(tensors: Sequence[tf.Tensor]) -> Any:
            inputs = [*tensors, *concrete.captured_inputs]
            inputs = [tf.convert_to_tensor(tensor) for tensor in inputs]
            with swap_errors():
                outputs = function(inputs)
            for output, traced in zip(outputs, concrete.outputs, strict=True):
                output.set_shape(traced.shape)
            private.variables_accessed(concrete.graph.variables)
            forbid_gradient(outputs, inputs, _no_gradient)
            return concrete.function_type.pack_output(outputs)

        return program


def _no_gradient() -> Exception:
    return UnsupportedError(
        "A gradient was asked for through lowtide.function, whose budget covers only what runs "
        "inside it. Move the tape and its gradient() call into the function."
    )
