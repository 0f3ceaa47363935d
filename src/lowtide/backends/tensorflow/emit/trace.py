"""Turns a traced function into programs: as it is, or in the order of a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from lowtide.backends import protocol
from lowtide.backends.protocol import Program, Rehearsal
from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.capture.lowering import Seen
from lowtide.backends.tensorflow.capture.prepare import Prepared, lowered_at, optimized
from lowtide.backends.tensorflow.emit.emitter import Emitter
from lowtide.backends.tensorflow.emit.rehearsal import rehearse
from lowtide.backends.tensorflow.emit.slices import kit_scratch, with_slices
from lowtide.backends.tensorflow.graphdef import functions, nodes
from lowtide.backends.tensorflow.graphdef.custom_gradients import forbid_gradient
from lowtide.backends.tensorflow.graphdef.effects import changes_only_variables
from lowtide.backends.tensorflow.graphdef.functions import Assembler
from lowtide.backends.tensorflow.swapping.callbacks import swap_errors
from lowtide.errors import UnsupportedError
from lowtide.graph import Graph
from lowtide.planning.ladder import Plan
from lowtide.planning.slicing.pricing import Sliceable
from lowtide.runtime.loops import choices
from lowtide.runtime.savepoints import saved

_Other = TypeVar("_Other", bound="Trace")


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


class Trace(protocol.Trace):
    xla = False
    _shared: tuple[str, ...] = (
        *("concrete", "_repeatable", "_replicas", "_traced"),
        *("_arguments", "_results", "_effects", "_given_rates", "_prepared"),
    )

    def __init__(self, concrete: Any, repeatable: bool, replicas: Sequence[str] = ()) -> None:
        self.concrete = concrete
        self._repeatable, self._replicas = repeatable, replicas
        self._traced = concrete.graph.as_graph_def(add_shapes=True)
        self._arguments = [tensor.op.name for tensor in concrete.inputs]
        self._results = [nodes.parse_port(tensor.name) for tensor in concrete.outputs]
        self._effects = [op.name for op in concrete.graph.control_outputs]
        self._given_rates = choices.given_rates()
        if repeatable:
            functions.seed_all(self._traced)

    @property
    def graph(self) -> Graph:
        return self._prepared.parts[0].graph

    @property
    def graph_def(self) -> Any:
        return self._traced

    @property
    def is_distributed(self) -> bool:
        return bool(self._replicas)

    def learn_sizes(self, tensors: Sequence[tf.Tensor], rehearsal: Rehearsal) -> None:
        if self.xla or self._replicas:  # XLA pads sizes to a bound
            return
        if seen := rehearse(self._prepared, _inputs(self.concrete, tensors), rehearsal):
            self._prepared = self._prepare(seen)

    def savepoint(self, tensors: Sequence[tf.Tensor]) -> Callable[[], bool]:
        body = nodes.graph_body(self._traced, self._arguments, self._results)
        library = nodes.library_of(self._traced)
        if self._replicas or not all(changes_only_variables(n, library) for n in body.nodes):
            return lambda: False
        return saved(self.variables())

    def variables(self) -> list[_Variable]:
        return [_Variable(variable) for variable in self.concrete.graph.variables]

    def plain(self, stream: int) -> Program:
        seeded = any(map(functions.is_seeded, functions.random_nodes(self._traced)))
        if not (self._repeatable or (seeded and stream)):
            return lambda tensors: self.concrete(*tensors)
        return self._copied(stream)

    def _copied(self, stream: int) -> Program:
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

    def emit(self, plan: Plan, limit: int, stream: int, swap: str | None) -> Program:
        prepared, assembler = self._prepared, Assembler(self._prepared.library)
        given = {
            t.op.name: assembler.argument(t.dtype.as_datatype_enum) for t in self.concrete.inputs
        }
        emitters = [Emitter(lowered, assembler, swap) for lowered in prepared.parts]
        for emitter, own in zip(emitters, (plan, *plan.peers), strict=True):
            lowered = emitter.lowered
            for value, name in zip(lowered.arguments, lowered.body.arguments, strict=True):
                emitter.tensors[value] = given.get(name, f"{name}:output:0")  # or it is a send
            self._follow(emitter, own, limit)
            emitter.end_swapping()
        results = [iter(lowered.graph.outputs) for lowered in prepared.parts]
        for maker in prepared.makers:
            emitters[maker].give([next(results[maker])])
        return self._program(assembler.finish(stream, optimize=False))

    def sliceable(self) -> Sliceable | None:
        if self._replicas or self._prepared.is_open:  # a loop's slices have fixed sizes
            return None
        graph, rates = self._prepared.parts[0].graph, self._prepared.rates
        return Sliceable(graph, rates, self._fused, kit_scratch=kit_scratch)

    def sliced(self, graph: Graph) -> "Trace":
        prepared = self._prepared
        lowered = with_slices(prepared.parts[0], graph, prepared.library, self.xla)
        return self.with_graph(replace(prepared, parts=[lowered]))

    def with_graph(self, prepared: Prepared) -> "Trace":
        """Return this trace with another form of its graph."""
        trace = self._as(type(self), without="_prepared")
        trace._prepared = prepared
        return trace

    def _fused(self, graph: Graph) -> Graph:
        return graph

    def _as(self, kind: type[_Other], without: str = "") -> _Other:
        """Return a trace of another kind, which shares what does not depend on a plan."""
        other = object.__new__(kind)
        vars(other).update({name: getattr(self, name) for name in self._shared if name != without})
        return other

    def _follow(self, emitter: Emitter, plan: Plan, limit: int) -> None:
        for step in plan.schedule:
            emitter.step(step)

    @cached_property
    def _prepared(self) -> Prepared:
        return self._prepare(None)

    def _prepare(self, seen: Seen | None) -> Prepared:
        step = optimized(self.concrete, self.concrete.inputs, self._traced, self.xla)
        return lowered_at(step, {}, replicas=self._replicas, seen=seen, speed=self._given_rates)

    def _program(self, function: private.Function) -> Program:
        concrete = self.concrete

        def program(tensors: Sequence[tf.Tensor]) -> Any:
            inputs = _inputs(concrete, tensors)
            with swap_errors():
                outputs = function(inputs)
            for output, traced in zip(outputs, concrete.outputs, strict=True):
                output.set_shape(traced.shape)
            private.variables_accessed(concrete.graph.variables)
            forbid_gradient(outputs, inputs, _no_gradient)
            return concrete.function_type.pack_output(outputs)

        return program


def _inputs(concrete: Any, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.convert_to_tensor(tensor) for tensor in (*tensors, *concrete.captured_inputs)]


def _no_gradient() -> Exception:
    return UnsupportedError(
        "A gradient was asked for through lowtide.function, whose budget covers only what runs "
        "inside it. Move the tape and its gradient() call into the function."
    )
