"""Gives each loop of a sliced graph its rows, its order, its memory and its time."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from lowtide.graph import MADE, Graph, Op, Piece, SliceLoop, Value
from lowtide.graph.costs import Rates, seconds_with_memory
from lowtide.planning.ordering import frugal_order
from lowtide.planning.schedule import with_frees
from lowtide.planning.simulator import simulate

# Every slice reads the loop's shared inputs and adds to its sums, so thin slices are slow.
_SLOWEST = 2  # times what a loop takes in one slice
_SUM_BYTES = 4
_FAR_OFF = 1.3
_MATRIX_PRODUCT = "mk", "kn"


@dataclass(frozen=True)
class Sliceable:
    """A step as the slicing pass needs it."""

    graph: Graph
    """Before fusion."""
    rates: Rates
    fused: Callable[[Graph], Graph] = lambda graph: graph
    """Groups a graph's operations as the step's compiler would. It may not look up a `source`."""
    cotangents: Sequence[int] = ()
    """The inputs that arrive only after the forward pass, if that is a program of its own."""
    kit_scratch: Callable[[Op, SliceLoop], int] = lambda op, loop: 0
    """The bytes that the backend's kit adds to run an operation on a slice, as it may for a draw.

    It may not look up a `source`.
    """
    has_free_loops: bool = False
    """Whether a loop takes no compiling, so that a single operation may get one for its scratch."""
    accumulates: bool = False
    """Whether the backend has a matrix product that adds to a given matrix."""


class Price(NamedTuple):
    scratch: int
    cost: float


class Pricer:
    """Prices loops. Those that differ only in names, as a model's blocks do, share a price."""

    def __init__(self, step: Sliceable) -> None:
        self._step = step
        self._estimate, self._order = cache(self._estimate_of), cache(self._order_of)
        self._corrections: dict[tuple[Piece, ...], float] = {}

    def learn(self, priced: Graph, measured: Graph) -> bool:
        """Correct later prices by what a compiler has said of loops. True if they were far off."""
        before = {op.outputs: op.scratch for op in priced.ops if op.loop}
        factors = {
            op.loop.pieces: op.scratch / max(1, before[op.outputs])
            for op in measured.ops
            if op.loop
        }
        for pieces, factor in factors.items():
            self._corrections[pieces] = self._corrections.get(pieces, 1) * factor
        return max(factors.values()) > _FAR_OFF

    def within(self, graph: Graph, room: int) -> Graph:
        """Give each loop the fewest slices with which it holds at most `room` bytes for them."""
        return self.counted(graph, lambda loop: self.fewest(loop, room))

    def counted(self, graph: Graph, count_for: Callable[[SliceLoop], int]) -> Graph:
        """Give each loop a number of slices."""

        def priced(op: Op) -> Op:
            if op.loop is None:
                return op
            loop = _accumulating(op.loop) if self._step.accumulates else op.loop
            loop = _in_slices(loop, count_for(loop))
            bare = _nameless(loop)
            ordered = replace(loop, ops=tuple(loop.ops[index] for index in self._order(bare)))
            scratch, cost = self._price(bare)
            return replace(op, loop=ordered, scratch=scratch, cost=cost)

        return replace(graph, ops=tuple(map(priced, graph.ops)))

    def fewest(self, loop: SliceLoop, room: int) -> int:
        """Return the fewest slices that fit in `room`, or else the most that are not too slow."""
        bare, counts = _nameless(loop), range(2, loop.length + 1)
        slowest = _SLOWEST * self._price(_in_slices(bare, 1)).cost

        def is_enough(count: int) -> bool:
            fits = self._price(_in_slices(bare, count)).scratch <= room
            return fits or self._price(_in_slices(bare, count + 1)).cost > slowest

        return counts[min(bisect.bisect_left(counts, True, key=is_enough), len(counts) - 1)]

    def _order_of(self, loop: SliceLoop) -> list[int]:
        order = frugal_order(one_trip(loop, self._step))
        return [index for index in order if index < len(loop.ops)]

    def _price(self, loop: SliceLoop) -> Price:
        scratch, cost = self._estimate(loop)
        return Price(int(scratch * self._corrections.get(loop.pieces, 1)), cost)

    def _estimate_of(self, loop: SliceLoop) -> Price:
        body = self._step.fused(one_trip(loop, self._step))
        simulation = simulate(body, with_frees(body, frugal_order(body)))
        buffers = sum(_buffer(loop.pieces[value], loop.length) for value in loop.outputs)
        return Price(simulation.peak - body.resident + buffers, simulation.cost * loop.count)


