"""A loop that XLA can compile.

XLA makes no variables of its own, but assigning one costs it nothing. So each run borrows the
step's real variables, gives them the values of that moment, and puts theirs back in the end.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from lowtide.backends.protocol import Chooser
from lowtide.backends.tensorflow import devices, private
from lowtide.backends.tensorflow.graphdef import functions
from lowtide.backends.tensorflow.loops import arrays, draws
from lowtide.backends.tensorflow.loops.body import Traced
from lowtide.backends.tensorflow.loops.call import LoopCall, read_variable
from lowtide.backends.tensorflow.loops.memory import LoopCosts
from lowtide.backends.tensorflow.loops.programs import new_variable
from lowtide.backends.tensorflow.loops.step_functions import StepFunctions
from lowtide.graph.cotangents import Bits
from lowtide.planning.loops import Footprint, LoopPlan
from lowtide.runtime.loops.calls import Loop
from lowtide.runtime.loops.interpreter import (
    Gradient,
    Interpreter,
    Kept,
    fixed_interpreter,
    snapshot_slots,
)
from lowtide.runtime.loops.stores import ArrayStore


def can_compile(loop: Loop, length: Any, traced: Traced) -> bool:
    """Tell whether the loop fits in arrays, which need sizes and hold only plain numbers."""
    step = traced.step
    specs = [slot.spec for slot in (*step.arguments, *step.results, *StepFunctions(step).residuals)]
    opaque = tf.variant, tf.resource, tf.string
    return (
        isinstance(length, int)
        and not loop.swap
        and all(spec.shape.is_fully_defined() and spec.dtype not in opaque for spec in specs)
    )


class CompiledLoopCall(LoopCall):
    """A call whose passes XLA compiles. What it keeps is among its forward pass's results."""

    is_compiled = True

    def __init__(self, loop: Loop, length: int, traced: Traced, choose: Chooser) -> None:
        self._functions = StepFunctions(traced.step, borrows=True)
        self._residuals = [slot.spec for slot in self._functions.residuals]
        taped = 1 + sum(spec.shape.num_elements() * spec.dtype.size for spec in self._residuals)
        pooled = devices.current().pooled

        def choose_for_arrays(length: int, found: Footprint) -> LoopPlan:
            in_arrays = replace(found, taped=taped, slots=True, can_swap=False, pooled_whole=pooled)
            return choose(length, in_arrays)

        super().__init__(loop, length, traced, choose_for_arrays)
        counters = []
        if traced.draws:
            with tf.init_scope():
                counters.append(new_variable(tf.zeros(draws.COUNTER.shape, draws.COUNTER.dtype)))
        self._handles = [*traced.written, *counters, *traced.read]

    def _run_forward(self) -> list[tf.Tensor]:
        ys = ArrayStore(arrays, self._length, [y.spec for y in self._step.ys])
        self._plan_now()

        def forward(interpreter: Interpreter, tensors: list[Any], given: list[Any]) -> Any:
            return interpreter.forward(self._step.grouped(tensors).state, ys)

        state, joined, self._kept = self._call(forward)
        outputs = [*state, *joined]
        call = tf.nest.flatten([outputs, self._kept])[0].op
        self._annotate(call, forward=True)
        private.set_gradient(call, lambda op, *_: [None] * len(op.inputs))
        return outputs

    def _run_backward(self, live: Bits, skipped: Bits, cotangents: list[Any]) -> list[tf.Tensor]:
        step, count = self._step, len(self._step.carry)
        sources = self._functions.sources(live, skipped)
        item_specs = [step.arguments[place].spec for place in sources.stacked]

        def backward(
            interpreter: Interpreter, tensors: list[Any], given: Any, upstream: Any, kept: Kept
        ) -> Any:
            like = [*tensors[:count], *upstream[count:]]
            gradient = Gradient(
                reverse=partial(self._functions.reverse, like, given, None, sources.live),
                sources=sources,
                arguments=tensors,
                cotangents={place: upstream[place] for place in range(count) if live >> place & 1},
                items=ArrayStore(arrays, self._length, item_specs),
                truncate=self._loop.truncate,
            )
            found = interpreter.backward(interpreter.resumed(kept), gradient)
            return [found[place] for place in sources.places]

        gradients: list[tf.Tensor] = self._call(backward, cotangents, self._kept)
        return gradients

    def _annotate(self, call: tf.Operation, forward: bool) -> None:
        """Declare nothing as held, since it shows among the results, which XLA later copies."""
        assert self._chosen is not None
        self._chosen = self._chosen._replace(plan=replace(self._chosen.plan, held=0))
        super()._annotate(call, forward)

    def _piece(self, found: LoopCosts) -> int:
        return 0  # a compiled program takes its memory as one block

    def _call(self, fn: Callable[..., Any], *more: Any) -> Any:
        """Return `fn(interpreter, arguments, given, *more)`, run as one compiled operation."""
        assert self._chosen is not None
        step, plan = self._step, self._chosen.plan
        snapshots = ArrayStore(arrays, snapshot_slots(plan), [slot.spec for slot in step.state])

        def borrowing(tensors: list[Any], handles: list[Any], more: Any) -> Any:
            _, xs, read, closed = step.grouped(tensors)
            given = [*handles, *closed]
            own = list(map(read_variable, handles, [*step.written, *step.read]))
            _assign(handles[len(step.written) :], read)
            run = partial(self._functions.run, xs, given, None)
            interpreter = fixed_interpreter(
                arrays, plan, run, snapshots, self._residuals, self._loop.reverse
            )
            results = fn(interpreter, tensors, given, *more)
            _assign(handles, own)
            return results

        inputs = tf.nest.map_structure(tf.convert_to_tensor, [self._arguments, self._handles, more])
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs)
        with tf.init_scope(), private.eager_mode():
            traced = tf.function(borrowing, autograph=False, jit_compile=True)
            concrete = traced.get_concrete_function(*specs)
        outputs = functions.opaque(concrete)(tf.nest.flatten(inputs))
        private.set_attribute(outputs[0].op, private.MUST_COMPILE, tf.compat.v1.AttrValue(b=True))
        for output, like in zip(outputs, concrete.outputs, strict=True):
            output.set_shape(like.shape)
        return tf.nest.pack_sequence_as(concrete.structured_outputs, outputs)


def _assign(handles: Sequence[tf.Tensor], values: Sequence[tf.Tensor]) -> None:
    for handle, value in zip(handles, values, strict=True):
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
