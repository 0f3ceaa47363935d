"""Decides when a function is traced with sizes left open, and keeps such traces.

One can take several times as long as an ordinary trace. It can also fail by chance, or hold for
only some sizes. So another is tried when shapes go on missing, but ever more rarely.
"""

from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from lowtide.backends.protocol import Call, Shapes
from lowtide.transforms.plans import Plans, opened

Item = TypeVar("Item")

# How many shapes have gone unserved at each attempt. A second batch size is usually a last batch,
# for which an ordinary trace is as quick, so it takes a second length or a third shape.
_ATTEMPTS_AT = 3, 6, 12, 24


@dataclass
class _Kind(Generic[Item]):
    traces: list[Item] = field(default_factory=list)
    missed: set[Shapes] = field(default_factory=set)
    """The shapes that none of them has served."""
    attempted: list[Shapes] = field(default_factory=list)


class OpenTraces(Generic[Item]):
    """The open traces of one function, for each kind of call."""

    def __init__(self) -> None:
        self._kinds: Plans[_Kind[Item]] = Plans()

    def of(self, call: Call) -> list[Item]:
        """List those for this kind of call, from the latest on."""
        return self._kind(call).traces

    def add(self, call: Call, trace: Item) -> None:
        self._kind(call).traces.insert(0, trace)

    def note_miss(self, call: Call) -> None:
        """Note that a call has had an ordinary trace."""
        missed = self._kind(call).missed
        if len(missed) < max(_ATTEMPTS_AT):
            missed.add(call.shapes)

    def attempt(self, call: Call, declared: Shapes | None = None) -> Call | None:
        """Return the call with None for each size that has varied, if it is time to trace that.

        `declared` are the shapes with which the framework itself would trace it.
        """
        kind = self._kind(call)
        if declared is not None and list(map(len, declared)) != list(map(len, call.shapes)):
            declared = None
        met, count = kind.missed | {call.shapes}, len(kind.attempted)
        shapes = opened([*met, *kind.attempted, *filter(None, [declared])])
        is_first_length = not count and any(None in shape[1:] for shape in shapes)
        if not (is_first_length or (count < len(_ATTEMPTS_AT) and len(met) >= _ATTEMPTS_AT[count])):
            return None
        kind.attempted.append(shapes)
        return replace(call, shapes=shapes, is_declared_open=shapes == declared)

    def _kind(self, call: Call) -> _Kind[Item]:
        key = replace(call, shapes=())
        if (kind := self._kinds.get(key)) is None:
            self._kinds.add(key, kind := _Kind())
        return kind
