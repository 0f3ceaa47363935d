"""The array operations that loops are written on."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from lowtide.runtime.loops.arrays import Shape


def shape(tensor: tf.Tensor) -> Shape:
    return None if tensor.shape.rank is None else tuple(tensor.shape)


def while_loop(test: Callable[..., Any], body: Callable[..., Any], state: Any) -> Any:
    return tf.while_loop(test, body, state, parallel_iterations=1)


def integers(numbers: Any) -> tf.Tensor:
    return tf.constant(numbers, tf.int32)


def slots(count: int, like: Any) -> tf.Tensor:
    return tf.zeros((count, *like.shape), like.dtype)


def zeros_like(tensor: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(tensor)


def fill_rows(number: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.fill(tf.shape(like)[:1], number)


def item(array: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    return tf.gather(array, at)


def put(array: tf.Tensor, at: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
    """Set the item through a list. XLA has a list's items in one array, and sets one in place."""
    item_shape = tf.constant(array.shape[1:].as_list(), tf.int32)
    items = tf.raw_ops.TensorListFromTensor(tensor=array, element_shape=item_shape)
    items = tf.raw_ops.TensorListSetItem(input_handle=items, index=at, item=item)
    changed = tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=item_shape, element_dtype=array.dtype
    )
    changed.set_shape(array.shape)
    return changed


def where(condition: tf.Tensor, chosen: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, chosen, otherwise)


def add(total: tf.Tensor, gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(total, gradient.indices[:, None], gradient.values)
    return tf.ensure_shape(total + gradient, total.shape)


def sum(tensor: tf.Tensor, axis: int | None = None) -> tf.Tensor:
    return tf.reduce_sum(tensor, axis)


def mean(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tensor)


def reshape(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tf.reshape(tensor, shape)


def concatenate(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat(list(tensors), 0)


def stack(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.stack(list(tensors))


def unstack(tensor: tf.Tensor) -> Sequence[tf.Tensor]:
    return list(tf.unstack(tensor))


def to_front(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.transpose(tensor, [axis, *(a for a in range(tensor.shape.rank) if a != axis)])


def from_front(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """Undo `to_front`."""
    return tf.transpose(tensor, [*range(1, axis + 1), 0, *range(axis + 1, tensor.shape.rank)])
