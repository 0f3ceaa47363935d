"""Lets a budget reach the loops of Keras 3's recurrent layers, and of `TimeDistributed`.

A recurrent layer prepares its states and its dropout masks, and then calls `inner_loop`. That runs
as it is in a step's first trace. Only when the step is traced again, because it did not fit, does
a planned loop take its place: over stretches for cuDNN where Keras has that, or else over the cell.
"""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from lowtide import backends
from lowtide.budget import Budget
from lowtide.models.keras import hooks, private, scans
from lowtide.runtime.loops import choices
from lowtide.runtime.patches import patched
from lowtide.runtime.scopes import setting
from lowtide.transforms import scan as loops
from lowtide.transforms.context import is_in_loop
from lowtide.transforms.options import Options
from lowtide.transforms.scan import Named

_WITH_OWN_LOOP = "RNN", "LSTM", "GRU"
_AUTO = Options(Budget("auto"))

Stock = Callable[..., Any]
Results = tuple[Any, Any, Any]
"""Of `inner_loop`: the last output, all outputs in the order of the steps, and the last states."""

_taken_apart = ContextVar[Any]("taken_apart", default=None)
"""The Bidirectional layer that runs its directions apart, although one kernel could run both."""


def loops_planned() -> AbstractContextManager[None]:
    """Offer the loops of the layers that run inside this block to the step's budget."""
    keras: Any = sys.modules.get("keras")
    if not hasattr(keras, "ops") or keras.backend.backend() not in backends.NAMES:
        return nullcontext()
    layers = keras.layers
    sites: list[tuple[Any, str, Stock]] = [
        *((getattr(layers, name), "inner_loop", _inner_loop) for name in _WITH_OWN_LOOP),
        (layers.Bidirectional, "call", _bidirectional),
        (layers.TimeDistributed, "call", _time_distributed),
    ]
    return patched(sites, hooks.disguised)


def _replacing() -> choices.Loops | None:
    """Return the step's loops if a layer's own is to give way to a planned one."""
    found = None if is_in_loop() else choices.current()
    return found if found and found.may_replace("recurrent layers") else None


