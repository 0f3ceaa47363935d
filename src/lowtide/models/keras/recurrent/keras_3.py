"""The hooks on Keras 3's layers.

A recurrent layer prepares its states and its dropout masks, and then calls `inner_loop`.
"""

import sys
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from lowtide import backends
from lowtide.models.keras import private, scans
from lowtide.models.keras.recurrent.steps import (
    AUTO,
    Recurrence,
    Results,
    Stock,
    on_steps,
    replacing,
)
from lowtide.models.keras.recurrent.stretches import on_stretches
from lowtide.runtime.scopes import setting

_WITH_OWN_LOOP = "RNN", "LSTM", "GRU"

_taken_apart = ContextVar[Any]("taken_apart", default=None)
"""The Bidirectional layer that runs its directions apart, although one kernel could run both."""


def sites() -> list[tuple[Any, str, Stock]]:
    keras: Any = sys.modules.get("keras")
    if not hasattr(keras, "ops") or keras.backend.backend() not in backends.NAMES:
        return []
    layers = keras.layers
    return [
        *((getattr(layers, name), "inner_loop", _inner_loop) for name in _WITH_OWN_LOOP),
        (layers.Bidirectional, "call", _bidirectional),
        (layers.TimeDistributed, "call", _time_distributed),
    ]


def _time_distributed(
    stock: Stock, layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Run the layer on one step at a time. With an open length Keras vectorises it instead."""
    keras = sys.modules["keras"]
    ops = keras.ops
    if keras.tree.is_nested(inputs) or (inputs.shape[1] or 0) < 2 or not replacing():
        return stock(layer, inputs, training=training, mask=mask)

    def step(_: None, given: Any) -> tuple[None, Any]:
        item, flags = (x if x is None else ops.expand_dims(x, 1) for x in given)
        return None, ops.squeeze(stock(layer, item, training=training, mask=flags), 1)

    backend = backends.load(keras.backend.backend())
    _, outputs = scans.scan(backend, step, None, (inputs, mask), AUTO, axis=1)
    return ops.swapaxes(outputs, 0, 1)


def _bidirectional(
    stock: Stock,
    layer: Any,
    sequences: Any,
    initial_state: Any = None,
    mask: Any = None,
    training: Any = None,
) -> Any:
    call = partial(stock, layer, sequences, initial_state, mask, training)
    if not (private.fuses_both_directions(layer, mask, initial_state) and replacing()):
        return call()
    with private.directions_apart(layer), setting(_taken_apart, layer):
        return call()


def _inner_loop(
    stock: Stock, layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False
) -> Results:
    keras = sys.modules["keras"]
    steps_mask = mask[0] if keras.tree.is_nested(mask) else mask
    by_cell, by_kernel = _ways(keras, layer, sequences, steps_mask)
    if not ((by_cell or by_kernel) and (found := replacing())):
        results: Results = stock(layer, sequences, initial_state, mask, training)
        return results
    states = initial_state if keras.tree.is_nested(initial_state) else [initial_state]
    how = _recurrence(keras, layer)
    if by_kernel and (found.choice.keeps_kernels or not by_cell):
        found.has_kernels |= by_cell
        kernel = partial(stock, layer, training=training)
        return on_stretches(how, kernel, sequences, states, steps_mask)
    settings = {"training": training} if private.takes_training(layer.cell) else {}
    # On JAX, Keras drops what a cell does to its variables unless a scope collects that.
    is_dropped = how.backend == "jax" and private.stateless_scope() is None
    with keras.StatelessScope() if is_dropped else nullcontext():
        return on_steps(how, partial(layer.cell, **settings), sequences, states, steps_mask)


def _recurrence(keras: Any, layer: Any) -> Recurrence:
    def without_effects() -> Any:
        return keras.StatelessScope([(each, each.value) for each in layer.variables])

    backend = keras.backend.backend()
    return Recurrence(
        backend=backend,
        ops=keras.ops,
        tree=keras.tree,
        go_backwards=layer.go_backwards,
        return_sequences=layer.return_sequences,
        zero_output_for_mask=layer.zero_output_for_mask,
        for_shapes=without_effects if backend == "jax" else nullcontext,
    )


def _ways(keras: Any, layer: Any, sequences: Any, mask: Any) -> tuple[bool, bool]:
    """Say whether a loop over the cell gives the layer's results, and if one over cuDNN does."""
    if layer.unroll or keras.tree.is_nested(sequences):
        return False, False
    if not private.is_fused(layer, mask):
        is_required = getattr(layer, "use_cudnn", False) is True
        return not is_required and (mask is None or len(mask.shape) == 2), False
    if keras.backend.backend() == "jax" and layer.go_backwards and layer.return_sequences:
        # This kernel alone returns its outputs in the order of the inputs.
        return getattr(_taken_apart.get(), "backward_layer", None) is layer, False
    # At masked steps cuDNN returns zeros in a sequence, and the last state otherwise, whatever
    # the layer asks for.
    is_alike = mask is None or layer.zero_output_for_mask == layer.return_sequences
    return is_alike and layer.use_cudnn is not True, (sequences.shape[1] or 0) > 1
