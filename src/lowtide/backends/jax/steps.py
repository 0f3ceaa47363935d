"""The protocol for steps, on JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from lowtide.backends.jax.arguments import bind
from lowtide.backends.jax.results import packed
from lowtide.backends.jax.tracing import Inlined, trace
from lowtide.backends.protocol import CUT, Call, Program

__all__ = ["any_size", "bind", "leaves", "mark_cut", "trace"]


def mark_cut(leaf: Any) -> Any:
    return checkpoint_name(leaf, CUT) if isinstance(leaf, jax.core.Tracer) else leaf


def any_size(fn: Callable[..., Any], call: Call, stream: int, xla: bool) -> Program:
    run = Inlined(fn, call).run
    if call.symbolic:
        return run
    compiled = jax.jit(lambda *tensors: packed(run(tensors)), donate_argnums=call.donated)
    return lambda tensors: compiled(*tensors).unpacked()


def leaves(result: Any) -> list[tuple[str, np.ndarray]]:
    return [
        (jax.tree_util.keystr(path), _as_numpy(leaf))
        for path, leaf in jax.tree.leaves_with_path(result)
        if isinstance(leaf, jax.Array | np.ndarray | np.generic)
    ]


def _as_numpy(leaf: Any) -> np.ndarray:
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)
