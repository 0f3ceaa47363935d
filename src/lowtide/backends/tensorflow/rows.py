"""Shows from a trace that each row of a result follows from the same row of the batch alone.

The batch has a prime number of rows, so a tensor's shape tells which of its axes counts them. An
operation keeps rows apart if it could run in slices along that axis, as the table of axes says. A
few that are never sliced are known here, and any other counts as mixing rows. The proof carries
over to another number of rows only if the trace for that number is the same computation.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.graphdef.nodes import Node
from lowtide.backends.tensorflow.graphdef.shapes import VARIANT
from lowtide.backends.tensorflow.kernels import axes, table
from lowtide.graph.axes import WHOLE, Axes, Factor

ROWS = 1009
"""How many rows the traced batch must have."""

_LONGEST_SHAPE = 8
_LOOKUPS = ("LookupTableFindV2", "ResourceGather")
_ADDING_TO_LISTS = ("TensorListPushBack", "TensorListSetItem")
# Families of operations on images, for the members that the table lacks.
_ON_IMAGES = ("Conv", "FusedBatchNorm", "ImageProjectiveTransform", "MaxPool", "Resize")
_SAME_FOR_EACH_ROW = ("BroadcastTo", "Fill", "Placeholder", "Random", "Stateless", "TensorList")


def mixing_operation(results: Iterable[tf.Tensor]) -> str | None:
    """Name an operation that may let the rows of `results` see one another, if there is one."""
    return next((t.op.name for t in _sources(results) if not _keeps_rows_apart(t)), None)


def is_the_same_for(count: int, results: Iterable[tf.Tensor], proven: Iterable[tf.Tensor]) -> bool:
    """Whether `results`, for `count` rows, are computed as `proven` are for ROWS.

    They are not if the code branches on the number of rows, or computes with it.
    """
    for tensor, twin in zip_longest(_sources(results), _sources(proven)):
        if tensor is None or twin is None or _kind(tensor) != _kind(twin):
            return False
        rows = _row_axes(twin)
        sizes = [n // ROWS * count if at in rows else n for at, n in enumerate(twin.shape or ())]
        if list(tensor.shape or ()) != sizes:
            return False
        if _may_hold_the_count(twin) and _distinct_values(tensor) != _distinct_values(twin):
            return False
    return True


def _kind(tensor: tf.Tensor) -> str:
    """Return the type of a tensor's operation. tf.zeros makes a Const if small, or else a Fill."""
    op = tensor.op
    return "Const" if op.type == "Fill" and _constant(op.inputs[1]) else str(op.type)


def _may_hold_the_count(tensor: tf.Tensor) -> bool:
    """Whether it is a constant, or where a few whole numbers become real ones or a condition."""
    if not (tensor.dtype.is_floating or tensor.dtype.is_bool):
        return False
    is_small = tensor.shape.is_fully_defined() and tensor.shape.num_elements() <= _LONGEST_SHAPE
    return _kind(tensor) == "Const" or (
        is_small and all(t.dtype.is_integer for t in tensor.op.inputs)
    )


def _distinct_values(tensor: tf.Tensor) -> bytes:
    source = tensor.op.inputs[1] if tensor.op.type == "Fill" else tensor
    return np.unique(_constant(source)).tobytes()


def _sources(results: Iterable[tf.Tensor]) -> Iterator[tf.Tensor]:
    """Yield the tensors whose contents flow into `results`, inside calls, conds and loops too.

    Those of custom gradients on the way count as well.
    """
    waiting, seen = list(results), set()
    while waiting:
        tensor = waiting.pop()
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        op = tensor.op
        if bodies := private.bodies_of(op):
            waiting += [*op.inputs, *(output for body in bodies for output in body.outputs)]
        elif op.type == "IdentityN":
            waiting.append(op.inputs[tensor.value_index])
            if private.has_custom_gradient(op):
                waiting += _custom_gradients(op)
                yield tensor
        elif _kind(tensor) == "Const":
            yield tensor
        elif table.kind_of(op.type) != "shape":
            waiting += op.inputs
            yield tensor


def _custom_gradients(op: tf.Operation) -> list[tf.Tensor]:
    """Trace the gradient of `op`, and return what it gives the inputs that are no constants."""
    with op.graph.as_default():
        cotangents = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in op.outputs]
        gradients = zip(op.inputs, private.gradient_function(op)(op, *cotangents), strict=True)
        return [tf.convert_to_tensor(g) for t, g in gradients if g is not None and not _constant(t)]


