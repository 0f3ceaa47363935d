"""Decides when a call under a tape is traced with sizes left open, and keeps such traces.

One takes several times as long as an ordinary trace. It can also fail by chance, or hold for only
some sizes. So another is tried when shapes go on missing, but ever more rarely.
"""

from dataclasses import dataclass, field, replace

from lowtide.backends.protocol import Call, JointTrace, OpenJoint, Shapes, Traceable, VaryingTapes
from lowtide.transforms.plans import Plans, opened

# How many shapes have had an ordinary trace at each attempt. A second is usually a last batch.
_ATTEMPTS_AT = 3, 6, 12, 24


@dataclass
class _Kind:
    traces: list[OpenJoint] = field(default_factory=list)
    missed: set[Shapes] = field(default_factory=set)
    """The shapes that none of them has served."""


class OpenCalls:
    def __init__(self, varying: VaryingTapes | None) -> None:
        self._varying = varying
        self._kinds: Plans[_Kind] = Plans()

    def at(self, call: Call) -> JointTrace | None:
        """Return the trace for a call, if one with open sizes holds for it."""
        kind = self._kinds.get(replace(call, shapes=()))
        found = (each.at(call) for each in kind.traces) if kind else ()
        return next(filter(None, found), None)

    def note_miss(self, fn: Traceable, call: Call, usual: JointTrace) -> None:
        """Note that a call has just had an ordinary trace, and open its sizes if that is due."""
        if self._varying is None:
            return
        key = replace(call, shapes=())
        kind = self._kinds.get(key) or _Kind()
        self._kinds.add(key, kind)
        if call.shapes in kind.missed or len(kind.missed) >= max(_ATTEMPTS_AT):
            return
        kind.missed.add(call.shapes)
        if len(kind.missed) in _ATTEMPTS_AT:
            open_call = replace(call, shapes=opened(kind.missed))
            if trace := self._varying.trace_joint(fn, open_call, usual):
                kind.traces.insert(0, trace)
