"""What the slicing pass has to know of a graph before it grows regions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

from lowtide.graph.axes import WHOLE, Border, Factor
from lowtide.graph.cotangents import reach_of
from lowtide.graph.dependencies import predecessors
from lowtide.graph.ir import Graph, Op
from lowtide.graph.passes.slicing.ties import Care

_SHRINKS = 4  # a value is generated if what it is made from is this many times smaller

Factors = tuple[Factor | None, ...]


class Sliced(NamedTuple):
    """How an operation's inputs and outputs are cut. An output without a factor is combined."""

    inputs: Factors
    outputs: Factors


def made_values(graph: Graph) -> Iterator[int]:
    """Yield the results that take memory of their own, of operations that have axes."""
    return (v for op in graph.ops if op.axes for v in op.outputs if graph.footprint[v])


class Survey:
    """A graph in which the tensors with `least` elements or more count as large."""

    def __init__(self, graph: Graph, least: float, cotangents: Sequence[int], care: Care) -> None:
        self.graph = graph
        self.runs_once = [op.kind == "pack" or op.source in care.once for op in graph.ops]
        self.goes_together = [op.source in care.together for op in graph.ops]
        self.large = [
            graph.producer[root] >= 0 and math.prod(value.shape) >= least
            for value, root in zip(graph.values, graph.root, strict=True)
        ]
        self.touches_large = [
            any(self.large[value] for value in (*op.inputs, *op.outputs)) for op in graph.ops
        ]
        reach = reach_of(graph.ops, dict(enumerate(cotangents)))
        self.phase = [reach.get(op.outputs[0], 0) if op.outputs else 0 for op in graph.ops]
        """For each operation, a bit for every cotangent that it depends on."""
        self.through = cache(self._through)  # regions along different axes often meet

    @cached_property
    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.graph.values]
        for index, op in enumerate(self.graph.ops):
            for value in dict.fromkeys(op.inputs):
                users[value].append(index)
        return users

    @cached_property
    def bit(self) -> list[int]:
        """For each operation on a large tensor a bit of its own, and 0 for the others."""
        bits = (1 << place for place in range(len(self.graph.ops)))
        return [next(bits) if touches else 0 for touches in self.touches_large]

    @cached_property
    def ancestors(self) -> list[int]:
        """For each operation, its bit and those of all that it follows. Entry -1 is for inputs."""
        masks = [*self.bit, 0]
        for index, before in enumerate(predecessors(self.graph)):
            for other in before:
                masks[index] |= masks[other]
        return masks

    @cached_property
    def sliceable(self) -> list[bool]:
        """For each operation, whether it may run in a loop. Entry -1 is for inputs."""
        graph = self.graph
        awaited = {other for op in graph.ops for other in op.after}
        flags = [False] * (len(graph.ops) + 1)
        for index, op in enumerate(graph.ops):
            values = [graph.values[value] for value in (*op.inputs, *op.outputs)]
            flags[index] = (
                op.axes is not None
                and not (op.effect or op.apart or op.kind == "cut" or index in awaited)
                and all(graph.values[value].dense for value in op.outputs)
                and all(0 not in value.shape and not value.device for value in values)
                and not self._shrinks_a_whole_tensor(op, flags)
            )
        return flags

    def _shrinks_a_whole_tensor(self, op: Op, sliceable: list[bool]) -> bool:
        """Whether its result is better kept than its input, as a stateful draw's mask is."""
        graph, large = self.graph, [value for value in op.inputs if self.large[value]]
        if len(large) != 1 or sliceable[graph.producer[large[0]]] or op.heavy:
            return False
        made = sum(graph.values[value].size for value in op.outputs)
        is_smaller = self.large[op.outputs[0]] and made < graph.values[large[0]].size
        return is_smaller and len(self.users[large[0]]) == 1

    @cached_property
    def generated(self) -> list[bool]:
        """For each value, whether it is made cheaply from far less, as a mask or a draw is.

        Each loop makes its own slices of such a value, and so it ties no two regions together.
        """
        graph = self.graph
        sources = [frozenset([value]) for value in range(len(graph.values))]
        generated = [False] * len(graph.values)
        for index, op in enumerate(graph.ops):
            if op.heavy or self.runs_once[index] or not self.sliceable[index]:
                continue
            if self.touches_large[index] and not self.large[op.outputs[0]]:
                continue  # it reduces a large tensor, which is a region's own work
            given = frozenset[int]().union(*(sources[value] for value in op.inputs))
            held = sum(graph.values[value].size for value in given)
            for value in op.outputs:
                if held * _SHRINKS <= graph.values[value].size:
                    sources[value], generated[value] = given, True
        return generated

    @cached_property
    def uniform(self) -> list[frozenset[int]]:
        """For each value, the axes along which it only repeats itself."""
        graph = self.graph
        uniform = [frozenset[int]()] * len(graph.values)
        for index, op in enumerate(graph.ops):
            if not self.sliceable[index] or op.kind == "random" or len(op.outputs) > 1:
                continue
            assert op.axes is not None
            varying = {WHOLE, *op.axes.by_position}.union(
                letter
                for value, letters in zip(op.inputs, op.axes.inputs, strict=True)
                for axis, letter in enumerate(letters)
                if axis not in uniform[value]
            )
            made = enumerate(op.axes.outputs[0])
            uniform[op.outputs[0]] = frozenset(a for a, letter in made if letter not in varying)
        return uniform

    def factors(self, value: int) -> Iterator[tuple[Factor, int]]:
        """Yield the ways to slice a value, each with its number of rows."""
        for axis, size in enumerate(self.graph.values[value].shape):
            for outer, inner in sorted({(1, 1), *self._joined[size]}):
                if size > outer * inner:
                    yield Factor(axis, outer, inner), size // (outer * inner)
            for margins in sorted(self._margins[size]):
                yield Factor(axis, margins=margins), size + sum(margins)

    @cached_property
    def _margins(self) -> dict[int, set[tuple[int, int]]]:
        """By the size of an axis, the rows that are cropped from it or padded to it somewhere."""
        margins = defaultdict[int, set[tuple[int, int]]](set)
        for op, is_large in zip(self.graph.ops, self.touches_large, strict=True):
            if is_large and op.axes and (border := op.axes.border):
                ends = op.inputs[border.place], op.outputs[0]
                shorter = min(self.graph.values[value].shape[border.axis] for value in ends)
                margins[shorter].add((abs(border.before), abs(border.after)))
        return margins

    @cached_property
    def _joined(self) -> dict[int, set[tuple[int, int]]]:
        """By the size of an axis, what lies around each of the axes that a reshape joins in it."""
        graph, joined = self.graph, defaultdict[int, set[tuple[int, int]]](set)
        reshapes = (op for op in graph.ops if op.axes and op.axes.regroups)
        for shape in {
            graph.values[v].shape for op in reshapes for v in (op.inputs[0], *op.outputs)
        }:
            for first, last in combinations_with_replacement(range(len(shape)), 2):
                sizes = shape[first : last + 1]
                joined[math.prod(sizes)].update(
                    (math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :]))
                    for axis in range(len(sizes))
                )
        return joined

    def _through(self, index: int, place: int, factor: Factor) -> Sliced | None:
        """Follow a factor through an operation, or return None if that needs the axis whole.

        `place` counts the inputs and then the outputs.
        """
        op = self.graph.ops[index]
        if not self.sliceable[index]:
            return None
        assert op.axes is not None
        labels, count = (*op.axes.inputs, *op.axes.outputs), len(op.inputs)
        factors: list[Factor | None] = [None] * len(labels)
        border = op.axes.border
        if border and place in (border.place, count) and factor.axis == border.axis:
            return self._across(op, border, factor, is_output=place == count)
        if op.axes.regroups and place in (0, count):
            shapes = [self.graph.values[value].shape for value in (*op.inputs, *op.outputs)]
            other = count - place
            factors[place], factors[other] = factor, factor.regrouped(shapes[place], shapes[other])
            if factors[other] is None:
                return None
        else:
            letter = labels[place][factor.axis]
            if letter == WHOLE:
                return None
            is_mapped = all(letter in each for each in op.axes.outputs)
            is_placed = op.kind == "random" or letter in op.axes.by_position
            if any(factor.margins) and (is_placed or not is_mapped):
                return None
            factors = [
                factor._replace(axis=each.index(letter)) if letter in each else None
                for each in labels
            ]
        return Sliced(tuple(factors[:count]), tuple(factors[count:]))

    def _across(self, op: Op, border: Border, factor: Factor, is_output: bool) -> Sliced | None:
        """Follow a factor along the axis that an operation pads or crops."""
        sign, (before, after) = 1 if is_output else -1, factor.margins
        margins = before + sign * border.before, after + sign * border.after
        # An integer from a margin might be a label that no kernel accepts.
        is_float = "float" in self.graph.values[op.outputs[0]].dtype
        if min(margins) < 0 or factor.outer * factor.inner > 1 or not is_float:
            return None
        other = factor._replace(margins=margins)
        given, made = (other, factor) if is_output else (factor, other)
        places = range(len(op.inputs))
        return Sliced(tuple(given if place == border.place else None for place in places), (made,))
