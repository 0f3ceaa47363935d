"""Traces a whole step: its forward pass, `backward()` and the optimizer's update."""

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from lowtide import structure
from lowtide.backends.protocol import Call, Program, Trace
from lowtide.backends.torch import devices, private, variables
from lowtide.backends.torch.arguments import opened
from lowtide.backends.torch.capture import session
from lowtide.backends.torch.capture.leaves import Leaf
from lowtide.backends.torch.capture.recorder import Recorder
from lowtide.backends.torch.capture.sizes import OpenSizes
from lowtide.backends.torch.emit.executor import Executor, follow
from lowtide.backends.torch.emit.movers import Frame
from lowtide.backends.torch.private import FakeTensor
from lowtide.errors import TraceError
from lowtide.graph import Graph
from lowtide.planning.ladder import Plan
from lowtide.planning.slicing.pricing import Sliceable
from lowtide.runtime import state
from lowtide.runtime.stencils import Filling, fingerprint
from lowtide.runtime.variables import Variable

Source = Callable[[Sequence[torch.Tensor]], Any]
"""Finds a real tensor, given a call's."""


class _Change(NamedTuple):
    """What a step does to a tensor's gradient and to its flag."""

    tensor: Source
    replaces_gradient: bool
    gradient: int | None
    requires_grad: bool


