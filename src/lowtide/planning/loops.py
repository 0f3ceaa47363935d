"""Schedules for the gradient of a loop of equal steps.

A snapshot is the state before a step, from which steps can run again. A taped step holds what
its gradient needs. With room for one taped step this is Revolve (Griewank and Walther, 2000),
and optimal. With more, whatever the snapshots leave free tapes the steps just before the backward
pass (after Gruslys et al., 2016); tapes never stand in for snapshots, which their programme allows.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MOST_REPEATS = 10
"""A budget never makes a step run more often than this again; that is about four times the time."""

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

    @property
    def fixed(self) -> int:
        return self.visible + self.working


@dataclass(frozen=True)
class LoopPlan:
    moves: list[int]
    """On a stack of snapshots that starts with the initial state. +n runs n steps from the top one
    and pushes the result. -n pops one, tapes n steps from it, and reverses them. The forward pass
    ends in the middle of the first such move."""
    peak: int
    held: int
    """Bytes between the forward and the backward pass."""
    snapshots: int
    """The most that wait at a time."""

    @property
    def runs(self) -> int:
        """How many steps run forward in all."""
        return sum(map(abs, self.moves))


def plan_within(length: int, footprint: Footprint, budget: int) -> LoopPlan | None:
    """The plan with the fewest repeats that fits."""
    room = budget - footprint.fixed
    if length * footprint.taped <= room:
        return _plan([-length], footprint)
    capacities = _capacities(length, footprint, room)
    reach = _reach(length, capacities, MOST_REPEATS)
    return _plan(_moves(length, reach), footprint) if reach else None


def plan_with_snapshots(length: int, footprint: Footprint, snapshots: int) -> LoopPlan:
    """One taped step at a time. The initial state counts as a snapshot."""
    capacities = np.ones(max(1, min(snapshots, length)), np.int64)
    return _plan(_moves(length, _reach(length, capacities, length)), footprint)


def least_budget(length: int, footprint: Footprint, repeats: int) -> int:
    """In which no step runs again more than `repeats` times."""
    everything = length * footprint.taped

    def is_enough(room: int) -> bool:
        return bool(_reach(length, _capacities(length, footprint, room), repeats))

    return footprint.fixed + bisect_left(range(everything), True, key=is_enough)


def _capacities(length: int, footprint: Footprint, room: int) -> Counts:
    """How many steps can be taped beside one snapshot, beside two, and so on."""
    taped, snapshot = footprint.taped, footprint.snapshot
    most = (room - taped) // snapshot if snapshot else length * (room >= taped)
    held = np.arange(1, min(most, length) + 1, dtype=np.int64)
    return (room - held * snapshot) // taped


def _reach(length: int, capacities: Counts, repeats: int) -> list[Counts]:
    """`[r][j]`: the longest stretch that starts at snapshot j and needs only r repeats.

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
        stretches.append((steps - first, depth + (steps - first > limits[0])))
    return moves


def _plan(moves: list[int], footprint: Footprint) -> LoopPlan:
    waiting, deepest, held = 0, 0, []
    for move in moves:
        deepest = max(deepest, waiting)
        if move <= 0:
            held.append(waiting * footprint.snapshot - move * footprint.taped)
        waiting += 1 if move > 0 else -1
    return LoopPlan(moves, footprint.fixed + max(held), held[0], deepest)
