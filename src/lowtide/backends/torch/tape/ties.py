"""Refuses a gradient that would miss the way from one result of a planned call to another.

In eager mode, logits that a call returns also get a gradient from the loss that it returns. In a
planned call that gradient never exists as a tensor of autograd's, so nothing can look at it.
"""

import weakref
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

import torch

from lowtide.backends.torch import private
from lowtide.errors import UnsupportedError

_HIDDEN = (
    "One result of a planned call, from which another of its results was computed, has a hook or "
    "retain_grad(), is the target of autograd.grad, or has changed in place with a view of it. "
    "That path is inside the plan. Use lowtide.checkpoint(model) without a budget, or move the "
    "whole step into lowtide.function."
)


def tied(ends: Sequence[torch.Tensor], parents: list[list[int]]) -> list[torch.Tensor]:
    """Return the results with an edge from each to its parents, along which no gradient flows."""
    results = list(ends)
    for place in TopologicalSorter(dict(enumerate(parents))).static_order():
        if parents[place] or any(place in each for each in parents):
            results[place] = Tie.apply(ends[place], *(results[each] for each in parents[place]))
    return results


class Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, end: Any, *parents: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.parents = [(weakref.ref(each), private.hooks_on(each)) for each in parents]
        is_view = any(each.untyped_storage() is end.untyped_storage() for each in parents)
        ctx.view = (end.detach(), private.version_of(end)) if is_view else None
        return end.detach()

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, gradient: Any) -> Any:
        view, ctx.view = ctx.view, None
        is_changed = view is not None and private.version_of(view[0]) != view[1]
        is_watched = any(hooks or getattr(x(), "retains_grad", False) for x, hooks in ctx.parents)
        if is_changed or is_watched or not private.will_run(ctx.next_functions[0][0]):
            raise UnsupportedError(_HIDDEN)
        return gradient, *[None] * len(ctx.parents)
