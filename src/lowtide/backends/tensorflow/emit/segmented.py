"""A planned step under jit_compile as a row of XLA programs, with the effects between them."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import tensorflow as tf

from lowtide.backends.protocol import Program
from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.capture.lowering import Lowered
from lowtide.backends.tensorflow.devices import Device
from lowtide.backends.tensorflow.emit import compiler
from lowtide.backends.tensorflow.emit.emitter import Emitter, add_operation
from lowtide.backends.tensorflow.emit.trace import Trace
from lowtide.backends.tensorflow.graphdef import nodes
from lowtide.backends.tensorflow.graphdef.functions import Assembler
from lowtide.graph import Graph, Op
from lowtide.graph.compilation import Compilation
from lowtide.graph.passes.fusion import fused
from lowtide.notices import caution
from lowtide.planning.allocator import peak_with
from lowtide.planning.ladder import Plan
from lowtide.planning.segments import Segment, Segmenter

SCRAMBLE = "StatelessRandomGetKeyCounter"
"""A barrier follows it, or XLA fuses it into a draw and scrambles the seed for each element."""

_SMALL_CONSTANT = 1024  # elements; a larger one is passed in, and not copied into each program


class CompiledTrace(Trace):
    """`concrete` was traced with jit_compile."""

    xla = True
    _shared = (*Trace._shared, "_compiler")

    @property
    def graph(self) -> Graph:
        return self._segmenter.graph

    def plain_peak(self) -> int | None:
        if compilation := self.compiled(None):
            return peak_with(self.graph.resident, compilation.allocated)
        return None if self._plain_bytes is None else self.graph.resident + self._plain_bytes

    def compiled(self, plan: Plan | None) -> Compilation | None:
        return None if plan else self._compiler.report(self.concrete.name)

    def refine(self, plan: Plan | None, limit: int) -> bool:
        return self._segmenter.refine(plan, limit)

    def plain(self, stream: int) -> Program:
        chosen = [self.concrete]

        def program(tensors: Sequence[tf.Tensor]) -> Any:
            try:
                return chosen[-1](*tensors)
            except tf.errors.InvalidArgumentError as error:
                if len(chosen) > 1 or "on XLA_" not in error.message:
                    raise
                reason = error.message.partition("on XLA_")[2].partition(": ")[2].partition(" (")[0]
            message = f"XLA cannot compile {reason}, so this step runs without jit_compile."
            caution(message)
            copy = self._copied(stream)
            chosen.append(lambda *tensors: copy(tensors))
            return copy(tensors)

        return program

    def _fused(self, graph: Graph) -> Graph:
        return fused(graph, self._prepared.rates)

    def _follow(self, emitter: Emitter, plan: Plan, limit: int) -> None:
        for step in self._segmenter.steps(plan, limit):
            if not isinstance(step, Segment):
                emitter.step(step)
            elif step.apart or not self._programs.is_worthwhile(step):
                for member in step.members:
                    emitter.run(member)
            else:
                emitter.call(step, self._programs.name_of(step))

    @cached_property
    def _programs(self) -> "_Programs":
        return _Programs(self._prepared.parts[0], self._prepared.library, self._prepared.device)

    @cached_property
    def _segmenter(self) -> Segmenter:
        lowered = self._prepared.parts[0]
        graph = replace(lowered.graph, ops=tuple(_marked(op, lowered) for op in lowered.graph.ops))
        rates, on_gpu = self._prepared.rates, self._prepared.device.gpu
        return Segmenter(graph, rates, self._programs.allocated, on_gpu=on_gpu)

    @cached_property
    def _compiler(self) -> compiler.Compiler:
        return compiler.Compiler(self.concrete, self._prepared.device)

    @cached_property
    def _plain_bytes(self) -> int | None:
        """What the plain step adds on a CPU."""
        return None if self._prepared.device.gpu else self._compiler.allocated(self.concrete.name)


def add_barrier(assembler: Assembler, tensors: Sequence[str], dtypes: Sequence[int]) -> list[str]:
    """Return copies of `tensors` that XLA can neither see through nor use before all exist."""
    types = tf.compat.v1.AttrValue(list={"type": dtypes})
    barrier = nodes.new_node("barrier", "XlaOptimizationBarrier", T=types)
    return assembler.tensors(assembler.add(barrier, tensors))


def _marked(op: Op, lowered: Lowered) -> Op:
    """Mark an operation that has to stay outside compiled programs.

    XLA gets the pure operations on arrays of known sizes.
    """
    graph, kind = lowered.graph, lowered.type_of(op)
    values = (*op.inputs, *op.outputs)
    if (
        op.effect
        or op.kind == "cut"
        or not op.outputs
        or not lowered.inexact.isdisjoint(values)
        or any(graph.values[value].device or not lowered.spec(value).is_dense for value in values)
        or (kind == "Const" and lowered.spec(op.outputs[0]).elements > _SMALL_CONSTANT)
    ):
        return replace(op, apart=True)
    return op


class _Programs:
    """Equal segments are one function, which the runtime compiles once."""

    def __init__(self, lowered: Lowered, library: Any, device: Device) -> None:
        self._lowered, self._library, self._device = lowered, library, device
        self._known: dict[Hashable, tuple[str, int | None]] = {}

    def is_worthwhile(self, segment: Segment) -> bool:
        """Small operations are left to TensorFlow, except that XLA draws other random numbers."""
        kinds = (self._lowered.type_of(self._lowered.graph.ops[m]) for m in segment.members)
        is_large = segment.paced or any(self._lowered.graph.paced[m] for m in segment.members)
        return bool(segment.outputs) and (
            is_large or any(kind.startswith("Stateless") for kind in kinds)
        )

    def allocated(self, segment: Segment) -> int | None:
        """Return what a segment allocates. 0 keeps the estimate, as for a card that is not here."""
        return (
            self._find(segment)[1] if self.is_worthwhile(segment) and not self._device.card else 0
        )

    def name_of(self, segment: Segment) -> str:
        return self._find(segment)[0]

    def _node(self, member: int) -> nodes.Node:
        return self._lowered.node(self._lowered.graph.ops[member])

    def _find(self, segment: Segment) -> tuple[str, int | None]:
        assembler = self._assemble(segment)
        definition = assembler.definition
        specs = tuple(map(self._lowered.spec, segment.inputs))
        key = definition.SerializeToString(deterministic=True), specs
        if key not in self._known:
            function, definition = assembler.finish_compiled()
            given = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
            arguments = private.XlaArguments(given, [], self._lowered.device)
            allocated = compiler.allocated(function.name, arguments)
            self._library[function.name] = definition
            self._known[key] = function.name, allocated
        return self._known[key]

    def _assemble(self, segment: Segment) -> Assembler:
        lowered, assembler = self._lowered, Assembler(self._library)
        tensors = {value: assembler.argument(lowered.spec(value).dtype) for value in segment.inputs}
        for place, member in enumerate(segment.members):
            op, proto = lowered.graph.ops[member], self._node(member).proto
            attributes = {key: value for key, value in proto.attr.items() if key[0] != "_"}
            bare = tf.compat.v1.NodeDef(name=f"n{place}", op=proto.op, attr=attributes)
            added = add_operation(assembler, op, bare, [tensors[value] for value in op.inputs])
            made = assembler.tensors(added)
            if proto.op == SCRAMBLE:
                made = add_barrier(assembler, made, [lowered.spec(v).dtype for v in op.outputs])
            tensors.update(zip(op.outputs, made, strict=True))
        for value in segment.outputs:
            assembler.result(tensors[value], lowered.spec(value).dtype)
        return assembler
