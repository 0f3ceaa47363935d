"""The hooks on Keras 2, whose recurrent layers all end in the function `rnn` of its backend.

An LSTM or a GRU that could use cuDNN gets there inside a function, for which Grappler may put in
another. A planned loop keeps the form that it was traced with, so it always runs the cell.
"""

import inspect
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

from lowtide import backends
from lowtide.models.keras import private
from lowtide.models.keras.recurrent.steps import Recurrence, Stock, on_steps, replacing


def sites() -> list[tuple[Any, str, Stock]]:
    backend, selectors = private.recurrent_functions_of_keras_2()
    if backend is None:
        return []
    hooks = ((module, name, partial(_selected, portable)) for module, name, portable in selectors)
    return [(backend, "rnn", partial(_rnn, inspect.signature(backend.rnn))), *hooks]


def _selected(portable: Stock, stock: Stock, **given: Any) -> Any:
    # At masked steps cuDNN returns zeros in a sequence, whatever the layer asks for.
    is_alike = given["mask"] is None or given["zero_output_for_mask"] == given["return_sequences"]
    is_plannable = not given["time_major"] and given["sequence_lengths"] is None
    is_same = is_alike or backends.load("tensorflow").device.is_on_host()
    return (portable if is_plannable and is_same and replacing() else stock)(**given)


def _rnn(signature: inspect.Signature, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    tf, given = sys.modules["tensorflow"], SimpleNamespace(**bound.arguments)
    is_ragged = tf.is_tensor(given.input_length)
    is_unusual = given.unroll or given.time_major or tf.nest.is_nested(given.inputs)
    is_by_step = given.mask is None or given.mask.shape.rank == 2
    if is_ragged or is_unusual or not (is_by_step and replacing()):
        return stock(*args, **kwargs)

    def cell(item: Any, states: tuple[Any, ...]) -> Any:
        return given.step_function(item, (*states, *(given.constants or ())))

    how = Recurrence(
        backend="tensorflow",
        ops=_ops(tf),
        tree=tf.nest,
        go_backwards=given.go_backwards,
        return_sequences=given.return_all_outputs,
        zero_output_for_mask=given.zero_output_for_mask,
    )
    last, outputs, final = on_steps(how, cell, given.inputs, given.initial_states, given.mask)
    if not how.return_sequences:
        outputs = tf.nest.map_structure(lambda y: y[:, None], last)
    return last, outputs, final


def _ops(tf: Any) -> Any:
    """Return those functions of Keras 3's `ops` that a loop over steps uses."""
    return SimpleNamespace(
        **{name: getattr(tf, name) for name in ("cast", "reshape", "where")},
        zeros_like=tf.zeros_like,
        flip=lambda x, axis: tf.reverse(x, [axis]),
        swapaxes=tf.experimental.numpy.swapaxes,
    )
