"""What the user is told when a plan is made."""

from lowtide.budget import format_bytes
from lowtide.graph import Graph
from lowtide.notices import Warner, say
from lowtide.planning.ladder import Plan
from lowtide.planning.planner import Planner

PLAN_TOPIC = "plan"
_GUESSES_NAMED = 3


def headline(plain_peak: int, peak: int, limit: int | None, means: list[str], extra: float) -> str:
    budget = "" if limit is None else f" (budget {format_bytes(limit)})"
    peaks = f"estimated peak {format_bytes(plain_peak)} -> {format_bytes(peak)}{budget}"
    percent = round(100 * extra)
    time = f"about {abs(percent)}% {'less' if percent < 0 else 'more'} time a step"
    return ", ".join([peaks, *means, time])


def means_of(plan: Plan | None) -> list[str]:
    written = plan.simulation.written if plan else 0
    means = [f"swapping {format_bytes(written)}"] if written else []
    if plan and plan.slices:
        largest = max(op.loop.largest.whole.size for op in plan.graph.ops if op.loop)
        means.append(f"slicing tensors of up to {format_bytes(largest)}")
    return means


def warn_of_guesses(warn: Warner, graph: Graph) -> None:
    if graph.guesses:
        more = len(graph.guesses) - _GUESSES_NAMED
        warn(
            "guesses",
            "the peak rests on estimates of what is known only at run time: "
            + "; ".join(graph.guesses[:_GUESSES_NAMED])
            + (f"; and {more} more." if more > 0 else "."),
        )


def warn_of_idle_requests(warn: Warner, planner: Planner, plan: Plan | None) -> None:
    if not planner.has_requests or (plan and plan.saves):
        return
    if planner.graph.cuts:
        warn(
            "cuts",
            "the cut points save nothing: no large tensor before them is kept for the backward "
            "pass, or recompute= forbids making it again.",
        )
    else:
        warn("swap", "swapping saves nothing: no large array waits for the backward pass.")


def announce_once(
    warn: Warner, planner: Planner, plan: Plan, limit: int | None, outside: int
) -> None:
    """Print the headline of the first plan that saves. `outside` bytes are not in the budget."""
    if plan.saves and warn.is_first(PLAN_TOPIC):
        peaks = planner.plain_peak - outside, plan.peak - outside
        shown = None if limit is None else limit - outside
        say(headline(*peaks, shown, means_of(plan), plan.extra_time(planner.graph)))
