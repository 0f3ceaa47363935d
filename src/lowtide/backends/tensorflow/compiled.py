"""A planned step under jit_compile: a row of small XLA programs, with the effects between them."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import tensorflow as tf

from lowtide.backends.protocol import Program
from lowtide.backends.tensorflow import kernels, nodes, private
from lowtide.backends.tensorflow.emit import Emitter, add_operation
from lowtide.backends.tensorflow.functions import Assembler
from lowtide.backends.tensorflow.lowering import Lowered
from lowtide.backends.tensorflow.trace import Trace
from lowtide.graph import Graph, Op
from lowtide.notices import caution
from lowtide.planning.ladder import Plan
from lowtide.planning.segments import Segment, Segmenter

_SMALL_CONSTANT = 1024  # elements; a larger one is passed in, and not copied into each program


class CompiledTrace(Trace):
    """`concrete` was traced with jit_compile."""

    xla = True

    @property
    def graph(self) -> Graph:
        return self._segmenter.graph

    def plain_peak(self) -> int | None:
        return None if self._plain_bytes is None else self.graph.resident + self._plain_bytes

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
        return _Programs(self._prepared.parts[0], self._prepared.library)

    @cached_property
    def _segmenter(self) -> Segmenter:
        lowered = self._prepared.parts[0]
        graph = replace(lowered.graph, ops=tuple(_marked(op, lowered) for op in lowered.graph.ops))
        return Segmenter(graph, self._prepared.rates, self._programs.allocated)

    @cached_property
    def _plain_bytes(self) -> int | None:
        captured = self.concrete.captured_inputs
        given = self.concrete.inputs[: len(self.concrete.inputs) - len(captured)]
        specs = list(map(tf.TensorSpec.from_tensor, given))
        device = self._prepared.parts[0].device
        return private.xla_allocations(self.concrete.name, specs, captured, device)


def _marked(op: Op, lowered: Lowered) -> Op:
    """XLA gets the pure operations on arrays of known sizes."""
    graph, kind = lowered.graph, lowered.body.nodes[op.source].op
    values = (*op.inputs, *op.outputs)
    if (
        op.effect
        or op.role == "cut"
        or not op.outputs
        or not lowered.inexact.isdisjoint(values)
        or any(graph.values[value].device or not lowered.spec(value).is_dense for value in values)
        or (kind == "Const" and lowered.spec(op.outputs[0]).elements > _SMALL_CONSTANT)
    ):
        return replace(op, apart=True)
    return replace(op, fusion=kernels.fusion(kind))


class _Programs:
    """Equal segments are one function, which the runtime compiles once."""

    def __init__(self, lowered: Lowered, library: Any) -> None:
        self._lowered, self._library = lowered, library
        self._known: dict[Hashable, tuple[str, int | None]] = {}

    def is_worthwhile(self, segment: Segment) -> bool:
        """Small operations are left to TensorFlow, except that XLA draws other random numbers."""
        kinds = (self._node(member).op for member in segment.members)
        is_large = segment.paced or any(self._lowered.graph.paced[m] for m in segment.members)
        return bool(segment.outputs) and (
            is_large or any(kind.startswith("Stateless") for kind in kinds)
        )

    def allocated(self, segment: Segment) -> int | None:
        return self._find(segment)[1] if self.is_worthwhile(segment) else 0

    def name_of(self, segment: Segment) -> str:
        return self._find(segment)[0]

    def _node(self, member: int) -> nodes.Node:
        return self._lowered.body.nodes[self._lowered.graph.ops[member].source]

    def _find(self, segment: Segment) -> tuple[str, int | None]:
        assembler = self._assemble(segment)
        definition = assembler.definition
        specs = tuple(map(self._lowered.spec, segment.inputs))
        key = definition.SerializeToString(deterministic=True), specs
        if key not in self._known:
            definition.attr[private.MUST_COMPILE].b = True
            function = assembler.finish(0, optimize=False)
            given = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
            allocated = private.xla_allocations(function.name, given, [], self._lowered.device)
            self._library[function.name] = definition
            self._known[key] = function.name, allocated
        return self._known[key]

    def _assemble(self, segment: Segment) -> Assembler:
        lowered, assembler = self._lowered, Assembler({})
        tensors = {value: assembler.argument(lowered.spec(value).dtype) for value in segment.inputs}
        for place, member in enumerate(segment.members):
            op, proto = lowered.graph.ops[member], self._node(member).proto
            attributes = {key: value for key, value in proto.attr.items() if key[0] != "_"}
            bare = tf.compat.v1.NodeDef(name=f"n{place}", op=proto.op, attr=attributes)
            added = add_operation(assembler, op, bare, [tensors[value] for value in op.inputs])
            if proto.op == "StatelessRandomGetKeyCounter":
                # Or XLA fuses it into the draw, and scrambles the seed again for each element.
                types = tf.compat.v1.AttrValue(list={"type": [tf.uint64.as_datatype_enum] * 2})
                barrier = nodes.new_node(f"b{place}", "XlaOptimizationBarrier", T=types)
                added = assembler.add(barrier, assembler.tensors(added))
            tensors.update(zip(op.outputs, assembler.tensors(added), strict=True))
        for value in segment.outputs:
            assembler.result(tensors[value], lowered.spec(value).dtype)
        return assembler
