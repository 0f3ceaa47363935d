"""What passes share for changing a graph."""

from collections.abc import Iterable
from dataclasses import replace

from lowtide.graph.dependencies import depth_first
from lowtide.graph.ir import Graph, Op


def renumbered(graph: Graph, ops: list[tuple[int, Op]]) -> Graph:
    """Return `graph` with other operations.

    `ops` pairs each with its old index, which `after` still refers to, or with MADE.
    """
    position = {old: new for new, (old, _) in enumerate(ops)}
    moved = (
        replace(op, after=tuple(position[other] for other in op.after)) if op.after else op
        for _, op in ops
    )
    return replace(graph, ops=tuple(moved))


def pruned(graph: Graph, effects: Iterable[int]) -> Graph:
    """Return `graph` with only these effects, and what they and its outputs are computed from."""

    def makers(values: Iterable[int]) -> list[int]:
        return [maker for value in values if (maker := graph.producer[value]) >= 0]

    goals = [*effects, *makers(graph.outputs)]
    kept = sorted(depth_first(goals, lambda index: makers(graph.ops[index].inputs), set()))
    return renumbered(graph, [(index, graph.ops[index]) for index in kept])
