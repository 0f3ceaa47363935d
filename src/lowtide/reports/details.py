"""Fills in where a step's memory goes, and what other budgets would cost."""

from collections import Counter
from dataclasses import replace

from lowtide.graph import Graph
from lowtide.planning.allocator import likely_peak
from lowtide.planning.ladder import Plan, extra_time
from lowtide.planning.ordering import dataflow_order
from lowtide.planning.planner import Planner
from lowtide.planning.schedule import with_frees
from lowtide.planning.simulator import simulate
from lowtide.reports.attribution import Attribution
from lowtide.reports.loops import planned_loops
from lowtide.reports.owners import Anatomy, Layer, owners_in
from lowtide.reports.parts import Breakdown, LayerMemory, Point, SlicedTensor, Timeline
from lowtide.reports.report import Report

_SHARES = (0.6, 0.3, 0.1)  # of the way from the smallest plan's peak to the plain step's


def with_usage(
    report: Report,
    whole: Graph,
    part: Graph,
    plan: Plan | None,
    arguments: int,
    anatomy: Anatomy | None,
) -> Report:
    """Return `report` with its breakdowns, its layers and its timelines.

    The `whole` step's first `arguments` inputs are the batch. `part` is what was planned.
    """
    batch = sum(whole.footprint[value] for value in whole.inputs[:arguments])
    plain = chosen = _unplanned(whole, anatomy)
    likely = report.peak
    if plan:
        chosen = Attribution(plan.graph, plan.schedule, plan.simulation, anatomy)
        if part.allocator.is_pool and report.peak == plan.peak and not plan.peers:
            likely = min(likely, likely_peak(part, plan.simulation))
    elif report.planned:
        chosen = _unplanned(part, anatomy)
    duration = 1 + report.extra_time
    return replace(
        report,
        likely_peak=likely,
        plain_breakdown=_breakdown(plain, report.plain_peak, batch),
        breakdown=_breakdown(chosen, likely, batch),
        layers=_layers(plain, chosen),
        sliced=_sliced(plan.graph, anatomy) if plan else (),
        loops=planned_loops(part, anatomy),
        plain_timeline=Timeline(1.0, plain.over_time(report.plain_peak)),
        timeline=Timeline(duration, chosen.over_time(likely)),
    )


def with_curve(report: Report, planners: list[Planner], plain_cost: float) -> Report:
    """Return `report` with a few plans between the plain step and the smallest one.

    The first planner is for the step as it was traced, and the last goes lowest.
    """

    def quickest(budget: int) -> Plan | None:
        plans = filter(None, (planner.within(budget) for planner in dict.fromkeys(planners)))
        return min(plans, key=lambda plan: plan.simulation.cost, default=None)

    # The planners have already searched all the way down, so these plans only need finishing.
    points = [Point(report.plain_peak, 0.0), Point(report.peak, report.extra_time)]
    if not report.microbatch:
        least = planners[-1].smallest()
        top = planners[0].first_peak() if report.compiled else report.plain_peak
        span = max(0, top - least.peak)
        plans = [least, *(quickest(least.peak + int(span * share)) for share in _SHARES)]
        others = [Point(p.peak, extra_time(p.seconds, plain_cost)) for p in plans if p]
        if report.compiled:
            others = _between_compiled_peaks(others, least.peak, top, report)
        points += [point for point in others if point.peak < report.plain_peak]
    by_peak = {point.peak: point for point in reversed(points)}
    return replace(report, curve=tuple(by_peak[peak] for peak in sorted(by_peak, reverse=True)))


def _between_compiled_peaks(
    points: list[Point], low: int, high: int, report: Report
) -> list[Point]:
    """Stretch estimates from `low` to `high` over what the compiler said of those two ends.

    One that then contradicts the chosen plan, which was compiled too, is left out.
    """
    scale = (report.plain_peak - report.minimum) / max(1, high - low)
    smallest, *others = (
        replace(point, peak=report.minimum + int(scale * (point.peak - low))) for point in points
    )
    agreeing = (
        p for p in others if (p.peak - report.peak) * (p.extra_time - report.extra_time) < 0
    )
    return [smallest, *agreeing]


def _sliced(graph: Graph, anatomy: Anatomy | None) -> tuple[SlicedTensor, ...]:
    """Describe each loop by its largest tensor. One entry stands for those that read the same."""
    found = []
    for op, owner in zip(graph.ops, owners_in(graph, anatomy), strict=True):
        if op.loop and not any(each.kind == "pack" for each in op.loop.ops):
            whole, factor = op.loop.largest
            assert factor is not None
            shape, axis = factor.apart(whole.shape, op.loop.length)
            found.append(
                SlicedTensor(owner.name, shape, whole.size, axis, op.loop.count, op.backward)
            )
    return tuple(dict.fromkeys(found))


def _unplanned(graph: Graph, anatomy: Anatomy | None) -> Attribution:
    schedule = with_frees(graph.plain, dataflow_order(graph.plain))
    return Attribution(graph.plain, schedule, simulate(graph.plain, schedule), anatomy)


def _breakdown(step: Attribution, peak: int, batch: int) -> Breakdown:
    anatomy, resident = step.anatomy, step.graph.resident
    variables = max(0, resident - batch)
    weights = min(variables, anatomy.weights) if anatomy else variables
    state = min(variables - weights, anatomy.optimizer_state) if anatomy else 0
    activations = sum(tensor.size for tensor in step.at_peak if tensor.is_activation)
    gradients = sum(tensor.size for tensor in step.at_peak) - activations
    scratch = step.scratch_at_peak()
    # A compiler that fuses operations needs less than their sum.
    scale = min(1.0, max(0, peak - resident) / max(1, activations + gradients + scratch))
    activations, gradients, scratch = (int(n * scale) for n in (activations, gradients, scratch))
    return Breakdown(
        weights=weights,
        optimizer_state=state,
        batch=batch,
        activations=activations,
        gradients=gradients,
        scratch=scratch,
        other=peak - (weights + state + batch + activations + gradients + scratch),
    )


def _layers(plain: Attribution, chosen: Attribution) -> tuple[LayerMemory, ...]:
    known = plain.anatomy.layers() if plain.anatomy else {}
    held: Counter[str] = Counter()
    for tensor in plain.at_peak:
        held[tensor.owner] += tensor.size
    kept, recomputed, swapped = chosen.kept(), chosen.recomputed(), chosen.swapped()
    owners = [name for sizes in (held, kept, recomputed, swapped) for name in sorted(sizes)]
    rows = []
    for name in dict.fromkeys([*known, *owners]):
        layer = known.get(name, Layer("", 0))
        row = LayerMemory(
            name=name,
            kind=layer.kind,
            weights=layer.weights,
            plain=held[name],
            kept=kept[name],
            recomputed=recomputed[name],
            swapped=swapped[name],
        )
        if row.weights or row.plain or row.kept or row.recomputed or row.swapped:
            rows.append(row)
    return tuple(sorted(rows, key=lambda row: -row.plain - row.weights))
