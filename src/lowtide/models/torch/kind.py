"""PyTorch's modules as a tree of layers."""

import sys
import traceback
from collections.abc import Iterator
from typing import Any

from lowtide.models.protocol import OptimizerState
from lowtide.models.torch.hooks import calls_wrapped, twin, unwrapped

__all__ = [
    "CALL",
    "calls_wrapped",
    "children",
    "descendants",
    "is_bookkeeping",
    "is_layer",
    "is_model",
    "is_outermost",
    "name",
    "names",
    "optimizer_state",
    "parameter_sizes",
    "twin",
    "unwrapped",
]

CALL = "forward"


def is_layer(target: Any) -> bool:
    modules = sys.modules.get("torch.nn")
    return modules is not None and isinstance(target, modules.Module)


def is_model(target: Any) -> bool:
    return is_layer(target)


def name(layer: Any) -> str:
    return type(layer).__name__


def names(layer: Any) -> dict[int, str]:
    return {id(each): path for path, each in layer.named_modules()}


def is_bookkeeping(name: str, value: Any) -> bool:
    """Return False, since parameters, hooks and much else that counts are in private tables."""
    return False


def children(layer: Any) -> list[Any]:
    return list(_called_children(layer))


def _called_children(layer: Any) -> Iterator[Any]:
    """Yield a module's children, with the members of a list or a dict in that one's place."""
    nn = sys.modules["torch.nn"]
    for child in layer.children():
        is_table = isinstance(child, nn.ModuleList | nn.ModuleDict)
        yield from _called_children(child) if is_table else [child]


def descendants(layer: Any) -> list[Any]:
    return list(layer.modules())[1:]


def parameter_sizes(layer: Any) -> dict[int, int]:
    is_lazy = sys.modules["torch.nn"].parameter.is_lazy
    tensors = (*layer.parameters(), *layer.buffers())
    return {id(each): each.numel() * each.element_size() for each in tensors if not is_lazy(each)}


def optimizer_state(model: Any) -> OptimizerState:
    return OptimizerState("", 0)


def is_outermost(layer: Any) -> bool:
    callers = (
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_name == CALL
    )
    return not any(is_layer(each) and vars(each) is not vars(layer) for each in callers)
