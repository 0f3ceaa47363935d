"""Finds the smallest budget for a trace, with its large operations sliced or whole."""

from collections.abc import Callable, Iterator
from functools import cached_property

from lowtide.backends.protocol import Trace
from lowtide.graph import Graph
from lowtide.planning.ladder import Plan
from lowtide.planning.planner import Planner
from lowtide.planning.search.stages import Recompute
from lowtide.planning.slicing.pricing import Sliceable
from lowtide.planning.slicing.search import CLEARLY_LESS, Form, HasGraph, SliceSearch
from lowtide.reports.floor import Slicing
from lowtide.transforms.fitting import Fitter

_BEYOND_DOUBT = 0.6  # if slicing is estimated to leave this share, no compiler will disagree


class Floor:
    """The forms of one trace. `whole` plans it as it is, and with `split` it may be sliced too."""

    def __init__(self, whole: Fitter, split: bool) -> None:
        self.whole, self._split = whole, split
        self._fitters: dict[Trace, Fitter] = {}

    def sliced_within(self, limit: int, rival: Plan | None) -> Iterator[Fitter]:
        """Yield the sliced forms that may fit and may be quicker than `rival`, the best first."""
        if self._search:
            yield from map(self._fitter, self._search.within(limit, rival))

    @cached_property
    def lowest(self) -> Fitter:
        """The form that needs least."""
        form = self._search and self._search.smallest
        if not form:
            return self.whole
        sliced, resident = self._fitter(form), self.whole.trace.graph.resident
        estimate = self.whole.planner.lowest_peak() - resident
        if sliced.planner.lowest_peak() - resident > _BEYOND_DOUBT * estimate:
            added = sliced.smallest().peak - resident
            if added > CLEARLY_LESS * (self.whole.minimum() - resident):
                return self.whole
        return sliced

    def minimum(self, allows_plain: bool = True) -> int:
        """Return the smallest budget that works. With `allows_plain` that may be without a plan."""
        if allows_plain and self.lowest is self.whole:
            return self.whole.minimum()
        return self.lowest.smallest().peak

    def slicing(self) -> Slicing | None:
        """Return what a BudgetError has to know about slices, if the trace can have any."""
        trace, link = self.whole.trace, self.whole.planner.link

        def lowest_peak(recompute: Recompute) -> int:
            return Floor(Fitter(trace, Planner(trace.graph, recompute, link)), True).minimum()

        step = trace.sliceable()
        return Slicing(self._split, step.graph, lowest_peak) if step else None

    @cached_property
    def _search(self) -> SliceSearch[Trace] | None:
        trace = self.whole.trace
        step = trace.sliceable() if self._split else None
        return SliceSearch(step, trace.sliced, self.whole.planner, _measure) if step else None

    def _fitter(self, form: Form[Trace]) -> Fitter:
        return self._fitters.setdefault(form.trace, Fitter(form.trace, form.planner))


def estimated_slicing(
    step: Sliceable, build: Callable[[Graph], HasGraph], whole: Planner, is_on: bool
) -> Slicing:
    """Do what `Floor.slicing` does for a graph that no compiler is asked about."""

    def lowest_peak(recompute: Recompute) -> int:
        planner = Planner(whole.graph, recompute, whole.link)
        form = SliceSearch(step, build, planner).better(None)
        return (form.planner if form else planner).lowest_peak()

    return Slicing(is_on, step.graph, lowest_peak)


def _measure(trace: Trace) -> None:
    trace.refine(None, 0)