def _time_distributed(
    stock: Stock, layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Run the layer on one step at a time. With an open length Keras vectorises it instead."""
    keras = sys.modules["keras"]
    ops = keras.ops
    if keras.tree.is_nested(inputs) or (inputs.shape[1] or 0) < 2 or not _replacing():
        return stock(layer, inputs, training=training, mask=mask)

    def step(_: None, given: Any) -> tuple[None, Any]:
        item, flags = (x if x is None else ops.expand_dims(x, 1) for x in given)
        return None, ops.squeeze(stock(layer, item, training=training, mask=flags), 1)

    xs = [x if x is None else ops.swapaxes(x, 0, 1) for x in (inputs, mask)]
    _, outputs = scans.scan(backends.load(keras.backend.backend()), step, None, xs, _AUTO)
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
    if not (private.fuses_both_directions(layer, mask, initial_state) and _replacing()):
        return call()
    with private.directions_apart(layer), setting(_taken_apart, layer):
        return call()


def _inner_loop(
    stock: Stock, layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False
) -> Results:
    keras = sys.modules["keras"]
    steps_mask = mask[0] if keras.tree.is_nested(mask) else mask
    by_cell, by_kernel = _ways(keras, layer, sequences, steps_mask)
    if not ((by_cell or by_kernel) and (found := _replacing())):
        results: Results = stock(layer, sequences, initial_state, mask, training)
        return results
    states = initial_state if keras.tree.is_nested(initial_state) else [initial_state]
    if by_kernel and (found.choice.keeps_kernels or not by_cell):
        found.has_kernels |= by_cell
        kernel = partial(stock, layer, training=training)
        return _on_stretches(keras, layer, kernel, sequences, states, steps_mask)
    # On JAX, Keras drops what a cell does to its variables unless a scope collects that.
    is_dropped = keras.backend.backend() == "jax" and private.stateless_scope() is None
    with keras.StatelessScope() if is_dropped else nullcontext():
        return _on_steps(keras, layer, sequences, states, steps_mask, training)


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


def _on_stretches(
    keras: Any, layer: Any, kernel: Stock, sequences: Any, states: Any, mask: Any
) -> Results:
    """Run cuDNN on stretches of about the root of the length, so that one repeat holds least."""
    ops, length = keras.ops, sequences.shape[1]
    size = math.isqrt(length)
    count, left = divmod(length, size)
    even = slice(left, None) if layer.go_backwards else slice(length - left)
    rest = slice(left) if layer.go_backwards else slice(length - left, None)

    def stretch(carry: Named, given: Any) -> tuple[Named, Named]:
        (items, flags), before = given, carry["states"]
        if flags is None:
            _, outputs, after = kernel(items, before, None)
        else:
            # cuDNN refuses a row without a step, so that gets one whose results are dropped.
            has_steps = ops.any(flags, axis=1, keepdims=True)
            flags = ops.logical_or(flags, ops.equal(ops.arange(flags.shape[1]), 0))
            _, outputs, after = kernel(items, before, flags)
            after = [ops.where(has_steps, new, old) for new, old in zip(after, before, strict=True)]
            outputs = ops.where(ops.expand_dims(has_steps, 2), outputs, ops.zeros_like(outputs))
        return {"states": list(after)}, {"y": outputs if layer.return_sequences else None}

    def in_stretches(x: Any) -> Any:
        return ops.swapaxes(ops.reshape(x[:, even], (-1, count, size, *x.shape[2:])), 0, 1)

    whole = sequences, None if mask is None else ops.cast(mask, "bool")
    xs = [x if x is None else in_stretches(x) for x in whole]
    backend = backends.load(keras.backend.backend())
    start = {"states": list(states)}
    carry, ys = loops.scan(backend, stretch, start, xs, _AUTO, reverse=layer.go_backwards)
    pieces = []
    if layer.return_sequences:
        stretches = _in_order_of_steps(ops, layer, ys["y"])
        pieces.append(ops.reshape(stretches, (-1, count * size, stretches.shape[-1])))
    if left:
        carry, last = stretch(carry, [x if x is None else x[:, rest] for x in whole])
        pieces.append(last["y"])
    output = carry["states"][0]
    return output, ops.concatenate(pieces, 1) if layer.return_sequences else output, carry["states"]


def _in_order_of_steps(ops: Any, layer: Any, ys: Any) -> Any:
    """Return a loop's stacked results with the batch first, in the order of its steps."""
    return ops.swapaxes(ops.flip(ys, 0) if layer.go_backwards else ys, 0, 1)


def _on_steps(
    keras: Any, layer: Any, sequences: Any, states: Any, mask: Any, training: Any
) -> Results:
    """Run the layer's cell on one step at a time, as the loop of Keras's backend would."""
    ops, tree, is_jax = keras.ops, keras.tree, keras.backend.backend() == "jax"
    settings = {"training": training} if private.takes_training(layer.cell) else {}

    def run_cell(item: Any, flat_states: list[Any]) -> tuple[Any, list[Any]]:
        given = tree.pack_sequence_as(states, flat_states)
        output, after = layer.cell(item, given if is_jax else tuple(given), **settings)
        return output, tree.flatten(after)

    def masked_output(carry: Named) -> Any:
        """Keras's backends differ in what they take for the output of the step before."""
        if layer.zero_output_for_mask:
            return zeros
        if not is_jax:
            return carry["output"]
        before = tree.pack_sequence_as(states, carry["states"])
        return before[-1][0] if tree.is_nested(before[0]) else before[0]

    def step(carry: Named, given: Any) -> tuple[Named, Named]:
        item, is_kept = given
        output, after = run_cell(item, carry["states"])
        if is_kept is not None:

            def choose(new: Any, old: Any) -> Any:
                return ops.where(ops.reshape(is_kept, (-1, *[1] * (len(new.shape) - 1))), new, old)

            output = tree.map_structure(choose, output, masked_output(carry))
            after = list(map(choose, after, carry["states"]))
        last = output if carries_output else None
        return {"states": after, "output": last}, {"y": output if layer.return_sequences else None}

    # On TensorFlow, Keras too runs the cell once more for its output's shape, with any effects.
    variables = [(each, each.value) for each in layer.variables] if is_jax else []
    with keras.StatelessScope(variables) if is_jax else nullcontext():
        example, example_states = run_cell(sequences[:, 0], tree.flatten(states))
    zeros = tree.map_structure(ops.zeros_like, example)
    repeats_output = mask is not None and not (is_jax or layer.zero_output_for_mask)
    # An output that is also a state need not be in every snapshot twice.
    twin = next(
        (i for i, each in enumerate(example_states) if each is example and mask is None), None
    )
    carries_output = repeats_output or not (layer.return_sequences or twin is not None)
    start = {"states": tree.flatten(states), "output": zeros if carries_output else None}
    flags = None if mask is None else ops.transpose(ops.cast(mask, "bool"))
    carry, ys = loops.scan(
        backends.load(keras.backend.backend()),
        step,
        start,
        (ops.swapaxes(sequences, 0, 1), flags),
        _AUTO,
        reverse=layer.go_backwards,
    )
    final = tree.pack_sequence_as(states, carry["states"])
    if not layer.return_sequences:
        last = carry["output"] if twin is None else carry["states"][twin]
        return last, last, final
    outputs = tree.map_structure(partial(_in_order_of_steps, ops, layer), ys["y"])
    return tree.map_structure(lambda y: y[:, -1], outputs), outputs, final
