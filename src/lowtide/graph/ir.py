"""Values, operations and the graph that holds them. Both are referred to by index."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from lowtide.graph.axes import Axes, Factor
from lowtide.graph.kinds import TRAITS, Fusion, Kind

MOST_OPERATIONS = 400_000
"""The most that a step may trace to. DenseNet121 with Adam has 30,000."""

# Tensors below this size are never worth planning for, unless together they matter.
_SMALL_BYTES = 32 * 1024
_SMALL_SHARE = 0.005

MADE = -1
"""The `source` of an operation that a pass has made.

Every emitter knows a "sum", a "concat", and a "call" that has a `loop`.
"""


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor, or the storage of a variable."""

    size: int
    """In bytes on one device. For a shard or a list of tensors, the shape does not tell."""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    """NumPy's name, such as "bfloat16", or the framework's own for what is no array of numbers."""
    base: int | None = None
    """The value whose memory this one shares, as a reshape shares its input's."""
    device: str = ""
    """Empty for the device that the budget is about."""
    pieces: int = 1
    """How many allocations it consists of, as a list of tensors does."""
    dense: bool = True
    """Whether it is one array of numbers, which can be swapped."""


class Work(NamedTuple):
    """What an operation does beyond what its kind and its tensors' sizes say."""

    flops: float = 0.0
    """Floating-point operations in products."""
    dtype: str = ""
    """Of those products' operands."""
    functions: int = 0
    """Transcendental values."""
    draws: int = 0
    """Random numbers."""
    traffic: int = 0
    """Bytes that it reads and writes in its own scratch memory."""
    launches: int = 0
    """Kernels that it starts after its first."""


class Trips(NamedTuple):
    """What is known of the user's loop that an operation runs, or runs one pass of."""

    length: int | None
    """None if it is known only at run time."""
    repeated: int | None = None
    """How many steps its plan runs again. None if it has no plan, and so is opaque."""
    number: int = 0
    """Which of the step's loops with options it is, if it is one."""
    is_backward: bool = False


@dataclass(frozen=True, slots=True)
class Op:
    """One operation. A pure one may run again on the same inputs; an effect runs once."""

    name: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    cost: float = 0.0
    """Estimated seconds, from `costs.seconds`."""

    # What it computes.
    kind: Kind = "opaque"
    work: Work = Work()  # noqa: RUF009 (it is immutable)
    axes: Axes | None = None
    """None if it cannot run in slices."""
    smooth: bool = False
    """For work on single elements: whether a small change in an input is always one in the result.

    A comparison is not smooth, and neither is a logarithm, which has an edge at zero.
    """
    axis: int = 0
    """Of a concatenation. It counts from the end only if the shapes are estimates."""
    backward: bool = False
    """Part of a gradient, or computed from one."""
    trips: Trips | None = None

    # What it does with memory.
    scratch: int = 0
    """Bytes held only while it runs."""
    fixed_scratch: int = 0
    """How many of them it would hold for a slice of any size."""
    scratch_pieces: int = 1
    """How many allocations the scratch consists of."""
    reuses: tuple[int, ...] = ()
    """Inputs whose memory the largest output takes over, if nothing else needs it."""

    # When it may run.
    effect: bool = False
    reads: tuple[int, ...] = ()
    """Resources (graph inputs) that this operation reads."""
    writes: tuple[int, ...] = ()
    """Resources that this effect changes."""
    after: tuple[int, ...] = ()
    """Operations that must have run first, although no value flows from them."""

    # How it is emitted.
    source: int = MADE
    """The backend's own index for this operation."""
    apart: bool = False
    """Whether it has to run outside any compiled program."""
    members: tuple[int, ...] = ()
    """After fusion: the operations that it stands for."""
    loop: "SliceLoop | None" = None
    """The operations that it runs slice by slice."""

    @property
    def heavy(self) -> bool:
        """Whether it is a product or may hold one."""
        return TRAITS[self.kind].heavy

    @property
    def fusion(self) -> Fusion:
        """What a fusing compiler does with it."""
        return "" if self.apart or self.effect else TRAITS[self.kind].fusion


class Piece(NamedTuple):
    """A value inside a `SliceLoop`: one slice of a tensor, or with no `factor` all of it."""

    whole: Value
    """Its `base` indexes the loop's pieces."""
    factor: Factor | None = None

    def shape(self, rows: int) -> tuple[int, ...]:
        return self.factor.resized(self.whole.shape, rows) if self.factor else self.whole.shape

    def size(self, rows: int, length: int) -> int:
        """Return the bytes that it takes in a loop over `length` rows."""
        size = self.whole.size
        return size * rows // self.factor.own_rows(length) if self.factor else size


