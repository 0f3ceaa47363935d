"""Cuts a schedule into programs for a compiler that picks its own order, as XLA does.

Inside one program a repeat is merged with its original, and barriers are ignored on a CPU. So a
segment grows only while it would fit in any order, and only until starting a program no longer
shows in its time. Short segments recur from block to block, and equal ones compile once.

A GPU runs segments only where one program cannot do, as when it swaps to disk. Starting and
compiling a program are both expensive there, so its segments are as long as they fit.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lowtide.graph import Graph, Op
from lowtide.graph.costs import Rates
from lowtide.graph.passes.fusion import fused, inputs_of
from lowtide.planning.allocator import without_slack
from lowtide.planning.ladder import Plan
from lowtide.planning.schedule import Step

_LAUNCHES = 100  # a program that takes as long as this many kernel starts is long enough


@dataclass(frozen=True)
class Segment:
    """Operations that are compiled as one program."""

    members: tuple[int, ...]
    """Operations of the graph before fusion."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dropped: tuple[int, ...] = ()
    """Values from earlier segments that no later one needs."""
    writes: tuple[int, ...] = ()
    paced: bool = True
    """Whether the moment at which it runs matters for memory."""
    apart: bool = False
    """A single operation that is not to be compiled."""


Measure = Callable[[Segment], int | None]
"""The bytes that a segment allocates, results included. None if it cannot be compiled."""


class _Piece(NamedTuple):
    item: Segment | Step
    misjudged: Op | None = None
    """A segment's only operation, if that does not fit in the room that the plan gave it."""


@dataclass(frozen=True, slots=True)
class _Scheduled:
    """An operation at its place in a schedule."""

    op: Op
    paced: bool
    room: int
    """Bytes that are free before it."""
    freed: list[int]
    """Values that are freed after it."""


