"""Turns a schedule into a list of instructions, which work on a frame of tensors."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lowtide.backends.torch import private
from lowtide.backends.torch.capture.builder import Recording
from lowtide.backends.torch.emit.movers import Frame
from lowtide.backends.torch.emit.slices import kernel_for, loop_runner
from lowtide.graph import Graph, Op
from lowtide.planning.overwriting import spent_inputs
from lowtide.planning.schedule import Schedule

Instruction = Callable[[Frame], None]


def instructions(
    graph: Graph, schedule: Schedule, recording: Recording, kept: Collection[int] = ()
) -> list[Instruction]:
    """Return one instruction for each step. None of them overwrites a value in `kept`."""
    spent, listed = spent_inputs(graph, schedule, kept), list[Instruction]()
    views: dict[int, set[int]] = defaultdict(set)  # of each input, those that are held
    for position, (action, target) in enumerate(schedule):
        if action != "run":
            listed.append(partial(getattr(Frame, action), value=target))
            views[graph.root[target]].discard(target)
            continue
        op = graph.ops[target]
        stale = [value for resource in op.writes for value in views.pop(resource, ())]
        listed.append(_instruction(op, graph, recording, spent.get(position, ()), stale))
        for value in op.outputs:
            if graph.producer[graph.root[value]] < 0:
                views[graph.root[value]].add(value)
    return listed


@contextmanager
def as_recorded() -> Iterator[None]:
    """Let operators run as they were recorded, which was below autocast.

    No operand asks for a gradient. oneDNN's LSTM keeps its workspace only if gradients are on.
    """
    with torch.enable_grad(), private.without_autocast():
        yield


def follow(listed: Iterable[Instruction], frame: Frame) -> None:
    with as_recorded():
        for instruction in listed:
            instruction(frame)


def _instruction(
    op: Op, graph: Graph, recording: Recording, spent: Collection[int], stale: Sequence[int]
) -> Instruction:
    """Return what runs an operation. Its write must not show in the views that are `stale`."""
    if op.kind == "barrier":
        return lambda frame: None
    run: Callable[[list[Any]], list[Any]]
    if op.loop:
        run = loop_runner(op, graph, recording)
    else:
        run = partial(kernel_for(op, recording).run, spent=spent)
    inputs, outputs = op.inputs, op.outputs

    def instruction(frame: Frame) -> None:
        values = frame.values
        for value in filter(values.__contains__, stale):
            values[value] = values[value].clone()
        values.update(zip(outputs, run([values[value] for value in inputs]), strict=True))

    return instruction
