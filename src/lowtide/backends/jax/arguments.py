"""Splits a call's arguments into arrays and everything else."""

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lowtide.backends.jax import private
from lowtide.backends.jax.libraries.equinox import traced_leaves
from lowtide.backends.protocol import Call
from lowtide.runtime.cache_keys import ByIdentity, static_key


def bind(args: tuple[Any, ...], kwargs: dict[str, Any], donate: Sequence[int] = ()) -> Call:
    """Split a call into the arrays to trace and a key for the rest.

    Numbers are traced as by jax.jit, except inside an Equinox module. None, bools, strings and
    other objects are static.
    """
    structure: Any
    leaves, structure = jax.tree.flatten((args, kwargs))
    flags = [traced_leaves(argument, _is_traced) for argument in (*args, kwargs)]
    is_traced = list(chain.from_iterable(flags))
    keys = {place: static_key(leaf) for place, leaf in enumerate(leaves) if not is_traced[place]}
    # A program may keep `rebuild`, which must not keep a model alive.
    statics = {p: key if isinstance(key, ByIdentity) else leaves[p] for p, key in keys.items()}
    tensors = [as_array(leaf) for place, leaf in enumerate(leaves) if place not in statics]
    # With jit disabled, too, the user's Python has to run in place.
    symbolic = private.is_tracing() or jax.config.jax_disable_jit  # type: ignore[attr-defined]
    kind = (
        structure,
        tuple(keys.items()),
        None if symbolic else (private.settings(), *map(_kind, tensors)),
    )

    def rebuild(others: Sequence[Any]) -> Any:
        supply = iter(others)
        places = range(structure.num_leaves)
        return structure.unflatten(
            [_held(statics[p]) if p in statics else next(supply) for p in places]
        )

    owners = [index for index in range(len(args)) for flag in flags[index] if flag]
    donated = tuple(place for place, owner in enumerate(owners) if owner in donate)
    return Call(kind, tuple(x.shape for x in tensors), tensors, rebuild, symbolic, donated)


def as_array(value: Any) -> jax.Array:
    """Return a number or a NumPy array as a JAX array."""
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def _held(static: Any) -> Any:
    return static.target() if isinstance(static, ByIdentity) else static


def _is_traced(leaf: Any) -> bool:
    # By exact type, so that bools and enumerations stay static.
    return type(leaf) in (int, float, complex) or isinstance(
        leaf, jax.Array | np.ndarray | np.number | np.bool_
    )


def _kind(tensor: Any) -> Hashable:
    return (
        tensor.dtype,
        tensor.ndim,
        jax.typeof(tensor).weak_type,
        getattr(tensor, "sharding", None),
    )
