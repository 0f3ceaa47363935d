"""Schedules for the gradient of a loop of equal steps.

A snapshot is the state before a step, from which steps can run again. A taped step holds what
its gradient needs. With room for one taped step this is Revolve (Griewank and Walther, 2000),
and optimal. With more, whatever the snapshots leave free tapes the steps just before the backward
pass (after Gruslys et al., 2016); tapes never stand in for snapshots, which their programme allows.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

MOST_REPEATS = 10
"""A budget never makes a step run more often than this again; that is about four times the time."""

_TAPE_LENGTHS = 48  # that are tried where the tape's length is fixed

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Footprint:
    """The memory of a loop, in bytes."""

    visible: int
    """Its results, their gradients, and the gradients that it returns."""
    working: int
    """What running or reversing one step takes besides."""
    snapshot: int
    taped: int
    guesses: tuple[str, ...] = ()
    slots: bool = False
    """Whether snapshots and taped steps each fill an array of a fixed size, as under XLA."""
    pooled_whole: bool = False
    """Whether all of it is one allocation from a pool, whose rounding then cannot even out."""
    stacked: int = 0
    """The part of `visible` that is there because every step returns a result."""
    can_swap: bool = True
    one_step: int = 0
    """What one step and its gradient take, without the loop's own tensors."""
    operations: int = 0
    """In one step and its gradient."""

    @property
    def fixed(self) -> int:
        return self.visible + self.working


@dataclass(frozen=True)
class LoopPlan:
    """How a loop is run and reversed, and the memory that this takes."""

    moves: list[int]
    """They work on a stack of snapshots that starts with the initial state. +n runs n steps from
    the top one and pushes the result. -n pops one, tapes n steps from it, and reverses them. The
    forward pass ends in the middle of the first such move."""
    peak: int
    held: int
    """Bytes between the forward and the backward pass."""
    snapshots: int
    """The most that wait at a time."""
    limit: int | None = field(default=None, compare=False)
    """The loop's own budget, if it has one."""

    @property
    def runs(self) -> int:
        """How many steps run forward in all."""
        return sum(map(abs, self.moves))


def plan_within(length: int, footprint: Footprint, budget: int) -> LoopPlan | None:
    """Return the plan with the fewest repeats that fits."""
    room = budget - footprint.fixed
    if length * footprint.taped <= room:
        return _plan([-length], footprint)
    reaches = [r for c in _choices(length, footprint, room) if (r := _reach(length, c))]
    fewest = min(map(len, reaches), default=0)
    plans = (_plan(_moves(length, reach), footprint) for reach in reaches if len(reach) == fewest)
    return min(plans, key=lambda plan: plan.runs, default=None)


def plan_with_snapshots(length: int, footprint: Footprint, snapshots: int) -> LoopPlan:
    """Return the plan that tapes one step at a time. The initial state counts as a snapshot."""
    capacities = np.ones(max(1, min(snapshots, length)), np.int64)
    return _plan(_moves(length, _reach(length, capacities, length)), footprint)


def least_budget(length: int, footprint: Footprint, repeats: int) -> int:
    """Return the least budget in which no step runs again more than `repeats` times."""
    everything = length * footprint.taped

    def is_enough(room: int) -> bool:
        return any(_reach(length, each, repeats) for each in _choices(length, footprint, room))

    return footprint.fixed + bisect_left(range(everything), True, key=is_enough)


def _choices(length: int, footprint: Footprint, room: int) -> Iterator[Counts]:
    """Yield ways to divide `room`: how many steps can be taped beside 1 snapshot, 2, and so on."""
    taped, snapshot = footprint.taped, footprint.snapshot

    def snapshots_beside(steps: int, reserved: int = 0) -> int:
        left = room - steps * taped - reserved
        return 0 if left < 0 else min(left // snapshot if snapshot else length, length)

    if not footprint.slots:
        held = np.arange(1, snapshots_beside(1) + 1, dtype=np.int64)
        yield (room - held * snapshot) // taped
        return
    for steps in np.unique(np.geomspace(1, max(1, length), _TAPE_LENGTHS).round()).astype(int):
        # The state from which steps are about to be taped takes a slot too.
        yield np.full(snapshots_beside(int(steps), snapshot), steps, np.int64)


def _reach(length: int, capacities: Counts, repeats: int = MOST_REPEATS) -> list[Counts]:
    """Return, at `[r][j]`, the longest stretch that starts at snapshot j and needs only r repeats.

    Such a stretch is one with r - 1 repeats at each depth from j to some last one, and then a
    piece that is taped at once. Empty if `repeats` are too few for `length`.
    """
    reach = [capacities]
    while len(capacities) and reach[-1][0] < length and len(reach) <= repeats:
        sums = np.cumsum(reach[-1])
        best_end = np.maximum.accumulate((sums + capacities)[::-1])[::-1]
        reach.append(np.minimum(best_end - sums + reach[-1], length))
    return reach if len(capacities) and reach[-1][0] >= length else []


def _moves(length: int, reach: list[Counts]) -> list[int]:
    """Return the moves of a `LoopPlan`, by splitting each stretch until it can be taped."""
    by_depth: list[list[int]] = np.transpose(reach).tolist()
    moves, stretches = [], [(length, 0)]
    while stretches:
        steps, depth = stretches.pop()
        limits = by_depth[depth]
        repeats = bisect_left(limits, steps)
        if not repeats:
            moves.append(-steps)
            continue
        # The later part gets at least all that it could do with one repeat fewer.
        cheaper = limits[repeats - 1] - (limits[repeats - 2] if repeats > 1 else 0)
        first = min(limits[repeats - 1], steps - cheaper)
        moves.append(first)
        stretches.append((first, depth))
        rest = steps - first
        stretches.append((rest, depth + 1 if rest > limits[0] else depth))
    return moves


def _plan(moves: list[int], footprint: Footprint) -> LoopPlan:
    waiting, deepest, held = 0, 0, []
    for move in moves:
        deepest = max(deepest, waiting)
        if move <= 0:
            held.append(waiting * footprint.snapshot - move * footprint.taped)
        waiting += 1 if move > 0 else -1
    if footprint.slots:
        slots = deepest + 1 if deepest else 0  # one is for the state that is about to be taped
        longest_tape = -min(moves)
        held = [slots * footprint.snapshot + longest_tape * footprint.taped]
    return LoopPlan(moves, peak=footprint.fixed + max(held), held=held[0], snapshots=deepest)
