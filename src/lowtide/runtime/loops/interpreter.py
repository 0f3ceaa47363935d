"""Follows a LoopPlan's moves, as while loops of a framework.

The moves are a table in a tensor, so the traced program has the same size for any length, and the
plan may be made as late as when it runs. A backend supplies the step, as `Run` and `Reverse`, and
the stores that hold snapshots and residuals.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowtide.graph.loop_body import Sources
from lowtide.planning.loops import LoopPlan
from lowtide.runtime.loops.arrays import Arrays, Tensor, Tensors
from lowtide.runtime.loops.stores import ArrayStore, Collector, Contents, Stack


class Stepped(NamedTuple):
    """What one run of the step returns."""

    state: Tensors
    y: Tensors
    """Empty unless it is the step's first run."""
    residuals: Tensors
    """Empty unless the step is taped."""


Run = Callable[[Tensor, Tensors, bool, bool], Stepped]
"""Takes a position in `xs`, the state, whether it is the step's first run, and if it is taped."""
Reverse = Callable[[Tensor, Tensors, dict[int, Tensor]], Mapping[int, Any]]
"""From a position, that step's residuals and the carry's cotangents to the gradients of the
step's arguments. Both are keyed by position. A part of the carry may lack a gradient."""


class LoopMove(NamedTuple):
    """A row of the table as integers, or the whole table as vectors.

    The columns are kept apart so that a compiler sees when every move runs one step, as for
    `microbatch`. XLA then removes the inner loops, and with them the tape.
    """

    start: Tensor
    """The first step that it runs."""
    steps: Tensor
    pushes: Tensor
    """1 if it pushes the state after those steps, and 0 if it pops its snapshot and tapes them."""
    depth: Tensor
    """The slot of the snapshot that it starts from."""


class Moves(NamedTuple):
    """A plan as integer tensors."""

    table: LoopMove
    turn: Tensor
    """The first move that tapes, in which the forward pass ends."""
    length: Tensor


