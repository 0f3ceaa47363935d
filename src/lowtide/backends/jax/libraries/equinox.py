"""Tells the settings of an Equinox module from its arrays, as eqx.filter_jit does."""

import sys
from collections.abc import Callable
from typing import Any

import jax


def traced_leaves(tree: Any, is_traced: Callable[[Any], bool]) -> list[bool]:
    """Say for each leaf of a pytree whether it is traced. In a module, only arrays are.

    A module keeps settings such as Dropout's `p` among its leaves, and branches on them.
    """
    equinox = sys.modules.get("equinox")
    if equinox is None:
        return [is_traced(leaf) for leaf in jax.tree.leaves(tree)]
    flags: list[bool] = []
    for part in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, equinox.Module)):
        if isinstance(part, equinox.Module):
            flags += map(equinox.is_array, jax.tree.leaves(part))
        else:
            flags.append(is_traced(part))
    return flags
