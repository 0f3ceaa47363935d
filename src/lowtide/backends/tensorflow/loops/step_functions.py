"""A loop's step as pure functions: variables that it changes go in and come out as values."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.graphdef import nodes
from lowtide.backends.tensorflow.graphdef.effects import Effect, effect_of, has_effect
from lowtide.backends.tensorflow.graphdef.functions import Assembler, assign, box, copy_nodes
from lowtide.backends.tensorflow.graphdef.nodes import Node, Port, attribute_type, fence, new_node
from lowtide.backends.tensorflow.kernels.footprints import SLOW_WHEN_FUSED
from lowtide.backends.tensorflow.loops import draws
from lowtide.backends.tensorflow.loops.body import LoopBody, Slot
from lowtide.graph.cotangents import Bits, is_unused, reach_of
from lowtide.graph.loop_body import Operation, Sources, partition, sources_of
from lowtide.runtime.loops.interpreter import Stepped

_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")
# Variables are part of the state, so what reads or writes them does the same again.
_UNREPEATABLE = (Effect.DRAW, Effect.CUDNN, Effect.OTHER)


class StepFunctions:
    """Runs and reverses a step inside a loop's traced program.

    A state is the carry and the values of the written variables. `given` is handles for the
    variables that are only read, and the closed-over tensors. If it `borrows`, it makes no
    variables, and `given` starts with handles for the written ones. Items lie along `axis`.
    """

    def __init__(self, step: LoopBody, borrows: bool = False, axis: int = 0) -> None:
        self.step, self._borrows, self._axis = step, borrows, axis
        self._runs: dict[tuple[bool, bool], private.Function] = {}
        self._reversals: dict[Bits, private.Function] = {}
        cotangents = {place: slot.port for place, slot in step.cotangents.items()}
        arriving = {name for name, _ in cotangents.values()}
        body = [node for node in step.live if node.name not in arriving]
        operations = _operations(step, body)
        halves = partition(
            operations,
            gradients=step.gradient_ports,
            cotangents=cotangents.values(),
            invariant=[slot.port for slot in (*step.read, *step.closed)],
            given=[slot.port for slot in step.written],
        )
        self.residuals = [Slot(port, step.specs[port]) for port in halves.residuals]
        self._not_backward = step.nodes.keys() - {body[index].name for index in halves.backward}
        self._reach = reach_of((each for each in operations if not each.shape_only), cotangents)
        self._gradients = {
            place: step.gradients[slot.port]
            for place, slot in enumerate(step.arguments)
            if slot.port in step.gradients
        }

    def sources(self, live: Bits, skipped: Bits) -> Sources:
        """Return the arguments that get a gradient from these results, but for `skipped` items."""
        step = self.step
        reach = {place: self._reach.get(parts[0], 0) for place, parts in self._gradients.items()}
        items = range(len(step.state), len(step.state) + len(step.xs))
        found = sources_of(reach, len(step.carry), items, live)
        return found._replace(stacked=[i for i in found.stacked if not skipped >> i & 1])

    def run(
        self,
        xs: Sequence[Any],
        given: Sequence[Any],
        rows: int | None,
        at: Any,
        state: Sequence[Any],
        first: bool,
        taped: bool,
    ) -> Stepped:
        """Run the step `at`. With the first three arguments bound, this is an interpreter's Run."""
        step = self.step
        ys, residuals = step.ys if first else [], self.residuals if taped else []
        if (first, taped) not in self._runs:
            effects = step.effects if first else step.writers
            self._runs[first, taped] = self._forward_function([*ys, *residuals], effects)
        item = [_item(x, at, rows, slot, self._axis) for x, slot in zip(xs, step.xs, strict=True)]
        outputs = self._runs[first, taped]([*state, *item, *given])
        for output, slot in zip(outputs, [*step.state, *ys, *residuals], strict=True):
            output.set_shape(slot.spec.shape)
        middle = len(state) + len(ys)
        return Stepped(outputs[: len(state)], outputs[len(state) : middle], outputs[middle:])

    def reverse(
        self,
        upstream: Sequence[Any],
        given: Sequence[Any],
        rows: int | None,
        live: Bits,
        at: Any,
        residuals: Sequence[Any],
        carried: dict[int, Any],
    ) -> dict[int, Any]:
        """Reverse the step `at`. With the first four arguments bound, this is a Reverse.

        `upstream` has a tensor like each part of the carry, and then the cotangents of the joined
        ys. Those that are not `live` give only a shape. `given` starts with handles for the
        written variables.
        """
        step, count = self.step, len(self.step.carry)
        wanted = {
            place: parts
            for place, parts in self._gradients.items()
            if self._reach.get(parts[0], 0) & live
        }
        ports = [port for parts in wanted.values() for port in parts]
        if not ports:
            return {}
        if live not in self._reversals:
            self._reversals[live] = self._backward_function(ports, live)
        cotangents = [
            carried.get(place, upstream[place])
            if place < count
            else _item(upstream[place], at, rows, step.results[place])
            for place in step.cotangents
        ]
        outputs = self._reversals[live]([*residuals, *cotangents, *given])
        for output, port in zip(outputs, ports, strict=True):
            output.set_shape(step.specs[port].shape)
        supply, found = iter(outputs), {}
        for place, parts in wanted.items():
            gradient = next(supply)
            if len(parts) > 1:
                gradient = tf.IndexedSlices(gradient, indices=next(supply))
            elif place < count:
                gradient = tf.ensure_shape(gradient, step.carry[place].spec.shape)
            found[place] = gradient
        return found

    @cached_property
    def unrepeatable(self) -> str | None:
        """Name an operation that a second run would need, and that would not do the same again."""
        step = self.step
        goals = [slot.port[0] for slot in (*step.next_carry, *self.residuals)]
        protos = [node.proto for node in step.needed_for([*step.writers, *goals])]
        for name in nodes.called_functions(list(protos), step.library):
            protos += step.library[name].node_def
        for proto in protos:
            if effect_of(proto, step.library) in _UNREPEATABLE and draws.REPLACED not in proto.attr:
                return f"{proto.name} ({proto.op})"
        return None

    def _forward_function(self, extras: list[Slot], effects: list[str]) -> private.Function:
        """Return the function that gives the next state and `extras`, and runs `effects`."""
        step, assembler = self.step, Assembler(self.step.library)
        tensors = _arguments(assembler, [*step.state, *step.xs])
        lent = _arguments(assembler, step.written if self._borrows else [], tf.resource)
        tensors |= _arguments(assembler, step.read, tf.resource)
        tensors |= _arguments(assembler, step.closed)
        for slot in step.written:
            value = tensors[slot.port], slot.spec.dtype.as_datatype_enum
            if handle := lent.get(slot.port):
                filled = assign(assembler, handle, *value, ())
            else:
                handle, filled = box(assembler, *value)
            ready = new_node("filled", "Identity", T=attribute_type(tf.resource))
            tensors[slot.port] = f"{assembler.add(ready, [handle], [filled]).name}:output:0"
        carry = step.next_carry
        needed = step.needed_for([*effects, *(slot.port[0] for slot in (*carry, *extras))])
        for node in needed:
            if node.op in SLOW_WHEN_FUSED:
                apart = fence("apart", node.proto.attr["T"].type)
                name = assembler.add(apart, [tensors[node.inputs[0]]]).name
                tensors[node.inputs[0]] = f"{name}:output:0"
            copy_nodes(assembler, [node], tensors)
        for name in effects:
            assembler.require(tensors[_finished(name)])
        for slot in carry:
            assembler.result(tensors[slot.port], slot.spec.dtype.as_datatype_enum)
        for slot in step.written:
            read = new_node("afterwards", "ReadVariableOp", dtype=attribute_type(slot.spec.dtype))
            after = [tensors[_finished(name)] for name in step.writers]
            name = assembler.add(read, [tensors[slot.port]], after).name
            assembler.result(f"{name}:value:0", slot.spec.dtype.as_datatype_enum)
        for slot in extras:
            assembler.result(tensors[slot.port], slot.spec.dtype.as_datatype_enum)
        return assembler.finish(0, optimize=True, inline=True)

    def _backward_function(self, gradients: list[Port], live: Bits) -> private.Function:
        """Return the function from the residuals, the cotangents and `given` to `gradients`."""
        step, assembler = self.step, Assembler(self.step.library)
        tensors = _arguments(assembler, [*self.residuals, *step.cotangents.values()])
        tensors |= _arguments(assembler, [*step.written, *step.read], tf.resource)
        tensors |= _arguments(assembler, step.closed)

        def zero_if_unused(port: Port) -> None:
            dtype = step.specs[port].dtype
            is_inexact = dtype.is_floating or dtype.is_complex
            if is_inexact and is_unused(self._reach.get(port, 0), live):
                zeros = new_node("unused", "ZerosLike", T=attribute_type(dtype))
                tensors[port] = f"{assembler.add(zeros, [tensors[port]]).name}:y:0"

        # Shapes may be open, so what is unused still runs, and is zeroed where it meets the rest.
        for cotangent in step.cotangents.values():
            zero_if_unused(cotangent.port)
        for node in step.needed_for((name for name, _ in gradients), self._not_backward):
            if self._reach.get(_finished(node.name), 0) & live:
                for port in node.inputs:
                    zero_if_unused(port)
            copy_nodes(assembler, [node], tensors)
        for port in gradients:
            assembler.result(tensors[port], step.specs[port].dtype.as_datatype_enum)
        return assembler.finish(0, optimize=True, inline=True)


