"""Puts a planned call into autograd's graph, as a row of nodes.

Each node runs the backward half until one bucket of gradients is ready. Autograd then adds those to
`.grad` and calls their hooks, so DistributedDataParallel can send them while the rest is computed.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lowtide.backends.protocol import Backward
from lowtide.backends.torch import private
from lowtide.errors import UnsupportedError

Tensor = torch.Tensor


def attach(
    run: "Run", results: list[Tensor], sources: Sequence[Tensor], buckets: list[list[int]]
) -> Sequence[Tensor]:
    """Return the results with a gradient by `sources`."""
    link = None
    for bucket in reversed(buckets[1:]):
        link = PlannedCall.apply(run, None, link, *(sources[i] for i in bucket))
    return PlannedCall.apply(run, results, link, *(sources[i] for i in buckets[0]))


class Run:
    """The backward half of one call, as far as it has come. What it has `read` must not change."""

    def __init__(self, backward: Backward, read: Sequence[Tensor], families: list[int]) -> None:
        self._families, self._unused = families, set(families)
        self._backward: Backward | None = backward
        self._versions = [(each.detach(), private.version_of(each)) for each in read]
        self._parts: Iterator[Any] = iter(())

    def start(self, upstream: list[Any]) -> None:
        if self._backward is None:
            raise RuntimeError(
                "Trying to backward through a planned call a second time, after its residuals have "
                "been freed. Specify retain_graph=True in the first backward pass."
            )
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "A planned call has no second-order gradient, which create_graph=True asks for. "
                "Move the whole step into lowtide.function, or use lowtide.checkpoint without a "
                "budget."
            )
        is_used = any(each is not None for each in upstream)
        self._parts = self._backward(upstream) if is_used else iter(())
        if not private.keeps_graph():  # results with nothing in common each get their own pass
            self._unused -= {
                n for n, x in zip(self._families, upstream, strict=True) if x is not None
            }
            self._backward = self._backward if self._unused else None

    def advance(self, count: int, is_last: bool) -> list[Tensor | None]:
        for tensor, version in self._versions:
            if private.version_of(tensor) != version:
                raise RuntimeError(
                    f"A tensor of shape {tuple(tensor.shape)} that a planned call reads has been "
                    "modified by an inplace operation before that call's backward pass. Change a "
                    "clone of it, or change it afterwards."
                )
        gradients = next(self._parts, [None] * count)
        if is_last:
            next(self._parts, None)  # for any effects that are left
            self._versions = self._versions if self._backward else []
        # Autograd takes over a gradient's memory only if nothing else refers to the tensor.
        return [None if each is None else each.detach() for each in gradients]


class PlannedCall(torch.autograd.Function):
    """The first node has the call's results. Each of the others has a token, for its place."""

    @staticmethod
    def forward(ctx: Any, run: Run, results: Any, link: Any, *sources: Any) -> Any:
        ctx.run, ctx.count = run, len(sources)
        ctx.is_first, ctx.is_last = results is not None, link is None
        ctx.set_materialize_grads(False)
        return sources[0].new_empty(0, dtype=torch.float32) if results is None else tuple(results)

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *upstream: Any) -> Any:
        if ctx.is_first:
            ctx.run.start(list(upstream))
        return None, None, None, *ctx.run.advance(ctx.count, ctx.is_last)
