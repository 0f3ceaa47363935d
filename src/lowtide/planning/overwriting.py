"""Finds the inputs that an operation may overwrite, for an emitter that manages memory itself."""

from collections import Counter
from collections.abc import Collection
from itertools import takewhile

from lowtide.graph import MADE, Graph, SliceLoop
from lowtide.planning.schedule import Schedule, uses_and_makes, with_frees


def spent_inputs(
    graph: Graph, schedule: Schedule, kept: Collection[int] = ()
) -> dict[int, tuple[int, ...]]:
    """Return, by position in the schedule, the places of the inputs that a run may overwrite.

    The rule is the simulator's: the input is freed next, nothing else holds its memory, and that
    is as large as the result. The memory of the graph's inputs and of `kept` is never overwritten.
    """
    root, spent = graph.root, {}
    pinned, holders = {root[value] for value in (*graph.inputs, *kept)}, Counter[int]()
    for position, step in enumerate(schedule):
        if step.action == "free":
            holders[root[step.target]] -= 1
            continue
        if step.action == "run" and (op := graph.ops[step.target]).reuses:
            later = map(schedule.__getitem__, range(position + 1, len(schedule)))
            freed = {each.target for each in takewhile(lambda s: s.action == "free", later)}
            size = graph.values[graph.largest_output(op)].size
            spent[position] = tuple(
                op.inputs.index(value)
                for value in op.reuses
                if value in freed
                and root[value] not in pinned
                and holders[root[value]] == op.inputs.count(value) == 1
                and graph.values[root[value]].size == size
            )
        holders.update(root[value] for value in uses_and_makes(graph, step)[1])
    return spent


def spent_in_loop(loop: SliceLoop) -> dict[tuple[int, ...], tuple[int, ...]]:
    """Return the places of the inputs that each operation may overwrite, by its outputs."""
    body = Graph(tuple(piece.whole for piece in loop.pieces), loop.ops, loop.inputs, ())
    schedule = with_frees(body, range(len(loop.ops)))
    broadcasts = [op.outputs[0] for op in loop.ops if op.source == MADE and op.kind == "view"]
    spent = spent_inputs(body, schedule, broadcasts)
    return {loop.ops[schedule[at].target].outputs: each for at, each in spent.items()}
