"""Traces a `SliceLoop` in any framework, given the few operations on arrays that it takes.

It equals this loop, in which each result is either a row of slices or their sum:

    for start in range(0, length, rows):
        results = body(*(x[start : start + rows] for x in inputs))
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from lowtide.graph import MADE, Graph, Op, Piece, SliceLoop
from lowtide.graph.axes import Combine, Factor, Shape
from lowtide.graph.costs import Rates
from lowtide.planning.schedule import with_frees
from lowtide.planning.slicing.pricing import Sliceable, is_narrow, one_trip
from lowtide.planning.stretches import stretches
from lowtide.runtime.stretches import Compiler, Fused

Array = Any


class Window(NamedTuple):
    """Where a slice lies in its whole tensor, which is read as (before, length, after)."""

    before: int
    length: int
    after: int
    start: Array
    rows: int


class Span(NamedTuple):
    """Where a slice lies along its axis, for an operation that goes by position."""

    factor: Factor
    length: int
    start: Array
    rows: int

    def positions(self, places: Array) -> Array:
        """Turn places along the slice's axis into positions along the whole one."""
        inner = self.factor.inner
        lines, within = places // (self.rows * inner), places % (self.rows * inner)
        return (lines * self.length + self.start) * inner + within

    def places(self, positions: Array) -> tuple[Array, Array]:
        """Undo `positions`, and say for each whether it lies in this slice.

        A position out of range lies in one slice, and its place there is out of range too.
        """
        inner = self.factor.inner
        lines = positions // (self.length * inner)
        within = positions % (self.length * inner) - self.start * inner
        return lines * (self.rows * inner) + within, (within >= 0) & (within < self.rows * inner)

    def is_own(self, rows: Array) -> Array:
        """Say for each of these rows of the slice whether it lies outside the margins."""
        before, after = self.factor.margins
        return (self.start + rows >= before) & (self.start + rows < self.length - after)


class Kit(Protocol):
    """What a backend provides. Every call traces operations."""

    def run(self, op: Op, inputs: Sequence[Array], shape: Shape) -> Sequence[Array]:
        """Run a traced operation on other inputs, so that its first result has this shape."""

    def draw(self, op: Op, inputs: Sequence[Array], shape: Shape, window: Window) -> Array:
        """Return the numbers that a traced draw has in a window, in this shape."""

    def run_at(self, op: Op, inputs: Sequence[Array], shape: Shape, span: Span) -> Array:
        """Run a traced operation on a slice along one of its axes that go by position."""

    def pad(self, op: Op, inputs: Sequence[Array], span: Span) -> Array:
        """Return the slice that a traced pad is given, with its padding in the margins."""

    def pack(self, mask: Array) -> Array:
        """Return bytes that hold eight elements of the last axis each, in any order."""

    def unpack(self, bits: Array, length: int) -> Array:
        """Undo `pack` for a mask whose last axis has that length."""

    def reshape(self, array: Array, shape: Shape) -> Array: ...

    def broadcast(self, array: Array, shape: Shape) -> Array: ...

    def cast(self, array: Array, dtype: str) -> Array: ...

    def take(self, array: Array, axis: int, start: Array, rows: int) -> Array: ...

    def take_nearest(self, array: Array, axis: int, start: Array, rows: int) -> Array:
        """Take rows, with the first or the last one in place of any that lie beyond the ends."""

    def put(self, array: Array, axis: int, start: Array, piece: Array) -> Array:
        """Return `array` with `piece` written into it, in place if nothing else needs it."""

    def full(self, shape: Shape, dtype: str, value: float) -> Array:
        """Return an array that is filled with `value`.

        It has to depend on the loop's inputs, or a compiler makes those of all loops at once.
        """

    def combine(self, total: Array, part: Array, combine: Combine) -> Array:
        """Return the sum, the maximum or the minimum. A "mean" is summed."""

    def repeat(
        self, trips: int, step: Callable[[Array, list[Array]], list[Array]], carry: list[Array]
    ) -> list[Array]:
        """Return `carry` after `carry = step(trip, carry)`, in a loop that compiles once."""


