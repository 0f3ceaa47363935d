"""Turns regions into loops, and puts those in the place of the operations that they own."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from lowtide.graph.dependencies import predecessors, successors
from lowtide.graph.ir import MADE, Graph, Op, Piece, SliceLoop
from lowtide.graph.kinds import Kind
from lowtide.graph.passes.editing import renumbered
from lowtide.graph.passes.slicing.regions import BROADCAST, TAKE, Part, Region, Run
from lowtide.graph.passes.slicing.survey import Survey

_MADE_KINDS: dict[int, Kind] = {TAKE: "slice", BROADCAST: "view"}
_PAYS = 0.75  # of what its neediest operation takes whole, a loop's inputs and results stay under


class _Body(NamedTuple):
    """What is left of a region without the runs whose results nothing needs."""

    region: Region
    runs: list[Run]
    inputs: list[int]
    results: list[Part]


def with_loops(
    survey: Survey, regions: list[Region], recompute: bool | Literal["cheap"]
) -> Graph | None:
    """Return the graph with a loop for each region that pays. None if there is no such region."""
    bodies = [item for item in _needed(survey, regions) if isinstance(item, _Body)]
    kept = [
        body.region
        for family in _families(survey, bodies)
        if _is_worthwhile(survey, family)
        and all(_may_repeat(survey, body, recompute) for body in family)
        for body in family
    ]
    return in_loops(survey, kept) if kept else None


def in_loops(survey: Survey, kept: list[Region]) -> Graph:
    """Return the graph with a loop for each of these regions."""
    graph, values, ops = survey.graph, list(survey.graph.values), []
    for item in _needed(survey, kept):
        if isinstance(item, _Body):
            ops.append((MADE, _loop(survey, item)))
            for part in item.results:
                values[part.value] = replace(values[part.value], base=None)
        else:
            ops.append((item, graph.ops[item]))
    return renumbered(replace(graph, values=tuple(values), original=graph.plain), ops)


def _needed(survey: Survey, regions: list[Region]) -> list[int | _Body]:
    """List the operations and the bodies in an order that runs, without what is left unused."""
    graph, items = survey.graph, list[int | _Body]()
    copied = {run.op for region in regions for run in region.slices.values()}
    wanted = set(graph.outputs)
    for item in reversed(_ordered(graph, regions)):
        if isinstance(item, Region):
            owned = [item.owned[index] for index in sorted(item.owned)]
            results = [part for run in owned for part in run.outputs if part.value in wanted]
            runs = item.runs_for(run for run in owned if not set(run.outputs).isdisjoint(results))
            if results:
                items.append(_Body(item, runs, item.inputs_of(runs), results))
                wanted.update(item.inputs_of(runs))
        elif item not in copied or not wanted.isdisjoint(graph.ops[item].outputs):
            items.append(item)
            wanted.update(graph.ops[item].inputs)
    return items[::-1]


def _ordered(graph: Graph, regions: list[Region]) -> list[int | Region]:
    """Return the graph's order, with each region as early as its first operation or its inputs."""
    starts = {min(region.owned): region for region in regions}
    home = list(range(len(graph.ops)))
    before = list(predecessors(graph))
    for start, region in starts.items():
        for index in region.owned:
            home[index], before[index] = start, []
        runs = region.runs_for(region.owned.values())
        makers = [graph.producer[value] for value in region.inputs_of(runs)]
        before[start] = [index for index in (*makers, *_awaited(graph, runs)) if index >= 0]
    before = [list({home[other] for other in others}) for others in before]
    after, waiting = successors(before), list(map(len, before))
    ready = [index for index, count in enumerate(waiting) if not count and home[index] == index]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for index in after[order[-1]]:
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, index)
    assert len(order) == len(set(home)), "a region is not convex"
    return [starts.get(index, index) for index in order]


def _awaited(graph: Graph, runs: Iterable[Run]) -> tuple[int, ...]:
    ops = (graph.ops[run.op] for run in runs if run.op >= 0)
    return tuple(dict.fromkeys(other for op in ops for other in op.after))


