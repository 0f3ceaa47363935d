"""Groups operations as a fusing compiler would, so that a plan sees only the tensors that exist.

A group becomes one operation, named after its last member. No segment ends inside one.
"""

from dataclasses import replace
from itertools import accumulate

from lowtide.graph.costs import Rates
from lowtide.graph.ir import Graph, Op

_MOST_COPIES = 6  # of a cheap operation, in the groups that use it


def fused(graph: Graph, rates: Rates) -> Graph:
    """Group the operations as a compiler would fuse them.

    Values keep their numbers. Each operation's `members` index the operations of `graph`.
    """
    homes = _homes(graph)
    members: dict[int, list[int]] = {i: [] for i, groups in enumerate(homes) if i in groups}
    for index, groups in enumerate(homes):
        for root in groups:
            members[root].append(index)
    position = {old: new for new, old in enumerate(members)}
    values, ops = list(graph.values), []
    for root, group in members.items():
        last = graph.ops[root]
        parts = [graph.ops[index] for index in group]
        after = tuple({position[o]: 0 for op in parts for o in op.after if o not in group})
        op = replace(last, after=after, members=tuple(group), apart=_is_apart(graph, root))
        if not op.apart:
            for value in op.outputs:  # what leaves a compiled program is a buffer of its own
                values[value] = replace(values[value], base=None)
            op = replace(op, inputs=inputs_of(parts), reuses=())
            work = sum(max(0.0, part.cost - _memory_seconds(graph, part, rates)) for part in parts)
            op = replace(op, cost=work + _memory_seconds(graph, op, rates))
        ops.append(op)
    return replace(graph, values=tuple(values), ops=tuple(ops), original=None)


def inputs_of(ops: list[Op]) -> tuple[int, ...]:
    """Return the values that `ops` read before making them, in order of first use."""
    inputs: dict[int, None] = {}
    made: set[int] = set()
    for op in ops:
        inputs.update((value, None) for value in op.inputs if value not in made)
        made.update(op.outputs)
    return tuple(inputs)


def _memory_seconds(graph: Graph, op: Op, rates: Rates) -> float:
    """Return the time that reading the inputs and writing the results to new memory take."""
    given, made = ([graph.values[value].size for value in each] for each in (op.inputs, op.outputs))
    return (sum(given) + sum(made)) / rates.bandwidth + rates.paging_seconds(made)


def _is_apart(graph: Graph, index: int) -> bool:
    """Say whether an operation stays out of every group.

    A view that has to exist is free outside a compiled program, and a copy inside.
    """
    return graph.ops[index].apart or graph.views[index]


def _homes(graph: Graph) -> list[set[int]]:
    """Return, for each operation, the groups that it is part of, by their last members."""
    users: list[set[int]] = [set() for _ in graph.ops]
    for index, op in enumerate(graph.ops):
        for value in op.inputs:
            if graph.producer[value] >= 0:
                users[graph.producer[value]].add(index)
    needed = {graph.producer[value] for value in graph.outputs}
    needed.update(other for op in graph.ops for other in op.after)
    products = list(accumulate(op.heavy for op in graph.ops))
    light = _light(graph)
    homes: list[set[int]] = [set() for _ in graph.ops]
    for index, op in reversed(list(enumerate(graph.ops))):
        groups = set().union(*(homes[user] for user in users[index]))
        compiled = {group for group in groups if not _is_apart(graph, group)}
        must_exist = index in needed or compiled != groups or not groups
        if op.fusion == "view":
            homes[index] = compiled | {index} if must_exist else compiled
            continue
        joins = (
            op.fusion in ("cheap", "expensive")
            and not must_exist
            and all(graph.ops[group].fusion for group in groups)
        )
        if len(groups) > 1:
            joins &= op.fusion == "cheap" and light[index] and len(groups) <= _MOST_COPIES
        elif joins and not light[index]:  # its inputs must not wait out a product
            joins = products[min(groups)] == products[index]
        homes[index] = groups if joins else {index}
    return homes


def _light(graph: Graph) -> list[bool]:
    """Whether holding an operation's inputs takes no more than holding its results would."""
    held, light = [0] * len(graph.values), []
    for op in graph.ops:
        given = sum(held[value] for value in set(op.inputs))
        made = sum(graph.values[value].size for value in op.outputs)
        light.append(given <= made)
        for value in op.outputs:
            is_resident = graph.producer[graph.root[value]] < 0
            size = graph.values[value].size if graph.large[value] and not is_resident else 0
            held[value] = min(size, given) if op.fusion == "view" else size
    return light
