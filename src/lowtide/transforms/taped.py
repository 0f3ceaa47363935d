"""Calls under the user's own tape that keep a budget together."""

import math
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

from lowtide.backends.protocol import (
    Backend,
    Call,
    JointProgram,
    JointTrace,
    OpenJoint,
    Tapes,
    Tensor,
    Traceable,
)
from lowtide.budget import format_bytes
from lowtide.errors import BudgetError
from lowtide.notices import Warner, say
from lowtide.planning.ladder import Plan
from lowtide.planning.planner import Planner
from lowtide.planning.slicing.search import SliceSearch
from lowtide.reports.floor import Slicing, budget_error
from lowtide.reports.status import (
    announce_once,
    warn_of_guesses,
    warn_of_idle_requests,
)
from lowtide.runtime.loops.choices import Choice, are_met, traced_with
from lowtide.transforms import loop_search
from lowtide.transforms.decision import check_swap_room, on_the_card, planner_for
from lowtide.transforms.fitting import plan_within, smallest_plan
from lowtide.transforms.floors import estimated_slicing
from lowtide.transforms.ledger import Holding, Ledger
from lowtide.transforms.loop_search import Attempt
from lowtide.transforms.open_traces import OpenTraces
from lowtide.transforms.options import Options
from lowtide.transforms.plans import CAPACITY, Plans
from lowtide.transforms.rehearsals import rehearsal_for
from lowtide.transforms.rounds import room_for_calls, too_many_rounds

_MANY_TRACES = 8
# Plans from an open trace are kept by their size, which is about 3 KB for each operation.
_OPERATIONS_A_PLAN = 16_000
_HEADROOM = 0.85  # a replacement plan leaves room, or each further call would need another
_PLAN_AMONG_ROUNDS = 1 / 8  # of the room; the rest is for the inputs of a loop of unknown length


@dataclass
class _TracedCall:
    joint: JointTrace
    planner: Planner
    slicing: Slicing
    programs: list[tuple[Plan, JointProgram]] = field(default_factory=list)
    called: bool = False
    may_shrink: bool = False
    """Whether it has loops that another trace could give less memory."""
    variants: dict[JointTrace, "_TracedCall"] = field(default_factory=dict)
    """The same call with gradients that start from other results. Only the first trace has any."""
    latest: "_TracedCall | None" = None
    """The variant that the last backward pass took, and so the next one most likely will."""

    @cached_property
    def smallest(self) -> Plan:
        return smallest_plan(self.planner)


@dataclass(eq=False)
class _Pending:
    """A call that awaits its backward pass. Only the tape refers to it."""

    first: _TracedCall
    traced: _TracedCall
    tensors: Sequence[Tensor]
    kept: list[Tensor]
    plan: Plan
    program: JointProgram
    holding: Holding
    ledger: Ledger

    def __del__(self) -> None:
        self.ledger.close(self.holding)


