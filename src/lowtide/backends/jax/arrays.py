"""The array operations that `fixed_loops` is written on."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


def while_loop(test: Callable[..., Any], body: Callable[..., Any], state: Any) -> Any:
    return jax.lax.while_loop(lambda parts: test(*parts), lambda parts: body(*parts), state)


def integers(numbers: int | Sequence[int]) -> jax.Array:
    return jnp.asarray(numbers, jnp.int32)


def zeros(shape: Sequence[int], dtype: Any) -> jax.Array:
    return jax.lax.full(shape, 0, dtype)  # which also makes keys


def item(array: jax.Array, at: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, at, keepdims=False)


def put(array: jax.Array, at: jax.Array, item: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(array, item, at, 0)


def unless(condition: jax.Array, tensor: jax.Array) -> jax.Array:
    return jnp.where(condition, jnp.zeros_like(tensor), tensor)


def reshape(tensor: jax.Array, shape: Sequence[int]) -> jax.Array:
    return tensor.reshape(shape)


def concatenate(tensors: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate(tensors)
