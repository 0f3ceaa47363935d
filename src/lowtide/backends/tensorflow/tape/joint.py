"""Traces a call together with its gradient, to be run as two halves under the user's tape."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from lowtide.backends.protocol import Backward, Call, Program, Rehearsal, Traceable
from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.capture.lowering import Lowered
from lowtide.backends.tensorflow.capture.prepare import Prepared, prepare
from lowtide.backends.tensorflow.checkpoint.generators import without_python_draws
from lowtide.backends.tensorflow.checkpoint.running_totals import add_to, pace, totals_for
from lowtide.backends.tensorflow.emit.rehearsal import rehearse
from lowtide.backends.tensorflow.emit.slices import kit_scratch, with_slices
from lowtide.backends.tensorflow.graphdef import custom_gradients
from lowtide.backends.tensorflow.graphdef.control_flow import REPEATABLE
from lowtide.backends.tensorflow.graphdef.custom_gradients import Gradient, is_real
from lowtide.backends.tensorflow.graphdef.effects import Effect, effects_in
from lowtide.backends.tensorflow.swapping.callbacks import swap_errors
from lowtide.backends.tensorflow.tape.handover import Functions
from lowtide.backends.tensorflow.tape.sites import in_turn
from lowtide.backends.tensorflow.tracing import concrete_function
from lowtide.errors import LowtideError, TraceError, UnsupportedError
from lowtide.graph import Graph, Op
from lowtide.graph.passes.partition import split
from lowtide.planning.schedule import Schedule
from lowtide.planning.slicing.pricing import Sliceable
from lowtide.runtime.user_code import users_line

_REPEATABLE_INSIDE = {Effect.NONE, Effect.BODY, Effect.READ, Effect.WRITE, Effect.CHECK}
_TAPE_PILE_BYTES, _TAPE_PILE_COUNT = 128 * 2**20, 5  # what a tape holds before it sums


class _Joint:
    """One trace of a call and its gradient."""

    concrete: Any
    unpack: Program
    differentiable: list[int]
    """The positions of the results that have a gradient."""
    cotangents: list[tf.Tensor]
    feeders: list[list[int]]


class JointTrace:
    earlier_gradients = 0

    def __init__(self, fn: Traceable, call: Call, rehearsal: Rehearsal) -> None:
        if call.symbolic and private.is_compiling():
            raise TraceError("inside another function's jit_compile, XLA would undo the plan.")
        self._boxed = not call.symbolic
        self._watched = [i for i, flag in enumerate(watched(call)) if flag]

        def both(made: _Joint, *tensors: tf.Tensor) -> Any:
            with private.seeds_continued(), private.noting_numbered_scopes() as numbered:
                results, made.unpack = fn(tensors)
            made.differentiable = [i for i, result in enumerate(results) if is_real(result)]
            made.feeders = custom_gradients.feeders_in_graph(
                [results[i] for i in made.differentiable]
            )
            ends = [tf.identity(results[i]) for i in made.differentiable]
            made.cotangents = [tf.compat.v1.placeholder(end.dtype, end.shape) for end in ends]
            sources = [*(tensors[i] for i in self._watched), *self._choose_captures()]
            # The next call would number its variable scopes on, and so get other variables.
            self.reusable &= not numbered
            found = [None] * len(sources)
            if ends and sources:
                found = tf.gradients(ends, sources, made.cotangents)
            return list(results), found

        def trace() -> _Joint:
            made = _Joint()
            made.concrete = concrete_function(lambda *tensors: both(made, *tensors), call)
            return made

        try:
            # In a graph, Python's draws are frozen without lowtide too.
            made = trace() if call.symbolic else without_python_draws(trace, _constants)
        except LowtideError:
            raise
        except Exception as error:
            raise TraceError(
                f"it cannot be traced ({type(error).__name__}).{users_line(error)}"
            ) from error
        self._concrete, self.unpack = made.concrete, made.unpack
        self._differentiable, self._feeders = made.differentiable, made.feeders
        self._results, self._gradients = self._concrete.structured_outputs
        prepared = self._prepare(made.cotangents, call, rehearsal)
        self._unsplit, self._library, self._rates = (
            prepared.parts[0],
            prepared.library,
            prepared.rates,
        )
        self._arrivals = self._unsplit.arguments[len(self._concrete.inputs) :]
        self._partition(self._unsplit)
        self.gradient_bytes = sum(self._sizes)
        self.most_unsummed = sum(
            max(_TAPE_PILE_BYTES + s, _TAPE_PILE_COUNT * s) for s in self._sizes
        )

    def sliceable(self) -> Sliceable:
        graph = self._unsplit.graph
        return Sliceable(graph, self._rates, cotangents=self._arrivals, kit_scratch=kit_scratch)

    def sliced(self, graph: Graph) -> "JointTrace":
        joint = copy.copy(self)
        joint._partition(with_slices(self._unsplit, graph, self._library, xla=False))
        return joint

    def _partition(self, lowered: Lowered) -> None:
        count, arrivals = len(self._results), self._arrivals
        self._outputs = lowered.graph.outputs[:count], lowered.graph.outputs[count:]
        self._split = split(lowered.graph, self._outputs[0], arrivals, self._is_repeatable)
        plain = lowered.graph.plain
        plain = split(plain, plain.outputs[:count], arrivals, lambda _: True).graph
        self.graph = replace(self._split.graph, original=plain)
        self._lowered = replace(lowered, graph=self.graph)
        self.kept_bytes = self.graph.bytes_made(self._split.kept)

    def _prepare(self, cotangents: list[tf.Tensor], call: Call, rehearsal: Rehearsal) -> Prepared:
        """Lower the joint graph, with the sizes that depend on the data as `call` has them."""
        inputs, traced = [*self._concrete.inputs, *cotangents], _with_free_results(self._concrete)
        prepared = prepare(self._concrete, inputs, traced)
        if call.symbolic or not call.has_data:
            return prepared
        given = self.arguments(call.tensors)
        if not (seen := rehearse(prepared, given, rehearsal)):
            return prepared
        # Only the forward half tells the cotangents' shapes, which the backward half needs.
        prepared = prepare(self._concrete, inputs, traced, seen=seen)
        lowered = prepared.parts[0]
        shapes = [
            lowered.spec(lowered.graph.outputs[index]).shape for index in self._differentiable
        ]
        given += [
            tf.zeros(shape, cotangent.dtype)
            for shape, cotangent in zip(shapes, cotangents, strict=True)
        ]
        seen = rehearse(prepared, given, rehearsal) or seen
        named = {
            (cotangent.op.name, 0): shape
            for cotangent, shape in zip(cotangents, shapes, strict=True)
        }
        return prepare(
            self._concrete, inputs, traced, seen=replace(seen, shapes={**seen.shapes, **named})
        )

    def _choose_captures(self) -> list[tf.Tensor]:
        """Return the variables and closed-over tensors to differentiate by, weights last."""
        graph = tf.compat.v1.get_default_graph()
        variables = {id(variable.handle): variable for variable in private.variables_so_far(graph)}
        weights, others, self._ignored, self._sizes = [], [], [], []
        self.reusable = True
        for outer, inner in graph.captures:
            variable = variables.get(id(outer))
            foreign = tf.is_symbolic_tensor(outer)
            self.reusable &= not foreign
            if not is_real(outer if variable is None else variable):
                continue
            if not (
                foreign or getattr(variable, "trainable", False) or private.is_watched([outer])
            ):
                self._ignored.append(outer)
            elif variable is None:
                # Nothing shows whether the next call closes over the same tensor.
                self.reusable = False
                others.append((outer, inner))
            else:
                weights.append((outer, inner))
                self._sizes.append(_size(variable))
        self._others = [outer for outer, _ in others]
        self._handles = [outer for outer, _ in weights]
        return [inner for _, inner in (*others, *weights)]

    def _is_repeatable(self, op: Op) -> bool:
        """Tensor lists, cuDNN's recurrent layers, and loops or calls with no state but variables.

        A second gradient has to repeat cuDNN's forward operation, as the first used up its results.
        """
        proto = self._unsplit.body.nodes[op.source].proto
        if REPEATABLE in proto.attr:
            return True
        effects = effects_in(proto, self._library)
        return effects <= (_REPEATABLE_INSIDE if Effect.BODY in effects else {Effect.NONE})

    def serves(self) -> bool:
        """False once a tape watches something that this trace takes for a constant."""
        return not private.is_watched(self._ignored)

    def for_cotangents(self, upstream: list[Gradient]) -> "JointTrace":
        """Return this trace, whose gradient takes zeros for the results that are not used."""
        return self

    def is_wanted(self, tensors: Sequence[tf.Tensor]) -> bool:
        private.variables_accessed(self._concrete.graph.variables)
        return not self._boxed or private.is_watched([*tensors, *self._others, *self._handles])

    def arguments(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        given = [*tensors, *map(tf.convert_to_tensor, self._concrete.captured_inputs)]
        graph = tf.compat.v1.get_default_graph()
        if tf.executing_eagerly() or not graph.building_function:
            return given
        # The gradient of a loop or a branch can use only what that has captured itself.
        return [graph.capture(tensor) for tensor in given]

    def emit(self, schedule: Schedule, stream: int, swap: str | None) -> "Programs":
        arguments = self._lowered, self._library, self._split, self._outputs, schedule, stream
        return Programs(self, Functions(*arguments, swap, boxed=self._boxed))

    def attach(
        self, tensors: Sequence[tf.Tensor], results: list[tf.Tensor], backward: Backward
    ) -> tuple[list[tf.Tensor], bool]:
        sources = [*(tensors[index] for index in self._watched), *self._others]
        weights, fresh = totals_for([*map(tf.convert_to_tensor, self._handles)])
        totals = [*(totals_for([source])[0] for source in sources), weights]

        def summed(upstream: list[Gradient]) -> list[Gradient]:
            gradients = add_to(totals, backward(upstream))
            if not self._boxed:
                pace(totals)
            return gradients

        inputs = [each.token for each in totals]
        attached = custom_gradients.attach(
            [results[index] for index in self._differentiable], inputs, summed, self._feeders
        )
        replaced = dict(zip(self._differentiable, attached, strict=True))
        return [replaced.get(index, result) for index, result in enumerate(results)], fresh


class Programs:
    """The functions of one plan, with the tensors that go in and come out given their meaning."""

    def __init__(self, joint: JointTrace, functions: Functions) -> None:
        self._joint, self._functions = joint, functions
        self.saved_bytes = functions.saved_bytes

    def forward(self, tensors: Sequence[tf.Tensor]) -> tuple[list[Any], list[Any], list[Any]]:
        traced = self._joint._results
        with swap_errors():
            outputs = in_turn(self._functions.forward, tensors, len(traced))
        for output, result in zip(outputs, traced, strict=False):
            output.set_shape(result.shape)
        saved = len(outputs) - self._functions.saved_count
        return outputs[: len(traced)], outputs[len(traced) : saved], outputs[saved:]

    def again(self, tensors: Sequence[Any], kept: list[Any], upstream: list[Gradient]) -> list[Any]:
        cotangents = [] if self._joint._boxed else self._cotangents(upstream)
        with swap_errors():
            return self._functions.again([*tensors, *kept, *cotangents])

    def backward(
        self, tensors: Sequence[Any], saved: list[Any], upstream: list[Gradient]
    ) -> list[Any]:
        joint = self._joint
        if joint._boxed and not tf.executing_eagerly():
            raise _not_vectorised()
        inputs = [*tensors, *saved, *self._cotangents(upstream)]
        with swap_errors():
            outputs = self._functions.backward(inputs)
        custom_gradients.forbid_gradient(outputs, inputs, _no_second_order)
        used = sum(1 << bit for bit, gradient in enumerate(upstream) if gradient is not None)
        supply = iter(zip(outputs, joint._outputs[1], strict=True))
        gradients = []
        for traced in joint._gradients:
            shapes = [] if traced is None else tf.nest.flatten(traced, expand_composites=True)
            parts = [next(supply) for _ in shapes]
            for (part, _), like in zip(parts, shapes, strict=True):
                part.set_shape(like.shape)
            reach = joint._split.reach[parts[0][1]] if parts else 0
            # What only unused results depend on has no gradient, as on a plain tape.
            packed = [part for part, _ in parts] if reach & used or (parts and not reach) else None
            gradients.append(packed and tf.nest.pack_sequence_as(traced, packed, True))
        return gradients

    def _cotangents(self, upstream: list[Gradient]) -> list[tf.Tensor]:
        results = (self._joint._results[index] for index in self._joint._differentiable)
        return [
            tf.zeros([size or 1 for size in result.shape], result.dtype)
            if gradient is None
            else tf.convert_to_tensor(gradient)
            for result, gradient in zip(results, upstream, strict=True)
        ]


def watched(call: Call) -> tuple[bool, ...]:
    """Return which of a call's tensors a gradient may be asked for."""
    return tuple(
        is_real(tensor) and (call.symbolic or private.is_watched([tensor]))
        for tensor in call.tensors
    )


def _with_free_results(concrete: Any) -> Any:
    """Return the GraphDef with results that do not wait for every effect of both halves."""
    graph_def, results = concrete.graph.as_graph_def(add_shapes=True), concrete.outputs
    names = {result.op.name for result in results}
    for proto in graph_def.node:
        if proto.name in names:
            proto.input[:] = [edge for edge in proto.input if not edge.startswith("^")]
    return graph_def


def _size(tensor: Any) -> int:
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.size)


def _constants(made: _Joint) -> list[bytes]:
    """List what a trace has taken from Python: its operations' kinds and its constants' values."""
    graph_def = made.concrete.graph.as_graph_def()
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    return sorted(
        node.attr["value"].SerializeToString() if node.op == "Const" else node.op.encode()
        for body in bodies
        for node in body
    )


def _not_vectorised() -> Exception:
    return UnsupportedError(
        "A planned call cannot be vectorised. Pass experimental_use_pfor=False to jacobian, or "
        "move the whole computation into lowtide.function."
    )


def _no_second_order() -> Exception:
    return UnsupportedError(
        "A planned call under a tape has no second-order gradient. Move the whole step, both "
        "tapes included, into lowtide.function, or use lowtide.checkpoint without a budget."
    )
