"""Describes a step's loops: those that follow a plan, and those that no plan reaches."""

from lowtide.budget import format_bytes
from lowtide.graph import Graph
from lowtide.planning.planner import Planner
from lowtide.reports.owners import Anatomy, owners_in
from lowtide.reports.parts import PlannedLoop

_WORTH_NAMING = 0.1  # of what the step's neediest operation takes


def planned_loops(graph: Graph, anatomy: Anatomy | None) -> tuple[PlannedLoop, ...]:
    """List the loops that follow a plan, in the order of the step."""
    found = []
    for op, owner in zip(graph.ops, owners_in(graph, anatomy), strict=True):
        if (trips := op.trips) and trips.repeated is not None and not trips.is_backward:
            found.append(PlannedLoop(owner.name, trips.length or 0, trips.repeated))
    return tuple(found)


def opaque_loops(planner: Planner) -> tuple[str, ...]:
    """Name each loop that takes much memory and has no plan, and say what to write instead."""
    graph, found = planner.graph, []
    least = _WORTH_NAMING * graph.neediest
    for op in graph.ops:
        size = op.scratch + graph.bytes_made(op.outputs)
        if op.trips is None or op.trips.repeated is not None or size < max(1, least):
            continue
        if any(graph.ops[maker].trips for maker in _tape_makers(graph, op.inputs)):
            continue  # it is the gradient of a loop that is named itself
        if op.trips.length is None:
            advice = (
                "its length is known only at run time; write it as a lowtide.scan over the most "
                "steps that it can take, and keep the carry unchanged once it is done"
            )
        elif planner.recompute is True:
            advice = "write it as a lowtide.scan"
        else:
            continue  # it may be a layer's, which recompute=True would plan
        found.append(f"{op.name} takes {format_bytes(size)} as one operation: {advice}")
    return tuple(found)


def _tape_makers(graph: Graph, values: tuple[int, ...]) -> set[int]:
    """Return the operations that made those of the values that are lists of tensors."""
    roots = (graph.root[value] for value in values if graph.values[graph.root[value]].pieces > 1)
    return {graph.producer[root] for root in roots} - {-1}
