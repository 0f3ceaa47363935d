"""Checkpoints a call as one block, or a whole model in segments of its sub-layers.

One block around everything saves nothing: its second run holds all that the first would have.
Segments of about the square root of the depth hold least (Chen et al., 2016).
"""

import math
import types
from collections.abc import Callable, Iterator
from typing import Any

from lowtide import structure
from lowtide.backends.protocol import Chain, SecondRun, Tapes
from lowtide.models.keras import call_state, functional
from lowtide.models.kinds import kind_of
from lowtide.notices import caution

_FEWEST_LAYERS = 4


def checkpointed_call(
    tapes: Tapes,
    fn: Callable[..., Any],
    args: Any,
    kwargs: Any,
    split_by: Any = None,
    spare: int = 0,
) -> Any:
    """Return `fn(*args, **kwargs)`, keeping only its inputs for the backward pass.

    If `split_by` is a layer with enough sub-layers, keep the inputs of segments of those instead.
    `spare` is as for `Tapes.chain`.
    """
    if not tapes.may_differentiate():
        return fn(*args, **kwargs)
    chain = tapes.chain(spare)
    if is_one_block(split_by):
        return chain.single(_with_todays_closure(fn), (args, kwargs), _captured(args, kwargs))
    kind, size = kind_of(split_by), math.sqrt(layer_count(split_by))
    segments = _Segments(chain, size)
    with (
        kind.calls_wrapped(_blocks(split_by, 2 * size), segments.call),
        functional.freeing_intermediates([split_by, *kind.descendants(split_by)]),
    ):
        result = chain.whole(fn, (args, kwargs))
    if not segments.layers_seen and tapes.will_differentiate():
        caution(
            f"checkpointing {kind.name(split_by)!r} saves nothing, because its call ran none of "
            "its sub-layers in Python. If call is a tf.function, remove that or give a budget."
        )
    return result


def is_one_block(split_by: Any) -> bool:
    """Whether `checkpointed_call` has too few sub-layers to make segments of."""
    return split_by is None or layer_count(split_by) < _FEWEST_LAYERS


def layer_count(layer: Any) -> int:
    """Count the layers without sub-layers that a layer consists of."""
    kind = kind_of(layer)
    return max(1, sum(not kind.children(each) for each in kind.descendants(layer)))


def _blocks(layer: Any, most: float) -> Iterator[Any]:
    """Yield the largest sub-layers that each consist of at most that many layers."""
    for child in kind_of(layer).children(layer):
        if layer_count(child) > most:
            yield from _blocks(child, most)
        else:
            yield child


class _Segments:
    """Runs each sub-layer as a block of a chain, and ends a segment when it has enough layers."""

    def __init__(self, chain: Chain, size: float) -> None:
        self._chain, self._size = chain, size
        self.layers_seen = self._in_segment = 0
        self._is_in_block = False

    def call(self, layer: Any, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_in_block:  # a shared layer, called from inside another block
            return fn(*args, **kwargs)
        self._is_in_block = True
        try:
            result = self._chain.block(fn, (args, kwargs), _captured(args, kwargs))
        finally:
            self._is_in_block = False
        count = layer_count(layer)
        self.layers_seen += count
        self._in_segment += count
        # A model that loops over its layers is deeper than it looks.
        if self._in_segment >= max(self._size, math.sqrt(self.layers_seen)):
            self._chain.cut()
            self._in_segment = 0
        return result


def _captured(args: Any, kwargs: Any) -> SecondRun:
    return call_state.capture(structure.flatten((args, kwargs))[0])


def _with_todays_closure(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `fn` at first, and later a copy that sees today's names.

    By the backward pass, a lambda made in a loop would see the last value of the loop variable.
    """
    if not isinstance(fn, types.FunctionType) or not fn.__closure__:
        return fn
    try:
        values = [cell.cell_contents for cell in fn.__closure__]
    except ValueError:  # a cell that is not filled yet
        return fn
    code, names = fn.__code__, fn.__globals__
    defaults, keyword_defaults = fn.__defaults__, fn.__kwdefaults__
    first = [fn]  # emptied by the first call, so that the original's cells can be freed

    def call(*args: Any, **kwargs: Any) -> Any:
        if first:
            return first.pop()(*args, **kwargs)
        copy = types.FunctionType(code, names, None, defaults, tuple(map(types.CellType, values)))
        copy.__kwdefaults__ = keyword_defaults
        return copy(*args, **kwargs)

    return call
