"""Lowers a plan's peak one move at a time, cheapest memory first.

A move frees a buffer across the current peak and makes it again before its next use, along
with whichever of its ancestors are not worth keeping for that. Moves are ranked by memory
saved per second spent, after Dynamic Tensor Rematerialization (Kirisame et al., 2021), with
memory priced highest where the plan is fullest. The search is greedy and proves nothing
about optimality. It never sees the budget, so every budget picks from the same sequence.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowtide.planning.timeline import Timeline

_STRIDE = 0.96  # each round aims at this share of the current peak
_FINEST_STRIDE = 0.995
_SPACING = 0.99  # plans closer than this are not worth telling apart
_PRICE_RANGE = 0.15  # memory this share below the peak is e times cheaper
_MOST_ANCESTORS = 512


class _Move(NamedTuple):
    worth: float
    add: list[int]
    remove: list[int]


def descend(timeline: Timeline, cost_limit: float) -> Iterator[int]:
    """Change `timeline` in place, yielding its peak each time that is notably lower."""
    if not timeline.n:
        return
    reported = peak = int(timeline.profile().max())
    stride = _STRIDE
    while peak and timeline.cost <= cost_limit:
        ceiling = int(peak * stride)
        start = peak
        while peak > ceiling and timeline.cost <= cost_limit:
            moved = False
            for peak in _relieve(timeline, ceiling):
                moved = True
                if peak <= reported * _SPACING:
                    reported = peak
                    yield peak
            if not moved:
                break
        if peak >= start:
            if stride == _FINEST_STRIDE:
                break
            stride = _FINEST_STRIDE
    if peak < reported:
        yield peak


def reclaim(timeline: Timeline, requested: Container[int] = ()) -> None:
    """Drop the repeated runs that the current peak does not need, dearest first.

    Operations in `requested` keep their last repeat.
    """
    if not timeline.n:
        return
    peak = timeline.profile().max()
    repeats = [key for keys in timeline.runs for key in keys[1:]]
    repeats = [
        k
        for k in repeats
        if k % timeline.n not in requested or k != timeline.runs[k % timeline.n][-1]
    ]
    repeats.sort(key=lambda key: (-timeline.stages[key % timeline.n].cost, -key))
    for key in repeats:
        if key in timeline.runs[key % timeline.n][1:]:
            edit = timeline.edit([], [key])
            if timeline.profile().max() > peak:
                timeline.restore(edit)


def _excess(profile: NDArray[np.int64], ceiling: int) -> float:
    over = (profile[profile > ceiling] - ceiling).astype(np.float64)
    return float((over * over).sum())


def _relieve(timeline: Timeline, ceiling: int) -> Iterator[int]:
    """Work on the fullest stage, yielding the peak after each move that helped."""
    profile = timeline.profile()
    stage = int(profile.argmax())
    summit = timeline.summit(stage)
    excess = _excess(profile, ceiling)
    prices = np.exp((profile / profile[stage] - 1) / _PRICE_RANGE)
    rent = [0.0, *np.cumsum(prices).tolist()]
    buffers = [
        buffer
        for buffer, uses in timeline.uses.items()
        if uses and uses[-1] > summit and timeline.problem.maker[buffer] <= stage
    ]
    # Later passes settle for dearer moves, which hold less memory on the way.
    for thorough, share in ((False, True), (True, True), (True, False)):
        queue = [
            (-move.worth, buffer)
            for buffer in buffers
            if (move := _best_move(timeline, buffer, summit, rent, thorough, share))
        ]
        heapq.heapify(queue)
        moved = False
        while queue:
            promised, buffer = heapq.heappop(queue)
            move = _best_move(timeline, buffer, summit, rent, thorough, share)
            if move is None:
                continue
            if move.worth < -promised * 0.99:  # an earlier move made this one dearer
                heapq.heappush(queue, (-move.worth, buffer))
                continue
            edit = timeline.edit(move.add, move.remove)
            profile = timeline.profile()
            if (now := _excess(profile, ceiling)) >= excess:
                timeline.restore(edit)
                timeline.profile()
                continue
            excess, moved = now, True
            yield int(profile.max())
            if profile[stage] <= ceiling or timeline.summit(stage) != summit:
                return
        if moved:
            return


def _best_move(
    timeline: Timeline, buffer: int, summit: int, rent: list[float], thorough: bool, share: bool
) -> _Move | None:
    """The best way to be without `buffer` at the key `summit`, if there is one.

    `rent` is the running sum of the price of a byte. `thorough` takes the move that frees
    most instead of the most economical. `share` lets a run replace the next run of the same
    operation, which then costs no time but holds its result for longer.
    """
    n, stages, size, maker = timeline.n, timeline.stages, timeline.size, timeline.problem.maker
    op, uses = maker[buffer], timeline.uses[buffer]
    runs = timeline.runs[op]
    index = bisect_right(runs, summit) - 1
    if index < 0 or runs[index] == summit or timeline.deaths[buffer][index] <= summit:
        return None
    position = bisect_left(uses, summit)
    stage = min(uses[position] // n, n - 1)
    if uses[position] == summit or stage * n + op <= summit or stage > stages[op].deadline:
        return None
    last_needed = max(runs[index], uses[position - 1] if position else 0)
    saved = size[buffer] * (rent[stage + 1] - rent[min(last_needed // n + 1, summit // n)])
    if stage > summit // n:
        saved -= size[buffer] * (rent[stage + 1] - rent[stage])
    unused = last_needed == runs[index] and (stages[op].movable or runs[index] // n != op)
    cost = stages[op].cost * (0.01 if unused else 1) + 1e-9
    add, remove = [stage * n + op], []
    kept: list[tuple[float, int, int]] = []  # ancestors that must be held for longer
    known = set(stages[op].outputs)
    held, best, extent = 0.0, 0.0, (0, 0)
    while True:
        for needed in stages[op].inputs:
            if needed not in known:
                known.add(needed)
                latest = bisect_right(timeline.runs[maker[needed]], stage * n + op) - 1
                death = timeline.deaths[needed][latest] // n
                if death < stage:
                    price = size[needed] * (rent[stage] - rent[min(death + 1, stage - 1)])
                    held += price
                    if stage <= stages[maker[needed]].deadline:
                        heapq.heappush(kept, (-price, needed, latest))
        worth = saved - held if thorough else (saved - held) / cost
        if worth > best:
            best, extent = worth, (len(add), len(remove))
            ranking = (saved - held) / cost
        if not kept or len(add) > _MOST_ANCESTORS or (not thorough and saved / cost <= best):
            break
        price, needed, latest = heapq.heappop(kept)
        held += price
        op = maker[needed]
        if stage * n + op in add:
            continue
        add.append(stage * n + op)
        later = timeline.runs[op][latest + 1 : latest + 2] if share else []
        if later:
            remove += later
            saved -= stages[op].made * (rent[later[0] // n] - rent[stage])
        else:
            cost += stages[op].cost
    return _Move(ranking, add[: extent[0]], remove[: extent[1]]) if best else None
