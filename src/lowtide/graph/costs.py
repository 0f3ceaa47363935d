"""Turns an operation's arithmetic and memory traffic into estimated seconds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lowtide.graph.ir import Graph, Op, Value, Work
from lowtide.graph.kinds import TRAITS, Kind


@dataclass(frozen=True)
class Rates:
    """How fast a device works."""

    flops: float
    """Floating-point operations a second, in matrix products and convolutions."""
    bandwidth: float
    """Bytes read or written a second."""
    launch: float
    """Seconds to start any kernel."""
    functions: float
    """Values of exp, erf and the like a second."""
    draws: float
    """Random numbers a second."""
    by_dtype: Mapping[str, float] = field(default_factory=dict)
    """What replaces `flops` for operands of a dtype, such as "bfloat16"."""
    paging: float | None = None
    """Bytes of new memory a second, where each large tensor gets pages from the system."""
    paged_from: int | None = None
    """The bytes from which a tensor is large in that sense."""
    fused_functions: float | None = None
    """Values of tanh or sigmoid a second inside a product, where a library computes them there."""
    convolutions: Mapping[str, float] = field(default_factory=dict)
    """What replaces `flops` for each form of convolution, where those are far slower."""

    def seconds(
        self, flops: float, traffic: float, functions: float = 0, draws: float = 0, dtype: str = ""
    ) -> float:
        """Estimate one kernel's time. `dtype` is that of a product's operands."""
        work = flops / self.by_dtype.get(dtype, self.flops)
        work = work + functions / self.functions + draws / self.draws
        return self.launch + traffic / self.bandwidth + work

    def flops_in(self, seconds: float) -> float:
        """Return the arithmetic that takes this long.

        A loop declares its time that way, since the step around it may be priced with other rates.
        """
        return seconds * self.flops

    def paging_seconds(self, sizes: Iterable[int]) -> float:
        """Estimate what it takes to get new blocks of memory with these sizes."""
        if not (self.paging and self.paged_from):
            return 0.0
        return sum(size for size in sizes if size >= self.paged_from) / self.paging


def seconds(
    kind: Kind, work: Work, inputs: Sequence[Value], outputs: Sequence[Value], rates: Rates
) -> float:
    """Estimate the time of an operation that runs as a kernel of its own."""
    traits = TRAITS[kind]
    written = sum(value.size for value in outputs)
    if kind == "collective":
        # The link between devices is unknown. The slowest that is usual is the host's bus.
        moved = (written + sum(value.size for value in inputs)) // 2
        return rates.launch + HOST_LINK.writing(moved)
    if traits.reads == "all":
        read = sum(value.size for value in inputs)
    else:
        read = written if traits.reads == "part" else 0
    elements = max((math.prod(value.shape) for value in outputs), default=0)
    functions = work.functions + traits.functions * elements
    draws = work.draws + traits.draws * elements
    first = rates.seconds(work.flops, read + written + work.traffic, functions, draws, work.dtype)
    return first + work.launches * rates.launch


def seconds_with_memory(op: Op, values: Sequence[Value], rates: Rates, in_place: bool) -> float:
    """Estimate an operation's time together with getting the memory that it writes to."""
    given, made = ([values[value] for value in each] for each in (op.inputs, op.outputs))
    new = [] if in_place else [value.size for value in made if value.base is None]
    return seconds(op.kind, op.work, given, made, rates) + rates.paging_seconds([op.scratch, *new])


def eager_seconds(graph: Graph, op: Op, rates: Rates, in_place: bool) -> float:
    """Estimate the time of an operation that is called by itself, for which a view is free."""
    if graph.is_view(op):
        return rates.launch
    return seconds_with_memory(op, graph.values, rates, in_place)


@dataclass(frozen=True)
class Link:
    """How fast tensors leave a device and come back, one at a time and beside the computation."""

    write: float
    """Bytes a second."""
    read: float
    handling: float
    """Bytes a second of computation lost, where the same cores do the copying."""
    launch: float
    """Seconds of computation lost to starting and ending any transfer."""
    must_hide: bool = True
    """Whether swapping beats recomputing only if its transfers are hidden with time to spare.

    That holds on an accelerator, where a link that falls behind soon takes longer than the step.
    """

    def writing(self, size: int) -> float:
        return size / self.write

    def reading(self, size: int) -> float:
        return size / self.read

    def overhead(self, size: int) -> float:
        return self.launch + size / self.handling

    def slowed(self, factor: float) -> "Link":
        """Return a link on which everything takes `factor` times as long."""
        return replace(
            self,
            write=self.write / factor,
            read=self.read / factor,
            handling=self.handling / factor,
            launch=self.launch * factor,
        )


# Typical devices, for steps too small to be worth measuring the real one.
CPU = Rates(flops=3e11, bandwidth=4e10, launch=2e-6, functions=4e9, draws=6e8)
# A fast card, since taking a card for slower than it is would make transfers look hidden.
ACCELERATOR = Rates(
    flops=3e14,
    bandwidth=2.7e12,
    launch=5e-6,
    functions=4e12,
    draws=2.5e11,
    by_dtype={"float64": 4e13, "float16": 6e14, "bfloat16": 6e14},
)
HOST_LINK = Link(write=2e10, read=2e10, handling=8e11, launch=5e-5)  # PCIe 4, to pinned memory
