"""Collects a step's values and operations, and hands them over as a graph."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lowtide.backends.torch import devices
from lowtide.backends.torch.kernels.kernel import Kernel
from lowtide.backends.torch.kernels.rates import for_step
from lowtide.backends.torch.kernels.table import dtype_name
from lowtide.devices.segments import allocator_kind
from lowtide.devices.trimming import malloc
from lowtide.graph import Allocator, Graph, Op, Value, costs
from lowtide.graph.ir import MOST_OPERATIONS
from lowtide.graph.kinds import Kind
from lowtide.graph.passes.editing import pruned
from lowtide.graph.passes.rewrites import simplify
from lowtide.graph.passes.sums import running_sums
from lowtide.planning.slicing.pricing import Sliceable
from lowtide.runtime.loops import choices
from lowtide.runtime.stencils import Deferred, Filling, Stencils, fingerprint

_SLACK = 0.02  # for kernels' small buffers, which the table leaves out
_PAGES = 0.015  # for a CPU's allocator, which gives a large tensor whole pages
OPAQUE = Value(0, dtype="object", dense=False)
"""What is no tensor on the device, such as the state of a generator."""


class Recording(NamedTuple):
    """What an emitter needs beside a graph."""

    kernels: Sequence[Kernel]
    """By an operation's `source`."""
    strides: dict[int, tuple[int, ...]]
    """By value."""
    device: torch.device
    rates: costs.Rates
    fuses: bool
    """Whether the user has asked for a compiler."""

    def sliceable(self, graph: Graph, cotangents: Sequence[int] = ()) -> Sliceable:
        return Sliceable(
            graph, self.rates, cotangents=cotangents, has_free_loops=True, accumulates=True
        )


