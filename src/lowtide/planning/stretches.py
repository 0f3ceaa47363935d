"""Finds the stretches of a schedule that a compiler may fuse, for an emitter of single kernels.

A compiled stretch holds all its inputs until it ends and overwrites none of them. So it grows only
while what it allocates fits beside what is held at its start, and the plan's peak stays as it is.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from lowtide.graph import MADE, Graph, Op
from lowtide.graph.costs import Link
from lowtide.graph.dependencies import depth_first
from lowtide.graph.passes.fusion import inputs_of
from lowtide.planning.schedule import Schedule, runs
from lowtide.planning.simulator import simulate

_LONGEST = 64  # operations, which bounds the search and the time that one compilation takes
_LEAST_GAIN = 256 * 1024  # bytes of traffic; less does not pay for calling a compiled function
_FREE_LINK = Link(math.inf, math.inf, math.inf, 0)


@dataclass(frozen=True)
class Stretch:
    """Steps of a schedule that run as three groups of operations, of which one is compiled."""

    start: int
    stop: int
    """Positions in the schedule."""
    ahead: tuple[int, ...]
    """Operations that need nothing from the members, such as a draw. They run first."""
    members: tuple[int, ...]
    behind: tuple[int, ...]
    """Views that outlive the stretch. They are made last, so that no two outputs share memory."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """Of the members."""
    results: tuple[int, ...]
    """All that is made and still held at the end."""
    freed: tuple[int, ...]
    room: int
    """The bytes that the members may allocate, their outputs included."""


def stretches(
    graph: Graph,
    schedule: Schedule,
    can_fuse: Callable[[Op], bool],
    spare: int = 0,
    kept: Collection[int] = (),
) -> Iterator[Stretch]:
    """Yield the stretches that are worth compiling, each as long as it can be.

    They may take `spare` bytes more than the schedule's peak. Values in `kept` count as results.
    """
    simulation, position = simulate(graph, schedule, _FREE_LINK), 0
    rooms = _below(simulation.peak, simulation.held, schedule)
    while position < len(schedule):
        action, target = schedule[position]
        found = None
        if action == "run" and not graph.views[target] and _is_member(graph.ops[target], can_fuse):
            grown = _grown(graph, schedule, position, can_fuse)
            room = rooms[position] + spare
            tried = (_stretch(graph, schedule, position, *each, room, kept) for each in grown[::-1])
            found = next(filter(None, tried), None)
        if found:
            yield found
        position = found.stop if found else position + 1


def spare_bytes(graph: Graph, schedule: Schedule) -> dict[int, int]:
    """Return, by the position of each run step, how far it stays below the schedule's peak."""
    simulation = simulate(graph, schedule, _FREE_LINK)
    return _below(simulation.peak, simulation.profile, schedule)


def tied_sources(graph: Graph, schedule: Schedule, selects: Callable[[Op], bool]) -> set[int]:
    """Return the sources of the operations that have to round the same way each time they run.

    The gradient of a maximum looks for the element that equals it. A repeat that is fused with
    other neighbours than the first run may differ in the last bit, and then no element does.
    """
    plain = graph.plain

    def makers(index: int) -> list[int]:
        return [maker for v in plain.ops[index].inputs if (maker := plain.producer[v]) >= 0]

    selections = (index for index, op in enumerate(plain.ops) if selects(op))
    before = {plain.ops[index].source for index in depth_first(selections, makers, set())}
    ran = (graph.ops[index] for index in runs(schedule))
    counts = Counter(each.source for op in ran for each in (op.loop.ops if op.loop else [op]))
    return {source for source in before - {MADE} if counts[source] > 1}


def _below(peak: int, levels: list[int], schedule: Schedule) -> dict[int, int]:
    positions = (at for at, step in enumerate(schedule) if step.action == "run")
    return {at: peak - level for at, level in zip(positions, levels, strict=True)}