class Kept(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    snapshots: Contents
    tape: Contents


class Progress(NamedTuple):
    """How far the backward pass has followed the moves."""

    move: Tensor
    """The next one."""
    start: Tensor
    """How many steps come before those on the tape."""
    taped: Tensor
    """How many steps are on the tape."""
    snapshots: Contents
    tape: Contents


class _Totals(NamedTuple):
    """The gradients so far, for each kind of `Sources`."""

    carried: dict[int, Tensor]
    summed: dict[int, Tensor]
    stacked: Contents


@dataclass(frozen=True)
class Gradient:
    """What a backward pass is to compute."""

    reverse: Reverse
    sources: Sources
    arguments: Sequence[Any]
    """The loop's arguments. Only the shapes and dtypes of the carried and summed ones count."""
    cotangents: Mapping[int, Tensor]
    """Those of the loop's results that have one, by position."""
    items: Collector
    """Takes the gradients of `sources.stacked`."""
    truncate: int | None
    stop: Tensor | None = None
    """If set, the steps before this one are not reversed, and their snapshots not removed."""


def turn_of(plan: LoopPlan) -> int:
    """Return the index of the move in which the forward pass ends."""
    return next(index for index, size in enumerate(plan.moves) if size <= 0)


def move_table(plan: LoopPlan) -> LoopMove:
    """Return the plan's moves as NumPy vectors of int32."""
    columns = np.empty((len(LoopMove._fields), len(plan.moves)), np.int32)
    starts = [0]
    for index, size in enumerate(plan.moves):
        columns[:, index] = LoopMove(starts[-1], abs(size), pushes=size > 0, depth=len(starts) - 1)
        if size > 0:
            starts.append(starts[-1] + size)
        else:
            starts.pop()
    return LoopMove._make(columns)


@dataclass(frozen=True)
class Interpreter:
    """Traces the passes of one loop."""

    arrays: Arrays
    moves: Moves
    run: Run
    snapshots: Stack | None
    """None where it is known, while tracing, that the plan tapes every step at once."""
    tape: Stack
    from_end: bool
    """Whether the first step has the last item."""
    cond: Callable[[Tensor, Callable[[], Any], Callable[[], Any]], Any] | None = None
    """A conditional that copies no store, given together with `snapshots`. Without one, the steps
    that the forward pass taped are reversed by a loop of their own, which compiles once more."""

    def forward_only(self, state: Tensors, ys: Collector) -> tuple[Tensors, Tensors]:
        """Return the final state and the joined ys. It needs no moves, and keeps nothing."""
        start = self.arrays.integers(0)
        state, collected, _ = self._advance(start, self.moves.length, state, ys, ys.empty())
        return state, ys.join(collected)

    def forward(self, state: Tensors, ys: Collector) -> tuple[Tensors, Tensors, Kept]:
        """Return the final state, the joined ys, and what the backward pass starts from."""
        stack, turn = self.snapshots, self.moves.turn
        state, collected, snapshots = list(state), ys.empty(), []
        if stack is not None:

            def push(index: Tensor, state: Tensors, collected: Any, snapshots: Any) -> Any:
                move = self._move(index)
                snapshots = stack.write(snapshots, move.depth, state)
                state, collected, _ = self._advance(move.start, move.steps, state, ys, collected)
                return index + 1, state, collected, snapshots

            begun = self.arrays.integers(0), state, collected, stack.empty()
            _, state, collected, snapshots = self.arrays.while_loop(
                lambda index, *_: index < turn, push, begun
            )
        move = self._move(turn)
        state, collected, tape = self._advance(
            move.start, move.steps, state, ys, collected, self.tape.empty()
        )
        return state, ys.join(collected), Kept(snapshots, tape)

    def resumed(self, kept: Kept) -> Progress:
        """Return the start of a backward pass that follows `forward`."""
        move = self._move(self.moves.turn)
        return Progress(self.moves.turn + 1, move.start, move.steps, kept.snapshots, kept.tape)

    def afresh(self, state: Tensors) -> Progress:
        """Return the start of a backward pass that has only the loop's initial state."""
        assert self.snapshots is not None
        zero = self.arrays.integers(0)
        snapshots = self.snapshots.write(self.snapshots.empty(), zero, state)
        return Progress(
            move=zero,
            start=self.moves.length,
            taped=zero,
            snapshots=snapshots,
            tape=self.tape.empty(),
        )

    def backward(self, progress: Progress, gradient: Gradient) -> dict[int, Tensor]:
        """Return the gradients of the loop's arguments, by position."""
        arrays, stop = self.arrays, gradient.stop

        def unwind(progress: Progress, totals: _Totals) -> tuple[Progress, _Totals]:
            def goes_on(taped: Tensor, *_: Any) -> Tensor:
                return taped > 0 if stop is None else (taped > 0) & (progress.start + taped > stop)

            def reverse(taped: Tensor, tape: Contents, totals: _Totals) -> Any:
                slot = taped - 1
                tape, residuals = self.tape.read(tape, slot, remove=True)
                totals = self._reversed(gradient, progress.start + slot, residuals, totals)
                return slot, tape, totals

            begun = progress.taped, progress.tape, totals
            taped, tape, totals = arrays.while_loop(goes_on, reverse, begun)
            return progress._replace(taped=taped, tape=tape), totals

        def has_steps_left(progress: Progress, _: _Totals) -> Tensor:
            left = progress.start + progress.taped
            return left > 0 if stop is None else (left > 0) & (left > stop)

        def stretch(progress: Progress, totals: _Totals) -> tuple[Progress, _Totals]:
            if self.cond is None:
                return unwind(self._refilled(progress), totals)
            is_ready = progress.taped > 0
            ready = self.cond(is_ready, lambda: progress, lambda: self._refilled(progress))
            return unwind(ready, totals)

        totals = self._initial_totals(gradient)
        if self.cond is None:
            progress, totals = unwind(progress, totals)
        if self.snapshots is not None:
            _, totals = arrays.while_loop(has_steps_left, stretch, (progress, totals))
        stacked = zip(gradient.sources.stacked, gradient.items.join(totals.stacked), strict=True)
        return {**totals.carried, **totals.summed, **dict(stacked)}

    def _initial_totals(self, gradient: Gradient) -> _Totals:
        def zeros(place: int) -> Tensor:
            return self.arrays.zeros_like(gradient.arguments[place])

        given, sources = gradient.cotangents, gradient.sources
        return _Totals(
            carried={i: given[i] if i in given else zeros(i) for i in sources.carried},
            summed={i: zeros(i) for i in sources.summed},
            stacked=gradient.items.empty(),
        )

    def _reversed(
        self, gradient: Gradient, at: Tensor, residuals: Tensors, totals: _Totals
    ) -> _Totals:
        """Reverse the step `at`, and return the totals with its gradients in them."""
        arrays, truncate = self.arrays, gradient.truncate
        found = gradient.reverse(self._item_of(at), residuals, totals.carried)

        def passed_back(place: int) -> Tensor:
            if place not in found:
                return arrays.zeros_like(totals.carried[place])
            if not truncate:
                return found[place]
            is_cut = (at > 0) & (at % truncate < 1)  # in TensorFlow 1, == compares identities
            return arrays.where(is_cut, arrays.zeros_like(found[place]), found[place])

        item = [found[place] for place in gradient.sources.stacked]
        return _Totals(
            carried={place: passed_back(place) for place in totals.carried},
            summed={place: arrays.add(old, found[place]) for place, old in totals.summed.items()},
            stacked=gradient.items.write(totals.stacked, self._item_of(at), item),
        )

    def _refilled(self, progress: Progress) -> Progress:
        """Follow the moves until steps are on the tape again."""
        stack = self.snapshots
        assert stack is not None

        def push(index: Tensor, snapshots: Contents) -> Any:
            move = self._move(index)
            snapshots, state = stack.read(snapshots, move.depth, remove=False)
            state, _, _ = self._advance(move.start, move.steps, state)
            return index + 1, stack.write(snapshots, move.depth + 1, state)

        index, snapshots = self.arrays.while_loop(
            lambda index, _: self.moves.table.pushes[index] > 0,
            push,
            (progress.move, progress.snapshots),
        )
        move = self._move(index)
        snapshots, state = stack.read(snapshots, move.depth, remove=True)
        *_, tape = self._advance(move.start, move.steps, state, tape=progress.tape)
        return Progress(index + 1, move.start, move.steps, snapshots, tape)

    def _advance(
        self,
        start: Tensor,
        steps: Tensor,
        state: Tensors,
        ys: Collector | None = None,
        collected: Contents = (),
        tape: Contents | None = None,
    ) -> tuple[Tensors, Contents, Contents]:
        """Run some steps, and return the state, `collected` and `tape` after them.

        With `ys` it is these steps' first run, and with a `tape` they are taped.
        """
        is_taped = tape is not None

        def step(count: Tensor, state: Tensors, collected: Contents, tape: Contents) -> Any:
            at = self._item_of(start + count)
            stepped = self.run(at, state, ys is not None, is_taped)
            if ys is not None:
                collected = ys.write(collected, at, stepped.y)
            if is_taped:
                tape = self.tape.write(tape, count, stepped.residuals)
            return count + 1, stepped.state, collected, tape

        begun = self.arrays.integers(0), list(state), collected, tape if is_taped else ()
        _, state, collected, tape = self.arrays.while_loop(lambda n, *_: n < steps, step, begun)
        return state, collected, tape

    def _item_of(self, step: Tensor) -> Tensor:
        return self.moves.length - 1 - step if self.from_end else step

    def _move(self, index: Tensor) -> LoopMove:
        return LoopMove._make(column[index] for column in self.moves.table)


def fixed_interpreter(
    arrays: Arrays,
    plan: LoopPlan,
    run: Run,
    snapshots: Stack,
    residuals_like: Sequence[Any],
    from_end: bool,
) -> Interpreter:
    """Return an interpreter for a plan that is known while tracing, with its tape in arrays.

    `snapshots` needs `snapshot_slots(plan)` slots.
    """
    moves, tape = fixed_moves(arrays, plan), ArrayStore(arrays, -min(plan.moves), residuals_like)
    return Interpreter(arrays, moves, run, snapshots if turn_of(plan) else None, tape, from_end)


def fixed_moves(arrays: Arrays, plan: LoopPlan) -> Moves:
    """Return the moves of a plan that is known while tracing."""
    turn = turn_of(plan)
    length = sum(abs(size) for size in plan.moves[: turn + 1])
    return Moves(
        table=LoopMove._make(map(arrays.integers, move_table(plan))),
        turn=arrays.integers(turn),
        length=arrays.integers(length),
    )


def snapshot_slots(plan: LoopPlan) -> int:
    """Count the slots that a plan fills. The state that is about to be taped from takes one."""
    return plan.snapshots + 1
