"""Turns a traced function into programs: as it is, or as a row of separately compiled segments."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax

from lowtide.backends import protocol
from lowtide.backends.jax.capture.compiler import Executable, Source
from lowtide.backends.jax.capture.lowering import equation_for, rewritten
from lowtide.backends.jax.capture.whole import Whole
from lowtide.backends.jax.emit.executor import emit
from lowtide.backends.jax.jaxpr.equations import Equation, is_in_host_memory, size_of
from lowtide.backends.protocol import Program
from lowtide.graph import Graph
from lowtide.graph.compilation import Compilation
from lowtide.graph.passes.donation import with_donations
from lowtide.graph.passes.fusion import fused
from lowtide.planning.allocator import peak_with
from lowtide.planning.ladder import Plan
from lowtide.planning.segments import Segment, Segmenter
from lowtide.planning.slicing.pricing import Sliceable


class Trace(protocol.Trace):
    """A step whose plan runs in segments, as it does on a CPU or with a disk.

    `step` is what gets planned, and `plain` is the same call as jax.jit would compile it. `graph`
    is that of `step` before fusion, if there is one already.
    """

    def __init__(self, step: Whole, plain: Whole, graph: Graph | None = None) -> None:
        self._step, self._plain = step, plain
        self._flat, self._compiler = step.flat, step.compiler
        self._unfused = graph or rewritten(step.flat, step.compiler)
        rates, on_gpu = step.compiler.rates, not step.compiler.on_cpu
        self._segmenter = Segmenter(
            self._unfused, rates, self._allocated, self._finish, on_gpu, self._prepare
        )

    @property
    def graph(self) -> Graph:
        return self._segmenter.graph

    def savepoint(self, tensors: Sequence[Any]) -> Callable[[], bool]:
        has_effects = any(equation.source.effects for equation in self._flat.equations)
        arrays = [tensor for tensor in tensors if isinstance(tensor, jax.Array)]
        return lambda: not (has_effects or any(array.is_deleted() for array in arrays))

    def plain_peak(self) -> int | None:
        resident = self.graph.resident
        if self._compiler.on_cpu:
            return resident + self._plain.compile(self._plain.flat.equations).allocated
        compilation = self.compiled(None)
        return peak_with(resident, compilation.allocated) if compilation else None

    def refine(self, plan: Plan | None, limit: int) -> bool:
        return self._segmenter.refine(plan, limit)

    def compiled(self, plan: Plan | None) -> Compilation | None:
        return None if plan else self._plain.report(self._plain.flat.equations)

    def plain(self, stream: int) -> Program:
        return self._plain.program(self._plain.flat.equations)

    def emit(self, plan: Plan, limit: int, stream: int, swap: str | None) -> Program:
        steps = self._segmenter.steps(plan, limit)
        run = emit(self._flat, self._step.successors, steps, self._compile, swap)
        return self._step.as_program(run)

    def sliceable(self) -> Sliceable | None:
        if self._compiler.shardings:  # a slice of a sharded axis would lie on one device
            return None
        return Sliceable(self._unfused, self._compiler.rates, self._fused)

    def sliced(self, graph: Graph) -> "Trace":
        return type(self)(self._step.for_graph(graph), self._plain, graph)

    def _fused(self, graph: Graph) -> Graph:
        return fused(graph, self._compiler.rates)

    @cached_property
    def _equation_of_op(self) -> list[Equation]:
        return [equation_for(op, self._flat) for op in self._unfused.ops]

    def _allocated(self, segment: Segment) -> int:
        """Return what a segment allocates. For a card that is not here, 0 keeps the estimate."""
        return 0 if self._compiler.card else self._compile(segment).allocated

    def _compile(self, segment: Segment) -> Executable:
        return self._compiler.compile(*self._source(segment), is_segment=True)

    def _prepare(self, segments: Iterable[Segment]) -> None:
        # A GPU's compiler times kernels and takes memory, so it must work alone.
        if self._compiler.on_cpu:
            self._compiler.compile_segments(map(self._source, segments))

    def _source(self, segment: Segment) -> Source:
        equations = [self._equation_of_op[member] for member in segment.members]
        return equations, segment.inputs, segment.outputs

    def _finish(self, graph: Graph) -> Graph:
        """Return the graph with the sizes that its values have on one device."""
        compiler, avals = self._compiler, self._flat.avals
        values = list(graph.values)
        if compiler.shardings:
            made = [v for op in graph.ops for v in op.outputs if size_of(avals[v])]
            compiler.spread(self._equation_of_op, self._step.inputs, made)
        for value, sharding in compiler.shardings.items():
            if is_in_host_memory(avals[value]):
                continue
            elements = math.prod(sharding.shard_shape(avals[value].shape))
            values[value] = replace(values[value], size=elements * avals[value].dtype.itemsize)
        return with_donations(replace(graph, values=tuple(values)), self._step.successors)
