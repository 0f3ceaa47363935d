"""Grows the regions that can run slice by slice.

A region *owns* operations, which then run nowhere else, and *copies* others, which only lead to
those. It stays convex: nothing that it reads from outside depends on what it owns.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from lowtide.graph.axes import Factor
from lowtide.graph.dependencies import depth_first
from lowtide.graph.passes.slicing.survey import Sliced, Survey

# Each pass through a BatchNorm needs a region of its own, which would make all before it again.
_MOST_COPIES = 3
_WHOLE_INPUT = 8  # what it costs a region to read a large tensor, in operations that it owns

TAKE, BROADCAST = -1, -2
"""Stand for an operation in a `Run`."""


class Part(NamedTuple):
    """A value of the graph, as a region needs it."""

    value: int
    factor: Factor | None = None
    narrowed: frozenset[int] = frozenset()
    """Axes along which it only repeats itself, and which are made with one element."""


class Run(NamedTuple):
    op: int
    """An operation's index, or TAKE or BROADCAST."""
    inputs: tuple[Part, ...]
    outputs: tuple[Part, ...]


@dataclass
class Region:
    length: int
    phase: int
    slices: dict[Part, Run] = field(default_factory=dict)
    """How each part is made. One that is missing comes from outside, whole."""
    owned: dict[int, Run] = field(default_factory=dict)
    bits: int = 0
    """Of the operations that it owns."""
    upstream: int = 0
    """Of the operations that it follows."""

    def runs_for(self, goals: Iterable[Run]) -> list[Run]:
        """Return `goals` with all the runs that they need, in an order that works."""

        def needs(run: Run) -> Iterator[Run]:
            return (self.slices[part] for part in run.inputs if part in self.slices)

        return list(depth_first(goals, needs, set()))

    def inputs_of(self, runs: Iterable[Run]) -> list[int]:
        """Return the values that `runs` read from outside."""
        parts = (part for run in runs for part in run.inputs if part not in self.slices)
        return list(dict.fromkeys(part.value for part in parts))


def regions_in(survey: Survey) -> list[Region]:
    """Return regions that between them own the operations on large tensors that can be sliced."""
    grower = _Grower(survey)
    for index, op in enumerate(survey.graph.ops):
        is_free = survey.sliceable[index] and index not in grower.owned
        if is_free and survey.touches_large[index] and not survey.generated[op.outputs[0]]:
            grower.start_at(index)
    return grower.regions


def region_of_one(survey: Survey, index: int) -> Region | None:
    """Return a region that owns one operation, sliced along the first axis of its largest input."""
    op, values = survey.graph.ops[index], survey.graph.values
    place = max(range(len(op.inputs)), key=lambda each: values[op.inputs[each]].size, default=None)
    shape = () if place is None else values[op.inputs[place]].shape
    if (
        place is None
        or shape[:1] <= (1,)
        or not (sliced := survey.through(index, place, Factor(0)))
    ):
        return None
    run = _run_of(survey, index, sliced)
    taken = {part: Run(TAKE, (Part(part.value),), (part,)) for part in run.inputs if part.factor}
    made = {part: run for part in run.outputs if part.factor}
    return Region(shape[0], survey.phase[index], taken | made, {index: run})


def _run_of(survey: Survey, index: int, sliced: Sliced) -> Run:
    op = survey.graph.ops[index]
    inputs, outputs = map(Part, op.inputs, sliced.inputs), map(Part, op.outputs, sliced.outputs)
    return Run(index, tuple(inputs), tuple(outputs))


