"""Searches the sliced forms of a step, by the planner's estimates alone.

A form has a *level*, which says how many sizes of tensors are sliced, and a *room*, which is the
most that a loop holds for its slices. A smaller room leaves more for the tensors that a plan keeps,
and makes the slices thinner.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, tee
from typing import Generic, NamedTuple, Protocol, TypeVar

from lowtide.graph import Graph
from lowtide.graph.passes.slicing import SMALLEST_BYTES, ever_more_sliced, with_less_scratch
from lowtide.graph.passes.slicing.masks import BITS, masks_in
from lowtide.planning.ladder import Plan
from lowtide.planning.planner import Planner, uncollected
from lowtide.planning.precedents import Findings
from lowtide.planning.slicing.pricing import Pricer, Sliceable

CLEARLY_LESS = 0.95
"""Slicing more has to bring an estimated time or peak down to this share."""

_WORTH_TRYING = 1.15  # slicing repeats work too, so it cannot beat a plan that is quicker than this
# Shares of what a budget leaves beside the step's inputs. Each takes a search.
_SMALLER_ROOMS = (1 / 4, 1 / 8, 1 / 16, 1 / 32)
_LARGER_ROOMS = (1 / 2, 3 / 4)
_MASKS_SHARE = 1 / 4
_TIE = 1.01
_NOT_WORTH_BYTES = 32  # a loop need not hold less than this fraction of the step's inputs


class HasGraph(Protocol):
    @property
    def graph(self) -> Graph: ...


T = TypeVar("T", bound=HasGraph)


@dataclass(frozen=True)
class Form(Generic[T]):
    level: Graph
    """With its loops not yet priced."""
    room: int
    trace: T
    planner: Planner


@dataclass(frozen=True)
class _Found(Generic[T]):
    form: Form[T]
    plan: Plan


class _Outcome(NamedTuple):
    """The end of a search, in terms that carry over to inputs of other sizes."""

    rival: float
    """The time that a form had to beat, as a multiple of the plain step's."""
    level: tuple[bool, int] | None
    """Whether the best form draws its masks again, and the number of its level."""
    room: float
    """As a share of what the budget leaves beside the step's inputs."""


