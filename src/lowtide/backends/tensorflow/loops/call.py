"""One call of a loop: reads its variables, runs its programs, and gives it a gradient."""

from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lowtide.backends.protocol import Chooser
from lowtide.backends.tensorflow import devices, private
from lowtide.backends.tensorflow.graphdef import control_flow, custom_gradients
from lowtide.backends.tensorflow.graphdef.effects import changes_only_variables, state_names
from lowtide.backends.tensorflow.loops import arrays, draws
from lowtide.backends.tensorflow.loops.body import LoopBody, Slot, Traced
from lowtide.backends.tensorflow.loops.memory import LoopCosts, figures
from lowtide.backends.tensorflow.loops.programs import Layout, LoopPrograms, empty_variable
from lowtide.backends.tensorflow.loops.stores import pack, unpack
from lowtide.backends.tensorflow.swapping.callbacks import swap_errors
from lowtide.backends.tensorflow.tape import tapes
from lowtide.devices.links import blocking_seconds
from lowtide.errors import UnsupportedError
from lowtide.graph.cotangents import Bits, as_bits
from lowtide.graph.ir import Trips
from lowtide.planning.loops import LoopPlan
from lowtide.runtime.loops.calls import Loop, Scanned
from lowtide.runtime.loops.interpreter import LoopMove, Moves, move_table, turn_of
from lowtide.runtime.user_code import unrepeatable

_CAPACITY = 32

# An eager call traces its step anew, so that no Python state goes stale, but compiles it once.
_compiled: OrderedDict[Any, tuple[LoopPrograms, Callable[..., LoopCosts]]] = OrderedDict()


class Chosen(NamedTuple):
    """A plan, and the estimates for which it was chosen."""

    plan: LoopPlan
    figures: LoopCosts


