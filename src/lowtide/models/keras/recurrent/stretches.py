"""A recurrent layer's fused kernel, run on one stretch of the sequence at a time."""

import math
from typing import Any

from lowtide.models.keras.recurrent.steps import Recurrence, Results, Stock
from lowtide.transforms.scan import Named


def on_stretches(how: Recurrence, kernel: Stock, sequences: Any, states: Any, mask: Any) -> Results:
    """Run cuDNN on stretches of about the root of the length, so that one repeat holds least."""
    ops, length = how.ops, sequences.shape[1]
    size = math.isqrt(length)
    count, left = divmod(length, size)
    even = slice(left, None) if how.go_backwards else slice(length - left)
    rest = slice(left) if how.go_backwards else slice(length - left, None)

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
        return {"states": list(after)}, {"y": outputs if how.return_sequences else None}

    def in_stretches(x: Any) -> Any:
        return ops.reshape(x[:, even], (-1, count, size, *x.shape[2:]))

    whole = sequences, None if mask is None else ops.cast(mask, "bool")
    xs = [x if x is None else in_stretches(x) for x in whole]
    carry, ys = how.scan(stretch, {"states": list(states)}, xs)
    pieces = []
    if how.return_sequences:
        stretches = how.in_order_of_steps(ys["y"])
        pieces.append(ops.reshape(stretches, (-1, count * size, stretches.shape[-1])))
    if left:
        carry, last = stretch(carry, [x if x is None else x[:, rest] for x in whole])
        pieces.append(last["y"])
    output = carry["states"][0]
    return output, ops.concatenate(pieces, 1) if how.return_sequences else output, carry["states"]