class Segmenter:
    """Cuts plans into segments, and corrects the graph by what the compiler says of them.

    `finish` has the last word on the fused graph, before the compiler is asked. `prepare` is told
    which segments are likely to be measured next, so that it can compile them side by side.
    """

    def __init__(
        self,
        unfused: Graph,
        rates: Rates,
        measure: Measure,
        finish: Callable[[Graph], Graph] = lambda graph: graph,
        on_gpu: bool = False,
        prepare: Callable[[Iterable[Segment]], None] = lambda segments: None,
    ) -> None:
        self.unfused, self._rates, self._measure, self._finish = unfused, rates, measure, finish
        self._on_gpu, self._prepare = on_gpu, prepare
        self._longest = math.inf if on_gpu else _LAUNCHES * rates.launch
        self._allocated: dict[tuple[int, ...], int] = {}

    @cached_property
    def graph(self) -> Graph:
        """The fused graph, with all that the compiler has said so far."""
        graph = self._fused

        def with_scratch(op: Op) -> Op:
            if op.members not in self._allocated:
                return op
            return replace(
                op, scratch=max(0, self._allocated[op.members] - _output_bytes(graph, op))
            )

        return replace(graph, ops=tuple(map(with_scratch, graph.ops)))

    @cached_property
    def _fused(self) -> Graph:
        return self._finish(fused(self.unfused, self._rates))

    def refine(self, plan: Plan | None, limit: int) -> bool:
        """Ask the compiler about a plan, or without one about each operation that may hide memory.

        Returns whether `graph` has changed, so that it has to be planned again.
        """
        graph = self.graph
        if plan is None:
            doubtful = [op for i, op in enumerate(graph.ops) if graph.paced[i] and self._hides(op)]
        else:
            doubtful = [piece.misjudged for piece in self._cut(plan, limit) if piece.misjudged]
        news = [op for op in doubtful if not op.apart and op.members not in self._allocated]
        self._prepare(map(_alone, news))
        for op in news:
            self._learn(op)
        if news:
            del self.graph
        return bool(news)

    def steps(self, plan: Plan, limit: int) -> list[Segment | Step]:
        """Return the schedule, with segments in place of its operations."""
        return [piece.item for piece in self._cut(plan, limit)]

    def _hides(self, op: Op) -> bool:
        """Whether an operation may take more memory than the graph says."""
        if self._on_gpu:  # found out only if its segment does not fit
            return False
        kinds = {self.unfused.ops[member].fusion for member in op.members}
        return op.cost >= self._longest or not kinds <= {"view", "cheap", "expensive"}

    def _learn(self, op: Op) -> None:
        """Note what an operation allocates, or else that it cannot be compiled."""
        allocated = self._measure(_alone(op))
        if allocated is not None:
            self._allocated[op.members] = allocated
            return
        ops = list(self.unfused.ops)
        for member in op.members:
            ops[member] = replace(ops[member], apart=True)
        self.unfused = replace(self.unfused, ops=tuple(ops))
        vars(self).pop("_fused", None)

    def _cut(self, plan: Plan, limit: int) -> Iterator[_Piece]:
        """Yield the plan's segments, and the transfers between them."""
        parts = list(_runs_and_transfers(plan, limit))
        runs = (part for part in parts if isinstance(part, list))
        self._prepare(each for run in runs for each in self._if_all_fit(plan.graph, run))
        for part in parts:
            if isinstance(part, list):
                yield from self._segments(plan.graph, part)
            else:
                yield _Piece(part)

    def _if_all_fit(self, graph: Graph, run: list[_Scheduled]) -> Iterator[Segment]:
        """Yield the segments that get compiled if none has to be halved."""
        start = 0
        while start < len(run):
            end = self._reach(graph, run, start)
            if not run[start].op.apart:
                yield self._segment(run[start:end])
            start = end

    def _segments(self, graph: Graph, run: list[_Scheduled]) -> Iterator[_Piece]:
        """Cut operations that follow one another, halving each segment that does not fit."""
        start = 0
        while start < len(run):
            first, end = run[start], self._reach(graph, run, start)
            while True:
                segment = self._segment(run[start:end])
                allocated = 0 if segment.apart else self._measure(segment)
                fits = allocated is not None and allocated <= first.room
                if fits or end == start + 1:
                    break
                end = (start + end) // 2
            is_apart = segment.apart or allocated is None
            yield _Piece(replace(segment, apart=is_apart), None if fits else first.op)
            start = end

    def _reach(self, graph: Graph, run: list[_Scheduled], start: int) -> int:
        """Return where a segment ends if all that it makes is held at once."""
        held, seconds = 0, 0.0
        for end in range(start, len(run)):
            op = run[end].op
            held += _output_bytes(graph, op) + op.scratch
            seconds += op.cost
            if op.apart or held > run[start].room or seconds > self._longest:
                return max(end, start + 1)
        return len(run)

    def _segment(self, run: Sequence[_Scheduled]) -> Segment:
        made: dict[int, None] = {}
        dropped = []
        for each in run:
            made.update(dict.fromkeys(each.op.outputs))
            for value in each.freed:
                if value in made:
                    del made[value]
                else:
                    dropped.append(value)
        members = tuple(dict.fromkeys(member for each in run for member in each.op.members))
        return Segment(
            members,
            inputs_of([self.unfused.ops[member] for member in members]),
            tuple(made),
            tuple(dropped),
            writes=tuple(resource for each in run for resource in each.op.writes),
            paced=any(each.paced for each in run),
            apart=run[0].op.apart,
        )


def _runs_and_transfers(plan: Plan, limit: int) -> Iterator[list[_Scheduled] | Step]:
    """Yield a plan's operations in lists, and the steps between them that move tensors."""
    graph, simulation = plan.graph, plan.simulation
    # Room above the simulated peak is for a pool's waste.
    declared = without_slack(graph, limit)
    ceiling = simulation.peak if graph.allocator.is_pool else max(declared, simulation.peak)
    during = iter(simulation.profile)
    run: list[_Scheduled] = []
    for step in plan.schedule:
        if step.action == "run":
            op = graph.ops[step.target]
            room = ceiling - next(during) + _output_bytes(graph, op) + op.scratch
            run.append(_Scheduled(op, graph.paced[step.target], room, []))
        elif step.action == "free" and run:
            run[-1].freed.append(step.target)
        else:
            yield run
            yield step
            run = []
    yield run


def _alone(op: Op) -> Segment:
    return Segment(op.members, op.inputs, op.outputs)


def _output_bytes(graph: Graph, op: Op) -> int:
    return sum(graph.footprint[value] for value in op.outputs)