class TapedCalls:
    """Each call saves what its plan says. When room runs out, the oldest calls give that up
    and keep only their inputs, from which their forward half runs again when its turn comes.

    With `whole`, the budget includes the weights and the inputs.
    """

    def __init__(self, backend: Backend, tapes: Tapes, options: Options, whole: bool) -> None:
        self._backend, self._tapes, self._options, self._whole = backend, tapes, options, whole
        self.plans: Plans[_TracedCall] = Plans()
        self._open: OpenTraces[OpenJoint] = OpenTraces()
        self._ledgers: weakref.WeakValueDictionary[Any, Ledger] = weakref.WeakValueDictionary()
        self._warn = Warner()
        self._granted = self._traces = self._shapes_traced = 0
        self._planning = threading.RLock()

    def __call__(self, fn: Traceable, call: Call) -> Any:
        """Run `fn` on the call's tensors. None if no tape wants its gradient; nothing has run."""
        with self._planning:
            first = self._traced(fn, call)
        traced = first.latest or first
        if not traced.joint.is_wanted(call.tensors):
            return None
        ledger = self._ledgers.setdefault(self._tapes.scope(), Ledger())
        inputs = {id(tensor): _size(tensor) for tensor in call.tensors}
        with self._planning:
            try:
                plan, program = self._make_room(traced, ledger, inputs, None)
            except BudgetError:
                if not (traced.may_shrink and ledger.calls):
                    raise
                # Its loops were chosen for one call.
                first = traced = self._traced(fn, call, least=True)
                plan, program = self._make_room(traced, ledger, inputs, None)
        joint = traced.joint
        arguments = joint.arguments(call.tensors)
        # In a graph, each call of one program would start the same random streams.
        repeated = call.symbolic and traced.called
        first_half = self._emit(joint, plan) if repeated else program
        check_swap_room(plan, self._options.swap)
        results, kept, saved = first_half.forward(arguments)
        traced.called = True
        plain = traced.planner.plain_peak - joint.graph.resident - joint.gradient_bytes
        site = self._tapes.site()
        holding = Holding(site, inputs, joint.kept_bytes, max(0, plain), saved, program.saved_bytes)
        holding.watched = frozenset(map(id, compress(call.tensors, self._tapes.watched(call))))
        varying = set(map(id, filter(site.varies, call.tensors)))
        holding.each_round = joint.kept_bytes + sum(inputs[tensor] for tensor in varying)
        results, fresh = joint.attach(call.tensors, results, lambda g: self._backward(pending, g))
        holding.gradients = joint.gradient_bytes if fresh else 0
        ledger.open(holding)
        if not self._options.saves:
            ledger.take(holding)
        pending = _Pending(first, traced, arguments, kept, plan, program, holding, ledger)
        return joint.unpack(results)

    def _backward(self, pending: _Pending, upstream: list[Any]) -> Any:
        holding, ledger = pending.holding, pending.ledger
        with self._planning:
            if (traced := self._variant(pending, upstream)) is not pending.traced:
                pending.traced = traced
                ledger.take(holding)
            if self._saves_nothing(ledger):
                plan, program = self._least_for_rounds(pending)
            else:
                plan, program = self._make_room(pending.traced, ledger, holding.inputs, pending)
            if holding.site.is_repeated():
                self._watch_rounds(pending, plan)
        saved = ledger.take(holding)
        if saved is None or plan is not pending.plan:
            del saved
            if self._options.recompute is False:
                self._warn(
                    "again",
                    "despite recompute=False a call's forward pass runs again: later calls needed "
                    "its memory, or its gradient is asked for a second time.",
                )
            saved = program.again(pending.tensors, pending.kept, upstream)
        return program.backward(pending.tensors, saved, upstream)

    def _variant(self, pending: _Pending, upstream: list[Any]) -> _TracedCall:
        """Return the form of a call whose gradient starts from the results that have cotangents."""
        first = pending.first
        joint = first.joint.for_cotangents(upstream)
        if joint is not first.joint and joint not in first.variants:
            first.variants[joint] = self._sliced_if_better(self._with_planner(joint))
        first.latest = first.variants.get(joint)
        return first.latest or first

    def _with_planner(self, joint: JointTrace) -> _TracedCall:
        planner = planner_for(self._backend, joint.graph, self._options, self._warn)
        step, split = joint.sliceable(), self._options.split
        return _TracedCall(joint, planner, estimated_slicing(step, joint.sliced, planner, split))

    def _saves_nothing(self, ledger: Ledger) -> bool:
        """Whether a waiting call may run any number of times, each of which would save as much."""
        if self._options.budget.kind == "none" or self._options.recompute is False:
            return False
        return any(site.is_repeated() for site in ledger.sites())

    def _least_for_rounds(self, pending: _Pending) -> tuple[Plan, JointProgram]:
        """Return a small plan that gives up all saved tensors, to make room for a loop's inputs."""
        traced, holding, ledger = pending.traced, pending.holding, pending.ledger
        for site in ledger.sites():
            for waiting in ledger.at(site):
                ledger.take(waiting)
        fixed = self._fixed(traced, ledger, holding.inputs, holding)
        limit, resident = self._limit(traced, ledger, fixed), traced.joint.graph.resident
        room = resident + int((limit - fixed - resident) * _PLAN_AMONG_ROUNDS)
        return self._program_for(traced, plan_within(traced.planner, room) or traced.smallest)

    def _watch_rounds(self, pending: _Pending, plan: Plan) -> None:
        """Have the graph say so if what it keeps for each round adds up to more than the budget."""
        traced, own, ledger = pending.traced, pending.holding, pending.ledger
        site, budget, outside = own.site, self._options.budget, self._outside(traced)
        fixed, calls = self._fixed(traced, ledger, own.inputs, own), ledger.at(site)
        limit, once = self._limit(traced, ledger, fixed), plan.peak + fixed
        each = sum(call.each_round for call in calls)
        each += sum(call.saved_bytes for call in calls if call.saved is not None)
        # A share of the plain step's memory grows with the rounds too.
        allowed = 0
        if budget.kind == "share":
            allowed = int(budget.amount * sum(holding.plain for holding in calls))
        if budget.kind in ("min", "none") or each <= allowed:
            return
        most, warn = 1 + max(0, limit - once) // (each - allowed), self._warn

        def tell(rounds: int) -> None:
            peak, granted = once + (rounds - 1) * each, limit + (rounds - 1) * allowed
            warn("rounds", too_many_rounds(rounds, most, each, peak - outside, granted - outside))

        site.when_rounds_exceed(most, tell)
        if site.is_in_function() and warn.is_first("calls"):
            say(room_for_calls(most, each))

    def _traced(self, fn: Traceable, call: Call, least: bool = False) -> _TracedCall:
        traced = self.plans.get(call)
        if least or traced is None or not traced.joint.serves():
            plain_peak = traced.planner.plain_peak if least and traced else None
            is_new_shape = traced is None and bool(self.plans.related(call))
            filled = next(filter(None, (each.at(call) for each in self._open.of(call))), None)
            traced = self._trace(fn, call, filled, least, plain_peak)
            if traced.joint.reusable:
                weight = len(filled.graph.ops) / _OPERATIONS_A_PLAN if filled else 1
                self.plans.add(call, traced, min(1, weight))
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
    ) -> _TracedCall:
        """Trace a call, with such loops and such slices that one call fits, or needs `least`.

        `filled` is its trace, if one with open sizes has given that.
        """

        def trace() -> _TracedCall:
            return self._with_planner(filled or self._trace_joint(fn, call))

        def attempt(choice: Choice) -> Attempt[_TracedCall]:
            nonlocal plain_peak
            traced, loops = traced_with(choice, self._options.recompute, trace)
            plain_peak = traced.planner.plain_peak = plain_peak or traced.planner.plain_peak
            traced = self._sliced_if_better(traced)
            traced.may_shrink = loops.exist and not least
            if least or self._options.budget.kind == "min":
                return loop_search.attempted(traced, loops, traced.planner, None)
            limit, resident = self._limit(traced, Ledger(), 0), traced.joint.graph.resident
            if choice.repeats:
                limit = resident + int((limit - resident) * _HEADROOM)
            return loop_search.attempted(traced, loops, traced.planner, limit)

        return loop_search.lowest(attempt).form if least else loop_search.from_the_start(attempt)

    def _sliced_if_better(self, traced: _TracedCall) -> _TracedCall:
        kind = self._options.budget.kind
        if kind == "none" or not self._options.split:
            return traced
        limit = None if kind == "min" else self._limit(traced, Ledger(), 0)
        search = SliceSearch(traced.joint.sliceable(), traced.joint.sliced, traced.planner)
        if (form := search.better(limit)) is None:
            return traced
        form.planner.plain_peak = traced.planner.plain_peak
        return _TracedCall(form.trace, form.planner, traced.slicing)

    def _trace_joint(self, fn: Traceable, call: Call) -> JointTrace:
        joint = self._tapes.trace_joint(fn, call, rehearsal_for(self._backend, self._options))
        if (varying := self._backend.varying_tapes) and not are_met():
            self._open.note_miss(call)
            open_call = self._open.attempt(call)
            if found := open_call and varying.trace_joint(fn, open_call, joint):
                self._open.add(call, found)
        return joint

    def _make_room(
        self, traced: _TracedCall, ledger: Ledger, inputs: dict[int, int], pending: _Pending | None
    ) -> tuple[Plan, JointProgram]:
        """Return the plan to run now, and cut other calls' saved tensors to what it leaves."""
        joint = traced.joint
        own = pending.holding if pending else None
        others = ledger.calls - 1 if own else ledger.calls
        fixed = self._fixed(traced, ledger, inputs, own)
        limit = self._limit(traced, ledger, fixed)
        fitting = [pair for pair in traced.programs if pair[0].peak + fixed <= limit]
        if pending and pending.holding.saved is not None and pending.plan.peak + fixed <= limit:
            plan, program = pending.plan, pending.program
        elif fitting:
            plan, program = max(fitting, key=lambda pair: pair[0].peak)
        else:
            plan, program = self._add_program(traced, limit, (others, fixed), pending is None)
        # The allocator rounds the others' tensors up as it does this plan's.
        rounding = (plan.peak - joint.graph.resident + 1) / (
            plan.simulation.peak - joint.graph.resident + 1
        )
        ledger.make_room((limit - plan.peak) / rounding - fixed, own)
        return plan, program

    def _fixed(
        self, traced: _TracedCall, ledger: Ledger, inputs: dict[int, int], own: Holding | None
    ) -> int:
        """Return the bytes beside a call's plan that nothing can give up."""
        # One set of gradients is part of the plan; a sum needs a second.
        is_summed = ledger.calls > bool(own) or (own is not None and own.site.is_repeated())
        unsummed = min(ledger.gradients, traced.joint.most_unsummed) if is_summed else 0
        return ledger.fixed(inputs, own) + unsummed

    def _limit(self, traced: _TracedCall, ledger: Ledger, fixed: int) -> int:
        """Return the budget in bytes, with what the call's graph holds before it starts."""
        budget, graph, outside = self._options.budget, traced.joint.graph, self._outside(traced)
        limit = budget.resolve(
            plain=lambda: traced.planner.plain_peak - outside + ledger.plain,
            smallest=lambda: traced.smallest.peak + fixed - outside,
            free=lambda: self._granted or self._backend.device.available(graph.resident) - outside,
        )
        if limit is None:
            return sys.maxsize
        if budget.kind == "bytes":
            return on_the_card(self._backend, limit + outside, graph, self._warn)
        if budget.kind != "min":  # later and smaller calls may use as much
            limit = self._granted = max(self._granted, limit)
        return limit + outside

    def _add_program(
        self, traced: _TracedCall, limit: int, waiting: tuple[int, int], strict: bool
    ) -> tuple[Plan, JointProgram]:
        """Plan a call for the room that is left, and emit its program.

        Without `strict`, a backward pass that is already owed takes the smallest plan.
        """
        planner, graph, outside = traced.planner, traced.joint.graph, self._outside(traced)
        room = limit - waiting[1]
        spare = int((room - graph.resident) * (1 - _HEADROOM)) if traced.programs else 0
        plan = plan_within(planner, room - spare) or plan_within(planner, room) or traced.smallest
        minimum, earlier = plan.peak + waiting[1], traced.joint.earlier_gradients
        if minimum - earlier > limit and strict:
            raise budget_error(planner, limit, minimum, outside, waiting, slicing=traced.slicing)
        if minimum > limit and strict:
            self._warn("earlier", _with_earlier_gradients(minimum - outside, limit - outside))
        if not any(known is plan for known, _ in traced.programs):
            warn_of_idle_requests(self._warn, planner, plan)
            shown = None if self._options.budget.kind == "none" else limit
            announce_once(self._warn, planner, plan, shown, outside)
        return self._program_for(traced, plan)

    def _program_for(self, traced: _TracedCall, plan: Plan) -> tuple[Plan, JointProgram]:
        for known in traced.programs:
            if known[0] is plan:
                return known
        traced.programs.append((plan, self._emit(traced.joint, plan)))
        return traced.programs[-1]

    def _emit(self, joint: JointTrace, plan: Plan) -> JointProgram:
        return joint.emit(plan.schedule, self.plans.next_stream(), self._options.swap)

    def _outside(self, traced: _TracedCall) -> int:
        return 0 if self._whole else traced.joint.graph.resident


def _with_earlier_gradients(minimum: int, limit: int) -> str:
    return (
        f"this step needs {format_bytes(minimum)}, over the budget of {format_bytes(limit)}, "
        "because the gradients of an earlier step are still held. Clear them before the forward "
        "pass, or raise the budget if they are meant to add up."
    )


def _size(tensor: Tensor) -> int:
    item_size = tensor.dtype.size if hasattr(tensor.dtype, "size") else tensor.dtype.itemsize
    return int(math.prod(size or 1 for size in tensor.shape) * item_size)