def _is_member(op: Op, can_fuse: Callable[[Op], bool]) -> bool:
    return not (op.effect or op.loop or op.kind == "barrier") and can_fuse(op)


def _grown(
    graph: Graph, schedule: Schedule, start: int, can_fuse: Callable[[Op], bool]
) -> list[tuple[int, list[int], list[int]]]:
    """List each place where a stretch could stop, with the operations ahead and the members."""
    ahead, members, stops = list[int](), list[int](), []
    made, seen = set[int](), set[int]()
    for position in range(start, len(schedule)):
        action, target = schedule[position]
        if action == "free":
            seen.add(target)
            continue
        if action != "run" or len(members) + len(ahead) == _LONGEST:
            break
        op = graph.ops[target]
        if seen.intersection(op.outputs):  # a repeat, which would take the place of its original
            break
        seen.update(op.inputs, op.outputs)
        is_independent = made.isdisjoint(op.inputs)
        if _is_member(op, can_fuse) and not (is_independent and graph.views[target]):
            members.append(target)
            made.update(op.outputs)
            if not graph.views[target]:
                stops.append((_after_frees(schedule, position), list(ahead), list(members)))
        elif is_independent and not (op.effect or op.heavy or op.kind == "barrier"):
            ahead.append(target)
        else:
            break
    return stops


def _after_frees(schedule: Schedule, position: int) -> int:
    later = range(position + 1, len(schedule))
    return next((at for at in later if schedule[at].action != "free"), len(schedule))


def _stretch(
    graph: Graph,
    schedule: Schedule,
    start: int,
    stop: int,
    ahead: list[int],
    members: list[int],
    room: int,
    kept: Collection[int],
) -> Stretch | None:
    """Return the stretch of these operations, unless it gains too little or is too large."""
    first, ops = ([graph.ops[index] for index in each] for each in (ahead, members))
    freed = {target for action, target in schedule[start:stop] if action == "free"} - set(kept)
    results = [value for op in (*first, *ops) for value in op.outputs if value not in freed]
    made = [value for op in ops for value in op.outputs]
    needed, behind = set(results), list[int]()
    for index, op in zip(members[::-1], ops[::-1], strict=True):
        if graph.views[index] and needed.intersection(op.outputs):
            behind.insert(0, index)
            needed.update(op.inputs)
    outputs = [value for value in made if value in needed and graph.root[value] == value]
    room -= sum(graph.footprint[value] for op in first for value in op.outputs)
    allocated = sum(graph.footprint[value] for value in {*outputs, *_stored(graph, ops)})
    if max([allocated, *(op.scratch for op in first)]) > room or _gain(graph, ops) < _LEAST_GAIN:
        return None
    groups = tuple(ahead), tuple(members), tuple(behind)
    values = inputs_of(ops), tuple(outputs), tuple(results), tuple(freed)
    return Stretch(start, stop, *groups, *values, room)


def _stored(graph: Graph, ops: Sequence[Op]) -> set[int]:
    """Estimate which values a compiler keeps in memory: those that cross from loop to loop."""
    stored, last_end = set[int](), -1
    places: dict[int, int] = {}
    for place, op in enumerate(ops):
        if graph.is_view(op):
            continue
        roots = places.keys() & {graph.root[value] for value in op.inputs}
        stored.update(root for root in roots if places[root] < last_end)
        places.update(dict.fromkeys(op.outputs, place))
        if op.fusion not in ("view", "cheap", "expensive"):
            stored.update(op.outputs)
            last_end = place
    return stored


def _gain(graph: Graph, ops: Sequence[Op]) -> int:
    """Return the bytes that kernels of their own would read after another one had touched them."""
    touched, gain = set[int](), 0
    for op in ops:
        if not graph.is_view(op):
            roots = {graph.root[value] for value in op.inputs}
            gain += sum(graph.values[root].size for root in roots & touched)
            touched.update(roots, op.outputs)
    return gain
