"""Finds how a step's loops are to be traced for a budget.

A draft, in which each loop holds the least that one repeat allows, shows what the loops offer. The
planner picks their options on the draft's graph, and the step is traced with those.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from lowtide.planning.loop_options import Offer, pick_within
from lowtide.planning.loops import MOST_REPEATS
from lowtide.planning.planner import Planner
from lowtide.runtime.loops.choices import Choice, Loops
from lowtide.transforms.fitting import plan_within

Form = TypeVar("Form")

_WORTH_A_TRACE = 0.03  # of the step's time
_MARGINS = 0.02, 0.1, 0.25  # by how much of the step's memory each further pick aims short
_BLIND_REPEATS = 2, 3, 5


class Attempt(NamedTuple, Generic[Form]):
    """The step as it was traced with one choice."""

    form: Form
    loops: Loops
    planner: Planner
    """For the graph that fits, or else for the one that needs least."""
    cost: float | None
    """Its estimated seconds, or None if it does not fit."""
    limit: int | None
    """None if the smallest form is sought."""


Attempting = Callable[[Choice], Attempt[Form]]


def attempted(form: Form, loops: Loops, planner: Planner, limit: int | None) -> Attempt[Form]:
    """Return an attempt that its planner alone decides on. One without loops has no rival."""
    plan = plan_within(planner, limit) if limit and loops.exist else None
    return Attempt(form, loops, planner, plan.simulation.cost if plan else None, limit)


def from_the_start(attempt: Attempting[Form]) -> Form:
    """Return the step with its loops as they are if that fits, and otherwise its best form."""
    first = attempt(Choice())
    if not first.loops.exist or first.cost is not None:
        return first.form
    other = quickest(attempt) if first.limit else lowest(attempt)
    return other.form if other.cost is not None else _smaller(first, other).form


def quickest(attempt: Attempting[Form]) -> Attempt[Form]:
    """Return the quickest attempt that fits, or else the one that needs least."""
    draft = attempt(Choice(repeats=1, keeps_kernels=True))
    best = _improved(attempt, draft)
    if best is None and draft.loops.has_kernels:
        draft = attempt(Choice(repeats=1))
        best = _improved(attempt, draft)
    if draft.cost is None and (large := _with_large_steps(draft.loops)):
        unrolled = attempt(replace(draft.loops.choice, unrolled=large))
        best = _quicker(best, _improved(attempt, unrolled))
    if best is None and _has_hidden_loops(draft):
        attempts = (attempt(Choice(repeats)) for repeats in _BLIND_REPEATS)
        best = next((each for each in attempts if each.cost is not None), None)
    return best or lowest(attempt)


def lowest(attempt: Attempting[Form]) -> Attempt[Form]:
    """Return the attempt that needs least, or one on the way there that fits."""
    rolled = attempt(Choice(MOST_REPEATS))
    if rolled.cost is not None or not (large := _with_large_steps(rolled.loops)):
        return rolled
    unrolled = attempt(replace(rolled.loops.choice, unrolled=large))
    return _quicker(unrolled) or _smaller(rolled, unrolled)


def _improved(attempt: Attempting[Form], draft: Attempt[Form]) -> Attempt[Form] | None:
    """Return the draft or an attempt with the planner's pick, whichever fits and is quicker."""
    best, latest, limit = _quicker(draft), draft, draft.limit or sys.maxsize
    for margin in _MARGINS:
        offers, planner = _in_graph(latest), latest.planner
        if not offers or (best and not _repeats_matter(best)):
            break
        # A compiler may have refused what the planner takes to fit.
        most = limit if latest.cost is not None else min(limit, planner.lowest_peak())
        resident = planner.graph.resident
        pick = pick_within(planner, offers, resident + int((most - resident) * (1 - margin)))
        if pick is None or (best and pick.cost > (1 - _WORTH_A_TRACE) * (best.cost or 0)):
            break
        latest = attempt(replace(draft.loops.choice, rooms=pick.rooms))
        best = _quicker(best, latest)
        if latest.cost is not None:
            break
    return best


def _quicker(*attempts: Attempt[Form] | None) -> Attempt[Form] | None:
    fitting = [(each.cost, each) for each in attempts if each and each.cost is not None]
    return min(fitting, key=lambda pair: pair[0], default=(0, None))[1]


def _smaller(*attempts: Attempt[Form]) -> Attempt[Form]:
    return min(attempts, key=lambda each: each.planner.lowest_peak())


def _repeats_matter(fitting: Attempt[Form]) -> bool:
    """Whether other options could save enough time to be worth another trace."""
    graph = fitting.planner.graph
    passes = [(op.cost, op.trips) for op in graph.ops if op.trips and op.trips.number]
    forward = [(cost, trips) for cost, trips in passes if not trips.is_backward]
    repeated = sum(cost * (trips.repeated or 0) / (trips.length or 1) for cost, trips in forward)
    return repeated > _WORTH_A_TRACE * graph.cost


def _in_graph(attempt: Attempt[Form]) -> dict[int, Offer]:
    """Return the offers of the loops whose passes are operations of the step's graph."""
    graph = attempt.planner.graph
    numbers = set() if graph.peers else {op.trips.number for op in graph.ops if op.trips}
    return {number: offer for number, offer in attempt.loops.offers.items() if number in numbers}


def _has_hidden_loops(attempt: Attempt[Form]) -> bool:
    """Whether some loops have no options, as those inside another loop or a branch."""
    return attempt.loops.has_nested or len(_in_graph(attempt)) < attempt.loops.count


def _with_large_steps(loops: Loops) -> frozenset[int]:
    return frozenset(number for number, offer in loops.offers.items() if offer.has_large_steps)
