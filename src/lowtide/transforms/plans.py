"""The plans that a function has made, one for each kind and shape of call, and only so many."""

import gc
import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from lowtide.backends.protocol import Call, Program, Shapes
from lowtide.devices import host
from lowtide.graph import Graph
from lowtide.notices import Warner
from lowtide.runtime.cache_keys import when_dead
from lowtide.transforms.safety_net import Watch

CAPACITY = 64
"""How many compiled programs a function keeps. Cheaper entries count for a part of one."""

_FEWEST = 4  # a step for training and one for evaluation, each with its short last batch
_SHORT_OF_MAPPINGS = (
    "this process is near Linux's limit on memory mappings, of which compiled programs take many. "
    "Older plans are dropped, and are made again when needed. Raise the limit with "
    "`sysctl vm.max_map_count=1048576`, or pad inputs to fewer lengths."
)

Item = TypeVar("Item")

_OPERATIONS_A_PLAN = 16_000  # an uncompiled plan takes about 3 KB for each

# From this many shapes on, a call with ample room is no longer traced for its own shape.
_MANY_SHAPES = 8
_AMPLE = 2


class Estimates(NamedTuple):
    peak: int
    seconds: float


@dataclass(frozen=True)
class Entry:
    program: Program
    limit: int = 0
    resident: int = 0
    plain_peak: int = 0
    is_plain: bool = True
    is_lowest: bool = False
    """Whether it is known that no plan needs less."""
    reserve: int = 0
    """Bytes of `limit` that its plan leaves free."""
    watch: Watch | None = None
    estimates: Estimates | None = None
    is_borrowed: bool = False
    """Whether it was planned for larger sizes than those that it serves."""
    heap_room: int | None = None
    """What a step may add to the process, where it takes trimming the heap to keep to that."""


class _Kept(NamedTuple, Generic[Item]):
    item: Item
    weight: float
    references: list[Any]


class Plans(Generic[Item]):
    def __init__(self) -> None:
        self.next_stream = itertools.count().__next__
        """A number for each program's random draws, so that none repeats another's."""
        self.evicted = 0
        self._warn = Warner()
        self._entries: OrderedDict[tuple[Hashable, Any], _Kept[Item]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def shapes_met(self) -> int:
        return len({shapes for _, shapes in self._entries})

    def get(self, call: Call) -> Item | None:
        key = call.kind, call.shapes
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key].item

    def add(self, call: Call, entry: Item, weight: float = 1) -> None:
        key = call.kind, call.shapes

        def forget() -> None:
            self._entries.pop(key, None)

        # A plan holds its model's weights, so it must go when the model does.
        self._entries[key] = _Kept(entry, weight, when_dead(call.kind, forget))
        while sum(kept.weight for kept in list(self._entries.values())) > CAPACITY:
            if self._entries.popitem(last=False)[1].weight >= 1:
                self.evicted += 1
        while weight >= 1 and len(self._entries) > _FEWEST and _stays_short_of_mappings():
            self._entries.popitem(last=False)
            self._warn("mappings", _SHORT_OF_MAPPINGS)

    def clear(self) -> None:
        self._entries.clear()

    def with_shapes(self, shapes: Shapes) -> Item | None:
        """Return the latest entry for these shapes, of any kind of call."""
        entries = reversed(list(self._entries.items()))
        return next((kept.item for (_, own), kept in entries if own == shapes), None)

    def related(self, call: Call) -> dict[Any, Item]:
        """Return the entries for the same kind of call, by shapes."""
        entries = list(self._entries.items())
        return {shapes: kept.item for (kind, shapes), kept in entries if kind == call.kind}


def _stays_short_of_mappings() -> bool:
    if not host.is_short_of_mappings():
        return False
    gc.collect()  # planning leaves cycles that hold compiled programs
    return host.is_short_of_mappings()


def weight_of(graph: Graph) -> float:
    """Return what an uncompiled plan counts for, if an open trace can give its graph again."""
    return min(1, len(graph.ops) / _OPERATIONS_A_PLAN)


def shared_shapes(related: dict[Any, Entry], call: Call) -> Shapes | None:
    """After many shapes, if one shows that `call` must fit: None for each size that varies."""
    if len(related) < _MANY_SHAPES or not any(
        _has_ample_room(entry, _growth(shapes, call.shapes)) for shapes, entry in related.items()
    ):
        return None
    return opened([call.shapes, *related])


def opened(variants: Iterable[Shapes]) -> Shapes:
    """Return shapes with None for each size that is not the same in all variants."""
    return tuple(
        tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
        for shapes in zip(*variants, strict=True)
    )


def _has_ample_room(entry: Entry, growth: float) -> bool:
    added = (entry.plain_peak - entry.resident) * growth**2  # as attention grows with a length
    return entry.is_plain and entry.resident + added * _AMPLE < entry.limit - entry.reserve


def _growth(old: Any, new: Any) -> float:
    factors = (
        math.prod(max(1.0, (b or 1) / (a or 1)) for a, b in zip(before, after, strict=True))
        for before, after in zip(old, new, strict=True)
    )
    return max(factors, default=1.0)
