"""Every private JAX interface that lowtide uses, each with its reason."""

from collections.abc import Hashable

from jax._src import config, core


def is_tracing() -> bool:
    """Whether a transformation is active. Arguments miss tracers that are closed over."""
    return not core.trace_state_clean()


def settings() -> Hashable:
    """The options for which jax.jit traces again, such as precision. No public list exists."""
    key: Hashable = config.trace_context()
    return key
