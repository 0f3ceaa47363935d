"""A call and its gradient as one step, so that `explain` and `verify` can take a module."""

import copy
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from lowtide import structure
from lowtide.backends.protocol import Call, Program
from lowtide.backends.torch.arguments import opened
from lowtide.backends.torch.private import FakeTensor
from lowtide.backends.torch.tape.joint import JointTrace, TracedCall
from lowtide.backends.torch.tracing import RecordedTrace
from lowtide.graph import Graph
from lowtide.planning.ladder import Plan
from lowtide.planning.slicing.pricing import Sliceable


class ExampleTrace(RecordedTrace):
    """Its programs return the call's tensors and the gradients, for cotangents that are fixed."""

    def __init__(self, fn: Callable[..., Any], call: Call) -> None:
        super().__init__(fn, call)

        def forward(tensors: Sequence[torch.Tensor]) -> tuple[Sequence[Any], Program]:
            leaves = structure.flatten(self._eager(tensors), opened)[0]
            places = {id(x): i for i, x in enumerate(leaves) if isinstance(x, FakeTensor)}
            self._places = [i for key, i in places.items() if key not in set(map(id, tensors))]
            return [leaves[place] for place in self._places], list

        self._joint = JointTrace(TracedCall(forward, call))
        self._note_state(self._joint.traced.recorder, gradients=False)

    @property
    def graph(self) -> Graph:
        return self._joint.graph

    def sliceable(self) -> Sliceable:
        return self._joint.sliceable()

    def sliced(self, graph: Graph) -> "ExampleTrace":
        trace = copy.copy(self)
        trace._joint = self._joint.sliced(graph)
        return trace

    def plain(self, stream: int) -> Program:
        def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            leaves = structure.flatten(self._eager(tensors), opened)[0]
            return [leaves[place] for place in self._places]

        return self._with_gradients(run)

    def emit(self, plan: Plan, limit: int, stream: int, swap: str | None) -> Program:
        joint = self._joint
        halves = joint.emit(plan.schedule, stream, swap)

        def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            given = joint.arguments(tensors)
            results, _, saved = halves.forward(given)
            return joint.attach(tensors, results, lambda g: halves.backward(given, saved, g))[0]

        return self._with_gradients(run)

    def _with_gradients(self, forward: Program) -> Program:
        def run(tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
            tensors = self._as_given(tensors)
            results, traced = forward(tensors), self._joint.traced
            ends = [*compress((x for x in results if x.requires_grad), self._joint.layout.live)]
            sources = [tensors[each] if isinstance(each, int) else each for each in traced.sources]
            generator = torch.Generator().manual_seed(0)
            cotangents = [torch.randn(end.shape, generator=generator).to(end) for end in ends]
            gradients = ends and torch.autograd.grad(ends, sources, cotangents, allow_unused=True)
            return {"results": results, "gradients": gradients}

        return run
