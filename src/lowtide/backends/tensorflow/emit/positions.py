"""Slices of the operations whose results depend on where an element lies."""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from lowtide.graph import Piece
from lowtide.graph.axes import Shape
from lowtide.runtime.slices import Span

Tensors = Sequence[tf.Tensor]

_BYTES_FOR_AN_INDEX = 64  # its wide copies, on the way to a place in the slice
_MASKS = 4  # that say which elements lie in a band


def scratch(pieces: Sequence[Piece], rows: int) -> int:
    """Return the most that a rule takes beside these inputs and results of its operation."""
    counts = [(math.prod(each.shape(rows)), each.whole) for each in pieces if each.whole.shape]
    if indices := sum(count for count, whole in counts if "int" in whole.dtype):
        return _BYTES_FOR_AN_INDEX * indices
    return _MASKS * max(count for count, _ in counts)


def padded(piece: tf.Tensor, span: Span) -> tf.Tensor:
    """Return a slice with zeros in its margins."""
    return _only(span.is_own(_counted(tuple(piece.shape), span.factor.axis)), piece)


def _only(wanted: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    return tf.where(wanted, tensor, tf.zeros((), tensor.dtype))


def _counted(shape: Shape, axis: int) -> tf.Tensor:
    """Return a range along one axis, which broadcasts along the others."""
    return tf.reshape(tf.range(shape[axis]), (-1, *[1] * (len(shape) - 1 - axis)))


def _rows_and_columns(shape: Shape, span: Span) -> list[tf.Tensor]:
    """Return the positions in the whole matrices of the elements in a slice."""
    counts = {axis: _counted(shape, axis) for axis in (len(shape) - 2, len(shape) - 1)}
    counts[span.factor.axis] = span.positions(counts[span.factor.axis])
    return list(counts.values())


def _band(inputs: Tensors, shape: Shape, span: Span) -> tf.Tensor:
    rows, columns = _rows_and_columns(shape, span)
    # A negative width stands for the whole triangle.
    lower, upper = (tf.cast(width, tf.int32) for width in inputs[1:])
    first = tf.where(lower < 0, 0, rows - lower)
    return _only((columns >= first) & ((upper < 0) | (columns - upper <= rows)), inputs[0])


def _diagonal_matrix(inputs: Tensors, shape: Shape, span: Span) -> tf.Tensor:
    return tf.where(tf.equal(*_rows_and_columns(shape, span)), inputs[0][..., None], inputs[-1])


def _diagonal(inputs: Tensors, shape: Shape, span: Span) -> tf.Tensor:
    matrix = inputs[0]
    return tf.reduce_sum(_only(tf.equal(*_rows_and_columns(tuple(matrix.shape), span)), matrix), -1)


def _found(positions: tf.Tensor, span: Span) -> tuple[tf.Tensor, tf.Tensor]:
    """Return places in the slice, with 0 for what lies elsewhere, and which lie in it."""
    wide = span._replace(start=tf.cast(span.start, tf.int64))
    places, is_inside = wide.places(tf.cast(positions, tf.int64))
    return _only(is_inside, places), is_inside


def _found_points(points: tf.Tensor, span: Span) -> tuple[tf.Tensor, tf.Tensor]:
    """Do the same for indices that have a number for each axis."""
    numbers = tf.unstack(tf.cast(points, tf.int64), axis=-1)
    numbers[span.factor.axis], is_inside = _found(numbers[span.factor.axis], span)
    return tf.stack(numbers, -1), is_inside


def _picked(inputs: Tensors, shape: Shape, span: Span) -> tf.Tensor:
    points, is_inside = _found_points(inputs[1], span)
    return _only(is_inside, tf.gather_nd(inputs[0], points))


def _scattered(inputs: Tensors, shape: Shape, span: Span) -> tf.Tensor:
    points, is_inside = _found_points(inputs[0], span)
    return tf.scatter_nd(points, _only(is_inside, inputs[1]), tf.constant(shape, tf.int64))


def _segment_sums(inputs: Tensors, shape: Shape, span: Span) -> tf.Tensor:
    places, is_inside = _found(inputs[1], span)
    return tf.math.unsorted_segment_sum(_only(is_inside, inputs[0]), places, shape[0])


RULES: dict[str, Callable[[Tensors, Shape, Span], tf.Tensor]] = {
    "GatherNd": _picked,
    "MatrixBandPart": _band,
    "MatrixDiagPartV3": _diagonal,
    "MatrixDiagV3": _diagonal_matrix,
    "ScatterNd": _scattered,
    "UnsortedSegmentSum": _segment_sums,
}