class Fusion(NamedTuple):
    """The compiled stretches of a loop's trip, for a framework that runs kernels one by one."""

    stretches: Mapping[int, Fused]
    """By the index of the first operation."""
    kit: Kit
    """One that overwrites nothing."""


class InPlace(NamedTuple):
    """What spares copies in a framework whose arrays have strides and can be written to."""

    add_product: Callable[[Array, Array, Array], object]
    """Does `total += a @ b`."""
    full: Sequence[Callable[[Shape, str, float], Array]]
    """For each result, what stands in for `Kit.full` and lays it out as its users expect."""


def fused_in(
    loop: SliceLoop, rates: Rates, can_fuse: Callable[[Op], bool], compiler: Compiler, spare: int
) -> dict[int, Fused]:
    """Choose stretches with which a trip takes at most `spare` bytes more than without them."""
    trip = one_trip(loop, Sliceable(Graph((), (), (), ()), rates))
    trip = replace(trip, ops=trip.ops[: len(loop.ops)])

    def is_same_in_all_trips(op: Op) -> bool:
        return can_fuse(op) and not _placed(loop, op)

    schedule = with_frees(trip, range(len(trip.ops)))
    found = stretches(trip, schedule, is_same_in_all_trips, spare, kept=loop.outputs)
    return {schedule[each.start].target: Fused(each, loop.ops, compiler) for each in found}


def run_in_slices(
    loop: SliceLoop,
    inputs: Sequence[Array],
    kit: Kit,
    fusion: Fusion | None = None,
    in_place: InPlace | None = None,
) -> list[Array]:
    """Return the results of a loop."""
    makers = {value: op for op in loop.ops for value in op.outputs}
    last_use = {v: index for index, op in enumerate(loop.ops) for v in (*op.inputs, *op.outputs)}
    results = [_Result(loop.pieces[value], makers[value], loop.length) for value in loop.outputs]

    def slices(first: int, rows: int) -> Callable[[Array, list[Array]], list[Array]]:
        def step(trip: Array, carry: list[Array]) -> list[Array]:
            start, totals = first + trip * rows, dict(zip(loop.outputs, carry, strict=True))
            arrays = dict(zip(loop.inputs, inputs, strict=True))
            done = 0
            for index, op in enumerate(loop.ops):
                if fusion and (fused := fusion.stretches.get(index)):
                    apply = partial(_run, loop, start=start, rows=rows, kit=fusion.kit)
                    done = fused.stretch.members[-1] + 1 if fused.run(arrays, apply) else done
                if in_place and op.outputs[0] in loop.accumulated:
                    in_place.add_product(
                        totals[op.outputs[0]], *(arrays[value] for value in op.inputs)
                    )
                elif index >= done:
                    made = _run(loop, op, [arrays[value] for value in op.inputs], start, rows, kit)
                    arrays.update(zip(op.outputs, made, strict=True))
                    del made
                for value in (each for each in op.outputs if each in totals and each in arrays):
                    result = results[loop.outputs.index(value)]
                    totals[value] = result.add(totals[value], arrays[value], start, rows, kit)
                for value in (*op.inputs, *op.outputs):  # an eager framework frees them now
                    if last_use[value] == index:
                        arrays.pop(value, None)
            return list(totals.values())

        return step

    trips, remainder = divmod(loop.length, loop.rows)
    fills = in_place.full if in_place else [None] * len(results)
    totals = [result.empty(kit, full) for result, full in zip(results, fills, strict=True)]
    totals = kit.repeat(trips, slices(0, loop.rows), totals)
    if remainder:
        totals = kit.repeat(1, slices(loop.length - remainder, remainder), totals)
    return [result.finish(total, kit) for result, total in zip(results, totals, strict=True)]


