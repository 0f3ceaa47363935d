"""Writes sums over several axes in the form that XLA's own CPU code is quick at.

Segments keep reductions out of XLA's kernel library, which hides their memory. XLA itself sums
over several leading axes against the order in memory, up to fifty times slower than over one.
BatchNorm and the gradient of a bias are such sums.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax

from lowtide.backends.jax.jaxpr.equations import Equation, evaluate

_LEAST_ELEMENTS = 2**16  # a smaller array is in the cache in any order


def evaluate_on_a_cpu(equations: Iterable[Equation], values: dict[int, Any]) -> dict[int, Any]:
    """Do what `evaluate` does, with the neighbouring axes of each column sum merged into one."""
    for equation in equations:
        if _is_column_sum(equation):
            terms, axes = values[equation.inputs[0]], equation.source.params["axes"]
            values[equation.outputs[0]] = _merged_sum(terms, min(axes), max(axes) + 1)
        else:
            evaluate([equation], values)
    return values


def _is_column_sum(equation: Equation) -> bool:
    eqn: Any = equation.source
    if eqn.primitive.name != "reduce_sum" or not equation.inputs:
        return False
    terms, axes = eqn.invars[0].aval, eqn.params["axes"]
    if len(axes) < 2 or terms.size < _LEAST_ELEMENTS:
        return False
    return max(axes) - min(axes) == len(axes) - 1 and max(axes) < terms.ndim - 1


def _merged_sum(terms: jax.Array, start: int, stop: int) -> jax.Array:
    shape = *terms.shape[:start], math.prod(terms.shape[start:stop]), *terms.shape[stop:]
    # Without the barrier, XLA would take the reshape back.
    return jax.lax.reduce_sum(jax.lax.optimization_barrier(terms.reshape(shape)), (start,))
