"""How the results of a call descend from one another, in any graph that can be walked upwards."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

Node = Hashable
Edge = tuple[Node, int]
"""One of a node's results."""


class Lineage(NamedTuple):
    """Both lists go by the results' positions."""

    parents: list[list[int]]
    """The nearest other results from which each was computed."""
    families: list[int]
    """The same number for results that have any node in common."""


def lineage(ends: Sequence[Edge], inputs_of: Callable[[Node], Iterable[Edge]]) -> Lineage:
    places = {edge: place for place, edge in enumerate(ends)}
    parents, families, owners = list[list[int]](), list(range(len(ends))), dict[Node, int]()
    for place, (start, _) in enumerate(ends):
        found, seen, waiting = set[int](), {start}, [start]
        while waiting:
            for edge in inputs_of(waiting.pop()):
                if edge in places:
                    found.add(places[edge])
                elif edge[0] not in seen:
                    seen.add(edge[0])
                    waiting.append(edge[0])
        joined = {
            families[other] for other in (*found, *(owners.setdefault(n, place) for n in seen))
        }
        families = [families[place] if each in joined else each for each in families]
        parents.append(sorted(found))
    return Lineage(parents, families)