def _run(
    loop: SliceLoop, op: Op, inputs: list[Array], start: Array, rows: int, kit: Kit
) -> Sequence[Array]:
    made = loop.pieces[op.outputs[0]]
    shape = made.shape(rows)
    if op.source == MADE and op.kind == "view":
        return [kit.broadcast(inputs[0], shape)]
    if op.source == MADE and op.kind == "slice":
        return [kit.reshape(_taken(inputs[0], made, loop.length, start, rows, kit), shape)]
    if op.kind == "pack":
        return [kit.pack(inputs[0])]
    if op.kind == "unpack":
        return [kit.unpack(inputs[0], shape[-1])]
    if op.kind == "random" and made.factor:
        before, after = made.factor.around(made.whole.shape)
        return [kit.draw(op, inputs, shape, Window(before, loop.length, after, start, rows))]
    if op.axes is None or (factor := _placed(loop, op)) is None:
        return kit.run(op, inputs, shape)
    span, border = Span(factor, loop.length, start, rows), op.axes.border
    if border and factor.axis == border.axis:
        is_crop = border.before + border.after < 0
        return [inputs[border.place] if is_crop else kit.pad(op, inputs, span)]
    return [kit.run_at(op, inputs, shape, span)]


def _placed(loop: SliceLoop, op: Op) -> Factor | None:
    """Return the sliced axis of a traced operation that has to know where its slice lies."""
    factors = [loop.pieces[value].factor for value in (*op.inputs, *op.outputs)]
    if op.axes is None or not any(factors):
        return None
    labels, border = (*op.axes.inputs, *op.axes.outputs), op.axes.border
    factor, letters = next((f, each) for f, each in zip(factors, labels, strict=True) if f)
    is_at_border = border and factor.axis == border.axis
    return factor if is_at_border or letters[factor.axis] in op.axes.by_position else None


def _taken(array: Array, piece: Piece, length: int, start: Array, rows: int, kit: Kit) -> Array:
    factor = piece.factor
    assert factor is not None
    apart, axis = factor.apart(piece.whole.shape, factor.own_rows(length))
    if any(factor.margins):
        return kit.take_nearest(kit.reshape(array, apart), axis, start - factor.margins[0], rows)
    return kit.take(kit.reshape(array, apart), axis, start, rows)


def _neutral(dtype: str, combine: Combine) -> float:
    """Return the value that leaves any other as it is when the two are combined."""
    if dtype == "bool":
        return combine == "min"
    if combine in ("sum", "mean"):
        return 0
    if "float" in dtype:
        return math.inf if combine == "min" else -math.inf
    return int(np.iinfo(dtype).max if combine == "min" else np.iinfo(dtype).min)


class _Result:
    """Collects one result of a loop from its slices."""

    def __init__(self, piece: Piece, maker: Op, length: int) -> None:
        self._whole, self._factor, self._length = piece.whole, piece.factor, length
        self._combine: Combine = maker.axes.combine if maker.axes and not piece.factor else "sum"
        is_widened = piece.factor is None and is_narrow(piece.whole)
        self._dtype = "float32" if is_widened else piece.whole.dtype

    def empty(self, kit: Kit, full: Callable[[Shape, str, float], Array] | None) -> Array:
        shape, neutral = self._whole.shape, _neutral(self._dtype, self._combine)
        if self._factor:
            shape, _ = self._factor.apart(shape, self._length)
        if full and math.prod(shape) == math.prod(self._whole.shape):  # it has no margins
            return kit.reshape(full(self._whole.shape, self._dtype, neutral), shape)
        return kit.full(shape, self._dtype, neutral)

    def add(self, total: Array, part: Array, start: Array, rows: int, kit: Kit) -> Array:
        if self._factor:
            shape, axis = self._factor.apart(self._whole.shape, rows)
            return kit.put(total, axis, start, kit.reshape(part, shape))
        part = kit.cast(part, self._dtype)
        if self._combine == "mean":
            part = part * (rows / self._length)
        return kit.combine(total, part, self._combine)

    def finish(self, total: Array, kit: Kit) -> Array:
        if (factor := self._factor) and any(factor.margins):
            _, axis = factor.apart(self._whole.shape, self._length)
            total = kit.take_nearest(total, axis, factor.margins[0], factor.own_rows(self._length))
        return kit.cast(kit.reshape(total, self._whole.shape), self._whole.dtype)