class _Grower:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._graph = survey, survey.graph
        self.regions: list[Region] = []
        self.owned: set[int] = set()
        self._copies: Counter[int] = Counter()
        self._run = cache(partial(_run_of, survey))

    def start_at(self, seed: int) -> None:
        """Grow a region along each axis of the seed's large tensor, and keep the best."""
        survey, op = self._survey, self._graph.ops[seed]
        values = (*op.inputs, *op.outputs)
        place = max(p for p, value in enumerate(values) if survey.large[value])
        grown = [
            self._grown(seed, sliced, length)
            for factor, length in survey.factors(values[place])
            if (sliced := survey.through(seed, place, factor))
        ]
        best = max(grown, key=self._merit, default=None)
        if best and best.owned:
            self.regions.append(best)
            self.owned.update(best.owned)
            runs = best.runs_for(best.owned.values())
            self._copies.update({run.op for run in runs}.difference(best.owned))

    def _merit(self, region: Region) -> float:
        """Favour many operations, a long axis, and few tensors that have to exist whole."""
        survey = self._survey
        inputs = region.inputs_of(region.runs_for(region.owned.values()))
        whole = sum(
            survey.large[v] or (survey.generated[v] and self._graph.large[v]) for v in inputs
        )
        owned = sum(survey.touches_large[index] for index in region.owned)
        return owned * (1 - 1 / region.length) - _WHOLE_INPUT * whole

    def _grown(self, seed: int, sliced: Sliced, length: int) -> Region:
        """Add the seed, and then each user of a large slice that the region can take."""
        survey, region = self._survey, Region(length, self._survey.phase[seed])
        waiting = [(seed, 0, sliced)]
        arrivals = 0  # breaks ties, so that the factors are never compared
        while waiting:
            index, _, sliced = heapq.heappop(waiting)
            for part in self._add(region, index, sliced):
                for user in survey.users[part.value]:
                    assert part.factor is not None
                    place = self._graph.ops[user].inputs.index(part.value)
                    if found := survey.through(user, place, part.factor):
                        arrivals += 1
                        heapq.heappush(waiting, (user, arrivals, found))
        return region

    def _add(self, region: Region, index: int, sliced: Sliced) -> list[Part]:
        """Add an operation with all that it needs, or nothing. Return the new large slices."""
        first = self._run(index, sliced)
        if index in region.owned or first.outputs[0] in region.slices:
            return []
        added = Region(region.length, region.phase, bits=region.bits, upstream=region.upstream)
        is_own = self._must_own(added, index) or self._may_own(added, index)
        if not (is_own or self._leads_on(first)):
            return []
        waiting = [(first, is_own)]
        while waiting:
            run, is_own = waiting.pop()
            if is_own and (run.op in region.owned or not self._own(added, run)):
                return []
            added.slices.update((part, run) for part in run.outputs if part.factor or part.narrowed)
            for other in self._graph.ops[run.op].after if run.op >= 0 else ():
                added.upstream |= self._survey.ancestors[other]
            for part in run.inputs:
                if part in region.slices or part in added.slices:
                    continue
                if maker := self._maker(added, part, run):
                    added.slices[part] = maker[0]
                    waiting.append(maker)
                else:
                    added.upstream |= self._survey.ancestors[self._graph.producer[part.value]]
            if added.upstream & added.bits:  # it is no longer convex, and both only grow
                return []
        if self._with_loops_before(added.upstream) & added.bits:
            return []
        region.slices.update(added.slices)
        region.owned.update(added.owned)
        region.bits, region.upstream = added.bits, added.upstream
        return [part for part in added.slices if part.factor and self._survey.large[part.value]]

    def _must_own(self, region: Region, index: int) -> bool:
        return bool(self._survey.ancestors[index] & region.bits)

    def _may_own(self, region: Region, index: int) -> bool:
        survey = self._survey
        is_free = index not in self.owned and survey.phase[index] == region.phase
        return is_free and not survey.generated[self._graph.ops[index].outputs[0]]

    def _leads_on(self, run: Run) -> bool:
        """Whether a copy of a run is worth following, since its users may be the region's."""
        made = run.outputs[0]
        is_large = made.factor is not None and self._survey.large[made.value]
        return is_large and not self._graph.ops[run.op].heavy and self._may_copy(run.op)

    def _may_copy(self, index: int) -> bool:
        if self._survey.runs_once[index]:
            return False
        is_generated = self._survey.generated[self._graph.ops[index].outputs[0]]
        return is_generated or self._copies[index] < _MOST_COPIES

    def _own(self, region: Region, run: Run) -> bool:
        """Make a run the region's own, and say whether that is allowed."""
        survey, index = self._survey, run.op
        if index in self.owned or index in region.owned or survey.phase[index] != region.phase:
            return False
        region.owned[index] = run
        region.bits |= survey.bit[index]
        return True

    def _maker(self, region: Region, part: Part, user: Run) -> tuple[Run, bool] | None:
        """Say how a region makes a part, and whether it owns that run. None if it is an input."""
        survey, value = self._survey, part.value
        index = self._graph.producer[value]
        if part.narrowed:
            return self._narrowed(part), False
        if part.factor is None:
            return None
        op = self._graph.ops[index] if index >= 0 else None
        uniform = survey.uniform[value] if survey.generated[value] else frozenset()
        sliced = op and survey.through(index, len(op.inputs) + op.outputs.index(value), part.factor)
        if op and sliced:
            run = self._run(index, sliced)
            if self._must_own(region, index):
                # Products of small tensors would bring whole layers, and their gradients' sums.
                if survey.touches_large[index] or not op.heavy:
                    return run, True
            elif op.kind != "view" and part.factor.axis in uniform:
                return Run(BROADCAST, (Part(value, None, uniform),), (part,)), False
            elif survey.large[value] and self._may_own(region, index):
                return run, True
            elif self._is_worth_copying(value, user) and self._may_copy(index):
                return run, False
        if axes := uniform - {part.factor.axis}:
            return Run(BROADCAST, (Part(value, part.factor, axes),), (part,)), False
        return Run(TAKE, (Part(value),), (part,)), False

    def _is_worth_copying(self, value: int, user: Run) -> bool:
        survey, together = self._survey, self._survey.goes_together
        is_tied = user.op >= 0 and together[user.op] and together[self._graph.producer[value]]
        return survey.large[value] or survey.generated[value] or is_tied

    def _narrowed(self, part: Part) -> Run:
        """Make a value with one element along some axes. An iota's slices come from that."""
        if part.factor:
            return Run(TAKE, (part._replace(factor=None),), (part,))
        index = self._graph.producer[part.value]
        op = self._graph.ops[index]
        assert op.axes is not None
        letters = {op.axes.outputs[0][axis] for axis in part.narrowed}
        inputs = (
            Part(value, None, frozenset(a for a, letter in enumerate(labels) if letter in letters))
            for value, labels in zip(op.inputs, op.axes.inputs, strict=True)
        )
        return Run(index, tuple(inputs), (part,))

    def _with_loops_before(self, upstream: int) -> int:
        """Extend a set of operations by all that the regions which own any of them follow."""
        known = 0
        while known != upstream:
            known = upstream
            for region in reversed(self.regions):
                if region.bits & upstream:
                    upstream |= region.upstream
        return upstream
