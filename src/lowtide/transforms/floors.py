"""Finds the smallest budget for a trace, with its large operations sliced or whole."""

from collections.abc import Iterator
from functools import cached_property

from lowtide.backends.protocol import Trace
from lowtide.planning.ladder import Plan
from lowtide.planning.slicing.search import CLEARLY_LESS, Form, SliceSearch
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

    @cached_property
    def _search(self) -> SliceSearch[Trace] | None:
        trace = self.whole.trace
        step = trace.sliceable() if self._split else None
        return SliceSearch(step, trace.sliced, self.whole.planner, _measure) if step else None

    def _fitter(self, form: Form[Trace]) -> Fitter:
        return self._fitters.setdefault(form.trace, Fitter(form.trace, form.planner))


def _measure(trace: Trace) -> None:
    trace.refine(None, 0)
