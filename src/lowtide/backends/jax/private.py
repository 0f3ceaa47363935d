"""Every private JAX interface that lowtide uses, each with its reason."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import jax
from jax._src import config, core

_ONLY_PRODUCTS = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    )
}


def is_tracing() -> bool:
    """Whether a transformation is active. Arguments miss tracers that are closed over."""
    return not core.trace_state_clean()


def mapped_axes(closed: Any) -> list[Any]:
    """Return the names of the axes of a jax.vmap that a jaxpr's collectives run over.

    They show only as effects, whose class is not public.
    """
    names = (each.name for each in closed.effects if isinstance(each, core.NamedAxisEffect))
    return [name for name in names if name not in jax.sharding.get_abstract_mesh().manual_axes]


def settings() -> Hashable:
    """Return the options for which jax.jit traces again, such as precision.

    No public list exists.
    """
    key: Hashable = config.trace_context()
    return key


@cache
def visible_temporaries() -> dict[str, str]:
    """Compiler options that keep a CPU's reductions in XLA, where their memory is reported.

    A library otherwise takes them with their producers, and may copy the input several times.
    The option is experimental, so a version of XLA that has dropped it gets none.
    """
    try:
        jax.jit(lambda: 0).trace().lower().compile(_ONLY_PRODUCTS)
    except jax.errors.JaxRuntimeError:
        return {}
    return _ONLY_PRODUCTS


def is_pytree_class(cls: type) -> bool:
    """Whether a class of modules is a pytree. One of Flax NNX can choose not to be."""
    return bool(getattr(cls, "_pytree__is_pytree", True))