@dataclass(frozen=True)
class SliceLoop:
    """Operations that run once for each slice of an axis. They refer to `pieces` by index.

    Besides traced operations there are some that are MADE only here. A "slice" takes the current
    slice of its input, a "view" broadcasts its input, and "pack" and "unpack" turn a mask into bits
    and back. A result that is a slice is written into its place in the whole. The others are
    combined as their operation's axes say.
    """

    pieces: tuple[Piece, ...]
    ops: tuple[Op, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    length: int
    """Of the axis, in rows."""
    rows: int
    """In each slice, except for a shorter one that takes the remainder."""
    accumulated: tuple[int, ...] = ()
    """The outputs that a matrix product adds to as it runs, so that their terms never exist."""

    @property
    def count(self) -> int:
        return -(-self.length // self.rows)

    @property
    def slice_bytes(self) -> int:
        """The size of the largest slice."""
        return max(1, self.largest.size(self.rows, self.length))

    @cached_property
    def largest(self) -> Piece:
        """The largest tensor that it works on in slices."""
        return max((each for each in self.pieces if each.factor), key=lambda each: each.whole.size)


class Allocator(NamedTuple):
    """What hands out a step's memory. `planning.allocator` turns that into allowances."""

    kind: Literal["exact", "growing pool", "fixed pool", "caching", "expandable"] = "exact"
    """A best-fit pool hands out more than is asked for. A GPU's is one region that cannot grow.

    PyTorch's caching allocator reserves segments, of a fixed size unless they are expandable.
    """
    slack: float = 0.0
    """The share by which a step may take more than its operations declare."""
    repaging: float = 0.0
    """Seconds for each byte that a plan allocates, where holding its budget takes new pages."""
    repaged_below: int = 0
    """A block of this size always gets new pages, which its operation's cost includes."""

    @property
    def is_pool(self) -> bool:
        """Whether the memory that a step takes depends on where its tensors land."""
        return self.kind != "exact"

    @property
    def reserves(self) -> bool:
        """Whether a budget is about the segments that it reserves, and not what it hands out."""
        return self.kind in ("caching", "expandable")


@dataclass(frozen=True)
class Graph:
    """A whole step. `ops` is in an order that runs, as near to the program's as possible."""

    values: tuple[Value, ...]
    ops: tuple[Op, ...]
    inputs: tuple[int, ...]
    """Values that exist throughout: arguments, variables and constants."""
    outputs: tuple[int, ...]
    allocator: Allocator = Allocator()  # noqa: RUF009 (it is immutable)
    guesses: tuple[str, ...] = ()
    """One phrase for each size that is known only at run time and was estimated."""
    small_guesses: tuple[str, ...] = ()
    """The same for sizes that were too small to matter in one batch, but may grow in another."""
    original: "Graph | None" = None
    """The step before any rewrite, as the plain framework runs it."""
    peers: tuple["Graph", ...] = ()
    """What other devices run meanwhile, each under the same budget."""

    @property
    def plain(self) -> "Graph":
        return self.original or self

    @cached_property
    def derived(self) -> dict[str, Any]:
        """What other modules work out once for this graph."""
        return {}

    @cached_property
    def producer(self) -> list[int]:
        """For each value, the operation that makes it, or -1 for an input."""
        producer = [-1] * len(self.values)
        for index, op in enumerate(self.ops):
            for value in op.outputs:
                producer[value] = index
        return producer

    @cached_property
    def root(self) -> list[int]:
        """For each value, the value that owns its memory."""
        root = list(range(len(self.values)))
        for op in self.ops:
            for value in op.outputs:
                base = self.values[value].base
                if base is not None:
                    root[value] = root[base]
        return root

    @cached_property
    def footprint(self) -> list[int]:
        """For each value, the bytes that it adds to the budgeted device."""
        return [0 if v.base is not None or v.device else v.size for v in self.values]

    @cached_property
    def resident(self) -> int:
        """Bytes held before the step starts."""
        return sum(self.footprint[value] for value in self.inputs)

    @cached_property
    def cost(self) -> float:
        """Estimated seconds for running every operation once."""
        return sum(op.cost for op in self.ops)

    @cached_property
    def neediest(self) -> int:
        """The most bytes in the inputs and results of one operation. No plan adds less."""

        def needs(op: Op) -> int:
            held = self.bytes_made(op.inputs)
            new = self.bytes_made((*op.inputs, *op.outputs)) - held
            return max(held, new) if op.reuses else held + new

        return max(map(needs, self.ops), default=0)

    @cached_property
    def large(self) -> list[bool]:
        """For each value, whether its memory is worth planning for."""
        sizes = sorted(self.footprint[value] for op in self.ops for value in op.outputs)
        spare, threshold = sum(sizes) * _SMALL_SHARE, _SMALL_BYTES
        for size in sizes:
            spare -= size
            if spare < 0:
                threshold = min(size, threshold)
                break
        return [self.footprint[root] >= threshold for root in self.root]

    @cached_property
    def cuts(self) -> list[int]:
        """The values that the user has chosen to keep."""
        return [self.root[op.outputs[0]] for op in self.ops if op.kind == "cut"]

    def bytes_made(self, values: Iterable[int]) -> int:
        """Return the bytes in the buffers of some values, except for the graph's inputs."""
        roots = {self.root[value] for value in values}
        return sum(self.footprint[root] for root in roots if self.producer[root] >= 0)

    def largest_output(self, op: Op) -> int:
        return max(op.outputs, key=self.footprint.__getitem__)

    def is_view(self, op: Op) -> bool:
        """Whether `op` only gives new names to existing memory."""
        return bool(op.outputs) and all(self.values[v].base is not None for v in op.outputs)

    def is_paced(self, op: Op) -> bool:
        """Whether the moment at which `op` runs matters for memory."""
        return not self.is_view(op) and (
            op.scratch >= _SMALL_BYTES
            or any(self.large[v] for v in (*op.inputs, *op.outputs, *op.writes))
        )

    @cached_property
    def views(self) -> list[bool]:
        return list(map(self.is_view, self.ops))

    @cached_property
    def paced(self) -> list[bool]:
        return list(map(self.is_paced, self.ops))
