"""Orders in which every operation runs once."""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import accumulate

from lowtide.graph import Graph
from lowtide.graph.dependencies import depth_first, predecessors, successors
from lowtide.graph.updates import activation_users, closing_operations
from lowtide.planning.schedule import with_frees
from lowtide.planning.simulator import Simulation, simulate

_GRADIENT_SURCHARGE = 2  # unlike an activation, a gradient is dear to drop and make again


def dataflow_order(graph: Graph) -> list[int]:
    """Each operation as soon as its inputs exist, which is how an unplanned graph runs."""
    before = predecessors(graph)
    after = successors(before)
    waiting = [len(others) for others in before]
    ready = deque(index for index, count in enumerate(waiting) if not count)
    order = []
    while ready:
        order.append(ready.popleft())
        for index in after[order[-1]]:
            waiting[index] -= 1
            if not waiting[index]:
                # Executors run tiny kernels at once and queue the others.
                (ready.append if graph.paced[index] else ready.appendleft)(index)
    return order


def simulate_plain(graph: Graph) -> Simulation:
    return simulate(graph, with_frees(graph, dataflow_order(graph)))


def frugal_order(graph: Graph) -> list[int]:
    """An order that allocates late and frees early.

    Two are tried. One takes products and sums in the program's order, which suits steps made
    of several passes. The other finishes the shallowest results first. Both apply each weight's
    update as soon as its gradient exists.
    """
    return _frugal_order(graph, _with_readers_before_writers(graph), set())


def order_with_updates_last(graph: Graph) -> tuple[list[int], int]:
    """A frugal order in which a failure before the returned position leaves the weights alone."""
    before = _with_readers_before_writers(graph)
    closing = closing_operations(graph, before)
    order = _frugal_order(graph, before, closing)
    return order, next((p for p, index in enumerate(order) if index in closing), len(order))


def _frugal_order(graph: Graph, before: list[list[int]], closing: set[int]) -> list[int]:
    after = successors(before)
    milestones = [op.heavy or op.role == "sum" for op in graph.ops]
    depth, due = [0] * len(before), [-1] * len(before)
    for index, others in enumerate(before):
        depth[index] = graph.paced[index] + max((depth[o] for o in others), default=0)
        due[index] = index if milestones[index] else max((due[o] for o in others), default=-1)
    for others in before:
        others.sort(key=lambda other: -depth[other])
    ends = [index for index, op in enumerate(graph.ops) if op.writes or not after[index]]
    stops = sorted({*ends, *(index for index, flag in enumerate(milestones) if flag)})
    choices = [(stops, due), (ends, depth)]
    if closing:
        choices = [(sorted({*stops, *activation_users(graph)}), rank) for _, rank in choices]
    orders = [
        _pull(graph, before, after, sorted(goals, key=rank.__getitem__), closing)
        for goals, rank in choices
    ]
    return min(orders, key=lambda order: _burden(graph, order))


def _burden(graph: Graph, order: list[int]) -> int:
    profile = simulate(graph, with_frees(graph, order)).profile
    paced = (graph.paced[index] for index in order)
    return sum(
        (held - graph.resident + _GRADIENT_SURCHARGE * gradients) ** 2
        for held, gradients, counts in zip(
            profile, _gradients_held(graph, order), paced, strict=True
        )
        if counts
    )


def _gradients_held(graph: Graph, order: list[int]) -> Iterable[int]:
    last = {graph.root[v]: at for at, index in enumerate(order) for v in graph.ops[index].inputs}
    change = [0] * len(order)
    for at, index in enumerate(order):
        for value in graph.ops[index].outputs if graph.ops[index].backward else ():
            change[at] += graph.footprint[value]
            change[last.get(value, at)] -= graph.footprint[value]
    return accumulate(change)


def _with_readers_before_writers(graph: Graph) -> list[list[int]]:
    """Updating a variable whose old value is still needed would copy it."""
    before = [list(others) for others in predecessors(graph)]
    users: dict[int, list[int]] = defaultdict(list)
    for index, op in enumerate(graph.ops):
        for resource in op.writes:
            before[index] = list(dict.fromkeys([*before[index], *users.pop(resource, ())]))
        for value in op.inputs:
            if graph.large[value] and graph.producer[graph.root[value]] < 0:
                users[graph.root[value]].append(index)
    return before


def _pull(
    graph: Graph,
    before: list[list[int]],
    after: list[list[int]],
    goals: list[int],
    closing: set[int],
) -> list[int]:
    """Run what each goal needs, and in between whatever is ready and lowers memory.

    Operations in `closing` wait for all other goals.
    """
    held = [
        list(
            {
                graph.root[v]: 0
                for v in op.inputs
                if graph.large[v] and graph.producer[graph.root[v]] >= 0
            }
        )
        for op in graph.ops
    ]
    users: dict[int, set[int]] = defaultdict(set)
    for index, roots in enumerate(held):
        for root in roots:
            users[root].add(index)
    for value in graph.outputs:
        users[graph.root[value]].add(-1)
    waiting = [len(others) for others in before]
    order: list[int] = []
    seen: set[int] = set()

    def pays_now(index: int) -> bool:
        made = sum(graph.footprint[v] for v in graph.ops[index].outputs if graph.large[v])
        return not made or made < sum(graph.footprint[r] for r in held[index] if len(users[r]) == 1)

    def run(index: int) -> list[int]:
        """Append `index` and return the operations that it may have made worthwhile."""
        seen.add(index)
        order.append(index)
        affected = list(after[index])
        for other in affected:
            waiting[other] -= 1
        for root in held[index]:
            users[root].remove(index)
            if len(users[root]) == 1:
                affected += users[root] - {-1}
        return affected

    def run_worthwhile(candidates: Iterable[int], barred: set[int]) -> None:
        pending = deque(candidates)
        while pending:
            index = pending.popleft()
            if index not in seen and not waiting[index] and index not in barred and pays_now(index):
                pending += run(index)

    run_worthwhile(range(len(before)), closing)
    for barred in (closing, set()):
        for index in depth_first((g for g in goals if g not in barred), before.__getitem__, seen):
            run_worthwhile(run(index), barred)
    return order
