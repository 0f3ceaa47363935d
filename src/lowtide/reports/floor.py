"""Says why a budget cannot be met, and what would help."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lowtide.budget import format_bytes
from lowtide.errors import BudgetError
from lowtide.graph import Graph, Op
from lowtide.graph.costs import HOST_LINK
from lowtide.planning.ladder import SLOWEST, Plan
from lowtide.planning.planner import Planner
from lowtide.planning.schedule import runs

_NEAR_PEAK = 0.95
_WORTH_NAMING = 0.95  # a remedy must bring the floor down to this share
_SMALLER = "a smaller batch, input or model"


class Remedy(NamedTuple):
    text: str
    floor: int
    """The smallest budget with it, in bytes."""


class Refusal(BudgetError):
    """A BudgetError that names no remedy yet. Checking those takes a search for each.

    Most are caught, to try other means. One that reaches the user is first `advised`.
    """

    advised: Callable[[Iterable[Remedy]], BudgetError]
    """Returns the full error, given any remedies beyond the planner's own."""


def refusal(
    planner: Planner,
    budget: int,
    minimum: int,
    capacity: int | None,
    remedies: Callable[[], Iterable[Remedy]] = tuple,
) -> Refusal:
    error = Refusal(f"This step cannot run in {format_bytes(budget)}.", budget, minimum)
    error.advised = lambda more: budget_error(
        planner, budget, minimum, capacity=capacity, more=[*remedies(), *more]
    )
    return error


def budget_error(
    planner: Planner,
    budget: int,
    minimum: int,
    outside: int = 0,
    waiting: tuple[int, int] = (0, 0),
    capacity: int | None = None,
    more: Iterable[Remedy] = (),
) -> BudgetError:
    """Return the error that says what makes up `minimum`, and what would lower it.

    `outside` bytes of both figures are no part of the budget.
    `waiting` is the number of calls that await a backward pass, and the bytes that they hold.
    `capacity` is what a GPU's pool has room for.
    """
    graph, plan = planner.graph, planner.smallest()
    waiting_calls, waiting_bytes = waiting
    rounding = minimum - plan.simulation.peak - waiting_bytes
    budget, minimum, resident = budget - outside, minimum - outside, graph.resident - outside
    shift = waiting_bytes - outside  # from a plan's peak to the budget that it needs
    parts = [f"{format_bytes(resident)} of weights, optimizer state and inputs"] if resident else []
    parts += _parts_of_peak(planner, plan)
    if rounding > 0:
        parts.append(f"{format_bytes(rounding)} for the allocator's rounding")
    if graph.guesses:
        parts.append(f"all of that rests on {graph.guesses[0]}")
    remedies = [Remedy(text, peak + shift) for text, peak in _other_means(planner)]
    if waiting_calls:
        parts.append(
            f"{format_bytes(waiting_bytes)} of inputs and gradients for {waiting_calls} earlier "
            "calls that await their backward pass; each further call adds to that"
        )
        remedies.append(Remedy("fewer calls under one tape", minimum - waiting_bytes))
    useful = worth_naming([*remedies, *more], min(minimum, plan.peak + shift))
    return too_small("This step", budget, minimum, parts, useful, capacity)


def _parts_of_peak(planner: Planner, plan: Plan) -> list[str]:
    """Say what the smallest plan holds at its peak, beside the graph's inputs."""
    graph, simulation = planner.graph, plan.simulation
    if simulation.peak_step < 0:
        return []
    op = _bottleneck(graph, plan)
    needs = min(_needs(graph, op), simulation.peak - graph.resident)
    manner = f", in {op.loop.count} slices" if op.loop else ""
    parts = [f"{format_bytes(needs)} for the operation {op.name}{manner}"]
    if kept := simulation.peak - graph.resident - needs:
        if planner.recompute is not True:
            reason = f"is ruled out by recompute={planner.recompute!r}"
        elif simulation.cost > SLOWEST * graph.cost:
            reason = f"would make the step over {SLOWEST}x slower"
        else:
            reason = "would not help"
        parts.append(f"{format_bytes(kept)} of other tensors; recomputing more {reason}")
    return parts


def worth_naming(remedies: Iterable[Remedy], floor: int) -> list[Remedy]:
    """Return the remedies that bring `floor` down noticeably, the best first."""
    useful = [remedy for remedy in remedies if remedy.floor <= _WORTH_NAMING * floor]
    return sorted(useful, key=lambda remedy: remedy.floor)


def _other_means(planner: Planner) -> Iterator[Remedy]:
    """Seek the smallest plan with each means that `planner` may not use."""
    graph, recompute, link = planner.graph, planner.recompute, planner.link
    if recompute is not True:
        yield Remedy("recompute=True", Planner(graph, True, link).lowest_peak())
    if link is None:  # how low swapping goes does not depend on the link's speed
        lowest = Planner(graph, recompute, HOST_LINK).lowest_peak()
        yield Remedy('swap="disk", or "host" on a GPU', lowest)
    if graph.cuts:
        ops = tuple(replace(op, kind="copy") if op.kind == "cut" else op for op in graph.ops)
        lowest = planner.of(replace(graph, ops=ops)).lowest_peak()
        yield Remedy("fewer cut points, which are always kept", lowest)


def too_small(
    subject: str,
    budget: int,
    minimum: int,
    parts: list[str],
    remedies: list[Remedy],
    capacity: int | None = None,
) -> BudgetError:
    """Return the error that lists the `parts` of a floor, and the `remedies` for it."""
    outlook = f'"{_rounded_up(minimum)}" would do'
    if capacity is not None and minimum > capacity:
        outlook = f"{format_bytes(minimum)} is more than this GPU's pool has room for"
    advice = [f"{text} (down to {format_bytes(floor)})" for text, floor in remedies]
    message = (
        f"{subject} cannot run in {format_bytes(budget)}. The smallest budget that works is "
        f"{minimum} bytes; {outlook}. That floor is (estimated):\n"
        + "".join(f"  - {part}\n" for part in parts)
        + f"To lower it, try {'; or '.join([*advice, _SMALLER])}."
    )
    return BudgetError(message, budget, minimum)


def _bottleneck(graph: Graph, plan: Plan) -> Op:
    """Return the operation that sets the peak."""
    # A plan fills any room below its peak, so of the fullest moments the neediest is the cause.
    profile = plan.simulation.profile
    level = graph.resident + (max(profile) - graph.resident) * _NEAR_PEAK
    steps = zip(runs(plan.schedule), profile, strict=True)
    fullest = (graph.ops[index] for index, held in steps if held >= level)
    return max(fullest, key=lambda op: _needs(graph, op))


def _needs(graph: Graph, op: Op) -> int:
    """Return the bytes that `op` takes by itself, beside the graph's inputs."""
    roots = {graph.root[value] for value in (*op.inputs, *op.outputs)}
    return op.scratch + sum(graph.footprint[root] for root in roots if graph.producer[root] >= 0)


def _rounded_up(count: int) -> str:
    unit, size = ("MiB", 2**20) if count > 10 * 2**20 else ("KiB", 2**10)
    return f"{math.ceil(count / size)} {unit}"