class LoopCall:
    """One loop, as a pure function of tensors: variables are read before and assigned after."""

    is_compiled = False

    def __init__(self, loop: Loop, length: Any, traced: Traced, choose: Chooser) -> None:
        self._loop, self._length, self._traced = loop, length, traced
        self._step = traced.step
        specs = tuple(tf.TensorSpec(x.shape, x.dtype) for x in loop.xs)
        layout = Layout(
            specs, loop.axis, loop.rows, loop.truncate, loop.reverse, loop.swap, self.is_compiled
        )
        self._programs, measure = _programs_for(traced.step, layout)
        self._choose = partial(_chosen, measure, choose)
        self._eager = tf.executing_eagerly()
        self._scope = tf.get_current_name_scope()
        self._chosen: Chosen | None = None
        """None while the loop is not planned, and if it is planned only as it runs."""

    def forward(self) -> Scanned:
        """Run the loop, update its variables, and return results that have a gradient."""
        loop, step, traced = self._loop, self._step, self._traced
        private.variables_accessed(traced.variables)
        written = list(map(read_variable, traced.written, step.written))
        if traced.draws:
            written.append(draws.first_count(traced.draws[0]))
        read = map(read_variable, traced.read, step.read)
        closed = map(tf.convert_to_tensor, traced.closed)
        self._arguments = [*loop.init, *written, *loop.xs, *read, *closed]
        # Where a gradient is only possible, nothing is planned or kept until it is asked for.
        self._keeps = bool(step.gradients) and (loop.expects_gradient or tapes.will_differentiate())
        if self._keeps:
            self._check_repeatable()
        outputs = self._run_forward()
        for output, shape in zip(outputs, self._output_shapes(), strict=True):
            output.set_shape(shape)
        count = len(step.carry)
        updates = [
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
            for handle, value in zip(traced.written, outputs[count:], strict=False)
        ]
        self._results = outputs[:count] + outputs[len(step.state) :]
        if updates and not self._eager:  # a graph that a session runs orders nothing by itself
            with tf.control_dependencies(updates):
                self._results = list(map(tf.identity, self._results))
        results = self._with_gradient()
        return Scanned(
            results[:count], results[count:], state_names(traced.variables, traced.written)
        )

    def _output_shapes(self) -> list[tf.TensorShape]:
        loop, step = self._loop, self._step
        first = loop.xs[0].shape[:1] if loop.rows else [tf.get_static_value(self._length)]
        joined = map(self._programs.joined_shape, step.ys)
        ys = [tf.TensorShape(first).concatenate(shape[1:]) for shape in joined]
        return [*(slot.spec.shape for slot in step.state), *ys]

    def _with_gradient(self) -> list[tf.Tensor]:
        """Return the results, with the backward pass attached to those that are differentiable."""
        results, places = list(self._results), list(self._step.cotangents)
        inputs = {i: x for i, x in enumerate(self._arguments) if custom_gradients.is_real(x)}

        def backward(skipped: Bits, upstream: list[Any]) -> list[Any]:
            given = {i: g for i, g in zip(places, upstream, strict=True) if g is not None}
            found = self._backward(given, skipped, list(inputs.values()))
            for place, gradient in found.items():
                gradient.set_shape(inputs[place].shape)
            return [found.get(place) for place in inputs]

        if places:
            # The gradient of a model's input would take as much memory as that input.
            items = range(len(self._step.state), len(self._step.state) + len(self._step.xs))
            unwatched = as_bits(i for i in items if not private.is_watched([self._arguments[i]]))
            attached = custom_gradients.attach(
                [results[place] for place in places],
                list(inputs.values()),
                partial(backward, 0),
                self._traced.feeders,
                for_tapes=partial(backward, unwatched),
            )
            for place, result in zip(places, attached, strict=True):
                results[place] = result
        return results

    def _backward(
        self, upstream: dict[int, Any], skipped: Bits, inputs: list[tf.Tensor]
    ) -> dict[int, tf.Tensor]:
        """Return the arguments' gradients from the results' cotangents, both by position.

        The `skipped` items get none.
        """
        if self._traced.failure:
            raise self._traced.failure
        if self._eager and not tf.executing_eagerly():
            raise UnsupportedError(
                "The gradient of a loop cannot be vectorised. Pass experimental_use_pfor=False."
            )
        self._check_repeatable()
        live = as_bits(upstream)
        sources = self._programs.functions.sources(live, skipped)
        if not (places := sources.places):
            return {}
        # A result that has no cotangent stands in for it, to give its shape.
        cotangents = [tf.convert_to_tensor(upstream.get(i, r)) for i, r in enumerate(self._results)]
        # A report finds an operation's layer by its name. The last slash makes a scope absolute.
        with tf.name_scope(f"gradient_tape/{self._scope}".rstrip("/") + "/"):
            gradients = self._run_backward(live, skipped, cotangents)
        if not self._eager:
            self._annotate(gradients[0].op, forward=False)
        custom_gradients.forbid_gradient(gradients, [*inputs, *cotangents], _no_second_order)
        found = dict(zip(places, gradients, strict=True))
        if self._loop.axis:
            for place in sources.stacked:
                found[place].set_shape([self._length, *self._step.arguments[place].spec.shape])
                found[place] = arrays.from_front(found[place], self._loop.axis)
        return found

    def _run_forward(self) -> list[tf.Tensor]:
        """Return the final state and the joined ys."""
        if self._keeps:
            self._moves = self._planned_moves()
        else:
            no_moves = LoopMove._make(arrays.integers([]) for _ in LoopMove._fields)
            self._moves = Moves(no_moves, turn=0, length=self._length)
        *outputs, self._variable = self._run(self._programs.forward(self._keeps), self._moves, [])
        if not self._eager:
            call = self._variable.op
            self._annotate(call, forward=True)
            private.set_gradient(call, lambda op, *_: [None] * len(op.inputs))
            if private.enclosing_function(call.graph) is not call.graph:
                self._variable = pack([self._variable])  # a while_loop cannot save a bare handle
        return outputs

    def _run_backward(self, live: Bits, skipped: Bits, cotangents: list[Any]) -> list[tf.Tensor]:
        """Return the gradients of the sources that the `live` results have."""
        moves = self._moves if self._keeps else self._planned_moves()
        variable = self._variable if self._keeps else empty_variable()
        if variable.dtype == tf.variant:
            (variable,) = unpack(variable, [tf.TensorSpec([], tf.resource)])
        return self._run(self._programs.backward(live, skipped), moves, [variable, *cotangents])

    def _run(self, function: private.Function, moves: Moves, more: list[Any]) -> list[tf.Tensor]:
        inputs = [*moves.table, moves.turn, moves.length, *self._arguments, *more]
        with swap_errors():
            return function([tf.convert_to_tensor(tensor) for tensor in inputs])

    def _plan_now(self) -> LoopPlan | None:
        """Plan the loop, unless a size is open, as the batch's is under a plain `fit`."""
        length, shapes = tf.get_static_value(self._length), [t.shape for t in self._arguments]
        if length is None or not all(shape.is_fully_defined() for shape in shapes):
            return None
        self._chosen = self._choose(int(length), tuple(map(tuple, shapes)))
        return self._chosen.plan

    def _planned_moves(self) -> Moves:
        """Return the moves of a plan that is made now if it can be, or else as the loop runs."""
        if plan := self._plan_now():
            table = LoopMove._make(map(arrays.integers, move_table(plan)))
            return Moves(table, turn_of(plan), self._length)
        sizes = [self._length, *map(tf.shape, self._arguments)]
        planner = _run_time_planner(self._choose)
        types = [tf.int32] * (1 + len(LoopMove._fields))
        turn, *columns = tf.numpy_function(planner, sizes, types, stateful=False)
        return Moves(LoopMove._make(columns), turn, self._length)

    def _annotate(self, call: tf.Operation, forward: bool) -> None:
        """Tell an enclosing plan what the call takes, which its loops do not show."""
        if self._chosen is None:
            return
        plan, found = self._chosen
        length, footprint = int(tf.get_static_value(self._length)), found.footprint
        if forward:
            runs, reversals, scratch = length, 0, footprint.working + found.listed
        else:
            runs, reversals = plan.runs - length, length
            scratch = plan.peak - plan.held - footprint.visible
        effort = control_flow.Effort(
            flops=runs * found.forward.flops + reversals * found.backward.flops,
            traffic=runs * found.forward.traffic + reversals * found.backward.traffic,
        )
        scratch -= found.rounding  # an enclosing plan allows for that itself
        if self._loop.swap and devices.current().gpu:
            writes, reads = _transfers(plan, forward)
            waiting = blocking_seconds(self._loop.swap, footprint.snapshot, writes, reads)
            effort = effort._replace(waiting=waiting)
        held = plan.held if forward else 0
        trips = Trips(length, plan.runs - length, self._loop.number, is_backward=not forward)
        control_flow.declare(call, effort, scratch, held, self._piece(found), trips)
        step = self._step
        is_pure = all(changes_only_variables(step.nodes[n], step.library) for n in step.effects)
        if forward and is_pure and not self._loop.swap:
            private.set_attribute(call, control_flow.REPEATABLE, tf.compat.v1.AttrValue(b=True))

    def _piece(self, found: LoopCosts) -> int:
        """Return a bound on one allocation. Snapshots and taped steps each have their own."""
        return max(found.footprint.snapshot, found.footprint.taped, found.largest)

    def _check_repeatable(self) -> None:
        if name := self._programs.functions.unrepeatable:
            raise unrepeatable(
                name,
                "If it is a random draw inside a tf.function, remove that decorator or use a "
                "tf.random.Generator.",
            )


