"""Writes a schedule out as TensorFlow nodes.

The executor frees a tensor after its last user and runs whatever is ready, so only the order
needs enforcing. Each operation that touches a large tensor takes such inputs through
identities of its own, which wait for the previous such operation. No two of them are then
adjacent, so no later rewrite can fuse them into a cycle or merge a repeat with its original.
On a GPU an identity would copy an int32 tensor to the host, so there the operation itself waits.

The runtime takes a cond, a loop or a call apart, and starts each piece as soon as that piece has
its inputs. Grappler saw it whole, and dropped every control edge that a path through it implied. So
such an operation waits for all its inputs, and its users wait for all of it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import devices, private
from lowtide.backends.tensorflow.capture.lowering import Lowered
from lowtide.backends.tensorflow.graphdef.control_flow import TRIPS_AT_ONCE
from lowtide.backends.tensorflow.graphdef.functions import Assembler
from lowtide.backends.tensorflow.graphdef.nodes import (
    attribute_type,
    call_node,
    fence,
    has_functions,
    new_node,
)
from lowtide.backends.tensorflow.swapping.movers import mover_for
from lowtide.devices.links import HOST
from lowtide.graph import MADE, Op
from lowtide.planning.schedule import Step
from lowtide.planning.segments import Segment


class Emitter:
    """Adds a graph's operations to a function, one after another."""

    def __init__(self, lowered: Lowered, assembler: Assembler, swap: str | None) -> None:
        self.lowered, self.assembler = lowered, assembler
        self.tensors: dict[int, str] = {}
        """The latest tensor for each value."""
        self.previous: list[str] = []
        """The nodes that the next large operation waits for."""
        self.mover = mover_for(swap or HOST, assembler, lowered.device)
        self._first_run: dict[int, str] = {}
        self._arriving: set[int] = set()
        self._checked: list[str] = []
        self._foldable: set[int] = set()
        self._with_bodies: set[str] = set()
        self._on_gpu = devices.named(lowered.device).gpu

    def take(self, values: Iterable[int]) -> None:
        """Make values the function's next arguments."""
        for value in values:
            self.tensors[value] = self.assembler.argument(self.lowered.spec(value).dtype)

    def give(self, values: Iterable[int]) -> None:
        """Make values the function's next results."""
        for value in values:
            self.assembler.result(self.tensors[value], self.lowered.spec(value).dtype)

    def awaited(self, index: int) -> list[str]:
        """Return the nodes in this function that an operation must follow."""
        others = self.lowered.graph.ops[index].after
        return [self._first_run[other] for other in others if other in self._first_run]

    def step(self, step: Step) -> None:
        action, value = step
        if action == "run":
            self.run(value)
        if action in ("run", "free"):
            return
        mover, dtype = self.mover, self.lowered.spec(value).dtype
        if action == "swap_out":
            self.previous = mover.swap_out(value, (self.tensors[value], dtype), self.previous)
        elif action == "swap_in":
            self._arriving.add(value)
            self.previous = mover.swap_in(value, self.previous)
        elif value in self._arriving:
            self._arriving.remove(value)
            self.tensors[value], self.previous = mover.wait_in(value, dtype, self.previous)
            self._checked = list(self.previous)
        else:
            self.previous = mover.wait_out(value, self.previous)

    def hold_until_read(self, values: Iterable[int]) -> None:
        """Nothing outside, such as an optimizer, gets these before the last swap-in is checked."""
        if not self._checked:
            return
        for value in values:
            if self._would_leave_gpu(value):
                continue  # these are the indices of a sparse gradient, whose values wait
            gate = new_node("checked", "Identity", T=attribute_type(self.lowered.spec(value).dtype))
            name = self.assembler.add(gate, [self.tensors[value]], self._checked).name
            self.tensors[value] = f"{name}:output:0"
        for name in self._checked:
            self.assembler.require(name)

    def end_swapping(self) -> None:
        self.mover.end(self._checked)

    def run(self, index: int, after: Iterable[str] = ()) -> None:
        graph = self.lowered.graph
        op = graph.ops[index]
        after = [*after, *self.awaited(index), *(self._checked if op.writes else ())]
        name = self._add(op, self.lowered.node(op).proto, after, graph.paced[index])
        self._first_run.setdefault(index, name)

    def call(self, segment: Segment, function: str) -> None:
        """Run a segment as the library's function of that name, which XLA compiles."""
        name = self.lowered.graph.ops[segment.members[-1]].name
        given = [self.lowered.spec(value).dtype for value in segment.inputs]
        made = [self.lowered.spec(value).dtype for value in segment.outputs]
        node = compiled_call(f"{name}/compiled", function, given, made)
        after = [other for member in segment.members for other in self.awaited(member)]
        op = Op(node.name, segment.inputs, segment.outputs)
        name = self._add(op, node, after, segment.paced)
        for member in segment.members:
            self._first_run.setdefault(member, name)

    def _add(self, op: Op, template: Any, after: list[str], paced: bool) -> str:
        inputs = self._unfoldable_inputs(op, paced)
        after = [*after, *(name for name in _makers(inputs) if name in self._with_bodies)]
        if paced and self.previous:
            gated = self._gated(op, template)
            for position in gated:
                inputs[position] = self._gate(op, position, inputs[position], template)
            if not gated:
                after = [*after, *self.previous]
        has_body = op.loop or (op.apart and has_functions(template, self.assembler.library))
        if has_body:
            after = [*after, *_makers(inputs)]
        proto = add_operation(self.assembler, op, template, inputs, after)
        if has_body:
            self._with_bodies.add(proto.name)
        self.tensors.update(zip(op.outputs, self.assembler.tensors(proto), strict=True))
        if paced:
            self.previous = [proto.name]
        if op.effect:
            self.assembler.require(proto.name)
        return str(proto.name)

    def _unfoldable_inputs(self, op: Op, paced: bool) -> list[str]:
        """Return an operation's inputs, one of them disguised if it is large and all are constant.

        The runtime computes all that follows from constants at once, whatever it is told to wait
        for, and may keep the results. It stops at GuaranteeConst, which only a CPU runs.
        """
        graph, inputs = self.lowered.graph, [self.tensors[value] for value in op.inputs]
        if op.effect or not self._foldable.issuperset(op.inputs):
            return inputs
        places = [p for p, v in enumerate(op.inputs) if not (self._on_gpu and graph.large[v])]
        if not (paced and places):
            self._foldable.update(op.outputs)
            return inputs
        dtype = attribute_type(self.lowered.spec(op.inputs[places[0]]).dtype)
        disguise = new_node(f"{op.name}/unfolded", "GuaranteeConst", T=dtype)
        inputs[places[0]] = f"{self.assembler.add(disguise, [inputs[places[0]]]).name}:output:0"
        return inputs

    def _gated(self, op: Op, template: Any) -> list[int]:
        """Return the positions of the inputs that wait for the previous large operation."""
        large = [p for p, value in enumerate(op.inputs) if self.lowered.graph.large[value]]
        if template.op == "MaxPoolGrad":  # oneDNN's fast kernel must see the pooling itself
            large = [p for p in large if p != 1]
        if not op.inputs:
            return []
        if not large and template.op != "StatefulPartitionedCall":
            return [0]  # without a gate, an operation on constants could be folded
        return [p for p in large or [0] if not self._would_leave_gpu(op.inputs[p])]

    def _would_leave_gpu(self, value: int) -> bool:
        """Whether an identity would copy a tensor to the host, where its int32 kernel runs."""
        return self._on_gpu and self.lowered.spec(value).dtype == tf.int32.as_datatype_enum

    def _gate(self, op: Op, position: int, tensor: str, user: Any) -> str:
        value = op.inputs[position]
        # Inside a tf.function the enclosing graph's optimiser still visits this function.
        gate = fence(f"{op.name}/wait_{position}", self.lowered.spec(value).dtype, user.device)
        return f"{self.assembler.add(gate, [tensor], self.previous).name}:output:0"


def _makers(tensors: Iterable[str]) -> list[str]:
    """Name the nodes that make tensors. A function's arguments have none."""
    return [tensor.partition(":")[0] for tensor in tensors if ":" in tensor]


def compiled_call(name: str, function: str, given: Sequence[int], made: Sequence[int]) -> Any:
    """Make a node that has XLA compile and run a function with these types."""
    node = call_node(name, function, given, made)
    node.attr[private.MUST_COMPILE].b = True
    return node


def add_operation(
    assembler: Assembler, op: Op, template: Any, inputs: Sequence[str], after: Iterable[str] = ()
) -> Any:
    """Add a node for `op` from its template, and return it."""
    if op.source == MADE and op.kind == "concat":
        inputs = [*inputs, assembler.constant(op.axis, tf.int32, template.device)]
    proto = assembler.add(template, inputs, after)
    if "parallel_iterations" in proto.attr:
        trips = proto.attr["parallel_iterations"]
        trips.i = min(trips.i, TRIPS_AT_ONCE)
    return proto
