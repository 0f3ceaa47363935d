"""Gives tensors a gradient of our own, for tapes and for tf.gradients."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from lowtide.backends.protocol import Backward
from lowtide.backends.tensorflow import private
from lowtide.errors import UnsupportedError
from lowtide.graph.dependencies import depth_first

Gradient = Any
"""A tensor, IndexedSlices or None."""


def is_differentiable(tensor: tf.Tensor) -> bool:
    dtype = tensor.dtype
    return bool(dtype.is_floating or dtype.is_complex or dtype in (tf.resource, tf.variant))


def is_real(tensor: Any) -> bool:
    """Differentiable, and an array of numbers."""
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def attach(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    backward: Backward,
    feeders: Sequence[Sequence[int]],
    for_tapes: Backward | None = None,
) -> list[tf.Tensor]:
    """Make `backward` the gradient of `outputs`. In eager mode they are returned as they are.

    TensorFlow would hand one operation zeros for its unused outputs, and weights that nothing
    depends on would get zeros too instead of None. So each output has an operation of its own,
    which leaves its gradient for a shared one to collect.

    `feeders` lists for each output the others that it was computed from. The tape cannot see
    those paths, so a gradient with respect to a feeder is refused. `for_tapes` takes the place
    of `backward` where a tape asks, which needs no gradient for what it does not watch.
    """
    arrived: dict[int, Gradient] = {}
    count = len(outputs)

    def collect(pull: Backward) -> Callable[[Gradient], Sequence[Gradient]]:
        return lambda _: pull([arrived.pop(index, None) for index in range(count)])

    def leave(index: int, hidden: set[int]) -> Callable[[Gradient], list[Gradient]]:
        def gradient(upstream: Gradient) -> list[Gradient]:
            if hidden and not hidden.isdisjoint(map(identity_of, private.gradient_sources())):
                arrived.clear()
                raise _hidden_path()
            arrived[index] = upstream
            return [tf.zeros([]), *[None] * len(hidden)]

        return gradient

    token = with_gradient(
        tf.constant(0.0), inputs, collect(backward), collect(for_tapes or backward)
    )
    attached = list(outputs)
    for index in sorted(range(count), key=lambda index: len(feeders[index])):
        others = [attached[other] for other in feeders[index]]
        gradient = leave(index, set(map(identity_of, others)))
        attached[index] = with_gradient(outputs[index], [token, *others], gradient)
    return attached


def feeders_of(outputs: Sequence[Any], parents: Callable[[Any], Iterable[Any]]) -> list[list[int]]:
    """Find the outputs that feed each output, for `attach`. A tensor may be anything hashable."""
    if len(outputs) < 2:
        return [[] for _ in outputs]
    bits = {output: 1 << index for index, output in enumerate(outputs)}
    above: dict[Any, int] = {}
    for node in depth_first(outputs, parents, set()):
        masks = (above[parent] | bits.get(parent, 0) for parent in parents(node))
        above[node] = functools.reduce(operator.or_, masks, 0)
    return [[i for i in range(len(outputs)) if above[output] >> i & 1] for output in outputs]


def feeders_in_graph(outputs: Sequence[tf.Tensor]) -> list[list[int]]:
    first = min((private.op_number(output.op) for output in outputs), default=0)

    def parents(reference: Any) -> list[Any]:
        op = reference.deref().op
        ended = op.type == "StopGradient" or private.op_number(op) <= first
        return [] if ended else [tensor.ref() for tensor in op.inputs if is_differentiable(tensor)]

    return feeders_of([output.ref() for output in outputs], parents)


def identity_of(tensor: Any) -> int:
    return private.tensor_id(tensor) if private.is_eager_tensor(tensor) else id(tensor)


def _hidden_path() -> Exception:
    return UnsupportedError(
        "A gradient was asked for with respect to one result of a limited or checkpointed call, "
        "from which another of its results was computed. That path is not on the tape. Split the "
        "call in two at that tensor, move the tape into lowtide.function, or use lowtide.unlimit."
    )


def with_gradient(
    value: tf.Tensor,
    inputs: Sequence[tf.Tensor],
    gradient: Callable[[Gradient], Any],
    for_tapes: Callable[[Gradient], Any] | None = None,
) -> tf.Tensor:
    """Return `value`, as if it were a function of `inputs` and of nothing else."""
    if not tf.executing_eagerly():
        # Where our gradient is lost, as in an exported graph, the identity's own is right too.
        with private.stop_recording():
            value = tf.identity_n([value, *inputs])[0]
        private.set_gradient(value.op, lambda _, upstream, *unused: [None, *gradient(upstream)])
    private.record_operation([value], inputs, for_tapes or gradient)
    return value


def forbid_gradient(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], error: Callable[[], Exception]
) -> None:
    """Raise where a gradient through a registered function would silently be None."""

    def refuse(*_: Any) -> None:
        raise error()

    if outputs and not tf.executing_eagerly():
        private.set_gradient(outputs[0].op, refuse)
    private.record_operation(outputs, inputs, refuse)


def total(first: Gradient, second: Gradient) -> Gradient:
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, tf.IndexedSlices) and isinstance(second, tf.IndexedSlices):
        indices = [tf.cast(part.indices, tf.int64) for part in (first, second)]
        values = tf.concat([first.values, second.values], 0)
        return tf.IndexedSlices(values, tf.concat(indices, 0), first.dense_shape)
    return tf.add_n([tf.convert_to_tensor(first), tf.convert_to_tensor(second)])
