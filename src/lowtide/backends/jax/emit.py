"""Runs a schedule as a row of separately compiled segments.

Inside one program XLA picks its own order and merges a repeat with its original, and on a CPU
it ignores barriers. So a segment grows only while it would fit in any order: with all that is
live at its start, and all that it makes, held at once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from lowtide.backends.jax.compiler import Compiler, Executable, inputs_of
from lowtide.backends.jax.equations import Flat
from lowtide.graph import Graph
from lowtide.planning.schedule import Schedule, runs
from lowtide.planning.simulator import simulate


@dataclass(frozen=True)
class _Segment:
    executable: Executable
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dropped: tuple[int, ...]
    """Values from earlier segments that no later one needs."""
    effect: bool

    def run(self, values: dict[int, Any]) -> None:
        results = self.executable.run(*[values[value] for value in self.inputs])
        if self.effect:
            jax.effects_barrier()  # type: ignore[no-untyped-call]
        for value in self.dropped:
            del values[value]
        values.update(zip(self.outputs, results, strict=True))


def emit(
    flat: Flat, graph: Graph, compiler: Compiler, schedule: Schedule, limit: int
) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from the flat arguments to the flat results."""
    if graph.pooled:  # the room above the simulated peak is for the pool's waste
        limit = simulate(graph, schedule).peak
    segments = list(_segments(flat, graph, compiler, schedule, limit))
    arguments, constants, results = flat.arguments, flat.constants, flat.results

    def run(arrays: Sequence[Any]) -> list[Any]:
        values = constants | dict(zip(arguments, arrays, strict=True))
        for segment in segments:
            segment.run(values)
        return [values[value] for value in results]

    return run


def _segments(
    flat: Flat, graph: Graph, compiler: Compiler, schedule: Schedule, limit: int
) -> Iterator[_Segment]:
    order = runs(schedule)
    freed: list[list[int]] = []
    for action, target in schedule:
        if action == "run":
            freed.append([])
        else:
            freed[-1].append(target)

    def segment(start: int, end: int) -> _Segment:
        equations = [flat.equations[index] for index in order[start:end]]
        made: dict[int, None] = {}
        dropped = []
        for equation, values in zip(equations, freed[start:end], strict=True):
            made.update(dict.fromkeys(equation.outputs))
            for value in values:
                if value in made:
                    del made[value]
                else:
                    dropped.append(value)
        outputs = tuple(made)
        executable = compiler.compile(equations, outputs)
        effect = any(graph.ops[index].effect for index in order[start:end])
        return _Segment(executable, inputs_of(equations), outputs, tuple(dropped), effect)

    def size(values: Sequence[int]) -> int:
        return sum(graph.footprint[value] for value in values)

    start, live = 0, graph.resident
    while start < len(order):
        end, held = start, live
        while end < len(order):
            op = graph.ops[order[end]]
            held += size(op.outputs) + op.scratch
            if held > limit and end > start:
                break
            end += 1
        # XLA can add copies of its own, so its figures have the last word.
        while True:
            piece = segment(start, end)
            needs = live + piece.executable.output + piece.executable.scratch
            if needs <= limit or end == start + 1:
                break
            end = (start + end) // 2
        yield piece
        start, live = end, live + size(piece.outputs) - size(piece.dropped)
