"""Turns a schedule into a list of instructions, for a framework that runs kernels one by one."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, Protocol

from lowtide.graph import Graph, Op
from lowtide.graph.costs import Rates
from lowtide.planning.overwriting import spent_inputs
from lowtide.planning.schedule import Schedule
from lowtide.planning.stretches import spare_bytes, stretches
from lowtide.runtime.slices import fused_in
from lowtide.runtime.stretches import Array, Compiler, Fused


class Frame(Protocol):
    """Holds a running step's arrays. It also has a method for each action that swaps a value."""

    values: dict[int, Array]

    def free(self, value: int) -> None: ...


Instruction = Callable[[Any], None]
"""Carries out a step on a `Frame`."""
Runner = Callable[[list[Array]], Sequence[Array]]


class Emitter(Protocol):
    def run(self, op: Op, inputs: list[Array], spent: Collection[int] = ()) -> Sequence[Array]:
        """Return an operation's results. The inputs at the places `spent` may be overwritten."""

    def loop(self, op: Op, fused: dict[int, Fused]) -> Runner:
        """Return what runs a loop over slices, with these stretches of its trip compiled."""

    def copied(self, array: Array) -> Array: ...


class Fusing(NamedTuple):
    """What is needed to compile stretches."""

    can_fuse: Callable[[Op], bool]
    compiler: Compiler
    rates: Rates


def instructions(
    graph: Graph, schedule: Schedule, emitter: Emitter, fusing: Fusing | None, kept: Collection[int]
) -> list[Instruction]:
    """Return one instruction for each step. None of them overwrites a value in `kept`."""
    spent, listed = spent_inputs(graph, schedule, kept), list[Instruction]()
    views: dict[int, set[int]] = defaultdict(set)  # of each input, those that are held
    spare = spare_bytes(graph, schedule) if fusing else {}
    for position, (action, target) in enumerate(schedule):
        if action != "run":
            listed.append(methodcaller(action, target))
            views[graph.root[target]].discard(target)
            continue
        op = graph.ops[target]
        run: Runner = partial(emitter.run, op, spent=spent.get(position, ()))
        if op.loop and fusing:
            inner = fused_in(
                op.loop, fusing.rates, fusing.can_fuse, fusing.compiler, spare[position]
            )
            run = emitter.loop(op, inner)
        elif op.loop:
            run = emitter.loop(op, {})
        stale = [value for resource in op.writes for value in views.pop(resource, ())]
        listed.append(_nothing if op.kind == "barrier" else _running(op, run, stale, emitter))
        for value in op.outputs:
            if graph.producer[graph.root[value]] < 0:
                views[graph.root[value]].add(value)
    if fusing:
        for stretch in stretches(graph, schedule, fusing.can_fuse):
            steps = slice(stretch.start, stretch.stop)
            whole = _at_once(Fused(stretch, graph.ops, fusing.compiler), listed[steps], emitter)
            listed[steps] = [whole, *[_nothing] * (stretch.stop - stretch.start - 1)]
    return listed


def _nothing(frame: Frame) -> None:
    return


def _running(op: Op, run: Runner, stale: Sequence[int], emitter: Emitter) -> Instruction:
    """Return what runs an operation. Its write must not show in the views that are `stale`."""
    inputs, outputs = op.inputs, op.outputs

    def instruction(frame: Frame) -> None:
        values = frame.values
        for value in filter(values.__contains__, stale):
            values[value] = emitter.copied(values[value])
        values.update(zip(outputs, run([values[value] for value in inputs]), strict=True))

    return instruction


def _at_once(fused: Fused, steps: list[Instruction], emitter: Emitter) -> Instruction:
    """Return what runs a stretch compiled if it can, and otherwise by its steps."""

    def instruction(frame: Frame) -> None:
        if fused.run(frame.values, emitter.run):
            for value in fused.stretch.freed:
                frame.free(value)
        else:
            for step in steps:
                step(frame)

    return instruction
