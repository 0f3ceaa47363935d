"""Finds the largest batch within a budget from few samples, since each takes a while.

Memory is close to linear in the rows, so a line through two samples says where to look next.
"""

from collections.abc import Callable

from lowtide.reports.parts import MOST_ROWS

_MOST_SAMPLES = 6
_CLOSE_ENOUGH = 1.05
_MARGIN = 0.02  # aims below the line, whose points are noisy; doubles with each miss

Needs = dict[int, int]
"""Bytes by rows. For 0 rows, what does not depend on them."""


def largest_sampled(needs: Needs, budget: int, need: Callable[[int], int]) -> int:
    """Return the most rows that were seen to fit. `needs` gains what `need(rows)` returns."""
    margin = _MARGIN
    for _ in range(_MOST_SAMPLES):
        best, guess = _bracket(needs, budget)[0], _guess(needs, budget)
        rows = guess if guess == MOST_ROWS else max(best + 1, int(guess * (1 - margin)))
        if needs[0] > budget or rows in needs or (best and guess <= best * _CLOSE_ENOUGH):
            break
        needs[rows] = need(rows)
        if needs[rows] > budget:
            margin *= 2
    return _bracket(needs, budget)[0]


def largest_interpolated(needs: Needs, budget: int, need: Callable[[int], int]) -> int:
    """Return the most rows that fit, read off the line between a sample on either side."""
    if not all(_bracket(needs, budget)):
        largest_sampled(needs, budget, need)
    best, over = _bracket(needs, budget)
    return _on_the_line(needs, budget, [best, over]) if best and over else best


def _bracket(needs: Needs, budget: int) -> tuple[int, int]:
    """Return the most rows that fit, and the next sample above. Either is 0 if there is none."""
    best = max((rows for rows, need in needs.items() if need <= budget), default=0)
    return best, min((rows for rows in needs if rows > best), default=0)


def _guess(needs: Needs, budget: int) -> int:
    best, over = _bracket(needs, budget)
    sampled = sorted(needs)[1:]
    if not over:
        # One sample says too little: more is fixed than the weights, their gradients for one.
        least = 2 * best if len(sampled) == 1 else best
        return min(max(least, _on_the_line(needs, budget, sampled[-2:])), MOST_ROWS)
    # A small batch may peak elsewhere, in the optimizer, and then says nothing of larger ones.
    is_near = over <= 2 * best
    nearest = [best, over] if is_near else sampled[sampled.index(over) :][:2]
    least = _on_the_line(needs, budget, [best, over]) if best else 0
    return min(max(least, _on_the_line(needs, budget, nearest)), over - 1)


def _on_the_line(needs: Needs, budget: int, samples: list[int]) -> int:
    """Return where the line through one or two samples meets the budget."""
    low, high = [0, *samples][-2:]
    if needs[high] <= needs[low]:
        low = 0
    return low + (budget - needs[low]) * (high - low) // max(1, needs[high] - needs[low])
