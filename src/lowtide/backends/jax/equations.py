"""A jaxpr as one flat list of equations on numbered values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import primitives

from lowtide.backends.jax.arguments import as_array
from lowtide.errors import UnsupportedError

# Gradients are already in the trace, so these calls only group equations.
_BODIES = {
    primitives.jit_p: "jaxpr",
    primitives.remat_p: "jaxpr",
    primitives.call_p: "call_jaxpr",
    primitives.closed_call_p: "call_jaxpr",
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
}

Operand = int | core.Literal


@dataclass(frozen=True, slots=True)
class Equation:
    source: core.JaxprEqn
    operands: tuple[Operand, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, int))

    @property
    def effect(self) -> bool:
        return _has_effect(self.source)


@dataclass
class Flat:
    avals: list[Any] = field(default_factory=list)
    """The type of each value."""
    equations: list[Equation] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)
    constants: dict[int, jax.Array] = field(default_factory=dict)
    results: list[int] = field(default_factory=list)


def size_of(aval: Any) -> int:
    is_array = isinstance(aval, jax.core.ShapedArray)
    return int(aval.size * aval.dtype.itemsize) if is_array else 0


def flatten(closed: core.ClosedJaxpr) -> Flat:
    """Inline calls, and drop equations that reach neither a result nor an effect."""
    flat = Flat()
    known: dict[int, int] = {}

    def value(aval: Any) -> int:
        if isinstance(aval, jax.ref.AbstractRef):
            raise UnsupportedError(
                "lowtide cannot plan a step that uses jax.Ref. Pass the state in as an array, "
                "and return its new value."
            )
        flat.avals.append(aval)
        return len(flat.avals) - 1

    def constant(array: Any, aval: Any) -> int:
        if id(array) not in known:
            known[id(array)] = value(aval)
            flat.constants[known[id(array)]] = as_array(array)
        return known[id(array)]

    def inline(body: Any, operands: Sequence[Operand]) -> list[Operand]:
        jaxpr, consts = (
            (body.jaxpr, body.consts) if isinstance(body, core.ClosedJaxpr) else (body, ())
        )
        names: dict[core.Var, Operand] = dict(zip(jaxpr.invars, operands, strict=True))
        for var, array in zip(jaxpr.constvars, consts, strict=True):
            names[var] = constant(array, var.aval)

        def read(atoms: Sequence[Any]) -> list[Operand]:
            return [atom if isinstance(atom, core.Literal) else names[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            if eqn.primitive in _BODIES:
                results = inline(eqn.params[_BODIES[eqn.primitive]], read(eqn.invars))
            else:
                outputs = tuple(value(var.aval) for var in eqn.outvars)
                flat.equations.append(Equation(eqn, tuple(read(eqn.invars)), outputs))
                results = list(outputs)
            names.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    flat.arguments = [value(aval) for aval in closed.in_avals]
    flat.results = [
        result if isinstance(result, int) else constant(result.val, result.aval)
        for result in inline(closed, flat.arguments)
    ]
    flat.equations = _needed(flat.equations, flat.results)
    return flat


def _needed(equations: list[Equation], results: list[int]) -> list[Equation]:
    wanted, kept = set(results), []
    for equation in reversed(equations):
        if equation.effect or wanted.intersection(equation.outputs):
            wanted.update(equation.inputs)
            kept.append(equation)
    return kept[::-1]


def _has_effect(eqn: core.JaxprEqn) -> bool:
    # rng_uniform draws from XLA's hidden state without declaring it.
    return (
        bool(eqn.effects)
        or eqn.primitive.name == "rng_uniform"
        or any(_has_effect(e) for body in core.jaxprs_in_params(eqn.params) for e in body.eqns)
    )
