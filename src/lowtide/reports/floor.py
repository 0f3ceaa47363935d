"""Says why a budget cannot be met, and what would help."""

import math

from lowtide.budget import format_bytes
from lowtide.errors import BudgetError
from lowtide.planning.planner import SLOWEST, Planner


def budget_error(planner: Planner, budget: int, minimum: int) -> BudgetError:
    graph, plan = planner.graph, planner.smallest()
    parts = [f"{format_bytes(graph.resident)} of weights, optimizer state and inputs"]
    remedies = ["a smaller batch or input", "mixed precision"]
    if plan.simulation.peak_step >= 0:
        op = graph.ops[plan.schedule[plan.simulation.peak_step].target]
        roots = {graph.root[value] for value in (*op.inputs, *op.outputs)}.difference(graph.inputs)
        needs = op.scratch + sum(graph.footprint[root] for root in roots)
        needs = min(needs, plan.simulation.peak - graph.resident)
        kept = plan.simulation.peak - graph.resident - needs
        parts.append(f"{format_bytes(needs)} for the operation {op.name}")
        if kept:
            slow = plan.simulation.cost > SLOWEST * graph.cost
            reason = f"would make the step over {SLOWEST}x slower" if slow else "would not help"
            if planner.recompute is not True:
                reason = f"is ruled out by recompute={planner.recompute!r}"
                remedies.insert(0, "recompute=True")
            parts.append(f"{format_bytes(kept)} of other tensors; recomputing more {reason}")
    if minimum > plan.simulation.peak:
        parts.append(f"{format_bytes(minimum - plan.simulation.peak)} for the allocator's rounding")
    if graph.resident > min(budget, minimum / 2):
        remedies[:0] = ["an optimizer with less state (such as SGD)", "frozen or smaller layers"]
    message = (
        f"This step cannot run in {format_bytes(budget)}. The smallest budget that works is "
        f'{minimum} bytes; "{_rounded_up(minimum)}" would do. That floor is (estimated):\n'
        + "".join(f"  - {part}\n" for part in parts)
        + f"To lower it, try {', '.join(remedies[:-1])} or {remedies[-1]}."
    )
    return BudgetError(message, budget, minimum)


def _rounded_up(count: int) -> str:
    unit, size = ("MiB", 2**20) if count > 10 * 2**20 else ("KiB", 2**10)
    return f"{math.ceil(count / size)} {unit}"
