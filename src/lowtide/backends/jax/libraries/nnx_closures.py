"""Flax NNX objects that a function reaches without being given them.

A trace holds their values as constants. So it must not change them, and is outdated when
something else does.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
from flax import errors, nnx

from lowtide.errors import UnsupportedError
from lowtide.notices import Warner
from lowtide.runtime.cache_keys import ByIdentity, static_key
from lowtide.runtime.closures import reachable
from lowtide.runtime.user_code import users_line

_CHANGES = (
    "This code changes or transforms a Flax NNX object that it was not given:{line}\n"
    "Pass the model, the optimizer, the metrics and the Rngs to the function that lowtide wraps, "
    "as arguments that are not static. They are then updated in place. The same holds for any "
    "transformation inside that function, such as nnx.grad."
)


def is_object(value: Any) -> bool:
    """Return whether it is a module, an optimizer, a variable or the like."""
    return isinstance(value, nnx.Pytree | nnx.Variable) and not _is_keras(type(value))


def closed_over(fn: Callable[..., Any], statics: Iterable[Any]) -> list[Any]:
    """List the objects that `fn` can reach by itself, or through arguments that are not traced."""
    return reachable(fn, statics, is_object)


def value_of(leaf: Any) -> Any:
    """Return what a leaf of an object's state holds. It is a variable, or a bare array."""
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


@contextmanager
def changes_refused(objects: Sequence[Any]) -> Iterator[None]:
    """Raise UnsupportedError if a traced block changes these objects, and leave them as they were.

    Flax refuses most such changes itself. `nnx.update`, which optimizers use, is not among them.
    """
    leaves = nnx.flatten(list(objects), graph=True)[1].leaves
    before = [(leaf, value_of(leaf)) for leaf in leaves]
    try:
        yield
    except (errors.TraceContextError, ValueError) as error:
        if "different trace level" not in str(error):
            raise
        raise UnsupportedError(_CHANGES.format(line=users_line(error))) from error
    finally:
        changed = [(leaf, value) for leaf, value in before if value_of(leaf) is not value]
        for variable, value in changed:
            nnx.update(variable, value)
    if changed:
        raise UnsupportedError(_CHANGES.format(line=" it calls nnx.update or optimizer.update."))


@dataclass(eq=False)
class _Version:
    """The values that an object has held. Plans name it weakly, and so go when it is replaced."""

    owner: ByIdentity
    values: list[Hashable]


class Versions:
    """Makes cache keys for the objects that one function closes over."""

    def __init__(self) -> None:
        self._latest: dict[int, _Version] = {}
        self._warn = Warner()

    def key(self, target: Any, known: Any) -> Hashable:
        """Return a key for an object's settings and values, but for its parts that are `known`."""
        graphdef, held = nnx.flatten(target, ref_index=known, with_paths=False, graph=True)
        owner, values = ByIdentity(target), list(map(static_key, jax.tree.leaves(held)))
        self._latest = {i: v for i, v in self._latest.items() if v.owner.target() is not None}
        latest = self._latest.get(id(target))
        if latest is None or latest.values != values:
            if latest is not None:
                self._warn(
                    "changed",
                    f"this step closes over a {type(target).__name__} whose values have changed, "
                    "so it is traced and planned again. Pass that as an argument instead.",
                )
            latest = self._latest[id(target)] = _Version(owner, values)
        # As a pytree's structure, a graphdef is hashable even if a setting is a list.
        return owner, jax.tree.structure(graphdef), ByIdentity(latest)


@lru_cache(maxsize=1024)
def _is_keras(kind: type) -> bool:
    """Return whether a class is Keras's, whose state lowtide carries even in Keras's NNX mode."""
    return any(base.__module__.startswith("keras.") for base in kind.__mro__)
