"""Describes equations to the planner, and turns its operations back into equations.

Nothing is an alias or works in place. What crosses the end of a segment is a buffer of its own.
"""

import re
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from lowtide.backends.jax.capture.compiler import Compiler
from lowtide.backends.jax.capture.slices import loop_equation
from lowtide.backends.jax.jaxpr.equations import Equation, Flat, size_of, value_of
from lowtide.backends.jax.jaxpr.loop_passes import figures_of
from lowtide.backends.jax.kernels.axes import axes_of
from lowtide.backends.jax.kernels.pricing import seconds, work_of
from lowtide.backends.jax.kernels.table import SMOOTH, kind_of
from lowtide.backends.jax.kernels.workspace import SLACK
from lowtide.backends.protocol import CUT
from lowtide.devices.trimming import malloc
from lowtide.graph import MADE, Allocator, Graph, Op
from lowtide.graph.axes import Axes
from lowtide.graph.ir import Trips
from lowtide.graph.kinds import TRAITS, Kind
from lowtide.graph.passes.rewrites import simplify

_TRANSFORMATION = re.compile(r"\w+\(|\)")
_CONTROL_FLOW = "cond", "scan", "while", "jit"  # the only jit that is left is a pass of a loop


def rewritten(flat: Flat, compiler: Compiler) -> Graph:
    """Return the graph to plan. `flat` gains the types of the values that passes have made."""
    graph = simplify(lower(flat, compiler))
    flat.avals[:] = with_types(flat, graph).avals
    return graph


def with_types(flat: Flat, graph: Graph) -> Flat:
    """Return a copy of `flat` with the types of the values that passes have added to `graph`.

    Each sliced form of a step needs its own, since the forms number their new values alike.
    """
    made = graph.values[len(flat.avals) :]
    avals = (jax.core.ShapedArray(value.shape, jnp.dtype(value.dtype)) for value in made)
    return replace(flat, avals=[*flat.avals, *avals])


def lower(flat: Flat, compiler: Compiler) -> Graph:
    """Return a graph whose operation i is equation i, and whose values keep their numbers."""
    ops, rates = [], compiler.rates
    last_effect: tuple[int, ...] = ()
    backward: set[int] = set()
    for index, equation in enumerate(flat.equations):
        eqn, effect = equation.source, equation.effect
        is_backward = "transpose(" in equation.scope or not backward.isdisjoint(equation.inputs)
        backward.update(equation.outputs if is_backward else ())
        scopes = _TRANSFORMATION.sub("", equation.scope).split("/")
        declared = figures_of(equation.work)
        name = "scan" if declared else equation.work.primitive.name
        made = (size_of(flat.avals[value]) for value in equation.outputs)
        opaque = Trips(length=None) if name == "while" else None
        ops.append(
            Op(
                name="/".join([*filter(None, scopes), name]),
                inputs=equation.inputs,
                outputs=equation.outputs,
                cost=seconds(eqn, rates) + rates.paging_seconds(made),
                scratch=_loop_scratch(equation, compiler),
                effect=effect,
                after=last_effect if effect else (),
                kind=_kind(equation),
                work=work_of(eqn, rates),
                axes=_axes(equation),
                smooth=eqn.primitive.name in SMOOTH,
                axis=eqn.params["dimension"] if eqn.primitive.name == "concatenate" else 0,
                backward=is_backward,
                trips=declared.trips if declared else opaque,
                source=index,
            )
        )
        if effect:
            last_effect = (index,)
    return Graph(
        values=tuple(map(value_of, flat.avals)),
        ops=tuple(ops),
        inputs=(*flat.arguments, *flat.constants),
        outputs=tuple(dict.fromkeys(flat.results)),
        allocator=malloc(SLACK, rates) if compiler.on_cpu else Allocator("fixed pool"),
    )


def is_cheap(equation: Equation) -> bool:
    """Whether XLA would rather make its results again in each user than store them."""
    return TRAITS[kind_of(equation.work)].fusion in ("view", "cheap")


def equation_for(op: Op, flat: Flat) -> Equation:
    """Return the equation that `op` was traced from, or a new one if a pass has made it."""
    if op.loop:
        return loop_equation(op, flat)
    if op.source != MADE:
        traced, inputs = flat.equations[op.source], iter(op.inputs)  # a pass may have rewired it
        operands = tuple(next(inputs) if isinstance(o, int) else o for o in traced.operands)
        return replace(traced, operands=operands, outputs=op.outputs)

    def compute(*arrays: Any) -> Any:
        if op.kind == "concat":
            return jax.lax.concatenate(arrays, op.axis)
        assert op.kind == "sum", f"no pass makes a {op.kind}"
        return jax.lax.add(*arrays)

    eqn = jax.make_jaxpr(compute)(*(flat.avals[value] for value in op.inputs)).eqns[-1]
    return Equation(eqn, op.inputs, op.outputs, op.name)


def _kind(equation: Equation) -> Kind:
    work = equation.work
    if work.primitive.name == "name" and work.params["name"] == CUT:
        return "cut"
    kind = kind_of(work)
    # A pass may give a concatenation other pieces. It would not see a literal among them, and a
    # shard_map was traced for the ones that it has.
    if kind == "concat" and (equation.mapped or equation.inputs != equation.operands):
        return "copy"
    return kind


def _axes(equation: Equation) -> Axes | None:
    """Return the axes without those of literals, which are no inputs of the operation."""
    found = None if equation.mapped else axes_of(equation.source)
    if found is None or len(found.inputs) != len(equation.operands):
        return None
    pairs = list(zip(found.inputs, equation.operands, strict=True))
    if any(letters for letters, operand in pairs if not isinstance(operand, int)):
        return None
    inputs = tuple(letters for letters, operand in pairs if isinstance(operand, int))
    return found._replace(inputs=inputs)


def _loop_scratch(equation: Equation, compiler: Compiler) -> int:
    """Ask XLA what a loop or a cond holds while it runs.

    A body's memory shows in none of its results. XLA is asked about the rest as need be.
    """
    if equation.source.primitive.name not in _CONTROL_FLOW or compiler.shardings:
        return 0
    inputs = tuple(dict.fromkeys(equation.inputs))
    made = sum(size_of(var.aval) for var in equation.source.outvars)
    # As a segment, since that is how a plan on a CPU will run it.
    compiled = compiler.compile([equation], inputs, equation.outputs, is_segment=True)
    return max(0, compiled.allocated - made)
