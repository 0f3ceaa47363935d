"""Splits what a step returns into arrays and everything else, as eqx.filter_jit does."""

from collections.abc import Sequence
from typing import Any

import jax

from lowtide import structure
from lowtide.backends.jax.libraries.equinox import traced_leaves


@jax.tree_util.register_pytree_node_class
class Packed:
    """A result as a pytree of arrays only. Its other leaves are the same at every call."""

    def __init__(self, arrays: Sequence[Any], outline: Any, others: dict[int, Any]) -> None:
        self._arrays, self._outline, self._others = arrays, outline, others

    def unpacked(self) -> Any:
        supply, others = iter(self._arrays), self._others
        places = range(self._outline.num_leaves)
        return self._outline.unflatten([others[p] if p in others else next(supply) for p in places])

    def tree_flatten(self) -> tuple[Sequence[Any], Any]:
        return self._arrays, (self._outline, self._others)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Sequence[Any]) -> "Packed":
        return cls(arrays, *static)


def packed(result: Any) -> Packed:
    """Split a result that is being traced. A bare number becomes an array, as under jax.jit."""
    leaves, outline = jax.tree.flatten(result)
    flags = traced_leaves(result, _is_jax_value)
    others = {place: leaf for place, leaf in enumerate(leaves) if not flags[place]}
    for leaf in others.values():
        if _hides_tracers(leaf):
            raise TypeError(
                f"This step returns a {type(leaf).__name__} that holds arrays, but is no pytree, "
                "so they cannot leave the trace. Return them in a tuple or a dict, or register "
                "the class, for example with jax.tree_util.register_dataclass."
            )
    return Packed([leaf for place, leaf in enumerate(leaves) if flags[place]], outline, others)


def _is_jax_value(leaf: Any) -> bool:
    try:
        jax.typeof(leaf)
    except TypeError:
        return False
    return True


def _hides_tracers(leaf: Any) -> bool:
    """Return whether an object's attributes, a function's closure or a partial hold a tracer."""
    cells = getattr(leaf, "__closure__", None) or ()
    held = [leaf, [cell.cell_contents for cell in cells]]
    held += [getattr(leaf, name, None) for name in ("__dict__", "args", "keywords")]
    return any(isinstance(each, jax.core.Tracer) for each in structure.flatten(held)[0])
