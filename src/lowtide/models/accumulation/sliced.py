"""Plans the parts of a step in slices of one size, and runs them in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from lowtide.backends.protocol import Program, Tensor, Trace
from lowtide.errors import BudgetError
from lowtide.graph.compilation import Compilation
from lowtide.models.accumulation.parts import Parts, rows_in, slices_itself
from lowtide.reports.report import Report
from lowtide.runtime.scopes import setting
from lowtide.transforms.candidates import Search
from lowtide.transforms.decision import Decision
from lowtide.transforms.function import PlannedFunction


@dataclass(frozen=True)
class SlicedDecision(Decision):
    """A step in slices. `trace` is the whole step's, and `plan` a full slice's."""

    size: int
    rows: int
    slices: list[Decision]
    """For a full one, and for the shorter last one if there is one."""
    update: Decision
    counts: Decision | None
    clear: Callable[[], None]

    @property
    def parts(self) -> list[Decision]:
        return [*self.slices, self.update, *filter(None, [self.counts])]

    @property
    def is_plain(self) -> bool:
        return False

    @property
    def peak(self) -> int:
        return max(part.peak for part in self.parts)

    @property
    def cost(self) -> float:
        further_slices = self.rows // self.size - 1
        return sum(part.cost for part in self.parts) + further_slices * self.slices[0].cost

    def minimum(self) -> int:
        return max(part.minimum() for part in self.parts)

    def compiled(self) -> Compilation | None:
        return self.slices[0].compiled()

    def means(self) -> list[str]:
        return [f"in slices of {self.size:,} rows", *super().means()]

    @property
    def resident(self) -> int:
        return self.slices[0].resident

    def report(self) -> Report:
        return replace(super().report(), microbatch=self.size)

    def program(self, stream: int) -> Program:
        import tensorflow as tf

        gathers = [part.program(2 * stream + i) for i, part in enumerate(self.slices)]
        full, last = gathers[0], gathers[-1]
        update, counts = self.update.program(stream), self.counts and self.counts.program(stream)
        rows, size, clear = self.rows, self.size, self.clear

        def run(tensors: Sequence[Tensor]) -> Any:
            totals = counts(tensors) if counts else []
            try:
                for start in range(0, rows, size):
                    gather = full if start + size <= rows else last
                    logs = gather([*tensors, tf.constant(start), *totals])
                update(tensors)
            except BaseException:
                clear()
                raise
            return logs

        return run


class _Job(NamedTuple):
    fn: Callable[..., Any]
    arguments: tuple[Any, ...]
    swap: str | None = None


@dataclass(frozen=True)
class Slicer:
    """Plans one batch in slices of any size."""

    search: Search
    parts: Parts
    data: Any
    counted: int
    """How many terms of the loss divide by a count that depends on the data."""
    whole: Trace
    plain_peak: int

    def plan(self, size: int) -> SlicedDecision:
        """Return the step in slices of `size` rows. Raises BudgetError if a part does not fit."""
        import tensorflow as tf

        parts, rows, swap = self.parts, rows_in(self.data), self.search.options.swap
        position = self.data, tf.constant(0), [tf.constant(0, tf.float64)] * self.counted
        sizes = [size, rows % size] if rows % size else [size]
        jobs = [_Job(partial(parts.gather, own, size), position, swap) for own in sizes]
        jobs.append(_Job(partial(parts.update, size), (self.data,)))
        if self.counted:
            jobs.append(_Job(parts.counts, (self.data,)))
        decisions = self._decide_each(jobs)
        first = decisions[0]
        return SlicedDecision(
            trace=self.whole,
            planner=first.planner,
            plain_peak=self.plain_peak,
            plain_cost=self.whole.graph.plain.cost,
            limit=first.limit and max(part.limit or 0 for part in decisions),
            plan=first.plan,
            swap=first.swap,
            floor=first.floor,
            tightest=None,
            whole=self.whole,
            size=size,
            rows=rows,
            slices=decisions[: len(sizes)],
            update=decisions[len(sizes)],
            counts=decisions[-1] if self.counted else None,
            clear=parts.clear,
        )

    def _decide_each(self, jobs: list[_Job]) -> list[Decision]:
        """Plan each part. Where several do not fit, raise the error with the highest minimum."""
        import tensorflow as tf

        backend, warn, granted = self.search.backend, self.search.warn, self.search.granted
        decisions, errors = [], []
        for job in jobs:
            options = replace(self.search.options, swap=job.swap)
            part = PlannedFunction(tf.autograph.experimental.do_not_convert(job.fn), options)
            call = backend.steps.bind(job.arguments, {})
            try:
                with setting(slices_itself, True):
                    decisions.append(part.decide(backend, call, options, warn, granted))
            except BudgetError as error:
                errors.append(error)
            else:
                granted = max(granted, decisions[-1].limit or 0)
        if errors:
            raise max(errors, key=lambda error: error.minimum)
        return decisions
