"""The protocol for loops, on TensorFlow."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from lowtide.backends.protocol import Chooser
from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.arguments import is_variable
from lowtide.backends.tensorflow.loops import arrays as arrays
from lowtide.backends.tensorflow.loops.body import trace_step
from lowtide.backends.tensorflow.loops.call import LoopCall
from lowtide.backends.tensorflow.loops.compiled import CompiledLoopCall, can_compile
from lowtide.backends.tensorflow.tape import tapes
from lowtide.notices import caution
from lowtide.runtime.loops.calls import Loop, Scanned, in_rows, steps_first
from lowtide.structure import Opened

is_open = tapes.is_traced


def opened(value: Any) -> Opened | None:
    is_own = isinstance(value, tf.experimental.ExtensionType)
    is_plain_dataclass = is_dataclass(value) and not hasattr(value, "__tf_flatten__")
    is_known = isinstance(value, dict | list | tuple) or is_plain_dataclass
    if not is_own and (is_known or not tf.nest.is_nested(value)):
        return None
    parts = tf.nest.flatten(value, expand_composites=is_own)
    rebuild = partial(tf.nest.pack_sequence_as, value, expand_composites=is_own)
    return Opened({f"[{place}]": part for place, part in enumerate(parts)}, rebuild)


def as_tensor(leaf: Any, path: str) -> tf.Tensor:
    try:
        return tf.convert_to_tensor(leaf)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{path} is a {type(leaf).__name__}. A loop takes dense tensors, arrays, numbers and "
            "None, in lists, tuples, dicts, dataclasses and extension types. Close over "
            "anything else."
        ) from error


def is_batch(leaf: Any) -> bool:
    if is_variable(leaf) or not (tf.is_tensor(leaf) or hasattr(leaf, "__array__")):
        return False
    return bool(tf.TensorShape(getattr(leaf, "shape", ())).rank != 0)


def converted(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        prepared = fn if tf.executing_eagerly() else private.with_autograph(fn)
        return prepared(*args, **kwargs)

    return call


def scan(given: Loop, choose: Chooser) -> Scanned:
    loop = steps_first(arrays, given)
    eager = tf.executing_eagerly()
    compiling = not eager and private.is_compiling()
    if (
        tapes.is_inside_block()
        or private.any_accumulator()
        or not (eager or tapes.may_differentiate())
        or (compiling and not (loop.expects_gradient or tapes.will_differentiate()))
    ):
        return _plain_scan(loop)
    length = _length(loop)
    if compiling and loop.rows and all(x.shape.is_fully_defined() for x in loop.xs):
        return in_rows(arrays, loop, partial(scan, choose=choose))
    traced = trace_step(loop, [_item_spec(x, loop.rows) for x in loop.xs], differentiate=True)
    if compiling and can_compile(loop, length, traced) and length:
        return CompiledLoopCall(loop, length, traced, choose).forward()
    if compiling and not loop.expects_gradient:  # a planned step can run it outside XLA
        message = (
            "under XLA this loop saves no memory, since it swaps, holds another loop or "
            "has a size that is not fixed. Use lowtide.limit or lowtide.function around it."
        )
        caution(message)
        return _plain_scan(loop)
    # Items of a known shape are read where they lie, and nothing then uses the copy.
    is_in_place = not eager and all(x.shape.is_fully_defined() for x in given.xs)
    return LoopCall(given if is_in_place else loop, length, traced, choose).forward()


def eager_scan() -> Callable[[Loop], Scanned] | None:
    return _plain_scan if tf.executing_eagerly() else None


def _plain_scan(loop: Loop) -> Scanned:
    """Run the framework's own loop, which holds what it likes and can be exported."""
    length, rows = _length(loop), loop.rows

    def item_of(at: Any) -> Any:
        return length - 1 - at if loop.reverse else at

    def advance(at: Any, carry: Any) -> tuple[list[Any], list[Any]]:
        if loop.truncate:
            cut = (at > 0) & tf.equal(at % loop.truncate, 0)
            carry = [tf.where(cut, tf.stop_gradient(leaf), leaf) for leaf in carry]
        return loop.step(
            carry, [x[at * rows : (at + 1) * rows] if rows else x[item_of(at)] for x in loop.xs]
        )

    if tf.executing_eagerly() and length:
        carry, results = list(loop.init), []
        for at in range(length):
            carry, y = advance(at, carry)
            results.append(y)
        if loop.reverse:
            results.reverse()
        return Scanned(
            carry, [tf.concat(y, 0) if rows else tf.stack(y) for y in zip(*results, strict=True)]
        )

    def body(at: Any, carry: Any, lists: Any) -> Any:
        carry, y = advance(at, carry)
        return (
            at + 1,
            carry,
            [items.write(item_of(at), leaf) for items, leaf in zip(lists, y, strict=True)],
        )

    ys = trace_step(loop, [_item_spec(x, rows) for x in loop.xs], differentiate=False).step.ys
    lists = [
        tf.TensorArray(y.spec.dtype, length, element_shape=y.spec.shape, infer_shape=False)
        for y in ys
    ]
    begun = 0, list(loop.init), lists
    _, carry, lists = tf.while_loop(lambda *_: True, body, begun, maximum_iterations=length)
    return Scanned(carry, [items.concat() if rows else items.stack() for items in lists])


def _length(loop: Loop) -> Any:
    """Return the number of steps, as an int where it is fixed."""
    sizes = [x.shape[0] if x.shape[:1].is_fully_defined() else tf.shape(x)[0] for x in loop.xs]
    if isinstance(loop.length, int):
        sizes.append(loop.length)
    elif loop.length is not None:
        sizes.append(tf.cast(loop.length, tf.int32))
    length = next((size for size in sizes if isinstance(size, int)), sizes[0])
    for size in sizes:
        if size is not length and not isinstance(size, int):
            tf.debugging.assert_equal(size, length, "A loop's inputs must be equally long.")
    if not loop.rows:
        return length
    slices = (length + loop.rows - 1) // loop.rows  # at least one, even of no rows
    return max(1, slices) if isinstance(slices, int) else tf.maximum(1, slices)


def _item_spec(x: tf.Tensor, rows: int | None) -> tf.TensorSpec:
    if not rows:
        return tf.TensorSpec(x.shape[1:], x.dtype)
    total = x.shape[0] if x.shape.rank else None
    is_even = total is not None and (total <= rows or not total % rows)
    first = tf.TensorShape([min(total or 0, rows) if is_even else None])
    return tf.TensorSpec(first.concatenate(x.shape[1:]), x.dtype)
