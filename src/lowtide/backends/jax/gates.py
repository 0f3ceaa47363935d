"""Orders the parts of one XLA program. A token is a traced True that the compiler cannot see."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lowtide.backends.jax import arrays

_barrier = jax.lax.optimization_barrier


def token_after(tensors: Iterable[Any], earlier: Any = None) -> Any:
    token = _barrier(jnp.asarray(True)) if earlier is None else earlier
    for tensor in tensors:
        if tensor.size and jnp.issubdtype(tensor.dtype, jnp.inexact):
            first = tensor[(0,) * tensor.ndim]
            token &= (first == first) | jnp.isnan(first)
    return token


def gated(token: Any, fn: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, Any]:
    """Runs `fn` only once `token` exists, and apart from any other run. Returns the next token.

    On a CPU, XLA drops barriers before it picks an order, but it never looks into a branch.
    """
    if jax.default_backend() != "cpu":
        token, operands = _barrier((token, operands))
        token, results = _barrier((token, fn(*operands)))
        return token, results
    run = jax.jit(fn)
    like = run.eval_shape(*operands)

    def never(*_: Any) -> Any:
        return False, jax.tree.map(lambda each: arrays.zeros(each.shape, each.dtype), like)

    token, results = jax.lax.cond(token, lambda *given: (True, run(*given)), never, *operands)
    return token, results
