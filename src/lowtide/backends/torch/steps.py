"""The protocol for steps, on PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lowtide import structure
from lowtide.backends.protocol import Call, Program
from lowtide.backends.torch import compiling
from lowtide.backends.torch.arguments import bind, opened
from lowtide.backends.torch.capture import session
from lowtide.backends.torch.tracing import StepTrace, run_plain
from lowtide.backends.torch.variables import as_numpy

__all__ = ["any_size", "bind", "leaves", "mark_cut", "trace"]


def trace(
    fn: Callable[..., Any], call: Call, repeatable: bool = False, xla: bool = False
) -> StepTrace:
    with compiling.paused(is_asked=xla):
        return StepTrace(fn, call)


def any_size(fn: Callable[..., Any], call: Call, stream: int, xla: bool) -> Program:
    return run_plain(fn, call.rebuild)


def leaves(result: Any) -> list[tuple[str, np.ndarray]]:
    pairs = zip(structure.paths(result, opened), structure.flatten(result, opened)[0], strict=True)
    return [(path, as_numpy(leaf)) for path, leaf in pairs if torch.is_tensor(leaf)]


def mark_cut(leaf: Any) -> Any:
    recorder = session.active.get()
    if recorder is None or not torch.is_tensor(leaf):
        return leaf
    copy = leaf.clone()
    recorder.builder.mark_last("cut")
    return copy
