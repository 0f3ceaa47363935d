"""How a step is going to run, and what every kind of step checks before it is planned."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from lowtide.backends.protocol import Backend, Program, Trace
from lowtide.budget import format_bytes
from lowtide.devices.links import HOST
from lowtide.devices.pinned import check_host_room
from lowtide.graph import Graph
from lowtide.graph.compilation import Compilation
from lowtide.notices import Warner
from lowtide.planning.ladder import Plan, extra_time
from lowtide.planning.planner import Planner
from lowtide.reports.loops import opaque_loops
from lowtide.reports.report import Report
from lowtide.reports.status import means_of
from lowtide.storage.folders import check_room
from lowtide.transforms.floors import Floor
from lowtide.transforms.options import HOST_SAVES_NOTHING, Options


@dataclass(frozen=True)
class Decision:
    trace: Trace
    planner: Planner
    plain_peak: int
    plain_cost: float
    limit: int | None
    plan: Plan | None
    """None if the trace runs as the framework orders it."""
    swap: str | None
    floor: Floor
    """The step with its large operations whole or sliced."""
    tightest: Callable[[], Floor] | None
    """The step with its loops holding least, if it has loops that the budget reaches."""
    whole: Trace
    """The step as it would be without a budget."""
    lowest_swapping: Callable[[], int] | None = field(default=None, kw_only=True)
    """Finds the smallest budget with swapping, if that is allowed but takes another trace."""

    @property
    def is_plain(self) -> bool:
        return self.plan is None

    @property
    def repeats_or_swaps(self) -> bool:
        return bool(self.plan and self.plan.saves) or self.trace.graph.plain.cost > self.plain_cost

    @property
    def peak(self) -> int:
        return self.plan.peak if self.plan else self.plain_peak

    @property
    def resident(self) -> int:
        return self.trace.graph.resident

    @property
    def cost(self) -> float:
        return self.plan.simulation.cost if self.plan else self.trace.graph.plain.cost

    @property
    def seconds(self) -> float:
        return self.plan.seconds if self.plan else self.cost

    @property
    def extra_time(self) -> float:
        return extra_time(self.seconds, self.plain_cost)

    @property
    def recomputed(self) -> int:
        return self.plan.repeats if self.plan else 0

    def means(self) -> list[str]:
        return means_of(self.plan)

    def minimum(self) -> int:
        own = self.tightest().minimum(allows_plain=False) if self.tightest else self.floor.minimum()
        if self.tightest and self.floor.whole.trace is self.whole:  # a short loop may need less
            own = min(own, self.floor.minimum())
        if self.plan and self.limit:  # a compiler may do worse on the smallest plan than on this
            own = min(own, self.limit)
        return min(own, self.lowest_swapping()) if self.lowest_swapping else own

    def lowest_floor(self) -> Floor:
        return self.tightest() if self.tightest else self.floor

    def compiled(self) -> Compilation | None:
        """Return what a GPU's compiler reports of the step that runs, if that is one program."""
        return self.trace.compiled(self.plan)

    def forced(self) -> "Decision":
        """Return the decision with the smallest plan, if the plain step would run."""
        if not self.is_plain:
            return self
        fitter = self.floor.lowest
        plan = fitter.smallest()
        return replace(self, trace=fitter.trace, plan=plan, planner=fitter.planner, limit=None)

    def program(self, stream: int) -> Program:
        if self.plan is None:
            return self.trace.plain(stream)
        check_swap_room(self.plan, self.swap)
        return self.trace.emit(self.plan, self.limit or self.plan.peak, stream, self.swap)

    def report(self) -> Report:
        """Return the figures of this decision. `with_floor` adds those that take more searching."""
        graph, simulation = self.trace.graph, self.plan.simulation if self.plan else None
        plain_peak = self.whole.plain_peak() or self.plain_peak
        return Report(
            budget=self.limit,
            plain_peak=plain_peak,
            peak=plain_peak if self.is_plain else self.peak,
            resident=self.resident,
            minimum=0,
            extra_time=self.extra_time,
            planned=not self.is_plain,
            operations=sum(len(op.loop.ops) if op.loop else 1 for op in graph.ops),
            recomputed=self.recomputed,
            guesses=graph.guesses,
            swapped_out=simulation.written if simulation else 0,
            swapped_in=simulation.read if simulation else 0,
            waiting=simulation.waited if simulation else 0.0,
            compiled=self.compiled(),
            plain_compiled=self.whole.compiled(None),
            step_seconds=self.seconds,
        )

    def with_floor(self, report: Report) -> Report:
        loops = opaque_loops(self.lowest_floor().whole.planner)
        return replace(report, minimum=self.minimum(), opaque_loops=loops)


def planner_for(backend: Backend, graph: Graph, options: Options, warn: Warner) -> Planner:
    if options.swap == HOST and backend.device.is_on_host():
        warn("host", HOST_SAVES_NOTHING)
    link = backend.device.link(options.swap) if options.swap else None
    swap_all = options.budget.kind == "none"
    return Planner(graph, options.recompute, link, swap_all, options.precedents)


def check_swap_room(plan: Plan, swap: str | None) -> None:
    """Raise SwapError if what a plan swaps out does not fit where it goes."""
    if swap == HOST and plan.simulation.written:
        check_host_room(plan.simulation.written)
    elif swap and plan.simulation.written:
        check_room(swap, plan.simulation.written)


def on_the_card(backend: Backend, limit: int, graph: Graph, warn: Warner) -> int:
    """Lower `limit` to what the GPU has, with a warning, if it is more than that."""
    return lowered_to(backend.device.capacity(graph.resident), limit, warn)


def lowered_to(most: int | None, limit: int, warn: Warner) -> int:
    """Return `limit`, or with a warning `most` if that is less."""
    if most is None or limit <= most:
        return limit
    warn(
        "card",
        f"the budget of {format_bytes(limit)} is more than the {format_bytes(most)} that this "
        "GPU's memory pool has room for, so the step is planned for that. A pool is smaller than "
        "its card; on JAX, XLA_PYTHON_CLIENT_MEM_FRACTION sets its share.",
    )
    return max(1, most)