def _programs_for(step: LoopBody, layout: Layout) -> tuple[LoopPrograms, Callable[..., LoopCosts]]:
    """Return the step's programs and a function that measures them, as cached if possible."""
    device = devices.current()
    key = step.key, layout, device
    if key not in _compiled:
        programs = LoopPrograms(step, layout)
        _compiled[key] = programs, lru_cache(_CAPACITY)(partial(figures, programs, device))
        if len(_compiled) > _CAPACITY:
            _compiled.popitem(last=False)
    _compiled.move_to_end(key)
    return _compiled[key]


def _chosen(measure: Callable[..., LoopCosts], choose: Chooser, length: int, shapes: Any) -> Chosen:
    found = measure(length, shapes)
    return Chosen(choose(length, found.footprint), found)


def _run_time_planner(choose: Callable[..., Chosen]) -> Callable[..., Any]:
    """Return a function from the length and the arguments' shapes to the turn and the table."""

    @lru_cache(_CAPACITY)
    def moves(length: int, shapes: Any) -> list[np.ndarray]:
        plan = choose(length, shapes).plan
        return [np.array(turn_of(plan), np.int32), *move_table(plan)]

    def planner(length: Any, *shapes: np.ndarray) -> list[np.ndarray]:
        cached = moves(int(length), tuple(tuple(shape.tolist()) for shape in shapes))
        return [array.copy() for array in cached]  # TensorFlow may take over their memory

    return planner


def _transfers(plan: LoopPlan, forward: bool) -> tuple[int, int]:
    """Count the snapshots that one pass pushes, and those that it reads."""
    turn = turn_of(plan)
    if forward:
        return turn, 0
    later = plan.moves[turn + 1 :]
    return sum(move > 0 for move in later), len(later)


def read_variable(handle: tf.Tensor, slot: Slot) -> tf.Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=slot.spec.dtype)
    value.set_shape(slot.spec.shape)
    return value


def _no_second_order() -> Exception:
    return UnsupportedError(
        "lowtide.scan and lowtide.microbatch have no second-order gradient. Take the inner "
        "gradient inside the step, or use a Python loop with lowtide.checkpoint."
    )
