"""The backend protocol for JAX."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lowtide.backends.jax.arguments import bind
from lowtide.backends.jax.capture import Inlined, trace
from lowtide.backends.jax.devices import available, live_bytes, reset_peak, synchronize, usage

__all__ = ["available", "bind", "live_bytes", "reset_peak", "synchronize", "trace", "usage"]


def compiles() -> bool:
    return True


def native(fn: Callable[..., Any]) -> Callable[..., Any]:
    # jax.jit alone would reject the arguments that `bind` takes as static.
    compiled: dict[Hashable, Callable[..., Any]] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        call = bind(args, kwargs)
        if call.symbolic:
            return fn(*args, **kwargs)
        if call.kind not in compiled:
            compiled[call.kind] = jax.jit(Inlined(fn, call).run)
        return compiled[call.kind](call.tensors)

    return run


def leaves(result: Any) -> list[tuple[str, np.ndarray]]:
    return [
        (jax.tree_util.keystr(path), _as_numpy(leaf))
        for path, leaf in jax.tree.leaves_with_path(result)
    ]


def _as_numpy(leaf: Any) -> np.ndarray:
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)
