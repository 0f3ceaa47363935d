"""The array operations that loops are written on."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


def shape(tensor: jax.Array) -> tuple[int, ...]:
    return tensor.shape


def while_loop(test: Callable[..., Any], body: Callable[..., Any], state: Any) -> Any:
    return jax.lax.while_loop(lambda parts: test(*parts), lambda parts: body(*parts), state)


def integers(numbers: Any) -> jax.Array:
    return jnp.asarray(numbers, jnp.int32)


def zeros(shape: Sequence[int], dtype: Any) -> jax.Array:
    return jax.lax.full(shape, 0, dtype)  # which also makes keys


def slots(count: int, like: Any) -> jax.Array:
    sharding = explicit_sharding(like)
    stacked = sharding and sharding.update(spec=jax.P(None, *sharding.spec))
    return jax.lax.full((count, *like.shape), 0, like.dtype, sharding=stacked)


def explicit_sharding(like: Any, first_axis: int = 0) -> Any:
    """Return the sharding that is part of a type, from that axis on. None if it has none."""
    sharding = getattr(getattr(like, "aval", like), "sharding", None)
    spec = getattr(sharding, "spec", ())[first_axis:]
    return sharding.update(spec=jax.P(*spec)) if sharding and any(spec) else None


def zeros_like(tensor: jax.Array) -> jax.Array:
    return jnp.zeros_like(tensor)


def fill_rows(number: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.full(len(like), number)


def item(array: jax.Array, at: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, at, keepdims=False)


def put(array: jax.Array, at: jax.Array, item: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(array, item, at, 0)


def where(condition: jax.Array, chosen: jax.Array, otherwise: jax.Array) -> jax.Array:
    return jnp.where(condition, chosen, otherwise)


def add(total: jax.Array, gradient: jax.Array) -> jax.Array:
    return total + gradient


def sum(tensor: jax.Array, axis: int | None = None) -> jax.Array:
    return tensor.sum(axis)


def mean(tensor: jax.Array) -> jax.Array:
    return tensor.mean()


def reshape(tensor: jax.Array, shape: Sequence[int]) -> jax.Array:
    return tensor.reshape(shape)


def concatenate(tensors: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate(tensors)


def stack(tensors: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack(tensors)


def unstack(tensor: jax.Array) -> Sequence[jax.Array]:
    return jnp.unstack(tensor)


def to_front(tensor: jax.Array, axis: int) -> jax.Array:
    return jnp.moveaxis(tensor, axis, 0)
