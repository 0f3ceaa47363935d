"""A planned step as one XLA program, with barriers between its stages."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint

from lowtide.backends.jax.emit.trace import Trace
from lowtide.backends.jax.jaxpr.equations import Equation, is_dense, size_of
from lowtide.backends.protocol import Program
from lowtide.devices.links import HOST
from lowtide.graph import MADE, Graph
from lowtide.graph.compilation import Compilation
from lowtide.graph.passes.priority_fusion import fused_by_priority
from lowtide.planning.barriers import Barrier
from lowtide.planning.ladder import Plan
from lowtide.runtime.one_program import Stager

# Inside one program, these give a buffer another name and copy nothing.
_ALIASES = ("copy", "expand_dims", "reshape", "squeeze", "stop_gradient")


class StagedTrace(Trace):
    """A step whose plan runs as one program, as it does on a GPU."""

    @property
    def graph(self) -> Graph:
        return self._stager.graph

    def plain_peak(self) -> int | None:
        return super().plain_peak() or self._stager.plain_peak

    def refine(self, plan: Plan | None, limit: int) -> bool:
        return False

    def compiled(self, plan: Plan | None) -> Compilation | None:
        return self._step.report(list(self._equations(plan))) if plan else super().compiled(None)

    def for_swapping(self, swap: str) -> Trace:
        """Return this trace for the host, and the one in segments for a disk.

        Only the host's memory can be reached from inside a program.
        """
        return self if swap == HOST else self._in_segments

    def emit(self, plan: Plan, limit: int, stream: int, swap: str | None) -> Program:
        return self._step.program(list(self._equations(plan)))

    @cached_property
    def _in_segments(self) -> Trace:
        return Trace(self._step, self._plain, self._unfused)

    def _fused(self, graph: Graph) -> Graph:
        return fused_by_priority(graph, self._compiler.rates)

    @cached_property
    def _stager(self) -> Stager:
        return Stager(self._with_aliases(self._unfused), self._compiler.rates, self._finish)

    def _with_aliases(self, graph: Graph) -> Graph:
        values = list(graph.values)
        for op in graph.ops:
            is_traced = op.inputs and op.source != MADE
            if is_traced and self._flat.equations[op.source].source.primitive.name in _ALIASES:
                values[op.outputs[0]] = replace(values[op.outputs[0]], base=op.inputs[0])
        return replace(graph, values=tuple(values))

    def _has_layout(self, value: int) -> bool:
        aval = self._flat.avals[value]
        return is_dense(aval) and aval.ndim > 1 and size_of(aval) > 0

    def _equations(self, plan: Plan) -> Iterator[Equation]:
        """Yield the plan's equations in order.

        Barriers and copies are equations too, which give their operands' numbers new values.
        """
        flat, spaces = self._flat, jax.memory.Space
        barrier = _equation_of(jax.lax.optimization_barrier)
        to_host = _equation_of(partial(jax.device_put, device=spaces.Host))
        to_device = _equation_of(partial(jax.device_put, device=spaces.Device))
        row_major = cache(_row_major)
        results = set() if self._compiler.shardings else set(filter(self._has_layout, flat.results))
        for instruction in self._stager.instructions(plan):
            if isinstance(instruction, Barrier):
                tied = tuple(v for v in instruction.values if v < 0 or _is_array(flat.avals[v]))
                for value in filter(results.__contains__, tied):
                    yield Equation(row_major(flat.avals[value].ndim), (value,), (value,), "")
                yield Equation(barrier, tied, tied, "")
                continue
            action, target = instruction
            if action == "swap_out":
                yield Equation(to_host, (target,), (~target,), "")
            elif action == "swap_in":
                yield Equation(to_device, (~target,), (target,), "")
            else:
                yield self._replacements.get(target) or self._equation_of_op[target]

    @cached_property
    def _replacements(self) -> dict[int, Equation]:
        """For the equations that XLA would compile badly, by their operation, equivalent ones."""
        equations = [] if self._compiler.shardings else self._equation_of_op

        def named(*names: str) -> Iterator[tuple[int, Equation]]:
            return ((i, e) for i, e in enumerate(equations) if e.source.primitive.name in names)

        rectified = {e.source.outvars[0].aval for _, e in named("max", "select_n")}
        return {
            index: _with_own_zeros(equation)
            for index, equation in named("select_and_scatter_add")
            if equation.source.outvars[0].aval in rectified
        }


def _with_own_zeros(equation: Equation) -> Equation:
    """Give a pooling's gradient one more axis, so that the zeros it starts from are its own.

    XLA would merge them with those of a ReLU of the same shape, and then hold two such arrays from
    the start of the step to its end.
    """
    source = equation.source
    extra = {"window_dimensions": 1, "window_strides": 1, "padding": (0, 0)}
    params = source.params | {key: (new, *source.params[key]) for key, new in extra.items()}

    def scatter(*arrays: Any) -> Any:
        return source.primitive.bind(*(array[None] for array in arrays), **params)[0]

    with jax.core.eval_context():
        traced = jax.make_jaxpr(jax.jit(scatter))(*(atom.aval for atom in source.invars))
    return replace(equation, source=traced.eqns[0])


def _row_major(rank: int) -> Any:
    """Return an equation that gives its operand the layout of a program's results.

    A barrier would otherwise keep an updated weight in the layout of its gradient, and XLA would
    transpose the optimizer's state on the way in and again on the way out.
    """
    return _equation_of(partial(with_layout_constraint, layouts=Layout(tuple(range(rank)))), rank)


def _is_array(aval: Any) -> bool:
    """Tokens, and the empty gradients of integers, cannot pass through a barrier."""
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0


def _equation_of(primitive: Callable[[Any], Any], rank: int = 0) -> Any:
    """Return the equation that a call traces to. Its parameters suit operands of any type."""
    return jax.make_jaxpr(primitive)(np.zeros((1,) * rank, np.float32)).eqns[0]
