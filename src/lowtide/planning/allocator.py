"""What is allowed for beyond the bytes of a step's tensors, whatever hands them out.

`Graph.allocator` says which allocator that is. Each allowance stands here and nowhere else.
"""

import heapq

from lowtide.graph import Graph
from lowtide.planning import caching, pool
from lowtide.planning.simulator import Simulation

COMPILED = 0.07
"""The share by which one XLA program may take more on a card than the compiler reports.

On an H100, three models took 4% to 7% more than a compilation without autotuning had said.
"""

# A framework picks the plain step's order anew each time, and runs several kernels at once.
_ANY_ORDER = 0.25
_AT_ONCE = 4


def likely_peak(graph: Graph, simulation: Simulation) -> int:
    """Return the peak that the allocator will most likely report, or will need to reserve."""
    if graph.allocator.reserves:
        return _smallest_cap(graph, simulation)
    return pool.likely_peak(simulation) if graph.allocator.is_pool else simulation.peak


def safe_peak(graph: Graph, simulation: Simulation, at_least: int = 0) -> int:
    """Return a peak that is rarely exceeded, which is what a budget is held against."""
    slack = slack_bytes(graph, simulation.peak)
    if graph.allocator.reserves:
        return _smallest_cap(graph, simulation, at_least - slack) + slack
    peak = max(simulation.peak + slack, at_least)
    if graph.allocator.is_pool:  # a GPU's too, which grows like a CPU's under memory growth
        peak = max(peak, pool.safe_peak(simulation))
    if graph.allocator.kind == "fixed pool":
        peak = pool.region_size(simulation, at_least=peak, spare=slack)
    return peak


def slack_bytes(graph: Graph, peak: int) -> int:
    """Return what a step with that simulated peak may take beyond what its operations declare."""
    return int(graph.allocator.slack * (peak - graph.resident))


def without_slack(graph: Graph, limit: int) -> int:
    """Return the highest simulated peak whose slack still fits in `limit`."""
    return graph.resident + int((limit - graph.resident) / (1 + graph.allocator.slack))


def in_any_order(graph: Graph, peak: int) -> int:
    """Return a budget that an unplanned step with that likely peak fits in."""
    scratch = heapq.nlargest(_AT_ONCE, (op.scratch for op in graph.ops))
    return peak + int((peak - graph.resident) * _ANY_ORDER) + sum(scratch[1:])


def peak_with(resident: int, allocated: int) -> int:
    """Return the memory to set aside for a program that its compiler says adds `allocated`."""
    return resident + allocated + int(COMPILED * allocated)


def most_charged(size: int) -> int:
    """Return the most that a pool charges for one allocation, whatever its history."""
    return size + min(size, pool.ALWAYS_SPLIT)


def surely_within(budget: int) -> int:
    """Return the largest allocation for which a pool never charges more than `budget`."""
    return budget - min((budget + 1) // 2, pool.ALWAYS_SPLIT)


def _smallest_cap(graph: Graph, simulation: Simulation, at_least: int = 0) -> int:
    return caching.smallest_cap(simulation, graph.allocator.kind == "expandable", at_least)
