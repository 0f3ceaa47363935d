"""Finds the operations that would go wrong because their tensor is computed twice.

A product in slices of another shape rounds differently. Smooth operations only pass that on. But
where an element of one run meets itself in another, an exact tie becomes a small difference of
either sign. The gradient of a maximum then finds no element that equals it, and `log(x - min(x))`
is not a number.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lowtide.graph.dependencies import depth_first
from lowtide.graph.ir import MADE, Graph, Op

# Whether an operation of these kinds is smooth depends on which one it is.
_DOUBTFUL = ("elementwise", "division", "transcendental", "match", "call", "opaque")
_BLURRING = ("product", "transcendental", "softmax", "random")
_NONE = frozenset[int]()


class Tie(NamedTuple):
    """An operation that is not smooth, and reads two runs of others. Each goes by its `source`."""

    reader: int
    is_mask: bool
    """Whether the reader returns one."""
    repeated: frozenset[int]
    between: frozenset[int]
    """The operations on the way from either run to the reader."""


class Care(NamedTuple):
    """What regions have to keep to, for the sake of ties. Operations go by their `source`."""

    once: frozenset[int] = _NONE
    """No loop may copy these."""
    together: frozenset[int] = _NONE
    """A loop that has one of these copies the others that lead to it, however small."""


def with_remedies(care: Care, ties: Iterable[Tie]) -> Care:
    """Add for each tie the cheapest remedy that has not been tried.

    A mask can be made in the first loop and kept. A later loop can find its own maximum, unless
    its slices run across that. The last resort is to keep the tensor.
    """
    once, together = care
    for tie in ties:
        if tie.is_mask and tie.reader not in care.once:
            once |= {tie.reader}
        elif not care.together >= (way := tie.between | {tie.reader}):
            together |= way
        else:
            once |= tie.repeated
    return Care(once, together)


def broken_ties(sliced: Graph) -> Iterator[Tie]:
    """Yield the ties that depend on how a copy rounds."""
    graph = _without_loops(sliced)
    runs = Counter(op.source for op in graph.ops if op.source != MADE and op.fusion != "view")
    # For each operation, the runs whose elements it may return: plainly, or also through a pick.
    plain: list[frozenset[int]] = []
    picked: list[frozenset[int]] = []
    for index, op in enumerate(graph.ops):
        makers = _makers(graph, op)
        near, far = (_NONE.union(*(each[maker] for maker in makers)) for each in (plain, picked))
        if len(far) > 1 and op.kind in _DOUBTFUL and not op.smooth and op.source != MADE:
            counts = Counter(graph.ops[run].source for run in far)
            sources = (graph.ops[run].source for run in near)
            if repeated := frozenset(source for source in sources if counts[source] > 1):
                is_mask = any(graph.values[value].dtype == "bool" for value in op.outputs)
                yield Tie(op.source, is_mask, repeated, _between(graph, makers, picked))
        own = frozenset([index]) if runs[op.source] > 1 else _NONE
        plain.append(own | near if _keeps_ties(op) else own)
        picked.append(own | far if _keeps_ties(op) or _may_pick(graph, op) else own)


def _makers(graph: Graph, op: Op) -> list[int]:
    """Return the operations that make its floating-point inputs."""
    floats = (value for value in op.inputs if "float" in graph.values[value].dtype)
    return [graph.producer[value] for value in floats if graph.producer[value] >= 0]


def _between(graph: Graph, makers: list[int], picked: list[frozenset[int]]) -> frozenset[int]:
    def before(index: int) -> list[int]:
        inherited = picked[index] - {index}
        return [maker for maker in _makers(graph, graph.ops[index]) if picked[maker] & inherited]

    sources = (graph.ops[index].source for index in depth_first(makers, before, set()))
    return frozenset(sources) - {MADE}


def _keeps_ties(op: Op) -> bool:
    """Whether a result may be an element of an input, or its plain difference from another."""
    if op.kind == "reduce":
        return op.axes is None or op.axes.combine in ("max", "min")
    return op.kind not in _BLURRING


def _may_pick(graph: Graph, op: Op) -> bool:
    """Whether a sum may have only one term that is not zero, as one with one-hot weights has."""
    if op.backward or not op.inputs or op.kind not in ("reduce", "product"):
        return False
    maker = graph.producer[op.inputs[0]]
    weighing = graph.ops[maker] if op.kind == "reduce" and maker >= 0 else op
    if weighing.kind not in ("elementwise", "product"):
        return False
    terms, sums, *given = (
        math.prod(graph.values[value].shape)
        for value in (op.inputs[0], op.outputs[0], *set(weighing.inputs))
    )
    return sums < terms and given.count(terms) > 1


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
