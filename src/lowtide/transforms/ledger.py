"""The memory held by calls that await their backward pass."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Holding:
    """What one call holds. Sizes are in bytes."""

    inputs: dict[int, int]
    """Sizes by tensor id, since calls may share a tensor."""
    kept: int
    """What a second forward pass needs besides the inputs."""
    plain: int
    """What the call would hold without a plan."""
    saved: list[Any] | None
    """The tensors for the backward pass, or None once they have been given up."""
    saved_bytes: int
    gradients: int = 0
    """Weights' gradients that the tape will hold on its account."""


@dataclass(eq=False)
class Ledger:
    plain: int = 0
    gradients: int = 0
    calls: int = 0
    _fixed: int = 0
    _users: Counter[int] = field(default_factory=Counter)
    _savers: dict[Holding, None] = field(default_factory=dict)

    def open(self, holding: Holding) -> None:
        self._book(holding, 1)
        self._savers[holding] = None

    def fixed(self, inputs: dict[int, int], own: Holding | None) -> int:
        """What other calls cannot give up, apart from `inputs`."""
        shared = sum(size for tensor, size in inputs.items() if self._users[tensor])
        return self._fixed - shared - (own.kept if own else 0)

    def make_room(self, room: float, own: Holding | None) -> None:
        """Take other calls' saved tensors, oldest first, until `room` holds the rest."""
        others = [holding for holding in self._savers if holding is not own]
        total = sum(holding.saved_bytes for holding in others)
        for holding in others:
            if total <= room:
                break
            total -= holding.saved_bytes
            self.take(holding)

    def take(self, holding: Holding) -> list[Any] | None:
        self._savers.pop(holding, None)
        saved, holding.saved = holding.saved, None
        return saved

    def close(self, holding: Holding) -> None:
        self.take(holding)
        self._book(holding, -1)

    def _book(self, holding: Holding, sign: int) -> None:
        self.calls += sign
        self.plain += sign * holding.plain
        self.gradients += sign * holding.gradients
        self._fixed += sign * holding.kept
        for tensor, size in holding.inputs.items():
            before = self._users.pop(tensor, 0)
            if before + sign:
                self._users[tensor] = before + sign
            if not (before and before + sign):
                self._fixed += sign * size
