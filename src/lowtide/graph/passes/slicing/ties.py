"""Finds comparisons that would go wrong because their tensor is computed twice.

The gradient of a maximum looks for the elements that equal it. A product in slices of another
shape rounds differently, so no element of a second copy need equal the maximum of the first, and
the gradient would be lost. Other work only passes such rounding on.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from lowtide.graph.dependencies import depth_first
from lowtide.graph.ir import MADE, Graph, Op


class Tie(NamedTuple):
    """A comparison, and the operations of which it reads more than one run. All are `source`s."""

    comparison: int
    repeated: frozenset[int]


def broken_ties(sliced: Graph) -> Iterator[Tie]:
    """Yield the comparisons whose operands come from different runs of one operation."""
    graph = _without_loops(sliced)

    def is_float(value: int) -> bool:
        return "float" in graph.values[value].dtype

    def makers(op: Op) -> list[int]:
        return [graph.producer[v] for v in op.inputs if is_float(v) and graph.producer[v] >= 0]

    def passed_on(index: int) -> list[int]:
        return makers(graph.ops[index]) if _keeps_ties(graph.ops[index]) else []

    for op in graph.ops:
        is_mask = op.source != MADE and any(graph.values[v].dtype == "bool" for v in op.outputs)
        if is_mask or op.kind == "match":
            before = (graph.ops[index] for index in depth_first(makers(op), passed_on, set()))
            runs = Counter(each.source for each in before if _may_round(each))
            if repeated := frozenset(source for source, count in runs.items() if count > 1):
                yield Tie(op.source, repeated)


def _keeps_ties(op: Op) -> bool:
    """Whether a result may be an element of an input, or its plain difference from another."""
    if op.kind == "reduce":
        return op.axes is None or op.axes.combine in ("max", "min")
    return op.kind not in ("product", "transcendental", "softmax", "random")


def _may_round(op: Op) -> bool:
    return op.source != MADE and op.fusion != "view"


def _without_loops(graph: Graph) -> Graph:
    """Put the operations of each loop in its place. Only the flow of values is kept right."""
    values, ops = list(graph.values), []
    for op in graph.ops:
        if (loop := op.loop) is None:
            ops.append(op)
            continue
        numbers = dict(enumerate(range(len(values), len(values) + len(loop.pieces))))
        numbers.update(zip((*loop.inputs, *loop.outputs), (*op.inputs, *op.outputs), strict=True))
        values += (piece.whole for piece in loop.pieces)
        for each in loop.ops:
            given, made = (tuple(numbers[v] for v in part) for part in (each.inputs, each.outputs))
            ops.append(replace(each, inputs=given, outputs=made))
    return replace(graph, values=tuple(values), ops=tuple(ops))
