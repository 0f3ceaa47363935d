"""A step that is traced, planned and watched for each kind of call."""

import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from lowtide import backends
from lowtide.backends.protocol import Backend, Call, OpenTrace, Program, Tensor, Trace
from lowtide.budget import Budget, format_bytes
from lowtide.devices import cards
from lowtide.devices.trimming import Trimmer
from lowtide.errors import BudgetError
from lowtide.notices import Warner, say
from lowtide.reports.floor import Refusal, Remedy
from lowtide.reports.parts import Measured
from lowtide.reports.status import headline, warn_of_guesses, warn_of_idle_requests
from lowtide.transforms.candidates import Candidate, Search, decide, whole_batch
from lowtide.transforms.context import declared_shapes, planning
from lowtide.transforms.decision import Decision
from lowtide.transforms.families import Families
from lowtide.transforms.meter import room_to_hold
from lowtide.transforms.options import Options
from lowtide.transforms.plans import CAPACITY, Entry, Estimates, Plans, shared_shapes, weight_of
from lowtide.transforms.rehearsals import rehearsal_for
from lowtide.transforms.safety_net import Watch, watch_for

Remedies = Callable[[Backend, Call, Options, int], Iterable[Remedy]]
"""Takes a call that cannot be planned and its floor. Gives remedies beyond the planner's own."""

_SHARED_WEIGHT = 1 / 128  # of an entry that has a program of its own


