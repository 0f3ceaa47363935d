"""The stores of a loop that XLA does not compile. They grow as they fill, and need no sizes."""

import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import devices, private
from lowtide.backends.tensorflow.graphdef.effects import OWN_ARRAY
from lowtide.backends.tensorflow.swapping import callbacks
from lowtide.devices.links import HOST

Record = list[tf.Tensor]

_IN_PLACE = tf.bfloat16, tf.float16, tf.float32, tf.float64  # with kernels on a CPU and a GPU


def is_filled_in_place(item: tf.TensorSpec, rows: int | None) -> bool:
    """Whether such items go straight into their stack. Others wait in a list, and are copied."""
    return not rows and item.dtype in _IN_PLACE and item.shape.is_fully_defined()


def pack(record: Record) -> tf.Tensor:
    """Return one tensor that holds the others, without copying them."""
    return tf.raw_ops.OptionalFromValue(components=record)


def unpack(packed: tf.Tensor, specs: Sequence[tf.TensorSpec]) -> Record:
    types, shapes = [spec.dtype for spec in specs], [spec.shape for spec in specs]
    return list(
        tf.raw_ops.OptionalGetValue(optional=packed, output_types=types, output_shapes=shapes)
    )


class ListStack:
    """A stack in a tensor list. Its records stay where they are, and none is copied."""

    contents = tf.TensorSpec([], tf.variant)

    def __init__(self, specs: Sequence[tf.TensorSpec]) -> None:
        self._specs = specs

    def empty(self) -> tf.Tensor:
        return tf.raw_ops.EmptyTensorList(
            element_shape=_scalar(), max_num_elements=-1, element_dtype=tf.variant
        )

    def write(self, contents: tf.Tensor, slot: tf.Tensor, record: Record) -> tf.Tensor:
        if not self._specs:
            return contents
        return tf.raw_ops.TensorListPushBack(input_handle=contents, tensor=pack(record))

    def read(self, contents: tf.Tensor, slot: tf.Tensor, remove: bool) -> tuple[tf.Tensor, Record]:
        if not self._specs:
            return contents, []
        contents, packed = tf.raw_ops.TensorListPopBack(
            input_handle=contents, element_shape=_scalar(), element_dtype=tf.variant
        )
        record = unpack(packed, self._specs)
        if not remove:  # a list that two operations use at once is copied, so it is put back
            contents = self.write(contents, slot, record)
        return contents, record


class SwappedStack:
    """A stack whose records wait in Python, on the host or in a swap file, under one ticket."""

    contents = tf.TensorSpec([1], tf.int64)

    def __init__(self, specs: Sequence[tf.TensorSpec], swap: str) -> None:
        self._specs, self._swap = specs, swap

    def empty(self) -> tf.Tensor:
        folder = tf.constant(os.fsencode(self._swap))
        (ticket,) = _call(callbacks.BEGIN, [folder], [self.contents.dtype])
        ticket.set_shape(self.contents.shape)
        return ticket

    def write(self, contents: tf.Tensor, slot: tf.Tensor, record: Record) -> tf.Tensor:
        _call(callbacks.PUSH, [contents, tf.constant(self._swap != HOST), *record], [])
        return contents

    def read(self, contents: tf.Tensor, slot: tf.Tensor, remove: bool) -> tuple[tf.Tensor, Record]:
        types = [spec.dtype for spec in self._specs]
        record = _call(callbacks.TOP, [contents, tf.constant(remove)], types)
        for tensor, spec in zip(record, self._specs, strict=True):
            tensor.set_shape(spec.shape)
        return contents, record


class Collector:
    """Collects each step's record, in arrays or lists. A step that writes none counts as zeros.

    With `rows` the records are concatenated, and otherwise stacked. `wholes` are tensors with the
    shapes of the joined results, where there are any.
    """

    def __init__(
        self,
        specs: Sequence[tf.TensorSpec],
        length: tf.Tensor,
        rows: int | None,
        wholes: Record | None = None,
    ) -> None:
        self._specs, self._length, self._rows, self._wholes = specs, length, rows, wholes

    def empty(self) -> Record:
        return list(map(self._empty, self._specs))

    def write(self, contents: Record, slot: tf.Tensor, record: Record) -> Record:
        def written(spec: tf.TensorSpec, items: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
            if is_filled_in_place(spec, self._rows):
                return tf.raw_ops.InplaceUpdate(x=items, i=[slot], v=part[None], name=OWN_ARRAY)
            return tf.raw_ops.TensorListSetItem(input_handle=items, index=slot, item=part)

        return list(map(written, self._specs, contents, record))

    def join(self, contents: Record) -> Record:
        return [self._joined(items, index) for index, items in enumerate(contents)]

    def _empty(self, spec: tf.TensorSpec) -> tf.Tensor:
        if is_filled_in_place(spec, self._rows):
            shape = [self._length, *spec.shape]
            return tf.raw_ops.Empty(shape=shape, dtype=spec.dtype, init=True, name=OWN_ARRAY)
        return tf.raw_ops.TensorListReserve(
            element_shape=_dimensions(spec), num_elements=self._length, element_dtype=spec.dtype
        )

    def _joined(self, items: tf.Tensor, index: int) -> tf.Tensor:
        spec = self._specs[index]
        if is_filled_in_place(spec, self._rows):
            return items
        if self._rows:
            return tf.raw_ops.TensorListConcatV2(
                input_handle=items,
                element_shape=-1,
                leading_dims=tf.constant([], tf.int64),
                element_dtype=spec.dtype,
            )[0]
        shape = _dimensions(spec) if self._wholes is None else tf.shape(self._wholes[index])[1:]
        # In a loop of no steps, no item shows the open sizes.
        shape = tf.where(self._length > 0, shape, tf.maximum(shape, 0))
        return tf.raw_ops.TensorListStack(
            input_handle=items, element_shape=shape, element_dtype=spec.dtype
        )


def _call(callback: private.Callback, inputs: Record, types: list[tf.DType]) -> Any:
    with tf.device(devices.HOST_DEVICE):
        return getattr(tf.raw_ops, callback.op)(input=inputs, token=callback.token, Tout=types)


def _scalar() -> tf.Tensor:
    return tf.constant([], tf.int32)


def _dimensions(spec: tf.TensorSpec) -> tf.Tensor:
    shape = spec.shape
    sizes = -1 if shape.rank is None else [-1 if size is None else size for size in shape]
    return tf.constant(sizes, tf.int32)
