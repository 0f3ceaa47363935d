"""Traces every step of a loop, so that the step's own plan can reach inside them."""

from collections.abc import Callable

from lowtide.runtime.loops.arrays import Arrays, Tensor
from lowtide.runtime.loops.calls import Loop, Scanned, steps_first


def unrolled(
    arrays: Arrays, loop: Loop, length: int, stop_gradient: Callable[[Tensor], Tensor] | None = None
) -> Scanned:
    """Run a loop over at least one item in Python. To truncate it takes `stop_gradient`."""
    items = [arrays.unstack(x) for x in steps_first(arrays, loop).xs]
    carry, ys = loop.init, {}
    for done, at in enumerate(reversed(range(length)) if loop.reverse else range(length)):
        if stop_gradient and loop.truncate and done and not done % loop.truncate:
            carry = list(map(stop_gradient, carry))
        carry, ys[at] = loop.step(carry, [each[at] for each in items])
    in_order = (ys[at] for at in range(length))
    return Scanned(carry, [arrays.stack(parts) for parts in zip(*in_order, strict=True)])
