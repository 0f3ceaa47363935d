"""What must run before what."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from lowtide.graph.ir import Graph

Node = TypeVar("Node")


def predecessors(graph: Graph) -> list[list[int]]:
    """Return, for each operation, those that it follows through data, `after` or a shared resource.

    The lists are shared between callers.
    """
    if "predecessors" not in graph.derived:
        graph.derived["predecessors"] = _predecessors(graph)
    found: list[list[int]] = graph.derived["predecessors"]
    return found


def _predecessors(graph: Graph) -> list[list[int]]:
    last_write: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    result = []
    for index, op in enumerate(graph.ops):
        before = [graph.producer[value] for value in op.inputs]
        before += op.after
        before += [last_write.get(resource, -1) for resource in (*op.reads, *op.writes)]
        for resource in op.writes:
            before += readers.pop(resource, ())
            last_write[resource] = index
        for resource in op.reads:
            readers[resource].append(index)
        result.append([other for other in dict.fromkeys(before) if other >= 0])
    return result


def successors(before: list[list[int]]) -> list[list[int]]:
    """Return the inverse of a predecessor table."""
    after: list[list[int]] = [[] for _ in before]
    for index, others in enumerate(before):
        for other in others:
            after[other].append(index)
    return after


def depth_first(
    goals: Iterable[Node], needs: Callable[[Node], Iterable[Node]], seen: set[Node]
) -> Iterator[Node]:
    """Return each goal, preceded by all that it needs.

    Skips `seen`, which the caller may add to.
    """
    for goal in goals:
        stack = [(goal, iter(needs(goal)))]
        while stack:
            node, pending = stack[-1]
            for need in pending:
                if need not in seen:
                    stack.append((need, iter(needs(need))))
                    break
            else:
                stack.pop()
                if node not in seen:
                    seen.add(node)
                    yield node
