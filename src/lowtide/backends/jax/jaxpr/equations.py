"""A jaxpr as one flat list of equations on numbered values."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util
from jax.extend.core import primitives

from lowtide.backends.jax.arguments import as_array
from lowtide.backends.jax.jaxpr.effects import counts_its_runs, has_effect
from lowtide.backends.jax.jaxpr.loop_passes import figures_of
from lowtide.errors import UnsupportedError
from lowtide.graph import Value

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
    scope: str
    """The names of the layers and transformations around it."""
    mapped: core.JaxprEqn | None = None
    """If `source` is a shard_map around a single equation of the user's, that equation."""

    @property
    def work(self) -> core.JaxprEqn:
        """The equation that says what kind of operation this is."""
        return self.mapped or self.source

    @property
    def inputs(self) -> tuple[int, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, int))

    @property
    def effect(self) -> bool:
        return has_effect(self.source)


@dataclass
class Flat:
    avals: list[Any] = field(default_factory=list)
    """The type of each value."""
    equations: list[Equation] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)
    constants: dict[int, jax.Array] = field(default_factory=dict)
    results: list[int] = field(default_factory=list)
    donated: list[int] = field(default_factory=list)
    """The arguments that the caller gives up."""
    loops: dict[Hashable, core.JaxprEqn] = field(default_factory=dict)
    """The loops over slices that have been traced for it, by their outlines."""


def size_of(aval: Any) -> int:
    """Return the bytes that a value takes on its device.

    One in the host's pinned memory takes none.
    """
    is_here = isinstance(aval, jax.core.ShapedArray) and not is_in_host_memory(aval)
    return int(aval.size * aval.dtype.itemsize) if is_here else 0


@lru_cache(maxsize=4096)
def value_of(aval: Any) -> Value:
    """Describe a value of this type to the planner."""
    shape, dtype = getattr(aval, "shape", ()), str(getattr(aval, "dtype", ""))
    return Value(size_of(aval), shape, dtype, dense=is_dense(aval))


def is_in_host_memory(aval: Any) -> bool:
    """Whether an array of this type lies in the host's pinned memory."""
    return getattr(aval, "memory_space", None) == jax.memory.Space.Host


def is_dense(aval: Any) -> bool:
    """Whether it is an array of numbers, and no key or token."""
    dtype = getattr(aval, "dtype", jax.dtypes.float0)
    return dtype != jax.dtypes.float0 and not jnp.issubdtype(dtype, jax.dtypes.extended)


def flatten(
    closed: core.ClosedJaxpr, donated: Sequence[int] = (), keep_checkpoints: bool = False
) -> Flat:
    """Inline calls, and drop equations that reach neither a result nor an effect.

    A function that is nothing but a jax.jit donates what that does, besides `donated`.
    """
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

    def inline(body: Any, operands: Sequence[Operand], outer: str) -> list[Operand]:
        jaxpr, consts = (
            (body.jaxpr, body.consts) if isinstance(body, core.ClosedJaxpr) else (body, ())
        )
        names: dict[core.Var, Operand] = dict(zip(jaxpr.invars, operands, strict=True))
        for var, array in zip(jaxpr.constvars, consts, strict=True):
            names[var] = constant(array, var.aval)

        def read(atoms: Sequence[Any]) -> list[Operand]:
            return [atom if isinstance(atom, core.Literal) else names[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            scope = f"{outer}/{eqn.source_info.name_stack}"
            is_kept = keep_checkpoints and eqn.primitive is primitives.remat_p
            if eqn.primitive in _BODIES and not (is_kept or figures_of(eqn)):
                results = inline(eqn.params[_BODIES[eqn.primitive]], read(eqn.invars), scope)
            else:
                outputs = tuple(value(var.aval) for var in eqn.outvars)
                flat.equations.append(Equation(eqn, tuple(read(eqn.invars)), outputs, scope))
                results = list(outputs)
            names.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    flat.arguments = [value(aval) for aval in closed.in_avals]
    flat.results = [
        result if isinstance(result, int) else constant(result.val, result.aval)
        for result in inline(closed, flat.arguments, "")
    ]
    flat.equations = needed(flat.equations, flat.results)
    given_up = {closed.jaxpr.invars[place] for place in donated}
    if len(closed.eqns) == 1:
        (eqn,) = closed.eqns
        given_up.update(compress(eqn.invars, eqn.params.get("donated_invars", ())))
    pairs = zip(flat.arguments, closed.jaxpr.invars, strict=True)
    flat.donated = [value for value, var in pairs if var in given_up]
    return flat


def needed(
    equations: Sequence[Equation], results: Iterable[int], effects: bool = True
) -> list[Equation]:
    wanted, kept = set(results), []
    for equation in reversed(equations):
        if (effects and equation.effect) or wanted.intersection(equation.outputs):
            wanted.update(equation.inputs)
            kept.append(equation)
    return kept[::-1]


def evaluate(equations: Iterable[Equation], values: dict[int, Any]) -> dict[int, Any]:
    """Add the results of `equations` to `values`."""
    for equation in equations:
        eqn: Any = equation.source
        operands = [values[o] if isinstance(o, int) else o.val for o in equation.operands]
        with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
            result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
        results = result if eqn.primitive.multiple_results else [result]
        values.update(zip(equation.outputs, results, strict=True))
    return values


def outline(
    equations: Sequence[Equation], inputs: Sequence[int], outputs: Sequence[int]
) -> Hashable:
    """Equal for the same computation on values with other numbers."""
    names: dict[int, Hashable] = {value: place for place, value in enumerate(inputs)}

    def name(operand: Operand) -> Hashable:
        if isinstance(operand, int):
            return names[operand]
        return operand.aval, np.asarray(operand.val).tobytes()

    lines = []
    for line, equation in enumerate(equations):
        eqn = equation.source
        operands = tuple(map(name, equation.operands))
        # Two kernels that shared a program would share one count, and so draw other numbers.
        identity = equation.outputs if counts_its_runs(eqn) else None
        lines.append((eqn.primitive, tuple(eqn.params.items()), eqn.ctx, operands, identity))
        names.update((value, (line, place)) for place, value in enumerate(equation.outputs))
    return tuple(lines), tuple(map(name, outputs))
