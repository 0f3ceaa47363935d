"""Remembers what was decided for a step on inputs of other sizes.

Another sequence length or a short last batch gives a graph with the same operations, whose values
differ only in size. A schedule for one such graph is legal for the others, and often as good.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from lowtide.graph import Graph

_MOST_TOPICS = 64
_MOST_EACH = 8
_wiring = attrgetter("kind", "inputs", "outputs", "effect", "reads", "writes", "after")

Finding = TypeVar("Finding")
Sizes = tuple[int, ...]
"""The bytes in each of a graph's inputs."""


class Precedent(NamedTuple, Generic[Finding]):
    finding: Finding
    was_smaller: bool
    """Whether none of the inputs that it was found for was larger than it is now."""


class Precedents:
    """The latest findings about one function's graphs."""

    def __init__(self) -> None:
        self._topics: OrderedDict[Hashable, deque[tuple[Sizes, Any]]] = OrderedDict()

    def about(self, graph: Graph, topic: Hashable) -> "Findings[Any]":
        """Return the findings on a topic that all graphs of this structure share."""
        key = topic, _structure(graph)
        notes = self._topics[key] = self._topics.pop(key, deque(maxlen=_MOST_EACH))
        if len(self._topics) > _MOST_TOPICS:
            self._topics.popitem(last=False)
        return Findings(notes, tuple(graph.values[value].size for value in graph.inputs))


class Findings(Generic[Finding]):
    def __init__(self, notes: deque[tuple[Sizes, Finding]], sizes: Sizes) -> None:
        self._notes, self._sizes = notes, sizes

    def add(self, finding: Finding) -> None:
        self._notes.appendleft((self._sizes, finding))

    def for_other_sizes(self) -> list[Precedent[Finding]]:
        """List them from the latest on. Those for its own sizes would make a search uneven."""
        return [
            Precedent(finding, all(old <= new for old, new in zip(sizes, self._sizes, strict=True)))
            for sizes, finding in list(self._notes)
            if sizes != self._sizes
        ]


def _structure(graph: Graph) -> int:
    """Return a hash of all that makes a schedule legal, and a repeat or a swap allowed."""
    if "structure" not in graph.derived:
        values = ((value.base, value.dense) for value in graph.values)
        ops = map(_wiring, graph.ops)
        graph.derived["structure"] = hash((*ops, *values, graph.inputs, graph.outputs))
    return int(graph.derived["structure"])
