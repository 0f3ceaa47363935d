"""Finds the largest batch within a budget from few samples, since each takes a trace.

Memory is close to linear in the rows, so a line through two samples says where to look next.
"""

from collections.abc import Callable

MOST_ROWS = 2**24

_MOST_SAMPLES = 6
_CLOSE_ENOUGH = 1.05
_MARGIN = 0.02  # aims below the line, whose points are noisy; doubles with each miss

Needs = dict[int, int]
"""Bytes by rows. For 0 rows, what does not depend on them."""


def largest_sampled(needs: Needs, budget: int, sample: Callable[[int], None]) -> int:
    """The most rows that were seen to fit. `sample(rows)` adds to `needs`."""
    margin = _MARGIN
    for _ in range(_MOST_SAMPLES):
        best, guess = _bracket(needs, budget)[0], _on_the_line(needs, budget)
        if len(needs) == 2:  # with one sample, what does not depend on the rows is too low
            guess = min(max(guess, 2 * best), MOST_ROWS)
        rows = guess if guess == MOST_ROWS else max(best + 1, int(guess * (1 - margin)))
        if needs[0] > budget or rows in needs or (best and guess <= best * _CLOSE_ENOUGH):
            break
        sample(rows)
        margin *= 2 if needs[rows] > budget else 1
    return _bracket(needs, budget)[0]


def largest_interpolated(needs: Needs, budget: int, sample: Callable[[int], None]) -> int:
    """As `largest_sampled`, but content with the line between a sample on either side."""
    if not all(_bracket(needs, budget)):
        largest_sampled(needs, budget, sample)
    best, over = _bracket(needs, budget)
    return _on_the_line(needs, budget) if best and over else best


def _bracket(needs: Needs, budget: int) -> tuple[int, int]:
    """The most rows that fit, and the next sample above them. Either is 0 if there is none."""
    best = max((rows for rows, need in needs.items() if need <= budget), default=0)
    return best, min((rows for rows in needs if rows > best), default=0)


def _on_the_line(needs: Needs, budget: int) -> int:
    best, over = _bracket(needs, budget)
    sampled = sorted(needs)[1:]
    nearest = [best, over] if best and over else sampled[-2:] if best else sampled[:2]
    low, high = [0, *nearest][-2:]
    if needs[high] <= needs[low]:
        low = 0
    guess = low + (budget - needs[low]) * (high - low) // max(1, needs[high] - needs[low])
    return max(best, min(guess, over - 1 if over else MOST_ROWS))