class SliceSearch(Generic[T]):
    """Finds forms of `step`. `build` makes a trace from a sliced graph.

    `planner` is that of the step as it was traced, and lends its means. `measure` has a compiler
    correct a trace's graph, where there is one that can be asked about single operations.
    """

    def __init__(
        self,
        step: Sliceable,
        build: Callable[[Graph], T],
        planner: Planner,
        measure: Callable[[T], object] = lambda trace: None,
    ) -> None:
        self._step, self._build, self._planner, self._measure = step, build, planner, measure
        self._levels = {redraw: self._all_levels(redraw) for redraw in (True, False)}
        self._places: dict[int, tuple[bool, int]] = {}
        self._pricer = Pricer(step)

    def within(self, limit: int, rival: Plan | None = None) -> Iterator[Form[T]]:
        """Yield the forms that may fit, the quickest first.

        They have to be clearly quicker than a `rival`. Without one, the last is the smallest form.
        """
        if best := self._quickest_measured(limit, rival):
            yield best
        if rival:
            return
        if best:  # its compiler has found that it takes more than was estimated
            yield self._form(self._pricer, best.level, best.room // 2)
        if self.smallest:
            yield self.smallest

    def _quickest_measured(self, limit: int, rival: Plan | None) -> Form[T] | None:
        """Return the quickest form that fits, if that is clearly quicker than `rival`."""
        pricer, cost = self._pricer, rival.simulation.cost if rival else math.inf
        best = self._quickest(pricer, limit, cost)
        if best and self._is_misjudged(pricer, best):
            return self._quickest(pricer, limit, cost)
        return best

    def better(self, limit: int | None) -> Form[T] | None:
        """Return the form to take in place of the whole step, if there is one.

        That is a clearly quicker one within `limit`. If none fits, or without a limit, it is a
        clearly smaller one.
        """
        whole = self._planner
        if limit is not None:
            rival = whole.within(limit)
            for form in self.within(limit, rival):
                self._measure(form.trace)
                is_same = form.trace.graph is form.planner.graph
                if (form.planner if is_same else whole.of(form.trace.graph)).within(limit):
                    return form
            if rival:
                return None
        smallest, resident = self.smallest, whole.graph.resident
        if smallest is None:
            return None
        added = smallest.planner.lowest_peak() - resident
        return smallest if added <= CLEARLY_LESS * (whole.lowest_peak() - resident) else None

    @cached_property
    @uncollected()
    def smallest(self) -> Form[T] | None:
        """The form with the lowest peak. None if nothing can be sliced."""
        # Its prices are its own, so that the minimum does not depend on what was tried before.
        pricer, best, lowest = Pricer(self._step), None, math.inf
        for graph in self._each_level(redraw=True):
            room = max(graph.neediest // 2, graph.resident // _NOT_WORTH_BYTES)
            # If one loop cannot get down to that, thin slices in the others would gain nothing.
            room = max(room, *(op.scratch // 2 for op in pricer.within(graph, room).ops if op.loop))
            form = self._form(pricer, graph, room)
            added = form.planner.lowest_peak() - graph.resident
            if added > CLEARLY_LESS * lowest:
                break
            best, lowest = form, added
        if best and self._is_misjudged(pricer, best):
            return self._form(pricer, best.level, best.room)
        return best

    def _is_misjudged(self, pricer: Pricer, form: Form[T]) -> bool:
        self._measure(form.trace)
        return pricer.learn(form.planner.graph, form.trace.graph)

    @uncollected()
    def _quickest(self, pricer: Pricer, limit: int, cost: float) -> Form[T] | None:
        """Return the quickest form that fits, if it takes clearly less time than `cost`.

        What was found for inputs of other sizes is tried first.
        """
        plain, spare = self._planner.graph.plain.cost, limit - self._step.graph.resident
        for outcome, _ in self._outcomes.for_other_sizes():
            if outcome.level is None and cost <= outcome.rival * plain < math.inf:
                return None
            if found := self._repeated(outcome, pricer, limit, CLEARLY_LESS * cost):
                return found
        best = self._searched(pricer, limit, cost)
        level = self._places[id(best.level)] if best else None
        share = best.room / max(1, spare) if best else 0
        self._outcomes.add(_Outcome(cost / plain if plain else math.inf, level, share))
        return best

    def _repeated(
        self, outcome: _Outcome, pricer: Pricer, limit: int, cost: float
    ) -> Form[T] | None:
        """Return the form that was best for other sizes, if it fits and takes less than `cost`."""
        if outcome.level is None:
            return None
        redraw, number = outcome.level
        if (level := next(islice(self._each_level(redraw), number, None), None)) is None:
            return None
        form = self._form(pricer, level, int(outcome.room * (limit - level.resident)))
        plan = form.planner.within(limit)
        return form if plan and plan.simulation.cost <= cost else None

    @cached_property
    def _outcomes(self) -> Findings[_Outcome]:
        return self._planner.precedents.about(self._step.graph, "slices")

    def _searched(self, pricer: Pricer, limit: int, cost: float) -> Form[T] | None:
        """Search the levels.

        To keep random masks in bits is quicker than to draw them again, if there is room for them.
        """
        graph = self._step.graph
        masks = [each.value for each in masks_in(graph, SMALLEST_BYTES // 4) if each.is_keyed]
        bits = sum(graph.values[value].size for value in masks) // BITS
        if 0 < bits <= _MASKS_SHARE * (limit - graph.resident):
            best = self._among(self._each_level(redraw=False), pricer, limit, cost)
            if best or cost < math.inf:
                return best
        return self._among(self._each_level(redraw=True), pricer, limit, cost)

    def _among(
        self, levels: Iterator[Graph], pricer: Pricer, limit: int, cost: float
    ) -> Form[T] | None:
        best, plain = None, self._planner.graph.plain.cost
        while cost > _WORTH_TRYING * plain and (level := next(levels, None)):
            most = best.room if best else limit
            if found := self._at_level(pricer, level, limit, CLEARLY_LESS * cost, most):
                best, cost = found.form, found.plan.simulation.cost
                if found.plan.graph.cost > CLEARLY_LESS * cost:
                    break  # more loops could save only its repeats, which are too few
            elif best:
                break
        return best

    def _at_level(
        self, pricer: Pricer, level: Graph, limit: int, cost: float, most_room: int
    ) -> _Found[T] | None:
        """Return the quickest form that takes less than `cost`, with the fewest slices on a tie.

        From a middling room, it goes down while that fits or helps, and otherwise up. A room that
        was too large for the level before is left out, since each takes a search.
        """
        spare, best, tried = limit - level.resident, None, set()
        for shares in _SMALLER_ROOMS, _LARGER_ROOMS:
            for room in (room for share in shares if (room := int(spare * share)) <= most_room):
                form = self._form(pricer, level, room)
                planner = form.planner
                counts = tuple(op.loop.count for op in planner.graph.ops if op.loop)
                if counts in tried:
                    continue
                tried.add(counts)
                if planner.graph.neediest > spare or planner.graph.cost > cost:
                    break
                if (plan := planner.within(limit)) is None:
                    if best or planner.lowest_peak() - limit >= form.room:
                        break  # even loops that held nothing would not fit
                elif plan.simulation.cost <= cost * (
                    _TIE if best and form.room > best.form.room else 1
                ):
                    best, cost = _Found(form, plan), plan.simulation.cost
                elif best:
                    break
            if best is None or best.form.room < int(spare * _SMALLER_ROOMS[0]):
                break
        return best

    def _form(self, pricer: Pricer, level: Graph, room: int) -> Form[T]:
        trace = self._build(pricer.within(level, room))
        return Form(level, room, trace, self._planner.of(trace.graph))

    def _all_levels(self, redraw: bool) -> Iterator[Graph]:
        step, level = self._step, self._step.graph
        for level in ever_more_sliced(step.graph, self._planner.recompute, step.cotangents, redraw):
            yield level
        if step.has_free_loops and (last := with_less_scratch(level)):
            yield last

    def _each_level(self, redraw: bool) -> Iterator[Graph]:
        """Yield the levels. Each is worked out once, and only if it is asked for."""
        self._levels[redraw], levels = tee(self._levels[redraw])
        for number, level in enumerate(levels):
            self._places[id(level)] = redraw, number
            yield level
