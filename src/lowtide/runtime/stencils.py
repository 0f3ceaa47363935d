"""Puts numbers into data that was recorded with formulas in the places of some sizes.

A model repeats a few shapes and calls many times. So equal items share a stencil, which is filled
once for each set of numbers.
"""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from lowtide import structure
from lowtide.runtime import templates
from lowtide.runtime.cache_keys import static_key

Item = TypeVar("Item")

_PLAIN = numbers.Number, str


class Formula(ABC):
    """Stands for something that depends on open sizes. Equal formulas must hash alike."""

    @abstractmethod
    def evaluated(self, filling: "Filling") -> Any:
        """Return what it is for one set of numbers."""


@dataclass(frozen=True)
class Deferred:
    """A call that needs numbers, and so can wait until its arguments have been filled in."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    @cached_property
    def result(self) -> Any:
        return self.function(*self.args)


@dataclass(frozen=True, eq=False)
class _Stencil(Formula):
    outline: structure.Outline
    leaves: list[Any]

    def evaluated(self, filling: "Filling") -> Any:
        return structure.unflatten(self.outline, map(filling.value_of, self.leaves))


class Stencils:
    """Remembers items as they are when first met.

    `with_formulas` takes an item's leaves, and returns them with a formula for each open one.
    """

    def __init__(self, with_formulas: Callable[[list[Any]], list[Any]]) -> None:
        self._with_formulas = with_formulas
        self._by_content: dict[Hashable, _Stencil] = {}
        self._by_id: dict[int, tuple[Any, Any]] = {}

    def of(self, item: Any) -> Any:
        """Return the formula for an item, or the item itself if nothing in it is open."""
        if id(item) not in self._by_id:  # it is kept, so that no other item gets its id
            self._by_id[id(item)] = item, self._shared(item) or item
        return self._by_id[id(item)][1]

    def _shared(self, item: Any) -> _Stencil | None:
        leaves, outline = structure.flatten(item, templates.opened)
        leaves = self._with_formulas(leaves)
        if not any(isinstance(leaf, Formula) for leaf in leaves):
            return None
        key = outline, *map(static_key, leaves)
        return self._by_content.setdefault(key, _Stencil(outline, leaves))


class Filling:
    """One set of numbers. `sizes` has them by their symbols."""

    def __init__(self, stencils: Stencils, sizes: dict[Any, int]) -> None:
        self._stencils, self.sizes = stencils, sizes
        self._known: dict[Formula, Any] = {}

    def filled(self, item: Item) -> Item:
        """Return a recorded item as it is for these numbers."""
        result: Item = self.value_of(self._stencils.of(item))
        return result

    def value_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Formula):
            return leaf
        if leaf not in self._known:
            self._known[leaf] = leaf.evaluated(self)
        return self._known[leaf]


def fingerprint(item: Any, opener: structure.Opener = templates.opened) -> Any:
    """Return what two recordings of the same call have in common.

    That is its plain values, and of any other object the name or the type.
    """
    leaves, outline = structure.flatten(item, opener)
    return outline, [
        repr(leaf) if isinstance(leaf, _PLAIN) else getattr(leaf, "__name__", type(leaf))
        for leaf in leaves
    ]
