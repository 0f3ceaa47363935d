"""Turns a schedule into a list of instructions, which work on a frame of tensors."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lowtide.backends.torch import devices, private
from lowtide.backends.torch.capture.builder import Recording
from lowtide.backends.torch.emit.fused import INDUCTOR, fusable
from lowtide.backends.torch.emit.movers import Frame
from lowtide.backends.torch.emit.slices import kernel_for, loop_runner
from lowtide.graph import Graph, Op
from lowtide.planning.overwriting import spent_inputs
from lowtide.planning.schedule import Schedule
from lowtide.planning.stretches import spare_bytes, stretches
from lowtide.runtime.slices import fused_in
from lowtide.runtime.stretches import Fused

Instruction = Callable[[Frame], None]


def instructions(
    graph: Graph, schedule: Schedule, recording: Recording, kept: Collection[int] = ()
) -> list[Instruction]:
    """Return one instruction for each step. None of them overwrites a value in `kept`."""
    spent, listed = spent_inputs(graph, schedule, kept), list[Instruction]()
    views: dict[int, set[int]] = defaultdict(set)  # of each input, those that are held
    can_fuse = fusable(graph, schedule, recording) if recording.fuses else None
    spare = spare_bytes(graph, schedule) if can_fuse else {}
    for position, (action, target) in enumerate(schedule):
        if action != "run":
            listed.append(partial(getattr(Frame, action), value=target))
            views[graph.root[target]].discard(target)
            continue
        op = graph.ops[target]
        stale = [value for resource in op.writes for value in views.pop(resource, ())]
        inner = {}
        if op.loop and can_fuse:
            rates = devices.rates_of(recording.device)
            inner = fused_in(op.loop, rates, can_fuse, INDUCTOR, spare[position])
        listed.append(_instruction(op, recording, spent.get(position, ()), stale, inner))
        for value in op.outputs:
            if graph.producer[graph.root[value]] < 0:
                views[graph.root[value]].add(value)
    for stretch in stretches(graph, schedule, can_fuse) if can_fuse else ():
        steps = slice(stretch.start, stretch.stop)
        whole = _at_once(Fused(stretch, graph.ops, INDUCTOR), listed[steps], recording)
        listed[steps] = [whole, *[lambda frame: None] * (stretch.stop - stretch.start - 1)]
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


def _at_once(fused: Fused, steps: list[Instruction], recording: Recording) -> Instruction:
    """Return what runs a stretch compiled if it can, and otherwise by its steps."""

    def instruction(frame: Frame) -> None:
        if fused.run(frame.values, lambda op, given: kernel_for(op, recording).run(given)):
            for value in fused.stretch.freed:
                frame.free(value)
        else:
            follow(steps, frame)

    return instruction


def _instruction(
    op: Op,
    recording: Recording,
    spent: Collection[int],
    stale: Sequence[int],
    inner: dict[int, Fused],
) -> Instruction:
    """Return what runs an operation. Its write must not show in the views that are `stale`."""
    if op.kind == "barrier":
        return lambda frame: None
    run: Callable[[list[Any]], list[Any]]
    if op.loop:
        run = loop_runner(op, recording, inner)
    else:
        run = partial(kernel_for(op, recording).run, spent=spent)
    inputs, outputs = op.inputs, op.outputs

    def instruction(frame: Frame) -> None:
        values = frame.values
        for value in filter(values.__contains__, stale):
            values[value] = values[value].clone()
        values.update(zip(outputs, run([values[value] for value in inputs]), strict=True))

    return instruction
