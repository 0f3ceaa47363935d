"""Chooses the batch size: the quickest that keeps within the budget."""

from functools import cache

from lowtide.budget import Budget, format_bytes
from lowtide.errors import BudgetError
from lowtide.sensitivity.step import GradientStep

_MIB = 2**20
# Beyond this much input, or this many rows, a larger batch is no quicker.
_HOST_BATCH, _DEVICE_BATCH = (8 * _MIB, 8192), (64 * _MIB, 65536)
# Nor does a CPU gain from more working memory than this, once a batch has a few rows.
_AMPLE_BYTES, _FEW_ROWS = 256 * _MIB, 8
# One batch is being read, one computed and one written, and each is copied once on its way.
_IN_FLIGHT = 4


def batch_rows(step: GradientStep, budget: Budget, asked: int | None) -> int:
    """Return the batch size, and trace the step on the way.

    Raises BudgetError if no batch fits, or not the one that was `asked` for.
    """
    available, on_host = step.framework.room()
    most_bytes, most_rows = _HOST_BATCH if on_host else _DEVICE_BATCH
    rows = asked or _power_of_two(min(most_rows, most_bytes / max(1, step.input_bytes)))
    if budget.kind == "min" and not asked:
        rows = 1
    rows = 1 if step.source.rows == 0 else min(rows, step.source.about or rows)
    step.program(rows)
    if not step.layout.results or ((asked or rows == 1) and budget.kind in ("auto", "min", "none")):
        return rows

    @cache
    def peak(rows: int) -> int:
        row_bytes = step.input_bytes + sum(result.row_bytes for result in step.layout.results)
        return step.program(rows).peak() + rows * row_bytes * (_IN_FLIGHT if on_host else 1)

    def one_tape() -> int:
        if step.source.about is None:
            raise ValueError(
                "A budget in % is a share of one tape over all rows, and this data does not say "
                'how many it has. Give a size, such as "500MB".'
            )
        return peak(rows) * max(1, step.source.about) // rows

    limit = budget.resolve(plain=one_tape, smallest=lambda: peak(rows), free=lambda: available)
    if on_host and not asked:
        # Each batch reads all the weights, so a model with many needs larger batches.
        ample = max(_AMPLE_BYTES, 2 * step.subject.weight_bytes)
        ceiling = peak(rows)
        if ceiling > ample:
            rows = min(rows, max(_FEW_ROWS, _power_of_two(rows * ample / ceiling)))
        if limit is None or ceiling <= limit:
            return rows
    while limit is not None and peak(rows) > limit:
        if asked or rows == 1:
            raise BudgetError(_too_small(limit, peak(rows), rows), limit, peak(rows))
        rows = _power_of_two(min(rows - 1, rows * limit / peak(rows)))
    return rows


def _power_of_two(most: float) -> int:
    """Return the largest power of two up to `most`, and at least 1."""
    return 1 << (max(1, int(most)).bit_length() - 1)


def _too_small(limit: int, needed: int, rows: int) -> str:
    batch, fix = (
        ("one row", "pick fewer values with output=")
        if rows == 1
        else (f"batch_size={rows}", "leave batch_size out")
    )
    return (
        f"The budget is {format_bytes(limit)}, but the activations and gradients for {batch} take "
        f"an estimated {format_bytes(needed)} ({needed} bytes). Raise the budget, or {fix}."
    )
