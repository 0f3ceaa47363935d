"""Traces a loop over slices as one function."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.capture.lowering import Lowered
from lowtide.backends.tensorflow.emit import positions
from lowtide.backends.tensorflow.graphdef import nodes
from lowtide.backends.tensorflow.graphdef.nodes import Node
from lowtide.backends.tensorflow.kernels import axes
from lowtide.graph import MADE, Graph, Op, Piece, SliceLoop
from lowtide.graph.axes import Combine, Shape
from lowtide.graph.passes.slicing.masks import BITS
from lowtide.runtime.slices import Span, Window, run_in_slices

_COMBINE = {"sum": tf.add, "mean": tf.add, "max": tf.maximum, "min": tf.minimum}
_COMBINE_FLAGS = {"max": tf.logical_or, "min": tf.logical_and}
_EMPTY = (tf.float32, tf.float64, tf.float16, tf.bfloat16)
_GATHER, _REPEAT, _OWN_BITS = 0x0102040810204080, 0x0101010101010101, 0x8040201008040201 - 2**64
_MOST_IN_SETTING = 64  # elements; XLA has to know such a tensor as it compiles
_PHILOX_BYTES = 16  # for each step of its counter; a number takes at least four of them


def with_slices(lowered: Lowered, graph: Graph, library: dict[str, Any], xla: bool) -> Lowered:
    """Return `lowered` with a sliced graph. `library` gains its loops once they are emitted."""
    sliced = replace(lowered, graph=graph)
    return replace(sliced, loop_call=_Functions(sliced, library, xla).call)


def kit_scratch(op: Op, loop: SliceLoop) -> int:
    """Return the bytes that the kit takes for an operation, beside its inputs and results."""
    pieces = [loop.pieces[value] for value in (*op.inputs, *op.outputs)]
    if op.kind == "random" and pieces[-1].factor:
        return _draw_scratch(pieces[-1], loop.rows)
    if op.axes is None:
        return 0
    labelled = zip(pieces, (*op.axes.inputs, *op.axes.outputs), strict=True)
    letters = (each[piece.factor.axis] for piece, each in labelled if piece.factor)
    goes_by_position = any(letter in op.axes.by_position for letter in letters)
    return positions.scratch(pieces, loop.rows) if goes_by_position else 0


def _draw_scratch(piece: Piece, rows: int) -> int:
    assert piece.factor is not None
    (before, after), dtype = piece.factor.around(piece.whole.shape), tf.as_dtype(piece.whole.dtype)
    copies = 2 if after % _per_step(dtype) else 1  # a stretch that starts within a step is trimmed
    if before == 1:
        copies -= 1  # the only stretch is the slice
    return copies * rows * after * int(dtype.size)


def _per_step(dtype: tf.DType) -> int:
    """Return how many numbers Philox makes in one step of its counter."""
    return _PHILOX_BYTES // max(4, int(dtype.size))


class _Functions:
    """Equal loops are one function."""

    def __init__(self, lowered: Lowered, library: dict[str, Any], xla: bool) -> None:
        self._lowered, self._library, self._xla = lowered, library, xla
        self._names: dict[Hashable, str] = {}

    def call(self, op: Op) -> Any:
        """Return a NodeDef that runs a loop."""
        lowered, loop = self._lowered, op.loop
        assert loop is not None
        settings = [lowered.constants.get(value) for value in op.inputs]
        lines = tuple(map(self._line, loop.ops))
        key = replace(loop, ops=()), lines, repr(settings)
        if key not in self._names:
            self._names[key] = self._traced(loop, settings)
        given, made = ([lowered.spec(v).dtype for v in each] for each in (op.inputs, op.outputs))
        return nodes.call_node(op.name, self._names[key], given, made)

    def _line(self, op: Op) -> Hashable:
        if op.source == MADE:
            return op.kind, op.axis, op.inputs, op.outputs
        node = self._lowered.node(op)
        attributes = sorted((key, str(value)) for key, value in _attributes(node).items())
        return node.op, tuple(attributes), op.inputs, op.outputs

    def _traced(self, loop: SliceLoop, settings: list[Any]) -> str:
        def sliced(*tensors: tf.Tensor) -> list[tf.Tensor]:
            known = zip(loop.inputs, settings, strict=True)
            never, given = _tied(tensors) if self._xla else (None, tensors)
            kit = _Kit(self._lowered, {v: s for v, s in known if s is not None}, self._xla, never)
            return run_in_slices(loop, given, kit)

        wholes = (loop.pieces[value].whole for value in loop.inputs)
        specs = [tf.TensorSpec(whole.shape, whole.dtype) for whole in wholes]
        with tf.init_scope():
            concrete = tf.function(sliced, specs, autograph=False).get_concrete_function()
        definition = private.FunctionDef()
        definition.CopyFrom(concrete.function_def)
        definition.attr["_noinline"].b = True  # so that none of it starts before its turn
        self._library.update(nodes.library_of(concrete.graph.as_graph_def()))
        self._library[definition.signature.name] = definition
        return str(definition.signature.name)


def _tied(tensors: Sequence[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Pass a false flag through a barrier with the tensors, except for any that may be settings."""
    places = [i for i, each in enumerate(tensors) if each.shape.num_elements() > _MOST_IN_SETTING]
    never, *tied = private.optimization_barrier([tf.constant(False), *(tensors[i] for i in places)])
    by_place = dict(zip(places, tied, strict=True))
    return never, [by_place.get(place, tensor) for place, tensor in enumerate(tensors)]


