"""Says what a budget allows the run from which a backend learns a step's sizes."""

from lowtide.backends.protocol import Backend, Rehearsal
from lowtide.graph import Graph
from lowtide.planning.planner import Planner
from lowtide.runtime.loops import choices
from lowtide.transforms.options import Options


def rehearsal_for(backend: Backend, options: Options) -> Rehearsal:
    """Allow any rehearsal, except of loops that have yet to be planned and exceed the budget.

    Such a step is traced again with loops that hold less, and that trace gets its own rehearsal.
    """

    def may_run(graph: Graph) -> bool:
        loops = choices.current()
        if not (loops and loops.exist) or loops.choice.repeats:
            return True
        planner = Planner(graph)
        limit = options.budget.resolve(
            plain=lambda: planner.plain_peak,
            smallest=lambda: 0,
            free=lambda: backend.device.available(graph.resident),
        )
        return limit is None or planner.lowest_peak() <= limit

    return Rehearsal(options.split, may_run)