def _operations(step: LoopBody, body: Sequence[Node]) -> list[Operation[Port]]:
    """Describe the nodes for `partition`. None is cheap, so only constants are made again."""
    outputs = defaultdict(list)
    for port in step.specs:
        outputs[port[0]].append(port)
    return [
        Operation(
            inputs=node.inputs,
            outputs=[*outputs[node.name], _finished(node.name)],
            forward=node.name in step.forward,
            pure=_is_pure(node, step),
            shape_only=node.op in _SHAPE_OPS,
            after=[_finished(name) for name in node.after],
        )
        for node in body
    ]


def _is_pure(node: Node, step: LoopBody) -> bool:
    return node.op in ("ReadVariableOp", "StatelessWhile") or not has_effect(node, step.library)


def _finished(name: str) -> Port:
    """Return the port from which a node's control edges start."""
    return name, -1


def _item(
    whole: tf.Tensor, at: tf.Tensor, rows: int | None, slot: Slot, axis: int = 0
) -> tf.Tensor:
    item = whole[at * rows : (at + 1) * rows] if rows else tf.gather(whole, at, axis=axis)
    return tf.ensure_shape(item, slot.spec.shape)


def _arguments(assembler: Assembler, slots: list[Slot], dtype: Any = None) -> dict[Port, str]:
    return {
        slot.port: assembler.argument((dtype or slot.spec.dtype).as_datatype_enum) for slot in slots
    }
