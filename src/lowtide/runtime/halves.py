"""Runs a joint graph's instructions as a forward half and, later, a backward half."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress, pairwise
from typing import Any, NamedTuple

from lowtide.graph import Graph
from lowtide.planning.schedule import Schedule, uses_and_makes
from lowtide.runtime.instructions import Frame, Instruction

Tensor = Any


class Kit(NamedTuple):
    """What the halves need from a framework whose tensors can change in place."""

    frame: Callable[[Sequence[Tensor]], Frame]
    """Starts a run, given the call's tensors."""
    follow: Callable[[Sequence[Instruction], Frame], None]
    as_traced: Callable[[int, Tensor], Tensor]
    """Lays a tensor out as some value was in the trace."""
    detached: Callable[[Tensor], Tensor]
    version_of: Callable[[Tensor], int]


class Layout(NamedTuple):
    """What the values and the operations of a joint graph mean."""

    results: Sequence[int]
    kept: Sequence[int]
    """What the forward pass's effects make."""
    cotangents: Sequence[int]
    live: tuple[bool, ...]
    """For each result that has a gradient, whether it has a cotangent in this graph."""
    handovers: dict[int, list[int | None]]
    """Each bucket's gradients, by the source of the effect at which they are ready."""
    once: Sequence[int]
    """The sources of the forward pass's effects."""


class Halves:
    def __init__(
        self, graph: Graph, schedule: Schedule, listed: list[Instruction], layout: Layout, kit: Kit
    ) -> None:
        self._layout, self._kit = layout, kit
        ran = [graph.ops[target] if action == "run" else None for action, target in schedule]
        barrier = next(at for at, op in enumerate(ran) if op and op.kind == "barrier")
        stops = [at + 1 for at, op in enumerate(ran) if op and op.source in layout.handovers]
        stops = [barrier + 1, *stops, len(schedule)]
        once = set(layout.once)
        self._forward = listed[:barrier]
        self._again = list(compress(self._forward, (not op or op.source not in once for op in ran)))
        self._parts = [listed[start:stop] for start, stop in pairwise(stops)]
        self._residuals = _needed_by(graph, schedule[barrier + 1 :]) - set(layout.cotangents)
        roots = {graph.root[value] for value in self._residuals}
        self._shared = [graph.root[value] in roots for value in layout.results]
        self.saved_bytes = graph.bytes_made(self._residuals)

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Any], list[Any], list[Any]]:
        frame = self._kit.frame(tensors)
        self._kit.follow(self._forward, frame)
        results = [self._kit.detached(frame.values[value]) for value in self._layout.results]
        kept = [frame.values[value] for value in self._layout.kept]
        shared = [
            (self._kit.detached(x), self._kit.version_of(x))
            for x in compress(results, self._shared)
        ]
        return results, kept, [self._trimmed(frame), shared, kept]

    def again(self, tensors: Sequence[Tensor], kept: list[Any], upstream: list[Any]) -> list[Any]:
        frame = self._kit.frame(tensors)
        frame.values.update(zip(self._layout.kept, kept, strict=True))
        self._kit.follow(self._again, frame)
        return [self._trimmed(frame), [], kept]

    def backward(
        self, tensors: Sequence[Tensor], saved: list[Any], upstream: list[Any]
    ) -> Iterator[list[Tensor | None]]:
        """Yield the gradients of each bucket, as soon as they are ready."""
        frame, shared, kept = saved
        saved.clear()
        if any(self._kit.version_of(result) != version for result, version in shared):
            frame.values.clear()  # the caller has changed a result in place that is a residual too
            frame = self.again(tensors, kept, upstream)[0]
        del shared
        for value, cotangent in zip(
            self._layout.cotangents, compress(upstream, self._layout.live), strict=True
        ):
            frame.values[value] = self._kit.as_traced(value, cotangent)
        upstream.clear()
        for part, bucket in zip(self._parts, self._layout.handovers.values(), strict=False):
            self._kit.follow(part, frame)
            yield [None if value is None else frame.values.pop(value) for value in bucket]
        self._kit.follow(self._parts[-1], frame)

    def _trimmed(self, frame: Frame) -> Frame:
        """Let go of the results that the backward half does not read, as the caller may."""
        frame.values = {v: x for v, x in frame.values.items() if v in self._residuals}
        return frame


def _needed_by(graph: Graph, schedule: Schedule) -> set[int]:
    """Return the values that these steps use before they make them."""
    needed: set[int] = set()
    for step in reversed(schedule):
        if step.action != "free":
            used, made = uses_and_makes(graph, step)
            needed = needed.difference(made) if needed.intersection(made) else needed
            needed.update(used)
    return needed
