"""Calls under the user's own tape that keep a budget together."""

import math
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

from lowtide.backends.protocol import (
    Backend,
    Call,
    JointProgram,
    JointTrace,
    Tapes,
    Tensor,
    Traceable,
)
from lowtide.budget import format_bytes
from lowtide.devices.trimming import Trimmer
from lowtide.errors import BudgetError
from lowtide.notices import Warner, say
from lowtide.planning.ladder import Plan
from lowtide.reports.floor import budget_error
from lowtide.reports.parts import Measured
from lowtide.reports.status import (
    PLAN_TOPIC,
    announce_once,
    warn_of_idle_requests,
)
from lowtide.transforms.decision import check_swap_room, on_the_card
from lowtide.transforms.fitting import plan_within
from lowtide.transforms.joint_traces import HEADROOM, JointTraces, TracedCall
from lowtide.transforms.ledger import Holding, Ledger
from lowtide.transforms.meter import room_to_hold
from lowtide.transforms.options import Options
from lowtide.transforms.rounds import room_for_calls, too_many_rounds
from lowtide.transforms.safety_net import InHalves, Watch, watch_for

_PLAN_AMONG_ROUNDS = 1 / 8  # of the room; the rest is for the inputs of a loop of unknown length


@dataclass(eq=False)
class _Pending:
    """A call that awaits its backward pass. Only the tape refers to it."""

    first: TracedCall
    traced: TracedCall
    tensors: Sequence[Tensor]
    kept: list[Tensor]
    plan: Plan
    program: JointProgram
    holding: Holding
    ledger: Ledger
    halves: InHalves | None

    def __del__(self) -> None:
        self.ledger.close(self.holding)


