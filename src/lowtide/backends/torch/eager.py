"""The protocol for an eager framework, on PyTorch."""

from typing import Any

import torch

from lowtide.backends.torch.arguments import key_of, on_accelerator, opened, stand_in, updated_by
from lowtide.backends.torch.capture import session
from lowtide.backends.torch.capture.optimizers import state_bytes
from lowtide.backends.torch.capture.sizes import is_symbolic
from lowtide.backends.torch.capture.tracer import Tracer
from lowtide.backends.torch.compiling import is_wanted as is_compiler_wanted
from lowtide.backends.torch.compiling import outside_compiler, resumed
from lowtide.backends.torch.compiling import paused as compiler_paused
from lowtide.backends.torch.private import skip_frames, unwrapped
from lowtide.backends.torch.tape.example import ExampleTrace as trace_with_gradient
from lowtide.backends.torch.tape.tapes import is_traced

__all__ = [
    "compiler_paused",
    "count_state",
    "is_compiler_wanted",
    "is_symbol",
    "key_of",
    "on_accelerator",
    "opened",
    "outside_compiler",
    "resumed",
    "skip_frames",
    "stand_in",
    "state_bytes",
    "trace_with_gradient",
    "tracer",
    "unwrapped",
    "updated_by",
]


def count_state(value: Any) -> None:
    if isinstance(value, torch.optim.Optimizer) and (recorder := session.active.get()):
        recorder.optimizers.state_of(value)


def is_symbol(value: Any) -> bool:
    return is_traced(value) or is_symbolic(value)


def tracer() -> Tracer | None:
    return Tracer(recorder) if (recorder := session.active.get()) else None
