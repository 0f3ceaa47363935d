"""The parts of a report that are more than one number. Sizes are in bytes; all are estimates."""

from dataclasses import dataclass

MOST_ROWS = 2**24
"""The search for the largest batch ends here."""


@dataclass(frozen=True)
class Breakdown:
    """What is in memory at the moment of a peak. The fields add up to that peak."""

    weights: int
    """For a function, all the variables and constants that it uses."""
    optimizer_state: int
    batch: int
    activations: int
    gradients: int
    """Of activations and of weights, and what the optimizer makes of them."""
    scratch: int
    """What the running operation needs for itself."""
    other: int
    """Constants, and what the allocator is likely to add."""


@dataclass(frozen=True)
class LayerMemory:
    """One layer, or a name scope that is no layer, such as the loss."""

    name: str
    kind: str
    """The layer's class, or empty."""
    weights: int
    plain: int
    """Its activations and gradients at the plain step's peak."""
    kept: int
    """Its activations that are in memory when the backward pass begins."""
    recomputed: int
    """Its activations that are made again, other than those that it needs only on the way."""
    swapped: int


@dataclass(frozen=True)
class Point:
    """A plan that exists: the budget that it needs, and its price."""

    peak: int
    extra_time: float


@dataclass(frozen=True)
class Timeline:
    """The most memory held in each of many equal stretches of a step."""

    duration: float
    """As a multiple of the plain step's."""
    held: tuple[int, ...]


@dataclass(frozen=True)
class LargestBatch:
    """The largest batches that are estimated to fit the budget; 0 if not even one row does."""

    plain: int
    planned: int
    extra_time: float
    """What the plan for `planned` rows adds to a step."""


@dataclass(frozen=True)
class Measured:
    """What the first steps of a plan took. Either figure is None if none could be read."""

    peak: int | None
    step_seconds: float | None
    """The median, without the very first step."""


@dataclass(frozen=True)
class SlicedTensor:
    """The largest tensor of some operations that run slice by slice. It never exists whole."""

    layer: str
    shape: tuple[int, ...]
    size: int
    """In bytes, if it were whole."""
    axis: int
    slices: int
    backward: bool
    """Whether those operations make gradients."""


@dataclass(frozen=True)
class PlannedLoop:
    """A loop whose gradient follows a plan."""

    layer: str
    steps: int
    repeated: int
    """How many runs of a step are repeats."""