def _is_worthwhile(survey: Survey, family: list[_Body]) -> bool:
    """Operations that only turn large tensors into others, as an optimizer's do, are left alone."""
    if any(survey.graph.ops[index].kind == "pack" for index in family[0].region.owned):
        return True
    reduces = any(not survey.large[part.value] for body in family for part in body.results)
    return reduces and all(_pays(survey, body) for body in family)


def _pays(survey: Survey, body: _Body) -> bool:
    """Whether a loop needs clearly less than its operations would, run whole and one at a time."""
    graph, traced = survey.graph, (run for run in body.runs if run.op >= 0)
    parts = ((*run.inputs, *run.outputs) for run in traced)
    neediest = max(graph.bytes_made(part.value for part in each if part.factor) for each in parts)
    made = sum(graph.values[part.value].size for part in body.results)
    return graph.bytes_made(body.inputs) + made <= _PAYS * neediest


def _may_repeat(survey: Survey, body: _Body, recompute: bool | Literal["cheap"]) -> bool:
    copies = [survey.graph.ops[index] for index in _traced(survey, body) - set(body.region.owned)]
    if recompute == "cheap":
        return not any(op.heavy for op in copies)
    return recompute or not copies


def _traced(survey: Survey, body: _Body) -> set[int]:
    """Return the operations in a body, except for those that any number of loops may generate."""
    runs = (run for run in body.runs if run.op >= 0)
    return {run.op for run in runs if not survey.generated[run.outputs[0].value]}


def _families(survey: Survey, bodies: Sequence[_Body]) -> Iterator[list[_Body]]:
    """Group the bodies that share operations.

    If a large tensor exists whole for one of them, there is no point in slicing it for another.
    """
    shared, homes = [_traced(survey, body) for body in bodies], defaultdict(list)
    for place, indices in enumerate(shared):
        for index in indices:
            homes[index].append(place)
    unseen = dict.fromkeys(range(len(bodies)))
    while unseen:
        family = [unseen.popitem()[0]]
        for place in family:  # it grows meanwhile
            for other in sorted({o for index in shared[place] for o in homes[index]} & set(unseen)):
                family.append(other)
                del unseen[other]
        yield [bodies[place] for place in family]


def _loop(survey: Survey, body: _Body) -> Op:
    graph = survey.graph
    parts = [*map(Part, body.inputs), *(part for run in body.runs for part in run.outputs)]
    numbers = {part: number for number, part in enumerate(parts)}
    pieces = [_piece(graph, part) for part in parts]
    ops = []
    for run in body.runs:
        inputs, outputs = (tuple(numbers[p] for p in each) for each in (run.inputs, run.outputs))
        if run.op in _MADE_KINDS:
            kind = _MADE_KINDS[run.op]
            ops.append(Op(kind, inputs, outputs, kind=kind))
            continue
        op = graph.ops[run.op]
        inside = dict(zip(op.inputs, inputs, strict=True))
        for value, number in zip(op.outputs, outputs, strict=True):
            base = graph.values[value].base
            whole = replace(pieces[number].whole, base=None if base is None else inside.get(base))
            pieces[number] = pieces[number]._replace(whole=whole)
        share = pieces[outputs[0]].whole.size / max(1, graph.values[op.outputs[0]].size)
        ops.append(
            replace(
                op,
                inputs=inputs,
                outputs=outputs,
                cost=op.cost * share,
                scratch=int(op.scratch * share),
                reuses=tuple(inside[value] for value in op.reuses),
                after=(),
            )
        )
    given, made = range(len(body.inputs)), (numbers[part] for part in body.results)
    loop = SliceLoop(tuple(pieces), tuple(ops), tuple(given), tuple(made), body.region.length, 1)
    owned = [graph.ops[index] for index in sorted(body.region.owned)]
    return Op(
        name=owned[0].name,
        inputs=tuple(body.inputs),
        outputs=tuple(part.value for part in body.results),
        kind="call",
        backward=any(graph.ops[graph.producer[part.value]].backward for part in body.results),
        after=_awaited(graph, body.runs),
        loop=loop,
    )


def _piece(graph: Graph, part: Part) -> Piece:
    value = graph.values[part.value]
    shape = tuple(1 if axis in part.narrowed else size for axis, size in enumerate(value.shape))
    size = value.size // math.prod(value.shape[axis] for axis in part.narrowed)
    return Piece(replace(value, size=size, shape=shape, base=None), part.factor)
