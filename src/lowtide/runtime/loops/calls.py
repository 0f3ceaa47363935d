"""One call of a loop, as a backend gets it and answers it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lowtide.runtime.loops.arrays import Arrays, Tensor, Tensors


@dataclass(frozen=True)
class Loop:
    """A loop over flat lists of tensors."""

    step: Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Tensors, Tensors]]
    """From the carry and an item of `xs` to the next carry and an item of the results."""
    init: Sequence[Tensor]
    xs: Sequence[Tensor]
    length: int | Tensor | None = None
    rows: int | None = None
    """If set, items are slices of this many rows, and results are concatenated, not stacked."""
    truncate: int | None = None
    reverse: bool = False
    """Whether the first step takes the last item, and gives the last item of the results."""
    swap: str | None = None
    expects_gradient: bool = False
    """Whether a gradient will be taken even if no tape is recording."""
    axis: int = 0
    """The axis of `xs` that counts the steps. Results have theirs first."""
    number: int = 0
    """See `Trips.number`."""
    is_deferred: bool = False
    """See `Choice.is_deferred`. Only a backend with `blocks` meets such a loop."""


@dataclass(frozen=True)
class Scanned:
    """A loop's results."""

    carry: Sequence[Tensor]
    ys: Sequence[Tensor]
    changed: Sequence[str] = ()
    """The names of the floating-point variables that the step updates, where they are known."""


def steps_first(arrays: Arrays, loop: Loop) -> Loop:
    """Return the loop with items along the first axis of its xs, which may take a copy of them."""
    if not loop.axis:
        return loop
    return replace(loop, xs=[arrays.to_front(x, loop.axis) for x in loop.xs], axis=0)


def in_rows(
    arrays: Arrays,
    loop: Loop,
    scan: Callable[[Loop], Scanned],
    last: Callable[[Callable[[], Any]], Any] = lambda step: step(),
) -> Scanned:
    """Run a loop over slices as one over items. `last` runs the step for the rows left over."""
    rows, total = loop.rows or 1, loop.xs[0].shape[0]
    even = total - total % rows
    xs = [arrays.reshape(x[:even], (even // rows, rows, *x.shape[1:])) for x in loop.xs]
    scanned = scan(replace(loop, xs=xs, rows=None))
    carry, ys = scanned.carry, [arrays.reshape(y, (even, *y.shape[2:])) for y in scanned.ys]
    if even < total:
        carry, rest = last(lambda: loop.step(scanned.carry, [x[even:] for x in loop.xs]))
        ys = [arrays.concatenate(pair) for pair in zip(ys, rest, strict=True)]
    return replace(scanned, carry=carry, ys=ys)
