"""The protocol for objects, on JAX."""

import sys
from collections.abc import Callable
from typing import Any

from lowtide.backends.protocol import PureFunction


def purified(fn: Callable[..., Any]) -> PureFunction | None:
    if not sys.modules.get("flax.nnx"):
        return None
    from lowtide.backends.jax.libraries.nnx_arguments import Purified

    return Purified(fn)
