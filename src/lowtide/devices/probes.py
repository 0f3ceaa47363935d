"""Works out an accelerator's rates, and its link's, from the times of small programs.

A backend supplies the programs. Each is timed whole, and the time of one that does next to nothing
is taken off, so that dispatch from Python counts for nothing.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from lowtide.devices.calibration import fastest
from lowtide.graph import Value
from lowtide.graph.costs import Link, Rates

Probe = Callable[[], object]
"""Runs a program, and returns when the device has finished it."""

ProbeKernel = Literal["product", "scale", "exponentials", "draw"]
"""What is done to a square matrix `x`, given the matrix `first` that the chain began with.

"product" is `x @ first`, "scale" multiplies by a number, "exponentials" applies `exp(-x)`
`EXPONENTIALS` times over, and "draw" adds a uniform random number to each element.
"""

KernelChain = Callable[[ProbeKernel, int, int, str], Probe]
"""Takes a kernel, a count, a side and a dtype. Returns one compiled program that applies the kernel
that many times, unfused, to an argument of that side whose elements are all `1 / side`."""

Copies = Callable[[int], tuple[Probe, Probe]]
"""Takes a number of float32 elements. Returns programs that copy them to pinned host memory and
from it, anew on every run."""

EXPONENTIALS = 32
"""So many make arithmetic, and not memory, set that kernel's time."""

DTYPES = ("float32", "float16", "bfloat16", "float64")

LARGE_STEP = 2**29
"""Measuring takes 512 MiB, which only a step whose tensors have this many elements can spare."""

_LARGE_ON_A_CPU = 2**29  # bytes in all of a step's tensors
_SIDE = 4096  # products of this side fill the largest cards
_REPEATS = 8
_LAUNCHES = 200
_COPIED = 2**23  # elements; they take most of a millisecond over PCIe 5
_FLOAT_BYTES = 4


def is_worth_timing(values: Sequence[Value]) -> bool:
    """Whether a step on a CPU is so large that it can spare what measuring the rates takes."""
    return sum(value.size for value in values if value.base is None) >= _LARGE_ON_A_CPU


def measure_rates(chain: KernelChain, dtypes: Sequence[str] = DTYPES, side: int = _SIDE) -> Rates:
    """Time products in each of `dtypes`, which include float32, and the other kinds of work."""
    idle = fastest(chain("scale", 1, 1, "float32"))

    def seconds(
        kernel: ProbeKernel, side: int, dtype: str = "float32", count: int = _REPEATS
    ) -> float:
        return _beyond(fastest(chain(kernel, count, side, dtype)), idle) / count

    def flops(dtype: str) -> float:
        # Most cards are slower at float64 by a factor of 32 or more.
        own = side // 2 if dtype == "float64" else side
        return 2 * own**3 / seconds("product", own, dtype)

    # At twice the side a matrix has 256 MiB, which no card's level 2 cache holds.
    wide = 2 * side
    bandwidth = 2 * _FLOAT_BYTES * wide**2 / seconds("scale", wide)

    def elements_a_second(kernel: ProbeKernel) -> float:
        moving = 2 * _FLOAT_BYTES * side**2 / bandwidth  # which `Rates.seconds` charges apart
        return side**2 / _beyond(seconds(kernel, side), moving)

    by_dtype = {dtype: flops(dtype) for dtype in dtypes}
    return Rates(
        flops=by_dtype["float32"],
        bandwidth=bandwidth,
        launch=seconds("scale", 1, count=_LAUNCHES),
        functions=EXPONENTIALS * elements_a_second("exponentials"),
        draws=elements_a_second("draw"),
        by_dtype=by_dtype,
    )


def measure_link(copies: Copies, typical: Rates, elements: int = _COPIED) -> Link:
    """Time copies to the host and back. The device's `typical` rates give what they cost it."""
    write, read = (
        _FLOAT_BYTES * elements / _beyond(fastest(large), fastest(tiny))
        for large, tiny in zip(copies(elements), copies(1), strict=True)
    )
    # A copy engine takes only memory bandwidth from the kernels.
    return Link(write, read, handling=typical.bandwidth, launch=2 * typical.launch)


def _beyond(seconds: float, base: float) -> float:
    """Return the part of `seconds` that `base` does not explain. Noise cannot take it to zero."""
    return max(seconds - base, seconds / 10)
