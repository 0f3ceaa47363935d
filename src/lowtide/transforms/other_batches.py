"""Estimates what a step needs for other batch sizes, from the decision for one."""

from collections.abc import Callable
from functools import cached_property

from lowtide.graph import Graph
from lowtide.graph.passes.rows import Degrees, degrees_in, degrees_like, with_rows
from lowtide.planning.ladder import Plan, extra_time, finished
from lowtide.planning.planner import Planner
from lowtide.planning.simulator import simulate
from lowtide.transforms.decision import Decision

# Further off, other tensors set the peak, or have become large enough to plan for or to slice.
_REACH = 8


class OtherBatches:
    """A decision for `rows` rows, whose first `batch` inputs are data.

    `plain_peak` and `minimum` are its own figures, which may be a compiler's. Estimates are scaled
    to agree with them.
    """

    def __init__(
        self, decision: Decision, batch: int, rows: int, plain_peak: int, minimum: int
    ) -> None:
        self._decision, self._batch, self.rows = decision, batch, rows
        self._plain_peak, self._minimum = plain_peak, minimum

    def reaches(self, rows: int) -> bool:
        """Whether it can speak for that many rows. With one row, the batch axis does not show."""
        is_near = self.rows / _REACH <= rows <= self.rows * _REACH
        has_axes = self.rows > 1 and self._decision.whole.sliceable() is not None
        return rows == self.rows or (is_near and has_axes)

    def plain_peak(self, rows: int) -> int:
        def estimate(count: int) -> tuple[Graph, int]:
            graph = self._plain(count)
            return graph, Planner(graph).plain_peak

        return self._scaled(estimate, rows, self._plain_peak)

    def minimum(self, rows: int) -> int:
        """Return the peak of the smallest plan's schedule on that many rows."""

        def estimate(count: int) -> tuple[Graph, int]:
            plan = self._smallest_for(count)
            return plan.graph, plan.peak

        return self._scaled(estimate, rows, self._minimum)

    def extra_time(self, rows: int, budget: int) -> float:
        smallest = self._smallest_for(rows)
        resident = smallest.graph.resident
        room = (budget - resident) / max(1, self.minimum(rows) - resident)
        planner = self._decision.planner.of(smallest.graph)
        plan = planner.within(resident + int(room * (smallest.peak - resident))) or smallest
        return extra_time(plan.seconds, self._plain(rows).cost)

    def _scaled(self, estimate: Callable[[int], tuple[Graph, int]], rows: int, known: int) -> int:
        if rows == self.rows:
            return known
        (own, own_peak), (other, peak) = estimate(self.rows), estimate(rows)
        correction = (known - own.resident) / max(1, own_peak - own.resident)
        return other.resident + int(correction * (peak - other.resident))

    def _plain(self, rows: int) -> Graph:
        return with_rows(self._decision.whole.graph.plain, self._plain_degrees, rows / self.rows)

    def _smallest_for(self, rows: int) -> Plan:
        plan = self._decision.lowest_floor().lowest.planner.smallest()
        if rows == self.rows:
            return plan
        graph = with_rows(plan.graph, self._smallest_degrees, rows / self.rows)
        link = self._decision.planner.link
        return finished(graph, plan.schedule, simulate(graph, plan.schedule, link))

    @cached_property
    def _plain_degrees(self) -> Degrees:
        plain, step = self._decision.whole.graph.plain, self._decision.whole.sliceable()
        if step and any(op.members for op in plain.ops):  # a fused group has no axes
            return degrees_like(plain, step.graph, self._degrees(step.graph))
        return self._degrees(plain)

    @cached_property
    def _smallest_degrees(self) -> Degrees:
        floor = self._decision.lowest_floor()
        step = floor.whole.trace.sliceable()
        assert step is not None
        return degrees_like(floor.lowest.planner.graph, step.graph, self._degrees(step.graph))

    def _degrees(self, graph: Graph) -> Degrees:
        return degrees_in(graph, graph.inputs[: self._batch], self.rows)
