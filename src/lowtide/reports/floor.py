"""Says why a budget cannot be met, and what would help."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lowtide.budget import format_bytes
from lowtide.errors import BudgetError
from lowtide.graph import Graph, Op
from lowtide.graph.costs import HOST_LINK
from lowtide.graph.passes.slicing import SMALLEST_BYTES
from lowtide.planning.ladder import SLOWEST, Plan
from lowtide.planning.planner import Planner
from lowtide.planning.schedule import runs
from lowtide.planning.search.stages import Recompute
from lowtide.reports.loops import opaque_loops

_NEAR_PEAK = 0.95
_WORTH_NAMING = 0.95  # a remedy must bring the floor down to this share
_GOOD_PART = 1 / 4
_SMALLER = "a smaller batch, input or model"


class Remedy(NamedTuple):
    text: str
    floor: int
    """The smallest budget with it, in bytes."""


class Slicing(NamedTuple):
    """What the error has to know about a step's slices."""

    is_on: bool
    graph: Graph
    """The step as it was traced, before fusion."""
    lowest_peak: Callable[[Recompute], int]
    """Finds the smallest plan with slices, given what may be recomputed."""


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
    slicing: Callable[[], Slicing | None],
) -> Refusal:
    error = Refusal(f"This step cannot run in {format_bytes(budget)}.", budget, minimum)
    error.advised = lambda more: budget_error(
        planner, budget, minimum, capacity=capacity, more=more, slicing=slicing()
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
    slicing: Slicing | None = None,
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
    parts += _parts_of_peak(planner, plan, plan.simulation.peak + min(rounding, 0), slicing)
    if rounding > 0:
        parts.append(f"{format_bytes(rounding)} for the allocator's rounding")
    parts += [f"the loop {text}" for text in opaque_loops(planner)]
    if graph.guesses:
        parts.append(f"all of that rests on {graph.guesses[0]}")
    remedies = [Remedy(text, peak + shift) for text, peak in _other_means(planner, slicing)]
    if waiting_calls:
        parts.append(
            f"{format_bytes(waiting_bytes)} of inputs and gradients for {waiting_calls} earlier "
            "calls that await their backward pass; each further call adds to that"
        )
        remedies.append(Remedy("fewer calls under one tape", minimum - waiting_bytes))
    useful = worth_naming([*remedies, *more], min(minimum, plan.peak + shift))
    return too_small("This step", budget, minimum, parts, useful, capacity)


def _parts_of_peak(planner: Planner, plan: Plan, peak: int, slicing: Slicing | None) -> list[str]:
    """Say what the smallest plan holds at its peak, beside the graph's inputs.

    `peak` is below the simulated one if a compiler has found that it needs less.
    """
    graph, simulation = planner.graph, plan.simulation
    if simulation.peak_step < 0:
        return []
    op = _bottleneck(graph, plan)
    needs = min(_needs(graph, op), peak - graph.resident)
    name = op.name if op.kind == "barrier" else f"the operation {op.name}"
    if op.trips and op.trips.repeated is not None:
        which = "the gradient of the loop" if op.trips.is_backward else "the loop"
        name = f"{which} {op.name} of {op.trips.length:,} steps, with its inputs and results"
    parts = [f"{format_bytes(needs)} for {name}"]
    if op.loop:
        parts[0] += f", in {op.loop.count} slices"
    elif slicing and slicing.is_on and (cause := _kept_whole_by(slicing.graph, needs)):
        parts[0] += f"; slices cannot help, since {cause}"
    if kept := peak - graph.resident - needs:
        if planner.recompute is not True:
            reason = f"is ruled out by recompute={planner.recompute!r}"
        elif simulation.cost > SLOWEST * graph.cost:
            reason = f"would make the step over {SLOWEST}x slower"
        else:
            reason = "would not help"
        parts.append(f"{format_bytes(kept)} of other tensors; recomputing more {reason}")
    return parts


def _kept_whole_by(graph: Graph, needs: int) -> str | None:
    """Name what needs a tensor in one piece that is a good part of `needs`, if anything does."""
    causes = [(graph.bytes_made([value]), "is returned") for value in graph.outputs]
    causes += [
        (graph.bytes_made([value]), f"is needed whole by {op.name}")
        for op in graph.ops
        if op.axes is None or op.effect
        for value in (*op.inputs, *op.outputs)
    ]
    largest, text = max(causes, key=lambda cause: cause[0], default=(0, ""))
    is_cause = largest >= max(SMALLEST_BYTES, needs * _GOOD_PART)
    return f"a tensor of {format_bytes(largest)} {text}" if is_cause else None


def worth_naming(remedies: Iterable[Remedy], floor: int) -> list[Remedy]:
    """Return the remedies that bring `floor` down noticeably, the best first."""
    useful = [remedy for remedy in remedies if remedy.floor <= _WORTH_NAMING * floor]
    return sorted(useful, key=lambda remedy: remedy.floor)


def _other_means(planner: Planner, slicing: Slicing | None) -> Iterator[Remedy]:
    """Seek the smallest plan with each means that `planner` may not use."""
    graph, recompute, link = planner.graph, planner.recompute, planner.link
    if slicing and not slicing.is_on:
        yield Remedy("split=True", slicing.lowest_peak(recompute))
    if recompute is not True and slicing and slicing.is_on:
        yield Remedy("recompute=True", slicing.lowest_peak(True))
    elif recompute is not True:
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
    return op.scratch + graph.bytes_made((*op.inputs, *op.outputs))


def _rounded_up(count: int) -> str:
    unit, size = ("MiB", 2**20) if count > 10 * 2**20 else ("KiB", 2**10)
    return f"{math.ceil(count / size)} {unit}"
