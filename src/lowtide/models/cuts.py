"""`lowtide.cut`, and cut points by layer name."""

import difflib
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from lowtide import backends, structure
from lowtide.backends.protocol import CUT
from lowtide.models import kinds
from lowtide.models.keras import functional, hooks, private
from lowtide.runtime.user_code import unconverted

_serial = itertools.count(1)


@unconverted
def cut(x: Any) -> Any:
    """Mark a tensor as a cut point for `limit`, `function` and `checkpoint` with a budget.

    Only what crosses a cut is kept; each block between cuts runs again in the backward pass. In a
    Functional model this adds a stock identity layer, so the model loads without lowtide.

    Example:
        >>> import keras, lowtide
        >>> inputs = keras.Input((4,))
        >>> hidden = lowtide.cut(keras.layers.Dense(8, activation="tanh")(inputs))
        >>> model = lowtide.limit(keras.Model(inputs, keras.layers.Dense(1)(hidden)), None)
        >>> hidden.shape
        (None, 8)

    Args:
        x: A tensor, or lists, tuples, dicts and dataclasses of them.

    Returns:
        The same values, with the mark. Use them in place of `x`.
    """
    return structure.map_leaves(_cut_leaf, x)


def check_names(model: Any, names: Iterable[str] | None) -> tuple[Any, ...]:
    """Return the layers that `cuts=` names, and raise unless each name is one of the model's."""
    if names is None:
        return ()
    if isinstance(names, Iterable) and not isinstance(names, str):
        names = tuple(names)
    if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f'cuts must be a list of layer names, as in ["pool2_pool"], not {names!r}.')
    kind = kinds.kind_of(model)
    by_id = kind.names(model)
    known = list(by_id.values())
    for name in names:
        if name not in known:
            nearest = ", ".join(map(repr, difflib.get_close_matches(name, known, 5, cutoff=0)))
            hint = f"The nearest names are {nearest}." if known else "It has no layers yet."
            raise ValueError(f"{kind.name(model)!r} has no layer named {name!r}. {hint}")
    return tuple(layer for layer in kind.descendants(model) if by_id[id(layer)] in names)


def marked(layers: Iterable[Any], chosen: Sequence[Any] = ()) -> AbstractContextManager[None]:
    """Make cut points of the outputs of the chosen layers, and of those that `cut` has added."""

    def is_cut(layer: Any) -> bool:
        is_chosen = any(vars(layer) is vars(each) for each in chosen)
        return is_chosen or kinds.kind_of(layer).name(layer).startswith(CUT)

    return kinds.calls_wrapped(filter(is_cut, layers), _cut_output)


def _cut_leaf(leaf: Any) -> Any:
    if keras := private.package_of_symbol(leaf):
        layer = functional.identity_layer(keras, leaf, f"{CUT}_{next(_serial)}")
        result = layer(leaf)
        hooks.wrap_call(layer, _cut_output)
        return result
    name = backends.owner(leaf)
    if name is None:
        return leaf
    result = backends.load(name).steps.mark_cut(leaf)
    private.set_mask(result, private.mask_of(leaf))
    return result


def _cut_output(layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return cut(call(*args, **kwargs))
