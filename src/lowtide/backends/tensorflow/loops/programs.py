"""The forward and the backward function of a loop that XLA does not compile.

The forward function leaves its snapshots and taped steps in a variable that the backward function
empties, so that they are freed as it goes. If that is empty already, as for the second gradient
of a persistent tape, the backward function starts from the initial state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.graphdef import functions
from lowtide.backends.tensorflow.loops import arrays
from lowtide.backends.tensorflow.loops.body import LoopBody, Slot
from lowtide.backends.tensorflow.loops.step_functions import StepFunctions
from lowtide.backends.tensorflow.loops.stores import (
    Collector,
    ListStack,
    SwappedStack,
    pack,
    unpack,
)
from lowtide.graph.cotangents import Bits
from lowtide.runtime.loops.interpreter import Gradient, Interpreter, Kept, LoopMove, Moves, Progress

_INTEGER = tf.TensorSpec([], tf.int32)
_TABLE = LoopMove._make(tf.TensorSpec([None], tf.int32) for _ in LoopMove._fields)
_MOVES = Moves(_TABLE, turn=_INTEGER, length=_INTEGER)


@dataclass(frozen=True)
class Layout:
    """What the functions depend on besides the step."""

    xs: tuple[tf.TensorSpec, ...]
    axis: int
    rows: int | None
    truncate: int | None
    reverse: bool
    swap: str | None
    is_compiled: bool


class LoopPrograms:
    """Makes both functions. They take the `Moves` and the step's arguments, variables as values."""

    def __init__(self, step: LoopBody, layout: Layout) -> None:
        self.step, self.layout = step, layout
        self.functions = StepFunctions(step, axis=layout.axis)
        state = [slot.spec for slot in step.state]
        self._specs = [*state, *layout.xs, *(slot.spec for slot in (*step.read, *step.closed))]
        swap = layout.swap
        self._snapshots = SwappedStack(state, swap) if swap and state else ListStack(state)
        self._tape = ListStack([slot.spec for slot in self.functions.residuals])
        self._made: dict[Any, private.Function] = {}

    def forward(self, keeps: bool) -> private.Function:
        """Return the function that gives the final state, the joined ys, and the variable."""
        return self._function(("forward", keeps), partial(self._forward, keeps))

    def backward(self, live: Bits, skipped: Bits) -> private.Function:
        """Return the function that gives the gradients of `functions.sources(live, skipped)`.

        It also takes the variable and a cotangent for each result. Those that are not `live` give
        only a shape.
        """
        cotangents = [slot.spec for slot in self.step.carry]
        cotangents += [tf.TensorSpec(self.joined_shape(y), y.spec.dtype) for y in self.step.ys]
        variable = tf.TensorSpec([], tf.resource)
        return self._function(
            ("backward", live, skipped),
            partial(self._backward, live, skipped),
            variable,
            cotangents,
        )

    def joined_shape(self, y: Slot) -> tf.TensorShape:
        """Return the shape of all steps' `y` together, with its first axis open."""
        return tf.TensorShape([None]).concatenate(y.spec.shape[1 if self.layout.rows else 0 :])

    def _function(self, key: Any, fn: Callable[..., Any], *more: Any) -> private.Function:
        if key not in self._made:
            with tf.init_scope(), private.eager_mode():
                traced = tf.function(lambda *given: fn(*given), autograph=False)
                concrete = traced.get_concrete_function(_MOVES, self._specs, *more)
                self._made[key] = functions.opaque(concrete)
        return self._made[key]

    def _interpreter(self, moves: Moves, xs: Any, given: Any) -> Interpreter:
        run = partial(self.functions.run, xs, given, self.layout.rows)
        return Interpreter(
            arrays, moves, run, self._snapshots, self._tape, self.layout.reverse, tf.cond
        )

    def _forward(self, keeps: bool, moves: Moves, tensors: Sequence[Any]) -> list[Any]:
        state, xs, read, closed = self.step.grouped(tensors)
        interpreter = self._interpreter(moves, xs, [*map(new_variable, read), *closed])
        collector = Collector([y.spec for y in self.step.ys], moves.length, self.layout.rows)
        if not keeps:
            state, ys = interpreter.forward_only(state, collector)
            return [*state, *ys, empty_variable()]
        state, ys, kept = interpreter.forward(state, collector)
        return [*state, *ys, new_variable(pack(list(kept)))]

    def _backward(
        self,
        live: Bits,
        skipped: Bits,
        moves: Moves,
        tensors: Sequence[Any],
        variable: Any,
        cotangents: Any,
    ) -> list[Any]:
        step, rows, truncate = self.step, self.layout.rows, self.layout.truncate
        state, xs, read, closed = step.grouped(tensors)
        count, sources = len(step.carry), self.functions.sources(live, skipped)
        given = [*map(new_variable, read), *closed]
        handles = [*map(new_variable, state[count:]), *given]
        stop = None
        if truncate and not live >> count:  # without a cotangent for y, none passes the last cut
            stop = (moves.length - 1) // truncate * truncate
        like = [*state[:count], *cotangents[count:]]
        gradient = Gradient(
            reverse=partial(self.functions.reverse, like, handles, rows, sources.live),
            sources=sources,
            arguments=tensors,
            cotangents={place: cotangents[place] for place in range(count) if live >> place & 1},
            items=Collector(
                specs=[step.arguments[place].spec for place in sources.stacked],
                length=moves.length,
                rows=rows,
                wholes=None if self.layout.axis else [tensors[place] for place in sources.stacked],
            ),
            truncate=truncate,
            stop=stop,
        )
        interpreter = self._interpreter(moves, xs, given)
        found = interpreter.backward(self._take(variable, interpreter, state), gradient)
        return [found[place] for place in sources.places]

    def _take(self, variable: Any, interpreter: Interpreter, initial: list[Any]) -> Progress:
        """Empty the variable, and return where the backward pass starts."""
        left = tf.raw_ops.ReadVariableOp(resource=variable, dtype=tf.variant)
        tf.raw_ops.AssignVariableOp(resource=variable, value=tf.raw_ops.OptionalNone())

        def resumed() -> Progress:
            snapshots, tape = unpack(left, [self._snapshots.contents, self._tape.contents])
            return interpreter.resumed(Kept(snapshots, tape))

        is_kept = tf.raw_ops.OptionalHasValue(optional=left)
        progress: Progress = tf.cond(is_kept, resumed, lambda: interpreter.afresh(initial))
        return progress


def empty_variable() -> tf.Tensor:
    """Return the variable of a forward pass that kept nothing."""
    return new_variable(tf.raw_ops.OptionalNone())


def new_variable(value: tf.Tensor) -> tf.Tensor:
    """Return the handle of a new variable that shares the tensor's memory."""
    handle = tf.raw_ops.VarHandleOp(
        dtype=value.dtype, shape=value.shape, shared_name=functions.ANONYMOUS
    )
    filled = tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    with tf.control_dependencies([filled]):  # a gradient's graph orders nothing by itself
        return tf.identity(handle)
