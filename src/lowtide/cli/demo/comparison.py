"""Whether the limited run ended as near to the plain one as other plain runs do."""

from dataclasses import dataclass

import numpy as np

from lowtide.cli.demo.task import Array
from lowtide.cli.demo.training import Run
from lowtide.errors import MismatchError

# Two samples of rounding noise can be a few times apart. A fault, such as another dropout mask,
# is thousands of times larger.
FACTOR = 10
_ROUNDING = float(np.finfo("float32").eps)
_MOST_NOISE = 1e-4  # with more, the allowance could hide a fault


@dataclass(frozen=True)
class Difference:
    """How far a run is from the plain one."""

    losses: float
    """The largest difference at any step, relative to that step's loss."""
    weights: float
    """The largest difference in any final weight, relative to the largest weight."""

    def is_within(self, other: "Difference") -> bool:
        """Whether both figures are at most the other's, which a NaN never is."""
        return self.losses <= other.losses and self.weights <= other.weights


@dataclass(frozen=True)
class Comparison:
    limited: Difference
    again: Difference
    """Of a second plain run."""
    nudged: Difference
    """Of a plain run whose first weights were off by one rounding."""

    @property
    def allowed(self) -> Difference:
        """What rounding explains. Plain runs can agree by luck, so one rounding is the least."""
        return Difference(
            FACTOR * max(self.again.losses, self.nudged.losses, _ROUNDING),
            FACTOR * max(self.again.weights, self.nudged.weights, _ROUNDING),
        )

    @property
    def is_exact(self) -> bool:
        return self.limited == Difference(0, 0)

    def check(self) -> None:
        """Raise MismatchError unless the runs show that the results are the same."""
        if self.is_exact:
            return
        calm = Difference(_MOST_NOISE, _MOST_NOISE)
        if not (self.again.is_within(calm) and self.nudged.is_within(calm)):
            raise MismatchError(
                "The plain runs are too far apart to show whether the results are the same. "
                "Try fewer --steps."
            )
        if not self.limited.is_within(self.allowed):
            raise MismatchError(
                "The results are NOT the same: the limited run differs from the plain one by more "
                "than rounding explains. That is a fault in lowtide; please report this output."
            )


def compare(plain: Run, limited: Run, again: Run, nudged: Run) -> Comparison:
    return Comparison(*(_difference(plain, run) for run in (limited, again, nudged)))


def off_by_one_rounding(weights: list[Array]) -> list[Array]:
    """Move each number to the next float32 above or below it, at random."""
    random, directions = np.random.default_rng(0), np.array([-np.inf, np.inf], "float32")
    return [np.nextafter(array, random.choice(directions, array.shape)) for array in weights]


def _difference(plain: Run, other: Run) -> Difference:
    losses = np.abs(np.subtract(other.losses, plain.losses)) / np.abs(plain.losses)
    expected, found = (np.concatenate(run.weights, axis=None) for run in (plain, other))
    weights = np.abs(found - expected) / np.abs(expected).max()
    return Difference(float(losses.max()), float(weights.max()))
