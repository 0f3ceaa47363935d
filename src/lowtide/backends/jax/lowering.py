"""Describes equations to the planner: sizes, costs and scratch memory.

Nothing is an alias or works in place. A segment may end after any operation, and what crosses
its end is a buffer of its own, even for a reshape.
"""

import math
from typing import Any

from jax.extend import core

from lowtide.backends.jax.compiler import Compiler
from lowtide.backends.jax.equations import Equation, Flat, size_of
from lowtide.graph import Graph, Op, Value, costs

# XLA makes each of these one loop from inputs to output, so asking for its scratch is wasted.
_NO_SCRATCH = frozenset({
    "abs", "add", "add_any", "and", "broadcast_in_dim", "concatenate", "convert_element_type",
    "copy", "div", "eq", "erf", "erfc", "exp", "expm1", "ge", "gt", "integer_pow", "iota", "le",
    "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pad", "pow",
    "reshape", "rev", "rsqrt", "select_n", "sign", "slice", "split", "sqrt", "square", "squeeze",
    "stop_gradient", "sub", "tanh", "transpose",
})  # fmt: skip
_SMALL_BYTES = 32 * 1024


def lower(flat: Flat, compiler: Compiler) -> Graph:
    """Operation i of the graph is equation i, and values keep their numbers."""
    on_cpu = compiler.device.platform == "cpu"
    rates = costs.CPU if on_cpu else costs.ACCELERATOR
    ops = []
    last_effect: tuple[int, ...] = ()
    for index, equation in enumerate(flat.equations):
        eqn, effect = equation.source, equation.effect
        ops.append(
            Op(
                name=eqn.primitive.name,
                inputs=equation.inputs,
                outputs=equation.outputs,
                cost=_seconds(eqn, rates),
                scratch=_scratch(equation, compiler),
                effect=effect,
                after=last_effect if effect else (),
                heavy=_is_heavy(eqn),
                source=index,
            )
        )
        if effect:
            last_effect = (index,)
    return Graph(
        values=tuple(Value(size_of(aval), aval.str_short()) for aval in flat.avals),
        ops=tuple(ops),
        inputs=(*flat.arguments, *flat.constants),
        outputs=tuple(dict.fromkeys(flat.results)),
        pooled=not on_cpu,
    )


def _scratch(equation: Equation, compiler: Compiler) -> int:
    """What XLA allocates for the equation alone: a loop's body, a convolution's copies."""
    eqn = equation.source
    small = _traffic(eqn) < _SMALL_BYTES and not _bodies(eqn)
    if small or eqn.primitive.name in _NO_SCRATCH:
        return 0
    return compiler.compile([equation], equation.outputs).scratch


def _bodies(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    return list(core.jaxprs_in_params(eqn.params))


def _traffic(eqn: core.JaxprEqn) -> int:
    return sum(size_of(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


def _seconds(eqn: core.JaxprEqn, rates: costs.Rates) -> float:
    bodies = [sum(_seconds(inner, rates) for inner in body.eqns) for body in _bodies(eqn)]
    # A while loop's trip count is unknown, so it counts as one trip.
    trips: int = eqn.params["length"] if eqn.primitive.name == "scan" else 1
    return rates.seconds(_flops(eqn), _traffic(eqn)) + trips * max(bodies, default=0.0)


def _is_heavy(eqn: core.JaxprEqn) -> bool:
    return _flops(eqn) > 0 or any(_is_heavy(e) for body in _bodies(eqn) for e in body.eqns)


def _flops(eqn: Any) -> float:
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        terms = math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    elif eqn.primitive.name == "conv_general_dilated":
        _, *summed = eqn.params["dimension_numbers"].rhs_spec
        terms = math.prod(eqn.invars[1].aval.shape[axis] for axis in summed)
        terms /= math.prod(eqn.params["lhs_dilation"])
    else:
        return 0.0
    return float(2 * terms * eqn.outvars[0].aval.size)
