"""Traces calls together with their gradients, and chooses their loops and slices for a budget."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lowtide.backends.protocol import (
    Backend,
    Call,
    JointProgram,
    JointTrace,
    OpenJoint,
    Tapes,
    Traceable,
)
from lowtide.notices import Warner
from lowtide.planning.ladder import Plan
from lowtide.planning.planner import Planner
from lowtide.planning.slicing.search import SliceSearch
from lowtide.reports.floor import Slicing
from lowtide.reports.status import (
    warn_of_guesses,
)
from lowtide.runtime.loops.choices import Choice, are_met, traced_with
from lowtide.transforms import loop_search
from lowtide.transforms.decision import planner_for
from lowtide.transforms.fitting import smallest_plan
from lowtide.transforms.floors import estimated_slicing
from lowtide.transforms.loop_search import Attempt
from lowtide.transforms.open_traces import OpenTraces
from lowtide.transforms.options import Options
from lowtide.transforms.plans import CAPACITY, Plans, weight_of
from lowtide.transforms.rehearsals import rehearsal_for
from lowtide.transforms.safety_net import Watch

HEADROOM = 0.85
"""The share of its room that a plan takes if further calls may come, or each would need another."""

_MANY_TRACES = 8


@dataclass
class TracedCall:
    joint: JointTrace
    planner: Planner
    slicing: Slicing
    programs: list[tuple[Plan, JointProgram]] = field(default_factory=list)
    called: bool = False
    may_shrink: bool = False
    """Whether it has loops that another trace could give less memory."""
    variants: dict[JointTrace, "TracedCall"] = field(default_factory=dict)
    """The same call with gradients that start from other results. Only the first trace has any."""
    latest: "TracedCall | None" = None
    """The variant that the last backward pass took, and so the next one most likely will."""
    watch: Watch | None = None
    """On the plan with which it last ran alone."""

    @cached_property
    def smallest(self) -> Plan:
        return smallest_plan(self.planner)


class JointTraces:
    """The traces of one function. `limit_for` gives the budget of a call that runs alone."""

    def __init__(
        self,
        backend: Backend,
        tapes: Tapes,
        options: Options,
        warn: Warner,
        limit_for: Callable[[TracedCall], int],
    ) -> None:
        self._backend, self._tapes, self._options = backend, tapes, options
        self._warn, self._limit_for = warn, limit_for
        self.plans: Plans[TracedCall] = Plans()
        self._open: OpenTraces[OpenJoint] = OpenTraces()
        self._traces = self._shapes_traced = 0

    def of(self, fn: Traceable, call: Call, least: bool = False) -> TracedCall:
        """Return a call's trace. With `least` it is a new one, whose loops hold the least."""
        traced = self.plans.get(call)
        if least or traced is None or not traced.joint.serves():
            plain_peak = traced.planner.plain_peak if least and traced else None
            is_new_shape = traced is None and bool(self.plans.related(call))
            filled = next(filter(None, (each.at(call) for each in self._open.of(call))), None)
            traced = self._trace(fn, call, filled, least, plain_peak)
            if traced.joint.reusable:
                self.plans.add(call, traced, weight_of(filled.graph) if filled else 1)
            warn_of_guesses(self._warn, traced.joint.graph)
            if not (call.symbolic or filled):
                self._count_trace(is_new_shape)
        return traced

    def _count_trace(self, is_new_shape: bool) -> None:
        """Warn if the user's Python is traced so often that training is slow."""
        if is_new_shape:
            self._shapes_traced += 1
        else:
            self._traces += 1
        if self._traces > _MANY_TRACES * max(1, self.plans.shapes_met()):
            self._warn(
                "retraced",
                "this call is traced and planned again and again, because a Python value "
                "that it depends on keeps changing. Keep numbers that change in a "
                "non-trainable variable, and pass tensors in as arguments.",
            )
        elif self._shapes_traced >= CAPACITY and self.plans.evicted:
            self._warn(
                "shapes",
                f"this call is traced anew for each shape, and only {CAPACITY} of those are kept. "
                "Pad inputs to a few lengths.",
            )

    def _trace(
        self,
        fn: Traceable,
        call: Call,
        filled: JointTrace | None,
        least: bool,
        plain_peak: int | None,
    ) -> TracedCall:
        """Trace a call, with such loops and such slices that one call fits, or needs `least`.

        `filled` is its trace, if one with open sizes has given that.
        """

        def trace() -> TracedCall:
            return self._with_planner(filled or self._trace_joint(fn, call))

        def attempt(choice: Choice) -> Attempt[TracedCall]:
            nonlocal plain_peak
            traced, loops = traced_with(choice, self._options.recompute, trace)
            plain_peak = traced.planner.plain_peak = plain_peak or traced.planner.plain_peak
            traced = self._sliced_if_better(traced)
            traced.may_shrink = loops.exist and not least
            if least or self._options.budget.kind == "min":
                return loop_search.attempted(traced, loops, traced.planner, None)
            limit, resident = self._limit_for(traced), traced.joint.graph.resident
            if choice.repeats:
                limit = resident + int((limit - resident) * HEADROOM)
            return loop_search.attempted(traced, loops, traced.planner, limit)

        return loop_search.lowest(attempt).form if least else loop_search.from_the_start(attempt)

    def _sliced_if_better(self, traced: TracedCall) -> TracedCall:
        kind = self._options.budget.kind
        if kind == "none" or not self._options.split:
            return traced
        limit = None if kind == "min" else self._limit_for(traced)
        search = SliceSearch(traced.joint.sliceable(), traced.joint.sliced, traced.planner)
        if (form := search.better(limit)) is None:
            return traced
        form.planner.plain_peak = traced.planner.plain_peak
        return TracedCall(form.trace, form.planner, traced.slicing)

    def _trace_joint(self, fn: Traceable, call: Call) -> JointTrace:
        joint = self._tapes.trace_joint(fn, call, rehearsal_for(self._backend, self._options))
        if (varying := self._backend.varying_tapes) and not are_met():
            self._open.note_miss(call)
            open_call = self._open.attempt(call)
            if found := open_call and varying.trace_joint(fn, open_call, joint):
                self._open.add(call, found)
        return joint

    def variant(self, first: TracedCall, upstream: list[Any]) -> TracedCall:
        """Return the form of a call whose gradient starts from the results that have cotangents."""
        joint = first.joint.for_cotangents(upstream)
        if joint is not first.joint and joint not in first.variants:
            first.variants[joint] = self._sliced_if_better(self._with_planner(joint))
        first.latest = first.variants.get(joint)
        return first.latest or first

    def _with_planner(self, joint: JointTrace) -> TracedCall:
        planner = planner_for(self._backend, joint.graph, self._options, self._warn)
        step, split = joint.sliceable(), self._options.split
        return TracedCall(joint, planner, estimated_slicing(step, joint.sliced, planner, split))
