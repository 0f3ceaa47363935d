"""The plans that a function has made, one for each kind and shape of call, and only so many."""

import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from lowtide.backends.protocol import Call, Program
from lowtide.backends.statics import when_dead

CAPACITY = 32

# From this many shapes on, a call with ample room is no longer traced for its own shape.
_MANY_SHAPES = 8
_AMPLE = 2


@dataclass(frozen=True)
class Entry:
    program: Program
    limit: int
    resident: int
    plain_peak: int
    guessed: bool
    """Whether its peak rests on sizes that are known only at run time."""


class Plans:
    def __init__(self) -> None:
        self.made = 0
        self.evicted = 0
        self._entries: OrderedDict[tuple[Hashable, Any], tuple[Entry, list[Any]]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, call: Call) -> Entry | None:
        key = call.kind, call.shapes
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def add(self, call: Call, entry: Entry) -> None:
        key = call.kind, call.shapes

        def forget() -> None:
            self._entries.pop(key, None)

        # A plan holds its model's weights, so it must go when the model does.
        self._entries[key] = entry, when_dead(call.kind, forget)
        self.made += 1
        if len(self._entries) > CAPACITY:
            self._entries.popitem(last=False)
            self.evicted += 1

    def related(self, call: Call) -> dict[Any, Entry]:
        """The entries for the same kind of call, by shapes."""
        entries = list(self._entries.items())
        return {shapes: entry for (kind, shapes), (entry, _) in entries if kind == call.kind}

    def has_ample_room(self, call: Call) -> bool:
        """Whether, after many shapes, one of them shows that the plain step must fit."""
        related = self.related(call)
        return len(related) >= _MANY_SHAPES and any(
            # Attention grows with the square of a length.
            entry.resident
            + (entry.plain_peak - entry.resident) * _growth(shapes, call.shapes) ** 2 * _AMPLE
            <= entry.limit
            for shapes, entry in related.items()
        )


def _growth(old: Any, new: Any) -> float:
    factors = (
        math.prod(max(1.0, (b or 1) / (a or 1)) for a, b in zip(before, after, strict=True))
        for before, after in zip(old, new, strict=True)
    )
    return max(factors, default=1.0)