def _buffer(result: Piece, length: int) -> int:
    """Return the bytes in which a result is collected, if that is not the result itself."""
    if result.factor:
        return result.size(length, length) if any(result.factor.margins) else 0
    return math.prod(result.whole.shape) * _SUM_BYTES if is_narrow(result.whole) else 0


def is_narrow(value: Value) -> bool:
    """Whether a sum of such values over the slices is kept in float32."""
    return "float" in value.dtype and value.size < _SUM_BYTES * math.prod(value.shape)


def _accumulating(loop: SliceLoop) -> SliceLoop:
    """Let matrix products add straight to the sums over slices, as for a weight's gradient."""
    used = {value for op in loop.ops for value in op.inputs}
    products = {op.outputs[0] for op in loop.ops if op.axes and op.axes.inputs == _MATRIX_PRODUCT}
    sums = (value for value in loop.outputs if loop.pieces[value].factor is None)
    wide = (value for value in sums if not is_narrow(loop.pieces[value].whole))
    return replace(loop, accumulated=tuple(sorted(products.intersection(wide) - used)))


def _in_slices(loop: SliceLoop, count: int) -> SliceLoop:
    return replace(loop, rows=-(-loop.length // count))


def _nameless(loop: SliceLoop) -> SliceLoop:
    ops = (replace(op, name="", source=min(op.source, 0)) for op in loop.ops)
    return replace(loop, ops=tuple(ops))


def one_trip(loop: SliceLoop, step: Sliceable) -> Graph:
    """Return one trip of a loop. After the loop's own operations come those that store results."""
    share, rates = loop.rows / loop.length, step.rates

    def sliced(piece: Piece) -> Value:
        size = piece.size(loop.rows, loop.length)
        return replace(piece.whole, size=size, shape=piece.shape(loop.rows))

    values, wholes = list(map(sliced, loop.pieces)), [piece.whole for piece in loop.pieces]

    def time_of(op: Op, among: list[Value]) -> float:
        return seconds_with_memory(op, among, rates, in_place=bool(op.reuses))

    def scratch_of(op: Op) -> int:
        """Most scratch is copies of operands, of which only the sliced ones shrink."""
        operands = (*op.inputs, *op.outputs)
        part, whole = (sum(among[v].size for v in operands) for among in (values, wholes))
        return op.fixed_scratch + (op.scratch - op.fixed_scratch) * part // max(1, whole)

    def scaled(op: Op) -> Op:
        if not any(loop.pieces[value].factor for value in (*op.inputs, *op.outputs)):
            return replace(op, cost=time_of(op, values)) if op.source == MADE else op
        work, made = op.work, loop.pieces[op.outputs[0]]
        # A draw may take a kernel for each stretch of its slice that lies together in the whole.
        is_draw = op.kind == "random" and made.factor
        stretches = made.factor.around(made.whole.shape)[0] if made.factor and is_draw else 0
        work = work._replace(
            flops=work.flops * share,
            functions=int(work.functions * share),
            draws=int(work.draws * share),
            traffic=int(work.traffic * share),
            launches=work.launches + stretches,
        )
        scratch = scratch_of(op) + step.kit_scratch(op, loop)
        part = replace(op, work=work, scratch=scratch)
        correction = 1 if op.source == MADE else op.cost / time_of(op, wholes)
        return replace(part, cost=correction * time_of(part, values))

    def stored(value: int) -> Op:
        passes = 2 if loop.pieces[value].factor else 3
        cost = rates.seconds(0, passes * values[value].size)
        return Op("store", (value,), cost=cost, effect=True)

    stores = (stored(value) for value in loop.outputs if value not in loop.accumulated)
    held = (replace(x, size=0) if v in loop.accumulated else x for v, x in enumerate(values))
    return Graph(tuple(held), (*map(scaled, loop.ops), *stores), loop.inputs, ())