class PlannedFunction:
    """Traces and plans `fn` for each new kind and shape of call, and runs the plan.

    Each trace for a plan is made inside `scope()`.
    """

    autograph_info__ = None  # keeps an enclosing tf.function from converting the planner

    def __init__(
        self,
        fn: Callable[..., Any],
        options: Options,
        backend: Backend | None = None,
        donate: Sequence[int] = (),
        scope: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        prevent_unwrapping(functools.update_wrapper(self, fn, updated=()))
        self.fn, self.options = fn, options
        self.plans: Plans[Entry] = Plans()
        self._families = Families(options.recompute)
        self._needs_sizes = False
        self.latest: Estimates | None = None
        """What the latest step was estimated to take."""
        self._backend, self._donate, self._scope = backend, donate, scope
        self._warn = Warner()
        self._lock, self._trimmer = threading.RLock(), Trimmer()
        self.remedies: Remedies = lambda *_: ()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        backend = self.backend(args, kwargs)
        return self.run(backend, self.bind(backend, args, kwargs))

    def run(self, backend: Backend, call: Call) -> Any:
        with self._lock:
            entry = (
                self.plans.get(call)
                or self._family_entry(backend, call)
                or self._shared_entry(backend, call)
            )
            if entry is None:
                with self.advising(backend, call, self.options):
                    entry = self._add_plan(backend, call)
            if entry.watch and entry.watch.seen:
                entry = self._corrected(backend, call, entry, entry.watch)
        self.latest = entry.estimates
        if entry.watch and entry.watch.is_due:
            return self._run_watched(backend, entry, call)
        return self._trimmer.whole_step(entry.heap_room, entry.program, call.tensors)

    def measured(self, call: Call) -> Measured | None:
        """Return what steps with the shapes of this call have taken, if any have run."""
        entry = self.plans.get(call) or self.plans.with_shapes(call.shapes)
        return entry.watch.measured() if entry and entry.watch and entry.watch.seconds else None

    def backend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Backend:
        if self._backend is None:
            self._backend = backends.choose((args, kwargs), backends.names_used_by(self.fn))
        return self._backend

    def bind(self, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return backend.steps.bind(args, kwargs, self._donate)

    def traceable(self, backend: Backend) -> Callable[..., Any]:
        """Return the function that takes what `bind` has made of a call."""
        return self.fn

    def trace(self, backend: Backend, call: Call, repeatable: bool = False) -> Trace:
        families = [] if repeatable else self._families.of(call)
        trace = next(filter(None, (each.trace.at(call) for each in families)), None)
        if trace is None:
            with planning(), self._scope():
                fn = self.traceable(backend)
                trace = backend.steps.trace(fn, call, repeatable, self.options.xla)
            if call.has_data:
                self._families.note_miss(call)
        if call.has_data and not call.symbolic and cards.assumed() is None:
            trace.learn_sizes(call.tensors, rehearsal_for(backend, self.options))
        return trace

    def decide(
        self,
        backend: Backend,
        call: Call,
        options: Options,
        warn: Warner,
        granted: int = 0,
        repeatable: bool = False,
    ) -> Decision:
        """Choose between the plain step and a plan. Raises BudgetError if nothing fits."""
        search = Search(backend, options, warn, granted)
        retrace = functools.partial(self.trace, backend, call, repeatable)
        with backend.device.placed(call):
            return decide(search, self.candidates(search, call, retrace))

    def candidates(
        self, search: Search, call: Call, retrace: Callable[[], Trace]
    ) -> Iterator[Candidate]:
        """Yield the forms of the step to try. A subclass may know more of them."""
        return whole_batch(search, retrace)

    @contextmanager
    def advising(self, backend: Backend, call: Call, options: Options) -> Iterator[None]:
        """Give a BudgetError from `decide` the remedies that are found to lower its floor."""
        try:
            yield
        except Refusal as error:
            more = self.remedies(backend, call, options, error.minimum)
            raise error.advised(more) from None

    def _open_trace(self, backend: Backend, call: Call) -> OpenTrace | None:
        assert backend.varying is not None
        fn = self.traceable(backend)
        with planning(), self._scope():
            return backend.varying.trace(fn, call, self.options.xla)

    def _family_entry(self, backend: Backend, call: Call) -> Entry | None:
        """Return a program that serves a range of sizes, where the backend has such programs."""
        if backend.varying and not call.symbolic:
            self._families.open_if_due(call, functools.partial(self._open_trace, backend))
        related = self.plans.related(call).values()
        options, granted = self._terms(related)
        families, entry = self._families.of(call), None
        for family in families:
            entry = entry or family.entry_for(call.shapes, options.reserve)
        if families and entry is None:
            search = Search(backend, options, self._warn, granted)
            with backend.device.placed(call):
                found = families[0].decide(search, call.shapes)
            if found:
                sizes, decision = found
                entry = self._announced_entry(backend, call, decision, options.reserve)
                families[0].shared[sizes] = entry
                entry = replace(entry, is_borrowed=sizes != call.shapes)
        if entry:
            self.plans.add(call, entry, _SHARED_WEIGHT)
        return entry

    def _terms(self, related: Collection[Entry]) -> tuple[Options, int]:
        """Return the options for a new shape, and what the budget came to for the others."""
        reserve = max((entry.reserve for entry in related), default=0)
        granted = max((entry.limit for entry in related), default=0)
        return replace(self.options, reserve=reserve), granted

    def _shared_entry(self, backend: Backend, call: Call) -> Entry | None:
        """Return one plain program for all the shapes that have ample room."""
        related = self.plans.related(call)
        shapes = shared_shapes(related, call)
        if shapes is None or self._needs_sizes:
            return None
        call = replace(call, shapes=shapes, is_declared_open=shapes == declared_shapes())
        if self.plans.get(call) is None:
            with planning():
                program = backend.steps.any_size(
                    self.traceable(backend), call, self.plans.next_stream(), self.options.xla
                )
            if program is None:
                self._needs_sizes = True
                return None
            # No shape shows that a size which depends on the data will fit.
            watches = (e.watch for e in related.values() if e.watch and e.watch.guesses)
            watch = next((each.anew() for each in watches), None)
            self.plans.add(call, Entry(functools.partial(_as_planned, program), watch=watch))
        return self.plans.get(call)

    def _add_plan(self, backend: Backend, call: Call) -> Entry:
        related = self.plans.related(call).values()
        options, granted = self._terms(related)
        try:
            decision = self.decide(backend, call, options, self._warn, granted)
        except BudgetError:
            if not options.reserve:
                raise
            options = self.options  # the reserve is a precaution, and no reason to refuse
            decision = self.decide(backend, call, options, self._warn, granted)
        entry = self._announced_entry(backend, call, decision, options.reserve)
        self._keep(backend, call, entry, decision)
        if self.plans.evicted:
            self._warn(
                "evicted",
                f"more different shapes or Python values were met than the {CAPACITY} "
                "whose plans can be kept, so some are traced and planned again. Pad inputs to a "
                "few lengths, and pass numbers that change as tensors.",
            )
        return entry

    def _announced_entry(
        self, backend: Backend, call: Call, decision: Decision, reserve: int
    ) -> Entry:
        related = self.plans.related(call).values()
        self._announce(decision, max((entry.plain_peak for entry in related), default=0))
        limit = decision.limit and decision.limit + reserve
        return self._entry(backend, call, decision, limit, reserve)

    def _keep(self, backend: Backend, call: Call, entry: Entry, decision: Decision) -> None:
        is_light = backend.eager and self._families.of(call) and not self.options.xla
        self.plans.add(call, entry, weight_of(decision.trace.graph) if is_light else 1)

    def _entry(
        self,
        backend: Backend,
        call: Call,
        decision: Decision,
        limit: int | None,
        reserve: int,
        is_lowest: bool = False,
    ) -> Entry:
        trace, watch, room = decision.trace, None, None
        if limit is not None and not call.symbolic:
            watch = watch_for(backend, trace.graph, decision.peak, limit, trace)
            room = room_to_hold(backend, decision.resident, decision.peak, limit)
        return Entry(
            program=decision.program(stream=self.plans.next_stream()),
            limit=limit or sys.maxsize,
            resident=decision.resident,
            plain_peak=decision.plain_peak,
            is_plain=decision.is_plain,
            is_lowest=is_lowest,
            reserve=reserve,
            watch=watch,
            estimates=Estimates(decision.peak, decision.seconds),
            heap_room=room,
        )

    def _corrected(self, backend: Backend, call: Call, entry: Entry, watch: Watch) -> Entry:
        """Plan again after a step went over its budget."""
        if lower := self._lowered(backend, call, entry, watch):
            return lower
        self._warn("still over", watch.verdict(is_corrected=False))
        watch.seen = None
        return entry

    def _lowered(self, backend: Backend, call: Call, entry: Entry, watch: Watch) -> Entry | None:
        """Replace an entry with one that leaves more room, or else with the smallest plan."""
        if entry.is_borrowed:  # a tensor may be larger for these sizes than for the larger ones
            self._families.stop_sharing(call)
            with suppress(BudgetError):
                return self._add_plan(backend, call)
        if entry.is_lowest or self.options.budget.kind == "min":
            return None
        reserve, is_lowest = watch.reserve(), False
        options = replace(self.options, budget=Budget("bytes", watch.limit), reserve=reserve)
        try:
            decision = self.decide(backend, call, options, self._warn)
        except BudgetError:
            lowest = replace(self.options, budget=Budget("min"), capped=False)
            decision, is_lowest = self.decide(backend, call, lowest, self._warn), True
            # With sizes from another batch, the two peaks cannot be compared.
            if decision.peak >= watch.peak and not watch.guesses:
                return None
        self._announce(replace(decision, limit=watch.limit), largest_so_far=0)
        lower = self._entry(backend, call, decision, watch.limit, reserve, is_lowest)
        self._keep(backend, call, lower, decision)
        return lower

    def _announce(self, decision: Decision, largest_so_far: int) -> None:
        if decision.limit is not None:
            warn_of_guesses(self._warn, decision.trace.graph)
        warn_of_idle_requests(self._warn, decision.planner, decision.plan)
        if decision.plain_peak <= largest_so_far:
            return
        if decision.repeats_or_swaps or decision.peak < decision.plain_peak:
            figures = decision.plain_peak, decision.peak, decision.limit
            say(headline(*figures, decision.means(), decision.extra_time))
        elif self.options.budget.kind == "min":
            self._warn(
                "nothing",
                f"no plan needs less than the plain step's {format_bytes(decision.plain_peak)}: "
                "its peak is weights, inputs and what single operations need.",
            )

    def _run_watched(self, backend: Backend, entry: Entry, call: Call) -> Any:
        """Run a step under the safety net, and again with a lower plan if memory runs out."""
        while watch := entry.watch:
            take_back = watch.savepoint(call.tensors)
            try:
                with backend.device.placed(call):
                    step = functools.partial(watch.run, backend, entry.program, call.tensors)
                    result = self._trimmer.whole_step(entry.heap_room, step)
            except Exception as error:
                if not (backends.is_out_of_memory(error) and take_back()):
                    raise
                with self._lock:
                    lower = self._lowered(backend, call, entry, watch)
                if lower is None:
                    raise
                entry = lower
                self._warn("out", watch.ran_out())
            else:
                if watch.seen and (entry.is_lowest or self.options.budget.kind == "min"):
                    self._warn("still over", watch.verdict(is_corrected=False))
                    watch.seen = None
                elif watch.seen:
                    self._warn("over", watch.verdict(is_corrected=True))
                return result
        return entry.program(call.tensors)


def _as_planned(program: Program, tensors: Sequence[Tensor]) -> Any:
    """Run a program as part of a planned step.

    A program for any size may be traced again as it meets a new one.
    """
    with planning():
        return program(tensors)


def prevent_unwrapping(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """tf.function replaces any argument that has `__wrapped__` with what it wraps."""
    with suppress(ValueError):  # some built-ins have none
        vars(wrapper)["__signature__"] = inspect.signature(wrapper)
    vars(wrapper)["original"] = vars(wrapper).pop("__wrapped__")
    return wrapper