def run_plain(fn: Callable[..., Any], rebuild: Callable[[Sequence[Any]], Any]) -> Program:
    def run(tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = rebuild(tensors)
        return fn(*args, **kwargs)

    return run


class RecordedTrace(Trace):
    """What a step shares with a module's example: its eager form, and the state that it has."""

    def __init__(self, fn: Callable[..., Any], call: Call) -> None:
        self._fn = fn
        self._bind(call)

    def _bind(self, call: Call) -> None:
        self._eager = run_plain(self._fn, call.rebuild)
        self._given = [weakref.ref(each) for each in call.tensors if torch.is_tensor(each)]

    def _note_state(self, recorder: Recorder, gradients: bool) -> None:
        written, self._device = recorder.aliases.written, recorder.builder.device
        self._written = {place for place, v in enumerate(recorder.given) if v in written}
        captured = [x for v, x in recorder.captured.items() if v in written or x.requires_grad]
        self._state, self._has_gradients = captured, gradients
        self._actors = list(recorder.optimizers.stepped.values())

    def plain(self, stream: int) -> Program:
        return lambda tensors: self._eager(self._as_given(tensors))

    def variables(self) -> Sequence[Variable]:
        given: list[Any] = [each() for each in self._given]
        kept = (x for i, x in enumerate(given) if i in self._written or session.collects(x))
        named = {f"{i} of shape {tuple(x.shape)}": x for i, x in enumerate([*self._state, *kept])}
        collecting = (
            pair for pair in named.items() if self._has_gradients and pair[1].requires_grad
        )
        return [
            *(variables.of_tensor(*pair) for pair in named.items()),
            *(variables.of_gradient(*pair) for pair in collecting),
            *map(variables.of_generator, {devices.CPU, self._device}),
            *(state.of_actor(actor()) for actor in self._actors),
        ]

    def _as_given(self, tensors: Sequence[Any]) -> Sequence[torch.Tensor]:
        """Return tensors for the arrays with which `verify` stands in for the traced call's."""
        if not any(isinstance(each, np.ndarray) for each in tensors):
            return tensors
        given: list[Any] = [each() for each in self._given]
        return [
            like
            if place in self._written or session.collects(like)
            else torch.empty_like(like).copy_(torch.as_tensor(array))
            for place, (array, like) in enumerate(zip(tensors, given, strict=True))
        ]


class StepTrace(RecordedTrace):
    def __init__(self, fn: Callable[..., Any], call: Call, sizes: OpenSizes | None = None) -> None:
        super().__init__(fn, call)
        recorder = Recorder(call.tensors, sizes)
        symbols = session.symbols_for(recorder, call.tensors, stays=session.collects)
        with session.recording(recorder) as pairs:
            leaves, self._outline = structure.flatten(self._eager(symbols), opened)
        _check_complete(recorder, call, leaves, pairs)
        places = {id(each): place for place, each in enumerate(symbols)}

        def source(tensor: torch.Tensor) -> Source:
            return itemgetter(places[id(tensor)]) if id(tensor) in places else _static(tensor)

        self._results = [
            itemgetter(places[id(leaf)])
            if id(leaf) in places
            else recorder.value_of(leaf)
            if isinstance(leaf, FakeTensor)
            else _static(leaf)
            for leaf in leaves
        ]
        self._changes = [
            _Change(
                source(before.tensor),
                replaces_gradient=(is_new := after.grad is not before.grad),
                gradient=recorder.value_of(after.grad)
                if is_new and after.grad is not None
                else None,
                requires_grad=after.requires_grad,
            )
            for before, after in pairs
            if after.grad is not before.grad or after.requires_grad != before.requires_grad
        ]
        self._check_apart = session.check_for_sharing(recorder)
        self._check_apart(call.tensors)
        earlier = {id(each.grad): source(each.tensor) for each, _ in pairs if each.grad is not None}
        self._sources: dict[int, Source] = {v: itemgetter(i) for i, v in enumerate(recorder.given)}
        for value, tensor in list(recorder.captured.items()):
            owner = earlier.get(id(tensor))
            self._sources[value] = _gradient_of(owner) if owner else _static(tensor)
            if owner:  # it is another tensor at each step
                del recorder.captured[value]
        self._note_state(recorder, gradients=True)
        self._builder = recorder.builder
        self._others = [leaf for leaf in leaves if not torch.is_tensor(leaf)]
        outputs = [*self._results, *(change.gradient for change in self._changes)]
        self._made = list(dict.fromkeys(each for each in outputs if isinstance(each, int)))

    @cached_property
    def graph(self) -> Graph:
        return self._builder.graph(self._builder.inputs, self._made)

    def filled(self, call: Call, filling: Filling) -> "StepTrace":
        """Return the trace for a call's numbers. This one has open sizes, and so no graph."""
        self._check_apart(call.tensors)
        trace = copy.copy(self)
        trace._bind(call)
        trace._builder = self._builder.filled(filling)
        return trace

    def is_like(self, other: "StepTrace") -> bool:
        """Whether both have the same recording, and return the same plain values."""
        own, others = (
            (each._builder.contents(), each._made, each._outline, fingerprint(each._others))
            for each in (self, other)
        )
        return own == others

    def sliceable(self) -> Sliceable:
        return self._builder.recording.sliceable(self.graph)

    def sliced(self, graph: Graph) -> "StepTrace":
        trace = copy.copy(self)
        trace.graph = graph
        return trace

    def emit(self, plan: Plan, limit: int, stream: int, swap: str | None) -> Program:
        listed = Executor(self._builder.recording).instructions(plan.graph, plan.schedule)

        def run(tensors: Sequence[torch.Tensor]) -> Any:
            tensors = self._as_given(tensors)
            inputs = {value: find(tensors).detach() for value, find in self._sources.items()}
            frame = Frame(dict.fromkeys(plan.graph.inputs) | inputs, swap)
            for change in self._changes:
                if change.replaces_gradient:
                    change.tensor(tensors).grad = None
            follow(listed, frame)
            values = frame.values
            for change in self._changes:
                tensor = change.tensor(tensors).requires_grad_(change.requires_grad)
                if change.gradient is not None:
                    tensor.grad = values[change.gradient]
            leaves = (values[x] if isinstance(x, int) else x(tensors) for x in self._results)
            return structure.unflatten(self._outline, leaves)

        return run


def _static(value: Any) -> Source:
    return lambda tensors: value


def _gradient_of(owner: Source) -> Source:
    return lambda tensors: owner(tensors).grad


def _check_complete(
    recorder: Recorder, call: Call, results: list[Any], pairs: list[tuple[Leaf, Leaf]]
) -> None:
    """Refuse a step whose autograd graph reaches beyond it, which a plan would cut off."""
    given = (*call.tensors, *recorder.captured.values())
    if any(getattr(each, "grad_fn", None) for each in given):
        raise TraceError("it takes a tensor whose gradient has to go on to code outside it.")
    is_open = any(isinstance(each, FakeTensor) and each.requires_grad for each in results)
    if is_open and not any(op.backward for op in recorder.builder.ops):
        raise TraceError("it returns a tensor whose backward pass is still to come.")
    if any(private.has_hooks(before.tensor) for before, _ in pairs):
        raise TraceError("a parameter in it has a hook on its gradient.")
