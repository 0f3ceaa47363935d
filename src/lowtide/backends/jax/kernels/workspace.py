"""Memory that XLA's CPU kernels allocate themselves, which its memory analysis leaves out.

These rules are estimates, fitted to the process's high-water mark around single operations.
"""

import heapq
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend import core

from lowtide.backends.jax.jaxpr.equations import size_of

SLACK = 0.02
"""The share of a step's memory that is left for what these rules miss."""

_THREADS = os.cpu_count() or 1
_PANEL_BYTES = 2**20  # what one thread packs of a matrix at a time
_DEPTHWISE_BYTES = 4 * 2**20  # for each thread
_KERNEL_COPIES = 4
_PADDED = 1.25
_TILE = 64  # channels
_GROUPED_PATCHES = 1.4  # times the patches of a convolution without groups
_AT_ONCE = 3  # a convolution that is repeated, and the two gradients of another
_SORT_COPIES = 4
_MOST_PATCHES = 8 * 2**30  # bytes; beyond this XLA takes a kernel that needs none


def cpu_workspace(eqns: Iterable[core.JaxprEqn]) -> int:
    """Return the most that any of `eqns` takes, or any equation inside them."""
    return max(map(_workspace, eqns), default=0)


def _workspace(eqn: Any) -> int:
    name, sizes = eqn.primitive.name, [size_of(atom.aval) for atom in eqn.invars]
    if name == "conv_general_dilated":
        wide = [_as_computed(atom.aval) for atom in eqn.invars]
        copies = int((sum(wide) + (wide[0] if _is_repacked(eqn) else 0)) * _PADDED)
        return max(copies, _patches(eqn), _windows(eqn), _unpadded_windows(eqn))
    if name == "dot_general":
        (summed, _), (batch, _) = eqn.params["dimension_numbers"]
        left, right = (_as_computed(atom.aval) for atom in eqn.invars)
        if batch:
            return right
        packed = (left, right) if 0 in summed else (right,)  # a transposed operand is packed too
        return sum(min(size, _THREADS * _PANEL_BYTES) for size in packed)
    if name == "sort" and (aval := eqn.invars[0].aval).size:
        rows: int = aval.size // aval.shape[eqn.params["dimension"]]
        return _SORT_COPIES * sum(sizes) * min(rows, _THREADS) // rows
    return max((_of_body(body.eqns) for body in core.jaxprs_in_params(eqn.params)), default=0)


def _of_body(eqns: Sequence[core.JaxprEqn]) -> int:
    """No plan orders the operations in a loop's body, so several convolutions may run at once."""
    sizes = (_workspace(eqn) for eqn in eqns if eqn.primitive.name == "conv_general_dilated")
    return max(cpu_workspace(eqns), sum(heapq.nlargest(_AT_ONCE, sizes)))


def _as_computed(aval: Any) -> int:
    """Return an array's bytes in the type that a CPU computes with, which is float32 at least."""
    return int(aval.size * max(4, aval.dtype.itemsize))


def _channels(eqn: Any) -> int:
    """Return the images' channels. For a kernel's gradient they take the place of the batch."""
    batch, features, *_ = eqn.params["dimension_numbers"].lhs_spec
    return eqn.invars[0].aval.shape[max(batch, features)]


def _is_repacked(eqn: Any) -> bool:
    """Whether windows overlap and span several tiles of channels, which takes one more copy."""
    return _channels(eqn) > _TILE and _unfolded(eqn) > _as_computed(eqn.invars[0].aval)


def _unfolded(eqn: Any) -> int:
    """Return the bytes of a convolution's unfolded input, with a row for each output position."""
    kernel, result = eqn.invars[1].aval, eqn.outvars[0].aval
    layout = eqn.params["dimension_numbers"]
    row = _as_computed(kernel) // max(1, kernel.shape[layout.rhs_spec[0]])
    rows = result.size // max(1, result.shape[layout.out_spec[1]])
    return row * rows * eqn.params["feature_group_count"] * eqn.params["batch_group_count"]


def _unpadded_windows(eqn: Any) -> int:
    """Return the bytes of a wide input without padding, which XLA unfolds all at once."""
    is_padded = any(map(any, eqn.params["padding"])) or math.prod(eqn.params["lhs_dilation"]) > 1
    if is_padded or eqn.params["feature_group_count"] > 1 or _channels(eqn) < _TILE // 2:
        return 0
    image, unfolded = _as_computed(eqn.invars[0].aval), _unfolded(eqn)
    if unfolded <= image:  # a window is one position
        return 0
    return image + unfolded * (2 if _is_repacked(eqn) else 1)


def _windows(eqn: Any) -> int:
    """Return the bytes that a convolution holds of its unfolded input."""
    kernel, result, unfolded = eqn.invars[1].aval, eqn.outvars[0].aval, _unfolded(eqn)
    layout, groups = eqn.params["dimension_numbers"], eqn.params["feature_group_count"]
    if groups == 1:
        return min(unfolded, _THREADS * _PANEL_BYTES + _KERNEL_COPIES * _as_computed(kernel))
    image = _as_computed(eqn.invars[0].aval)
    if kernel.shape[layout.rhs_spec[1]] == 1:  # depthwise
        regrouped = image + _as_computed(result)
        return min(unfolded, int(regrouped * _PADDED) + _THREADS * _DEPTHWISE_BYTES)
    return unfolded + image


def _patches(eqn: Any) -> int:
    """Return the bytes of a transposed convolution's patches.

    A transposed convolution may hold a patch of the output for every input position.
    """
    if math.prod(eqn.params["lhs_dilation"]) == 1:
        return 0
    image, kernel = (atom.aval for atom in eqn.invars)
    layout = eqn.params["dimension_numbers"]
    if math.prod(kernel.shape[axis] for axis in layout.rhs_spec[2:]) > math.prod(
        image.shape[axis] for axis in layout.lhs_spec[2:]
    ):
        return 0  # as in a weight's gradient, where XLA lets the two change places
    positions = _as_computed(image) // max(1, image.shape[layout.lhs_spec[1]])
    patches = int(positions * kernel.size // max(1, kernel.shape[layout.rhs_spec[1]]))
    if patches > _MOST_PATCHES:
        return 0
    return int(patches * _GROUPED_PATCHES) if eqn.params["feature_group_count"] > 1 else patches
