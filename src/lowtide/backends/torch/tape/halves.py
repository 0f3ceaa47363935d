"""Runs a schedule of a joint graph as a forward half and, later, a backward half."""

from collections.abc import Iterator, Sequence
from itertools import compress, pairwise
from typing import Any, NamedTuple

import torch

from lowtide.backends.torch import private
from lowtide.backends.torch.capture.recorder import Recorder
from lowtide.backends.torch.emit.executor import follow, instructions
from lowtide.backends.torch.emit.movers import Frame
from lowtide.graph import Graph
from lowtide.planning.schedule import Schedule, uses_and_makes

Tensor = torch.Tensor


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
        self, graph: Graph, schedule: Schedule, layout: Layout, recorder: Recorder, swap: str | None
    ) -> None:
        self._graph, self._layout, self._recorder, self._swap = graph, layout, recorder, swap
        ran = [graph.ops[target] if action == "run" else None for action, target in schedule]
        barrier = next(at for at, op in enumerate(ran) if op and op.kind == "barrier")
        stops = [at + 1 for at, op in enumerate(ran) if op and op.source in layout.handovers]
        stops = [barrier + 1, *stops, len(schedule)]
        listed = instructions(graph, schedule, recorder.builder.recording, layout.results)
        once = set(layout.once)
        self._forward = listed[:barrier]
        self._again = list(compress(self._forward, (not op or op.source not in once for op in ran)))
        self._parts = [listed[start:stop] for start, stop in pairwise(stops)]
        self._residuals = _needed_by(graph, schedule[barrier + 1 :]) - set(layout.cotangents)
        roots = {graph.root[value] for value in self._residuals}
        self._shared = [graph.root[value] in roots for value in layout.results]
        self.saved_bytes = graph.bytes_made(self._residuals)

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Any], list[Any], list[Any]]:
        frame = self._frame(tensors)
        follow(self._forward, frame)
        results = [frame.values[value].detach() for value in self._layout.results]
        kept = [frame.values[value] for value in self._layout.kept]
        shared = [(x.detach(), private.version_of(x)) for x in compress(results, self._shared)]
        return results, kept, [self._trimmed(frame), shared, kept]

    def again(self, tensors: Sequence[Tensor], kept: list[Any], upstream: list[Any]) -> list[Any]:
        frame = self._frame(tensors)
        frame.values.update(zip(self._layout.kept, kept, strict=True))
        follow(self._again, frame)
        return [self._trimmed(frame), [], kept]

    def backward(
        self, tensors: Sequence[Tensor], saved: list[Any], upstream: list[Any]
    ) -> Iterator[list[Tensor | None]]:
        """Yield the gradients of each bucket, as soon as they are ready."""
        frame, shared, kept = saved
        saved.clear()
        if any(private.version_of(result) != version for result, version in shared):
            frame.values.clear()  # the caller has changed a result in place that is a residual too
            frame = self.again(tensors, kept, upstream)[0]
        del shared
        strides = self._recorder.builder.recording.strides
        for value, cotangent in zip(
            self._layout.cotangents, compress(upstream, self._layout.live), strict=True
        ):
            frame.values[value] = with_strides(cotangent.detach(), strides[value])
        upstream.clear()
        for part, bucket in zip(self._parts, self._layout.handovers.values(), strict=False):
            follow(part, frame)
            yield [None if value is None else frame.values.pop(value) for value in bucket]
        follow(self._parts[-1], frame)

    def _frame(self, tensors: Sequence[Tensor]) -> Frame:
        recorder = self._recorder
        values: dict[int, Any] = dict.fromkeys(self._graph.inputs)
        values.update(zip(recorder.given, tensors, strict=True))
        values.update((value, each.detach()) for value, each in recorder.captured.items())
        return Frame(values, self._swap)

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


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Return the tensor as it was traced. A sum's cotangent, say, is one number in memory."""
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
