"""The rewrites that every backend applies. Results change only by the order of additions."""

from collections.abc import Callable, Collection

from lowtide.graph.ir import Graph
from lowtide.graph.passes.concatenations import shared_concatenations
from lowtide.graph.passes.cuts import read_through_cuts
from lowtide.graph.passes.sums import running_sums

REWRITES: list[Callable[[Graph], Graph]] = [read_through_cuts, shared_concatenations, running_sums]


def simplify(graph: Graph, without: Collection[Callable[[Graph], Graph]] = ()) -> Graph:
    """Apply each rewrite in turn, to give the planner more freedom."""
    for rewrite in REWRITES:
        if rewrite not in without:
            graph = rewrite(graph)
    return graph