def _keeps_rows_apart(tensor: tf.Tensor) -> bool:
    op = tensor.op
    if not all(map(_has_shape, (tensor, *op.inputs))):
        return False
    if op.type == "IdentityN":  # a custom gradient for weights need not be a sum over rows
        return all(_row_axes(each) or _constant(each) for each in op.inputs)
    given, rows = [each for each in op.inputs if _row_axes(each)], _row_axes(tensor)
    if not given:
        return not rows or _is_the_same_for_each_row(tensor)
    if tensor.dtype.as_datatype_enum == VARIANT:  # a list is made along the first axis
        return op.type in _ADDING_TO_LISTS or _row_axes(given[0]) != [0]
    if any(len(_row_axes(each)) != 1 for each in (tensor, *given)):
        return False
    if labels := _labels(op):
        return _has_slices_of_rows(tensor, labels)
    sizes = {each.shape[_row_axes(each)[0]] for each in (tensor, *given)}
    return len(sizes) == 1 and all(_leaves_alone(op, each) for each in given)


def _has_shape(tensor: tf.Tensor) -> bool:
    return tensor.dtype in (tf.variant, tf.resource) or bool(tensor.shape.is_fully_defined())


def _row_axes(tensor: tf.Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape or ()) if size and size % ROWS == 0]


def _is_the_same_for_each_row(tensor: tf.Tensor) -> bool:
    """Say whether rows that come from no input are all equal.

    A range of them would tell a row its place in the batch.
    """
    if tensor.op.type == "Const":
        return len(np.unique(private.constant_value(tensor))) == 1
    if tensor.op.type == "Tile":
        return bool(tensor.op.inputs[0].shape[_row_axes(tensor)[0]] == 1)
    return str(tensor.op.type).startswith(_SAME_FOR_EACH_ROW)


def _labels(op: tf.Operation) -> Axes | None:
    """Look an operation up in the table of axes."""
    if not axes.has_entry(op.type):
        return None
    given, made = (tuple(tuple(t.shape) for t in each) for each in (op.inputs, op.outputs))
    node, dtype = Node(op.node_def, op.name, op.type, (), ()), op.outputs[0].dtype.as_datatype_enum

    def constant(place: int) -> Any:
        return private.constant_value(op.inputs[place])

    return axes.labels(axes.Facts(node, given, made, dtype, constant))


def _has_slices_of_rows(made: tf.Tensor, labels: Axes) -> bool:
    """Whether slices of the rows of an operation's inputs give slices of the rows of `made`.

    A reshape may join the axis of rows with others, but only with those after it.
    """
    inputs, (axis,) = made.op.inputs, _row_axes(made)
    if labels.regroups and made.shape.num_elements():
        shapes = tuple(inputs[0].shape), tuple(made.shape)
        return bool(_row_axes(inputs[0])) and _rows(inputs[0]).regrouped(*shapes) == _rows(made)
    letter = labels.outputs[made.value_index][axis]
    given = zip(inputs, labels.inputs, strict=True)
    is_free = letter not in (WHOLE, *labels.by_position)
    return is_free and all(own[a] == letter for t, own in given for a in _row_axes(t))


def _rows(tensor: tf.Tensor) -> Factor:
    (axis,) = _row_axes(tensor)
    return Factor(axis, inner=tensor.shape[axis] // ROWS)


def _leaves_alone(op: tf.Operation, given: tf.Tensor) -> bool:
    """Whether `op`, which has no labels, is known not to work along the rows of its input `given`.

    Its result has an axis of as many rows.
    """
    (axis,) = _row_axes(given)
    if axes.has_entry(op.type):
        # Whichever axes these are given at run time, working along the rows would have removed
        # them or changed their number.
        moves_axes = op.type in ("ArgMax", "ArgMin", "ConcatV2", "Transpose")
        return moves_axes or table.kind_of(op.type) == "reduce"
    if op.type.startswith("FusedBatchNorm") and op.get_attr("is_training"):
        # Keras 2 normalizes a layer by making each row a channel.
        return bool(given.shape.rank == 1 or axis == op.get_attr("data_format").index(b"C"))
    if op.type.startswith(_ON_IMAGES):
        return axis == 0 and given is op.inputs[2 if "BackpropInput" in op.type else 0]
    if op.type == "CudnnRNNV3":
        return given is not op.inputs[0] or axis == int(op.get_attr("time_major"))
    return op.type in _LOOKUPS


def _constant(tensor: tf.Tensor) -> Sequence[int]:
    """Empty if it is known only at run time."""
    value = private.constant_value(tensor)
    return [] if value is None else list(np.ravel(value))
