"""Says which operations Inductor may fuse, and has it compile stretches of them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from lowtide.backends.torch import private
from lowtide.backends.torch.capture.builder import Recording
from lowtide.graph import MADE, Graph, Op
from lowtide.notices import caution
from lowtide.planning.schedule import Schedule
from lowtide.planning.stretches import tied_sources
from lowtide.runtime.stretches import Function

_ALSO_FUSED = ("native_layer_norm", "native_group_norm", "nll_loss", "_softmax_backward_data")
_SELECTIONS = ("max", "min", "amax", "amin", "aminmax", "median", "nanmedian", "linalg_vector_norm")


def fusable(graph: Graph, schedule: Schedule, recording: Recording) -> Callable[[Op], bool]:
    """Return the test for an operation of this schedule. Draws stay PyTorch's own."""
    tied = tied_sources(graph, schedule, lambda op: _operator(op) in _SELECTIONS)

    def can_fuse(op: Op) -> bool:
        if op.source == MADE:
            return op.kind in ("view", "concat", "unpack")
        if op.source in tied or recording.kernels[op.source].draws_on or op.kind == "copy":
            return False
        return bool(op.fusion) or _operator(op).startswith(_ALSO_FUSED)

    return can_fuse


def _operator(op: Op) -> str:
    return op.name.rpartition("/")[2]


class Inductor:
    """Compiles equal stretches once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Function, int] | None] = {}
        self._has_warned = False

    def layout(self, array: torch.Tensor) -> Hashable:
        return array.shape, array.stride(), array.dtype, array.device

    def compiled(self, fn: Function, inputs: Sequence[Any], room: int) -> Function | None:
        key: Hashable = None
        try:
            with private.rounding_as_eager():
                # A tensor that is given twice would be traced as one input.
                module = make_fx(fn, tracing_mode="fake")(*(each.detach() for each in inputs))
                if (key := (module.code, *map(self.layout, inputs))) not in self._known:
                    made = private.inductor_compiled(module)
                    self._known[key] = made if _is_as_traced(made[0], module, inputs) else None
        except Exception as error:
            self._known[key] = None
            if not self._has_warned:
                reason = str(error).strip().partition("\n")[0]
                caution(f"Inductor has failed, so the plan runs with less fusion or none: {reason}")
            self._has_warned = True
        found = self._known[key]
        return found[0] if found and found[1] <= room else None


def _is_as_traced(function: Function, module: Any, inputs: Sequence[Any]) -> bool:
    """Whether each result has its traced strides, and memory of its own that may be overwritten."""
    results, (traced,) = function(*inputs), module.graph.output_node().args
    given, made = ({x.untyped_storage() for x in each} for each in (inputs, results))
    pairs = zip(results, (node.meta["val"] for node in traced), strict=True)
    return len(made - given) == len(results) and all(_steps(a) == _steps(b) for a, b in pairs)


def _steps(tensor: torch.Tensor) -> list[int]:
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


INDUCTOR = Inductor()
