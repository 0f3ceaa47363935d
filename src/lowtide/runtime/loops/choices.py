"""What a step's budget tells the loops that are being traced under it, and what they offer it.

A loop's plan is fixed as it is traced. So each loop leaves an offer, the planner picks among its
options, and the step is traced once more with that choice.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, TypeVar, get_args

from lowtide.graph.costs import Rates
from lowtide.notices import caution
from lowtide.planning.loop_options import Offer
from lowtide.planning.loops import Footprint, LoopPlan, least_budget, plan_within
from lowtide.planning.search.stages import Recompute
from lowtide.runtime.scopes import setting

Value = TypeVar("Value")
Stock = Literal["recurrent layers", "scans"]


@dataclass(frozen=True)
class Choice:
    """How the loops of a step are to be traced. Loops are numbered from 1, in the order met."""

    repeats: int = 0
    """A loop without a room holds the least with which no step runs again more often than this."""
    rooms: Mapping[int, int] = field(default_factory=dict)
    """The bytes for some loops' plans."""
    unrolled: frozenset[int] = frozenset()
    """The loops whose steps join the graph, where they are planned and sliced like the rest."""
    keeps_kernels: bool = False
    """Whether a layer with a fused kernel runs that on stretches, and not its cell on steps."""
    is_deferred: bool = False
    """Whether loops become the framework's own scans, to be planned after differentiation."""
    rates: Rates | None = None
    """Those of the step's first trace, with which this one is going to be compared."""


@dataclass
class Loops:
    """The loops of one trace."""

    choice: Choice
    replaceable: tuple[Stock, ...]
    """The kinds of the framework's own loops whose place a planned one may take."""
    replaced: list[Stock] = field(default_factory=list)
    offers: dict[int, Offer] = field(default_factory=dict)
    count: int = 0
    """Of those that have a number."""
    exist: bool = False
    """Whether there is any that the budget reaches."""
    has_nested: bool = False
    has_kernels: bool = False

    def may_replace(self, kind: Stock) -> bool:
        """Say whether a framework's own loop is to give way to a planned one, which must follow."""
        if kind not in self.replaceable:
            return False
        self.exist = True
        if self.choice.repeats:
            self.replaced.append(kind)
        return self.choice.repeats > 0

    def join(self, is_nested: bool = False) -> "Share":
        """Return the share of the next loop. One inside another has no number, and no options."""
        self.exist = True
        if is_nested:
            self.has_nested = True
            return Share(self, 0)
        self.count += 1
        return Share(self, self.count)


@dataclass(frozen=True)
class Share:
    """One loop's part in its step's budget. A call returns its plan, and leaves its offer."""

    loops: Loops
    number: int

    @property
    def is_unrolled(self) -> bool:
        return self.number in self.loops.choice.unrolled

    def __call__(self, length: int, footprint: Footprint) -> LoopPlan:
        choice = self.loops.choice
        plan = plan_within(length, footprint, choice.rooms.get(self.number, 0)) or plan_within(
            length, footprint, least_budget(length, footprint, choice.repeats)
        )
        assert plan is not None
        if self.number:
            self.loops.offers[self.number] = Offer(length, footprint, plan)
        return plan


_loops = ContextVar[Loops | None]("loops", default=None)


def current() -> Loops | None:
    """Return the loops of the step that is being traced for a budget, if one is."""
    return _loops.get()


def given_rates() -> Rates | None:
    """Return the rates that the current trace has to be priced with, if it is not the first."""
    loops = current()
    return loops.choice.rates if loops else None


def are_met() -> bool:
    """Return whether the current trace has such loops. Their plans are fixed as they are traced."""
    loops = current()
    return loops is not None and loops.exist


def traced_with(
    choice: Choice, recompute: Recompute, trace: Callable[[], Value]
) -> tuple[Value, Loops]:
    """Call `trace` with that choice for its loops. Return its result, and what loops it met.

    The framework's own loops stay unless all operations may be recomputed.
    """
    return _traced(Loops(choice, get_args(Stock) if recompute is True else ()), trace)


def _traced(loops: Loops, trace: Callable[[], Value]) -> tuple[Value, Loops]:
    try:
        with setting(_loops, loops):
            return trace(), loops
    except Exception as error:
        if not loops.replaced:
            raise
        reason = _first_cause(error)
    # The step could be traced with the framework's own loops, so this is no fault of the user's.
    kind = loops.replaced[-1]
    others = tuple(each for each in loops.replaceable if each != kind)
    result, fewer = _traced(Loops(loops.choice, others), trace)
    if not fewer.replaced:
        caution(f"the loops of this step's {kind} cannot be planned: {reason}")
    return result, fewer


def _first_cause(error: BaseException) -> str:
    """Return the start of the message of the error that the others were raised around."""
    while error.__context__ is not None:
        error = error.__context__
    return str(error).strip().partition("\n")[0] or type(error).__name__
