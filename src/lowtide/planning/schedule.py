"""A schedule: what to run and what to free, in order."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from lowtide.graph import Graph


class Step(NamedTuple):
    """Run the operation, or free the value, with the index `target`."""

    action: Literal["run", "free"]
    target: int


Schedule = tuple[Step, ...]


def runs(schedule: Schedule) -> list[int]:
    """The operations of a schedule, in order and with repeats."""
    return [step.target for step in schedule if step.action == "run"]


def with_frees(graph: Graph, order: Iterable[int]) -> Schedule:
    """Run `order`, freeing each value after its last use before it is made again."""
    wanted = {*graph.outputs, *graph.inputs}
    backwards: list[Step] = []
    for index in reversed(list(order)):
        op = graph.ops[index]
        for value in (*op.outputs, *op.inputs):
            if value not in wanted:
                wanted.add(value)
                backwards.append(Step("free", value))
        wanted.difference_update(op.outputs)
        backwards.append(Step("run", index))
    return tuple(reversed(backwards))
