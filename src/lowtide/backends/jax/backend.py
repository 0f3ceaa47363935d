"""The backend protocol for JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lowtide.backends.jax.arguments import bind
from lowtide.backends.jax.capture import Inlined, trace
from lowtide.backends.jax.devices import available, live_bytes, reset_peak, synchronize, usage
from lowtide.backends.protocol import Call, Program
from lowtide.errors import UnsupportedError
from lowtide.graph.costs import Link

__all__ = ["available", "bind", "live_bytes", "reset_peak", "synchronize", "trace", "usage"]


def compiles() -> bool:
    return True


def is_on_host() -> bool:
    return jax.default_backend() == "cpu"


def link(swap: str) -> Link | None:
    raise UnsupportedError(
        "lowtide cannot swap on JAX. Leave swap= out; the budget is then met by recomputing."
    )


def any_size(fn: Callable[..., Any], call: Call, stream: int) -> Program:
    run = Inlined(fn, call).run
    return run if call.symbolic else jax.jit(run)


def leaves(result: Any) -> list[tuple[str, np.ndarray]]:
    return [
        (jax.tree_util.keystr(path), _as_numpy(leaf))
        for path, leaf in jax.tree.leaves_with_path(result)
    ]


def _as_numpy(leaf: Any) -> np.ndarray:
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)
