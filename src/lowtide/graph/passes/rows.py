"""Derives the sizes that a step would have for another batch size, without tracing it again.

The batch axis is followed through the letters of each operation's axes. Where an operation has
none for it, the shapes decide. What comes out is for estimates only: its shapes are the old ones.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lowtide.graph.axes import WHOLE, Factor
from lowtide.graph.ir import Graph, Op

Degrees = list[int]
"""For each value, how many of its axes grow with the batch. Similarities of all pairs have two."""


def degrees_in(graph: Graph, batch: Sequence[int], rows: int) -> Degrees:
    """Follow the first axis of the inputs `batch`, which has that many rows and more than one."""
    places: dict[int, list[tuple[Op, int]]] = defaultdict(list)
    for op in graph.ops:
        for place, value in enumerate((*op.inputs, *op.outputs)):
            places[value].append((op, place))
    axes: list[set[int]] = [set() for _ in graph.values]

    def follow(pending: list[tuple[int, Factor]]) -> None:
        while pending:
            value, factor = pending.pop()
            if factor.axis not in axes[value]:
                axes[value].add(factor.axis)
                for op, place in places[value]:
                    pending += _tied(graph, op, place, factor)

    follow([(value, Factor(0)) for value in batch if graph.values[value].shape[:1] == (rows,)])
    weights = {math.prod(graph.values[value].shape) for value in graph.inputs if not axes[value]}
    for op in graph.ops:
        if any(_is_lost(op, place, axes[value]) for place, value in enumerate(op.inputs)):
            unexplained = (value for value in op.outputs if graph.large[value] and not axes[value])
            for value in unexplained:
                follow(list(_guessed(value, graph.values[value].shape, rows, weights)))
    return list(map(len, axes))


def degrees_like(graph: Graph, known: Graph, degrees: Degrees) -> Degrees:
    """Return the degrees for a graph that a pass has made from `known`, by appending values."""
    by_shape: dict[tuple[int, ...], int] = {}
    for value, degree in zip(known.values, degrees, strict=True):
        by_shape[value.shape] = max(degree, by_shape.get(value.shape, 0))
    return [*degrees, *(by_shape.get(value.shape, 1) for value in graph.values[len(degrees) :])]


def with_rows(graph: Graph, degrees: Degrees, ratio: float) -> Graph:
    """Return the graph with the bytes and the costs of a batch that is `ratio` times as long."""

    def scaled(op: Op) -> Op:
        degree = max((degrees[value] for value in (*op.inputs, *op.outputs)), default=0)
        if not degree:
            return op
        scratch = op.fixed_scratch + int((op.scratch - op.fixed_scratch) * ratio**degree)
        return replace(op, cost=op.cost * ratio**degree, scratch=scratch)

    values = (
        replace(value, size=int(value.size * ratio**degree)) if degree else value
        for value, degree in zip(graph.values, degrees, strict=False)
    )
    return replace(graph, values=tuple(values), ops=tuple(map(scaled, graph.ops)), original=None)


def _labels(op: Op, place: int) -> str:
    """Return the letters of an input or an output, or "" if the operation does not say."""
    if op.axes is None:
        return ""
    is_input = place < len(op.inputs)
    labels, index = (
        (op.axes.inputs, place) if is_input else (op.axes.outputs, place - len(op.inputs))
    )
    return labels[index] if index < len(labels) else ""


def _letter(op: Op, place: int, axis: int) -> str:
    return _labels(op, place)[axis : axis + 1] or WHOLE


def _tied(graph: Graph, op: Op, place: int, factor: Factor) -> Iterator[tuple[int, Factor]]:
    """Yield where else an operation has the factor that it has in the operand at `place`."""
    operands, first_output = (*op.inputs, *op.outputs), len(op.inputs)
    shape = graph.values[operands[place]].shape
    if (letter := _letter(op, place, factor.axis)) != WHOLE:
        for other, value in enumerate(operands):
            if letter in _labels(op, other):
                yield value, factor._replace(axis=_labels(op, other).index(letter))
    elif op.axes and op.axes.regroups and place in (0, first_output):
        value = operands[first_output - place]
        if found := factor.regrouped(shape, graph.values[value].shape):
            yield value, found
    elif place < first_output and factor.axis < len(shape):
        for other, value in enumerate(op.outputs, first_output):
            made = graph.values[value].shape
            is_alike = len(made) == len(shape) and made[factor.axis] == shape[factor.axis]
            if is_alike and _letter(op, other, factor.axis) == WHOLE:
                yield value, factor


def _is_lost(op: Op, place: int, axes: set[int]) -> bool:
    """Whether an input has the batch along an axis of which the operation says nothing."""
    return any(_letter(op, place, axis) == WHOLE for axis in axes)


def _guessed(
    value: int, shape: tuple[int, ...], rows: int, weights: set[int]
) -> Iterator[tuple[int, Factor]]:
    """Yield the likely batch axis of a large result, unless it looks like a weight's gradient."""
    if not shape:  # a list of tensors
        yield value, Factor(0)
    elif math.prod(shape) not in weights:
        axes = (axis for axis, size in enumerate(shape) if size % rows == 0)
        if (axis := next(axes, None)) is not None:
            yield value, Factor(axis, inner=shape[axis] // rows)