class Builder:
    """A graph under construction. Values keep their numbers in every graph that it gives."""

    def __init__(self, device: torch.device, stencils: Stencils | None = None) -> None:
        self.device, self._stencils = device, stencils
        self._deferred: dict[int, Deferred] = {}
        """While sizes are open: by operation, what gives the facts that depend on them."""
        self.values: list[Value] = []
        self.ops: list[Op] = []
        self.inputs: list[int] = []
        self.scope, self.is_backward = "", False
        """Of the operations that are added now."""
        self.late: tuple[int, ...] = ()
        """Values that effects have to wait for."""
        self.conditions: tuple[int, ...] = ()
        """Flags without which the effects that are added now do not happen."""
        self.fuses = False
        self._given_rates = choices.given_rates()
        self._kernels: list[Kernel] = []
        self._strides: dict[int, tuple[int, ...]] = {}

    @property
    def recording(self) -> Recording:
        owners = (math.prod(value.shape) for value in self.values if value.base is None)
        rates = self._given_rates or for_step(self.device, sum(owners))
        return Recording(self._kernels, self._strides, self.device, rates, self.fuses)

    def value(self, like: torch.Tensor | Value, base: int | None = None, extra: int = 0) -> int:
        """Add a value. `extra` is bytes that the fake tensor does not show."""
        if isinstance(like, torch.Tensor):
            # The budget would be about the CPU, and nothing on the accelerator would count.
            if self.device == devices.CPU and like.device.type not in ("cpu", "meta"):
                raise NotImplementedError(f"it uses {like.device}, but no argument is there yet")
            self._strides[len(self.values)] = like.stride()
            device = "" if like.device == self.device else str(like.device)
            size = like.numel() * like.element_size() + extra
            like = Value(size, tuple(like.shape), dtype_name(like.dtype), device=device)
        self.values.append(replace(like, base=base))
        return len(self.values) - 1

    def input(self, like: torch.Tensor | Value) -> int:
        self.inputs.append(self.value(like))
        return self.inputs[-1]

    def add(
        self,
        name: str,
        kernel: Kernel,
        inputs: Iterable[int],
        outputs: Iterable[int],
        sized: Deferred | None = None,
        **facts: Any,
    ) -> int:
        """Add an operation, and return its index.

        `facts` are further fields of `Op`, and `sized` gives those that depend on sizes.
        """
        if sized and self._stencils:
            self._deferred[len(self.ops)] = self._stencils.of(sized)  # before a shape can change
        elif sized:
            facts |= sized.result
        if len(self.ops) >= MOST_OPERATIONS:
            raise NotImplementedError(f"it has more than {MOST_OPERATIONS:,} operations")
        given = tuple(inputs)
        if facts.get("effect"):
            given += (*self.late, *self.conditions)
            kernel = replace(kernel, conditions=len(self.conditions))
        op = Op(self.scope + name, given, tuple(outputs), source=len(self.ops), **facts)
        self.ops.append(replace(op, backward=self.is_backward))
        self._kernels.append(kernel)
        return op.source

    def mark_last(self, kind: Kind) -> None:
        self.ops[-1] = replace(self.ops[-1], kind=kind, axes=None)
        self._deferred.pop(len(self.ops) - 1, None)

    def exchange(self, index: int, op: Op, kernel: Kernel) -> None:
        self.ops[index], self._kernels[index] = op, kernel

    def filled(self, filling: Filling) -> "Builder":
        """Return a copy with numbers in the places of the open sizes."""
        other = copy.copy(self)
        other.values = list(map(filling.filled, self.values))
        other._kernels = list(map(filling.filled, self._kernels))
        other._strides = {value: filling.filled(each) for value, each in self._strides.items()}
        other.ops = list(self.ops)
        for index, sized in self._deferred.items():
            other.ops[index] = replace(self.ops[index], **filling.value_of(sized).result)
        return other

    def contents(self) -> list[Any]:
        """List all that a graph and its programs are made from, to compare two recordings."""
        # A stride means nothing along an axis of one element.
        strides = [
            [step for step, size in zip(steps, self.values[value].shape, strict=True) if size > 1]
            for value, steps in self._strides.items()
        ]
        literals = [x.tolist() for each in self._kernels for x in each.args if torch.is_tensor(x)]
        return [*self.ops, *self.values, *strides, *literals, *map(fingerprint, self._kernels)]

    def graph(
        self, inputs: Sequence[int], outputs: Sequence[int], effects: Collection[int] | None = None
    ) -> Graph:
        """Return the graph of these effects and outputs, without what they do not need.

        Without `effects` it is the whole step's, whose plain form runs what nothing needs too.
        """
        rates, allocator = self.recording.rates, Allocator(allocator_kind(), _SLACK)
        if devices.is_host(self.device):
            allocator = malloc(_SLACK + _PAGES, rates)
        whole = Graph(tuple(self.values), tuple(self.ops), tuple(inputs), tuple(outputs), allocator)
        rigid = _bound_to_strides(whole)

        def priced(graph: Graph, in_place: Callable[[Op], Any]) -> Graph:
            def one(op: Op) -> Op:
                cost = costs.eager_seconds(graph, op, rates, bool(in_place(op)))
                return replace(op, cost=cost, axes=None if op.source in rigid else op.axes)

            return replace(graph, ops=tuple(map(one, graph.ops)))

        needed = pruned(whole, self.effects() if effects is None else effects)
        plain = whole if effects is None else needed
        plain = priced(plain, lambda op: self._kernels[op.source].writes)
        # Autograd adds up two terms at a time already.
        graph = simplify(priced(needed, lambda op: op.reuses), without=[running_sums])
        return replace(graph, original=plain)

    def effects(self, start: int = 0) -> list[int]:
        return [op.source for op in self.ops[start:] if op.effect]


def _bound_to_strides(graph: Graph) -> set[int]:
    """Return the operations whose results `as_strided` reads by their place in memory."""
    rigid = set()
    for op in graph.ops:
        value = op.inputs[0] if op.name.endswith("as_strided") else None
        while value is not None:
            rigid.add(graph.producer[value])
            value = graph.values[value].base
    return rigid
