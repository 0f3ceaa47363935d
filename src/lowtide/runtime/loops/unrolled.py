"""Traces every step of a loop, so that the step's own plan can reach inside them."""

from lowtide.runtime.loops.arrays import Arrays
from lowtide.runtime.loops.calls import Loop, Scanned, steps_first


def unrolled(arrays: Arrays, loop: Loop, length: int) -> Scanned:
    """Run a loop over items in Python. It has at least one step, and does not truncate."""
    items = [arrays.unstack(x) for x in steps_first(arrays, loop).xs]
    carry, ys = loop.init, {}
    for at in reversed(range(length)) if loop.reverse else range(length):
        carry, ys[at] = loop.step(carry, [each[at] for each in items])
    in_order = (ys[at] for at in range(length))
    return Scanned(carry, [arrays.stack(parts) for parts in zip(*in_order, strict=True)])