class TapedCalls:
    """Each call saves what its plan says. When room runs out, the oldest calls give that up
    and keep only their inputs, from which their forward half runs again when its turn comes.

    With `whole`, the budget includes the weights and the inputs.
    """

    def __init__(self, backend: Backend, tapes: Tapes, options: Options, whole: bool) -> None:
        self._backend, self._tapes, self._options, self._whole = backend, tapes, options, whole
        self._ledgers: weakref.WeakValueDictionary[Any, Ledger] = weakref.WeakValueDictionary()
        self._warn = Warner()
        self._traces = JointTraces(backend, tapes, options, self._warn, self._aim_alone)
        self.plans, self._granted = self._traces.plans, 0
        self._reserve = 0
        """Bytes of the budget that plans leave free, since one has gone over it."""
        self._planning, self._trimmer = threading.RLock(), Trimmer()
        self._has_gone_back = False
        """Whether a backward pass has begun since the trimmer's step did."""

    def measured(self, call: Call) -> Measured | None:
        """Return what calls with these shapes and their gradients have taken, if any have run."""
        first = self.plans.with_shapes(call.shapes)
        watch = first and (first.latest or first).watch
        return watch.measured() if watch and watch.seconds else None

    def __call__(self, fn: Traceable, call: Call) -> Any:
        """Run `fn` on the call's tensors. None if no tape wants its gradient; nothing has run."""
        with self._planning:
            first = self._traces.of(fn, call)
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
                first = traced = self._traces.of(fn, call, least=True)
                plan, program = self._make_room(traced, ledger, inputs, None)
        joint = traced.joint
        arguments = joint.arguments(call.tensors)
        # In a graph, each call of one program would start the same random streams.
        repeated = call.symbolic and traced.called
        first_half = self._emit(joint, plan) if repeated else program
        check_swap_room(plan, self._options.swap)
        halves = None if ledger.calls else self._due_for_measuring(traced, plan)
        if not call.symbolic:
            self._hold_heap(traced, plan, ledger, inputs)
        forward = partial(first_half.forward, arguments)
        measured = partial(halves.forward, forward) if halves else forward
        results, kept, saved = self._trimmer.run(measured)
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
        pending = _Pending(first, traced, arguments, kept, plan, program, holding, ledger, halves)
        return joint.unpack(results)

    def _backward(self, pending: _Pending, upstream: list[Any]) -> Any:
        holding, ledger = pending.holding, pending.ledger
        self._has_gone_back = True
        with self._planning:
            if (traced := self._traces.variant(pending.first, upstream)) is not pending.traced:
                pending.traced = traced
                ledger.take(holding)
            if self._saves_nothing(ledger):
                plan, program = self._least_for_rounds(pending)
            else:
                plan, program = self._make_room(pending.traced, ledger, holding.inputs, pending)
            if holding.site.is_repeated():
                self._watch_rounds(pending, plan)
        saved, halves = ledger.take(holding), pending.halves
        if saved is None or plan is not pending.plan:
            del saved
            halves = None
            if self._options.recompute is False:
                self._warn(
                    "again",
                    "despite recompute=False a call's forward pass runs again: later calls needed "
                    "its memory, or its gradient is asked for a second time.",
                )
            saved = self._trimmer.run(program.again, pending.tensors, pending.kept, upstream)
        if self._backend.eager is None:
            return self._trimmer.run(program.backward, pending.tensors, saved, upstream)
        parts = self._trimmer.each(program.backward(pending.tensors, saved, upstream))
        if halves is None or ledger.calls > 1:
            return parts
        arrived = sum(_size(each) for each in upstream if each is not None)
        return self._then_corrected(halves.backward(parts, arrived), traced, halves.watch)

    def _hold_heap(
        self, traced: TracedCall, plan: Plan, ledger: Ledger, inputs: dict[int, int]
    ) -> None:
        """Give the trimmer the room of this call and of those that wait, which are one step."""
        fixed = self._fixed(traced, ledger, inputs, None)
        limit = self._limit(traced, ledger, fixed)
        peak = max(plan.peak + fixed, min(limit, plan.peak + ledger.plain))
        # A result that is kept and never differentiated waits for good.
        if self._has_gone_back or not ledger.calls:
            self._trimmer.start_step()
            self._has_gone_back = False
        self._trimmer.allow(room_to_hold(self._backend, traced.joint.graph.resident, peak, limit))

    def _due_for_measuring(self, traced: TracedCall, plan: Plan) -> InHalves | None:
        """Return the safety net for a call that runs alone, during the first steps of its plan."""
        if self._backend.eager is None or self._options.budget.kind == "none":
            return None
        if traced.watch is None or traced.watch.peak != plan.peak:
            limit = max(plan.peak, self._limit(traced, Ledger(), 0))
            traced.watch = watch_for(self._backend, traced.joint.graph, plan.peak, limit)
        return InHalves(self._backend, traced.watch) if traced.watch.is_due else None

    def _then_corrected(
        self, parts: Iterator[Any], traced: TracedCall, watch: Watch
    ) -> Iterator[Any]:
        """Run a backward half. If the step went over its budget, have later plans leave room."""
        yield from parts
        if not watch.seen:
            return
        outside, is_lowest = self._outside(traced), self._options.budget.kind == "min"
        if is_lowest or (self._reserve and watch.peak <= traced.smallest.peak):
            self._warn("still over", watch.verdict(is_corrected=False, outside=outside))
        else:
            self._reserve = max(self._reserve, watch.reserve())
            self.plans.clear()  # their loops and slices were chosen for the whole budget
            self._warn.forget(PLAN_TOPIC)  # the time that was announced no longer holds
            self._warn("over", watch.verdict(is_corrected=True, outside=outside))
        watch.seen = None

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

    def _make_room(
        self, traced: TracedCall, ledger: Ledger, inputs: dict[int, int], pending: _Pending | None
    ) -> tuple[Plan, JointProgram]:
        """Return the plan to run now, and cut other calls' saved tensors to what it leaves."""
        joint = traced.joint
        own = pending.holding if pending else None
        others = ledger.calls - 1 if own else ledger.calls
        fixed = self._fixed(traced, ledger, inputs, own)
        limit = self._limit(traced, ledger, fixed)
        aim = limit - self._reserve
        if self._reserve:  # it is a precaution, and no reason to refuse
            aim = max(aim, min(limit, traced.smallest.peak + fixed))
        fitting = [pair for pair in traced.programs if pair[0].peak + fixed <= aim]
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
        self, traced: TracedCall, ledger: Ledger, inputs: dict[int, int], own: Holding | None
    ) -> int:
        """Return the bytes beside a call's plan that nothing can give up."""
        # One set of gradients is part of the plan; a sum needs a second.
        is_summed = ledger.calls > bool(own) or (own is not None and own.site.is_repeated())
        unsummed = min(ledger.gradients, traced.joint.most_unsummed) if is_summed else 0
        return ledger.fixed(inputs, own) + unsummed

    def _aim_alone(self, traced: TracedCall) -> int:
        return self._limit(traced, Ledger(), 0) - self._reserve

    def _limit(self, traced: TracedCall, ledger: Ledger, fixed: int) -> int:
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
        self, traced: TracedCall, limit: int, waiting: tuple[int, int], strict: bool
    ) -> tuple[Plan, JointProgram]:
        """Plan a call for the room that is left, and emit its program.

        Without `strict`, a backward pass that is already owed takes the smallest plan.
        """
        planner, graph, outside = traced.planner, traced.joint.graph, self._outside(traced)
        room = limit - waiting[1]
        spare = int((room - graph.resident) * (1 - HEADROOM)) if traced.programs else 0
        aim = room - self._reserve
        plan = plan_within(planner, aim - spare) or plan_within(planner, aim) or traced.smallest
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

    def _program_for(self, traced: TracedCall, plan: Plan) -> tuple[Plan, JointProgram]:
        for known in traced.programs:
            if known[0] is plan:
                return known
        traced.programs.append((plan, self._emit(traced.joint, plan)))
        return traced.programs[-1]

    def _emit(self, joint: JointTrace, plan: Plan) -> JointProgram:
        return joint.emit(plan.schedule, self.plans.next_stream(), self._options.swap)

    def _outside(self, traced: TracedCall) -> int:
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
