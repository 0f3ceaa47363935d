"""Rewrites the many operators that make views as a few, each with one result."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch

from lowtide.backends.torch import private
from lowtide.backends.torch.capture.sizes import same
from lowtide.backends.torch.kernels.axes import view_axes
from lowtide.backends.torch.kernels.kernel import Kernel, with_slots
from lowtide.backends.torch.kernels.table import by_parameter
from lowtide.backends.torch.private import Operator
from lowtide.graph.axes import Shape
from lowtide.runtime.aliases import Kit, View
from lowtide.runtime.stencils import Deferred
from lowtide.runtime.templates import Slot

_SAME = ("alias", "detach")
_RESHAPES = ("_reshape_alias", "_unsafe_view", "squeeze", "unsqueeze", "view")
_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")


def is_view(operator: Operator) -> bool:
    """Whether its results share their first operand's memory, even if its schema hides that."""
    is_declared = operator.is_view or torch.Tag.inplace_view in operator.tags
    return is_declared or private.name_of(operator) in (*_RESHAPES, *_SPLITS)


def views_of(
    operator: Operator, args: Any, kwargs: Any, given: Shape, results: list[torch.Tensor]
) -> Iterator[View | None]:
    """Yield the view that each result is, or None for one that only is another name."""
    name = private.name_of(operator).removesuffix("_")
    named, rank = by_parameter(operator, args, kwargs), len(given)
    shapes = [tuple(result.shape) for result in results]
    dim = named["dim"] % max(1, rank) if isinstance(named.get("dim"), int) else 0
    if name in _SAME:
        yield None
    elif name in _RESHAPES and "dtype" not in named:
        yield reshaped(given, shapes[0])
    elif name == "expand":
        kernel = Kernel(torch.Tensor.expand, (Slot(0), shapes[0]), size_at=1)
        yield _unless_same(name, kernel, given, shapes[0])
    elif name in ("t", "transpose", "permute") and rank:
        order = _order(name, named, rank)
        kernel = Kernel(torch.permute, (Slot(0), order))
        yield View("permute", kernel, Deferred(_facts, (given, shapes[0], "permute", order)))
    elif name == "slice" and named["step"] == 1:
        start = 0 if named["start"] is None else named["start"]
        start = max(0, start + given[dim]) if start < 0 else min(start, given[dim])
        yield _part("narrow", given, shapes[0], dim, start, shapes[0][dim])
    elif name in _SPLITS:
        starts = accumulate((shape[dim] for shape in shapes), initial=0)
        for start, shape in zip(starts, shapes, strict=False):
            yield _part("narrow", given, shape, dim, start, shape[dim])
    elif name in ("select", "unbind"):
        for place, shape in enumerate(shapes):
            yield _part("select", given, shape, dim, named.get("index", place))
    else:
        template, options, _ = with_slots(args, kwargs)
        yield View(name, Kernel(getattr(torch.ops.aten, name), template, options), None)


def reshaped(given: Shape, made: Shape) -> View | None:
    # A slice of a tensor may have no view in that shape, so this is allowed to copy.
    kernel = Kernel(torch.reshape, (Slot(0), made), size_at=1)
    return _unless_same("reshape", kernel, given, made)


def _part(name: str, given: Shape, made: Shape, *args: int) -> View | None:
    kernel = Kernel(getattr(torch, name), (Slot(0), *args))
    return _unless_same(name, kernel, given, made, args)


def _unless_same(
    name: str, kernel: Kernel, given: Shape, made: Shape, args: tuple[int, ...] = ()
) -> View | None:
    sized = Deferred(_facts, (given, made, name, args))
    return None if same(made, given) else View(name, kernel, sized)


def _facts(given: Shape, made: Shape, name: str, args: tuple[int, ...]) -> dict[str, Any]:
    return {"axes": view_axes(given, made, name, args)}


def _order(name: str, named: dict[str, Any], rank: int) -> tuple[int, ...]:
    if name == "permute":
        return tuple(dim % rank for dim in named["dims"])
    order, first, second = list(range(rank)), named.get("dim0", 0), named.get("dim1", -1)
    order[first], order[second] = order[second], order[first]
    return tuple(order)


FOR_ALIASES = Kit(Kernel(lambda x: x, (Slot(0),)), Kernel(torch.clone, (Slot(0),)), reshaped)