def _attributes(node: Node) -> dict[str, Any]:
    return {key: value for key, value in node.proto.attr.items() if not key.startswith("_")}


class _Kit:
    """Without XLA, each operation waits for the one before, since the executor would not.

    Under XLA, `never` is a false flag that exists only once the loop's inputs do.
    """

    def __init__(
        self, lowered: Lowered, settings: dict[int, Any], xla: bool, never: tf.Tensor | None
    ) -> None:
        self._lowered, self._settings, self._xla, self._never = lowered, settings, xla, never
        self._previous: list[Any] = []

    def run(self, op: Op, inputs: Sequence[tf.Tensor], shape: Shape) -> Sequence[tf.Tensor]:
        if op.source == MADE:
            is_joined = op.kind == "concat"
            return [
                self._next(tf.concat, inputs, op.axis) if is_joined else self._next(tf.add, *inputs)
            ]
        node = self._lowered.node(op)
        if node.op in axes.RESHAPING:
            return [self.reshape(inputs[0], shape)]
        given = self._with_settings(op, inputs)
        if node.op in axes.SHAPE_INPUTS:
            place = axes.SHAPE_INPUTS[node.op]
            sizes = axes.shape_input(node.op, tuple(given[0].shape), shape)
            given[place] = tf.constant(sizes, given[place].dtype)
        if self._previous and given[0].dtype.is_floating:
            given[0] = self._fenced(given[0])
        dtypes = [dtype for _, dtype in nodes.outputs(node.proto, {})]
        create = tf.compat.v1.get_default_graph().create_op
        made = self._next(lambda: create(node.op, given, dtypes, attrs=_attributes(node))).outputs
        made[0].set_shape(shape)
        return list(made)

    def _fenced(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return a tensor through an Identity, so that its reader is merged with no other node.

        oneDNN's pass merges a bias's gradient with a filter's, although one waits for the other.
        """
        fence = nodes.fence("fence", tensor.dtype)
        create = tf.compat.v1.get_default_graph().create_op
        return self._next(lambda: create(fence.op, [tensor], attrs=dict(fence.attr))).outputs[0]

    def _with_settings(self, op: Op, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Write in the constants that shapes depend on.

        The others stay arguments, or the runtime would fold what follows from them and keep it.
        """
        given = list(inputs)
        for place in axes.settings_of(self._lowered.node(op).op, len(inputs)):
            if (known := self._settings.get(op.inputs[place])) is not None:
                # A constant's elements are known through a reshape, but in its first shape.
                given[place] = tf.constant(known, given[place].dtype, given[place].shape)
        return given

    def draw(self, op: Op, inputs: Sequence[tf.Tensor], shape: Shape, window: Window) -> tf.Tensor:
        """Draw each stretch of the window with Philox's counter moved on to its start."""
        _, key, counter, algorithm = self._with_settings(op, inputs)
        node = self._lowered.node(op)
        dtype = tf.as_dtype(node.proto.attr["dtype"].type)
        before, length, after, start, rows = window
        per_step, count = _per_step(dtype), rows * after
        spare = per_step - 1 if after % per_step else 0
        lines = tf.range(before, dtype=tf.int64)
        firsts = (lines * length + self._next(tf.cast, start, tf.int64)) * after
        counters = _advanced(counter, firsts // per_step)

        def stretch(line: tf.Tensor) -> tf.Tensor:
            own, first = tf.gather(counters, line), tf.gather(firsts, line)
            numbers = getattr(tf.raw_ops, node.op)(
                shape=[count + spare], key=key, counter=own, alg=algorithm, dtype=dtype
            )
            return tf.slice(numbers, [first % per_step], [count]) if spare else numbers

        if before == 1:
            return self.reshape(stretch(tf.constant(0)), shape)
        return self.reshape(self._stacked(stretch, (before, count), dtype), shape)

    def _stacked(
        self, row: Callable[[tf.Tensor], tf.Tensor], shape: Shape, dtype: tf.DType
    ) -> tf.Tensor:
        """Return a matrix whose rows are made one at a time."""
        if self._xla:
            each = tf.TensorSpec(shape[1:], dtype)
            return tf.map_fn(row, tf.range(shape[0]), fn_output_signature=each)

        # Without XLA, map_fn would hold all the rows, and then a copy of them.
        def fill(index: tf.Tensor, matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            matrix = tf.raw_ops.InplaceUpdate(x=matrix, i=[index], v=row(index)[None])
            with tf.control_dependencies([matrix]):
                return index + 1, matrix

        empty = self._next(lambda: tf.raw_ops.Empty(shape=shape, dtype=dtype))
        return tf.while_loop(lambda i, _: i < shape[0], fill, (0, empty), parallel_iterations=1)[1]

    def run_at(self, op: Op, inputs: Sequence[tf.Tensor], shape: Shape, span: Span) -> tf.Tensor:
        made = self._next(positions.RULES[self._lowered.node(op).op], inputs, shape, span)
        made.set_shape(shape)
        return made

    def pad(self, op: Op, inputs: Sequence[tf.Tensor], span: Span) -> tf.Tensor:
        border = op.axes and op.axes.border
        assert border
        return self._next(positions.padded, inputs[border.place], span)

    def pack(self, mask: tf.Tensor) -> tf.Tensor:
        """Read eight elements as one integer, which a product gathers in its highest byte."""
        flags = self.cast(mask, "uint8")
        if missing := -mask.shape[-1] % BITS:
            flags = tf.pad(flags, [*[(0, 0)] * (mask.shape.rank - 1), (0, missing)])
        words = tf.bitcast(tf.reshape(flags, (-1, BITS)), tf.int64)
        bits = tf.cast(tf.bitwise.right_shift(words * _GATHER, 56) & 0xFF, tf.uint8)
        return self.reshape(bits, (*mask.shape[:-1], flags.shape[-1] // BITS))

    def unpack(self, bits: tf.Tensor, length: int) -> tf.Tensor:
        """Copy each byte eight times, and keep another bit of each copy."""
        words = self.cast(tf.reshape(bits, [-1]), "int64") * _REPEAT & _OWN_BITS
        flags = tf.reshape(tf.bitcast(words, tf.uint8), (*bits.shape[:-1], -1))
        return self.cast(flags[..., :length] if length % BITS else flags, "bool")

    def reshape(self, array: tf.Tensor, shape: Shape) -> tf.Tensor:
        return array if array.shape == shape else self._next(tf.reshape, array, shape)

    def broadcast(self, array: tf.Tensor, shape: Shape) -> tf.Tensor:
        return self._next(tf.broadcast_to, array, shape)

    def cast(self, array: tf.Tensor, dtype: str) -> tf.Tensor:
        return array if array.dtype == dtype else self._next(tf.cast, array, dtype)

    def take(self, array: tf.Tensor, axis: int, start: tf.Tensor, rows: int) -> tf.Tensor:
        shape = [*array.shape[:axis], rows, *array.shape[axis + 1 :]]
        piece = self._next(tf.slice, array, start * _unit(axis, len(shape)), shape)
        piece.set_shape(shape)
        return piece

    def take_nearest(self, array: tf.Tensor, axis: int, start: tf.Tensor, rows: int) -> tf.Tensor:
        indices = tf.clip_by_value(start + tf.range(rows), 0, array.shape[axis] - 1)
        return self._next(lambda: tf.gather(array, indices, axis=axis))

    def put(self, array: tf.Tensor, axis: int, start: tf.Tensor, piece: tf.Tensor) -> tf.Tensor:
        if self._xla:
            return private.dynamic_update_slice(array, piece, start * _unit(axis, array.shape.rank))
        # The kernel works out each element's position, which takes longer with every axis.
        lines, after = math.prod(array.shape[:axis]), math.prod(array.shape[axis + 1 :])
        whole, part = (self._next(tf.reshape, each, (lines, -1)) for each in (array, piece))
        begin = tf.cast(start, tf.int64) * tf.constant([0, after], tf.int64)
        end, strides = begin + list(part.shape), tf.ones(2, tf.int64)
        update = tf.raw_ops.TensorStridedSliceUpdate
        made = self._next(
            lambda: update(input=whole, begin=begin, end=end, strides=strides, value=part)
        )
        return self.reshape(made, tuple(array.shape))

    def full(self, shape: Shape, dtype: str, value: float) -> tf.Tensor:
        kind = tf.as_dtype(dtype)
        own = tf.constant(value, kind)
        if self._xla:
            return tf.fill(shape, tf.where(self._never, tf.cast(not value, kind), own))
        if value == 0 and kind in _EMPTY:
            # The runtime would fold a Fill into a constant, which the first slice has to copy.
            return tf.raw_ops.Empty(shape=shape, dtype=kind, init=True)
        return tf.fill(shape, own)

    def combine(self, total: tf.Tensor, part: tf.Tensor, combine: Combine) -> tf.Tensor:
        combined = (_COMBINE_FLAGS if total.dtype.is_bool else _COMBINE)[combine]
        return self._next(combined, total, part)

    def repeat(
        self,
        trips: int,
        step: Callable[[tf.Tensor, list[tf.Tensor]], list[tf.Tensor]],
        carry: list[tf.Tensor],
    ) -> list[tf.Tensor]:
        def body(trip: tf.Tensor, totals: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            self._previous = [] if self._xla else [tf.identity(trip)]
            totals = step(trip, totals)
            self._previous = []
            return trip + 1, totals

        end = tf.constant(trips)
        if self._xla and trips == 1:  # XLA would inline it, and merge it with work in other loops
            (end,) = private.optimization_barrier([end])
        with tf.control_dependencies(carry):
            first = tf.identity(tf.constant(0))
        loop = tf.while_loop(
            lambda trip, _: trip < end, body, (first, carry), parallel_iterations=1
        )
        return list(loop[1])

    def _next(self, make: Callable[..., Any], *arguments: Any) -> Any:
        with tf.control_dependencies(self._previous):
            made = make(*arguments)
        if self._previous:
            self._previous = [made]
        return made


def _unit(axis: int, rank: int) -> list[int]:
    return [int(each == axis) for each in range(rank)]


def _advanced(counter: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """Return a 128-bit counter plus each of `steps`. Not every device adds unsigned integers."""
    low, high = tf.unstack(tf.bitcast(counter, tf.int64), 2)
    lows = low + steps
    highs = high + tf.cast((low < 0) & (lows >= 0), tf.int64)
    return tf.bitcast(tf.stack([lows, highs], 1), tf.uint64)
