"""Works out a device's rates, and its link's, from the times of small programs.

A backend supplies the programs. Each is timed whole, and the time of one that does next to nothing
is taken off, so that dispatch from Python counts for nothing.
"""

import mmap
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from lowtide.devices.calibration import fastest, remembered_rates
from lowtide.devices.heap import mapping_threshold
from lowtide.graph.costs import Link, Rates
from lowtide.threads import THREADS, in_parallel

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

Convolutions = Mapping[str, Callable[[], tuple[Probe, float]]]
"""For each form of convolution, what makes a program that runs one, and gives its arithmetic."""

EXPONENTIALS = 32
"""So many make arithmetic, and not memory, set that kernel's time."""

DTYPES = ("float32", "float16", "bfloat16", "float64")

# In elements of all of a step's tensors. Measuring takes 512 MiB of a GPU, and 72 MiB of a CPU.
_LARGE_STEP, _LARGE_ON_A_CPU = 2**29, 2**27
_SIDE = 4096  # products of this side fill the largest cards
_WIDE = 8192  # 256 MiB, which no card's level 2 cache holds
_SIDE_ON_A_CPU, _WIDE_ON_A_CPU = 1024, 3072
_PAGED = 2**24  # bytes
_REPEATS = 8
_LAUNCHES = 200
_COPIED = 2**23  # elements; they take most of a millisecond over PCIe 5
_FLOAT_BYTES = 4


def is_worth_timing(elements: int, on_cpu: bool) -> bool:
    """Whether a step whose tensors have so many elements can spare what measuring takes."""
    return elements >= (_LARGE_ON_A_CPU if on_cpu else _LARGE_STEP)


def cpu_rates(
    chain: KernelChain, *facts: object, convolutions: Convolutions | None = None
) -> Rates:
    """Return the rates of a CPU on which tensors come from malloc. They depend on `facts`."""
    threshold = mapping_threshold()

    def measure() -> Rates:
        rates = measure_rates(chain, ["float32"], _SIDE_ON_A_CPU, _WIDE_ON_A_CPU)
        rates = replace(rates, by_dtype={}, paging=_measure_paging(), paged_from=threshold)
        probes = ((form, *make()) for form, make in (convolutions or {}).items())
        by_form = {form: flops / fastest(run) for form, run, flops in probes}
        return replace(rates, convolutions=by_form)

    return remembered_rates(repr((platform.node(), *facts, threshold)), measure, Rates)


def measure_rates(
    chain: KernelChain, dtypes: Sequence[str] = DTYPES, side: int = _SIDE, wide: int = _WIDE
) -> Rates:
    """Time products in each of `dtypes`, which include float32, and the other kinds of work.

    Memory is timed on matrices of the side `wide`, which must be too large for the caches.
    """
    idle = fastest(chain("scale", 1, 1, "float32"))

    def seconds(
        kernel: ProbeKernel, side: int, dtype: str = "float32", count: int = _REPEATS
    ) -> float:
        return _beyond(fastest(chain(kernel, count, side, dtype)), idle) / count

    def flops(dtype: str) -> float:
        # Most cards are slower at float64 by a factor of 32 or more.
        own = side // 2 if dtype == "float64" else side
        return 2 * own**3 / seconds("product", own, dtype)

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


def _measure_paging() -> float:
    """Return how many bytes a second get new pages and give them back, on several threads."""

    def touch() -> None:
        with mmap.mmap(-1, _PAGED // THREADS, access=mmap.ACCESS_COPY) as block:
            np.frombuffer(block, np.uint8).fill(1)

    return _PAGED / fastest(lambda: in_parallel([touch] * THREADS))


def _beyond(seconds: float, base: float) -> float:
    """Return the part of `seconds` that `base` does not explain. Noise cannot take it to zero."""
    return max(seconds - base, seconds / 10)
