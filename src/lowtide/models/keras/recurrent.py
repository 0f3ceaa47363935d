"""Lets a budget reach the loops of Keras 3's recurrent layers.

Every such layer prepares its states and its dropout masks, and then calls `inner_loop`. That runs
as it is in a step's first trace, with cuDNN where Keras has it. Only when the step is traced again,
because it did not fit, does a planned loop over the layer's cell take its place.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lowtide import backends
from lowtide.budget import Budget
from lowtide.models.keras import hooks, private
from lowtide.runtime.patches import patched
from lowtide.transforms import scan as loops
from lowtide.transforms.context import may_replace_loop
from lowtide.transforms.options import Options
from lowtide.transforms.scan import Named

_WITH_OWN_LOOP = "RNN", "LSTM", "GRU"


def loops_planned(options: Options) -> AbstractContextManager[None]:
    """Offer the loops of the recurrent layers that run inside this block to the step's budget."""
    keras = sys.modules.get("keras")
    if options.recompute is not True or not hasattr(keras, "ops"):
        return nullcontext()
    assert keras is not None
    classes = (getattr(keras.layers, name) for name in _WITH_OWN_LOOP)
    return patched([(each, "inner_loop", _inner_loop) for each in classes], hooks.disguised)


def _inner_loop(
    stock: Callable[..., Any],
    layer: Any,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: Any = False,
) -> Any:
    """Return the last output, all outputs and the last states."""
    keras = sys.modules["keras"]
    steps_mask = mask[0] if keras.tree.is_nested(mask) else mask
    if not (_can_be_replaced(keras, layer, steps_mask) and may_replace_loop()):
        return stock(layer, sequences, initial_state, mask, training)
    states = initial_state if keras.tree.is_nested(initial_state) else [initial_state]
    # On JAX, Keras drops what a cell does to its variables unless a scope collects that.
    is_dropped = keras.backend.backend() == "jax" and private.stateless_scope() is None
    with keras.StatelessScope() if is_dropped else nullcontext():
        return _planned_loop(keras, layer, sequences, states, steps_mask, training)


def _can_be_replaced(keras: Any, layer: Any, mask: Any) -> bool:
    name, use_cudnn = keras.backend.backend(), getattr(layer, "use_cudnn", False)
    if name not in backends.NAMES or layer.unroll or use_cudnn is True:
        return False
    if mask is None:
        return True
    # At masked steps cuDNN returns zeros in a sequence, and the last state otherwise, whatever
    # the layer asks for.
    may_be_fused = name == "tensorflow" and use_cudnn and not layer.cell.recurrent_dropout
    if may_be_fused and not backends.load(name).device.is_on_host():
        return bool(layer.zero_output_for_mask == layer.return_sequences)
    return len(mask.shape) == 2


def _planned_loop(
    keras: Any, layer: Any, sequences: Any, states: Any, mask: Any, training: Any
) -> tuple[Any, Any, Any]:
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
        Options(Budget("auto")),
        reverse=layer.go_backwards,
    )
    final = tree.pack_sequence_as(states, carry["states"])
    if not layer.return_sequences:
        last = carry["output"] if twin is None else carry["states"][twin]
        return last, last, final

    def in_order_of_steps(y: Any) -> Any:
        return ops.swapaxes(ops.flip(y, 0) if layer.go_backwards else y, 0, 1)

    outputs = tree.map_structure(in_order_of_steps, ys["y"])
    return tree.map_structure(lambda y: y[:, -1], outputs), outputs, final
