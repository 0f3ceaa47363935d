"""The protocol for tapes, on PyTorch, whose tape is autograd."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from lowtide.backends.protocol import Call, Rehearsal, Traceable
from lowtide.backends.torch import devices, private
from lowtide.backends.torch.tape.chains import Chain as chain
from lowtide.backends.torch.tape.chains import is_inside_block
from lowtide.backends.torch.tape.joint import JointTrace, TracedCall
from lowtide.notices import caution

__all__ = [
    "chain",
    "context_key",
    "convertible",
    "device",
    "is_inside_block",
    "is_tensor",
    "is_traced",
    "may_differentiate",
    "scope",
    "site",
    "trace_joint",
    "watched",
    "will_differentiate",
]


def may_differentiate() -> bool:
    if not torch.is_grad_enabled():
        return False
    if private.is_transforming():
        caution("under torch.func, an export or forward-mode AD calls run as they are.")
        return False
    return True


def will_differentiate() -> bool:
    return may_differentiate()


def scope() -> Hashable:
    return device()


def device() -> str:
    return str(devices.current())


def context_key() -> Hashable:
    """Return None, since a call's kind has the switches of PyTorch in it."""
    return None


def convertible(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn


def is_tensor(value: Any) -> bool:
    is_keyed = isinstance(value, torch.nn.Parameter | torch.nn.UninitializedBuffer)
    return isinstance(value, torch.Tensor) and not is_keyed


def is_traced(leaf: Any) -> bool:
    return isinstance(leaf, private.FakeTensor)


def watched(call: Call) -> tuple[bool, ...]:
    return tuple(tensor.requires_grad for tensor in call.tensors)


def trace_joint(fn: Traceable, call: Call, rehearsal: Rehearsal) -> JointTrace:
    return JointTrace(TracedCall(fn, call))


@dataclass(frozen=True)
class site:
    """Every call runs once, where it stands."""

    def is_repeated(self) -> bool:
        return False

    def is_in_function(self) -> bool:
        return False

    def varies(self, tensor: torch.Tensor) -> bool:
        return False

    def when_rounds_exceed(self, most: int, tell: Callable[[int], None]) -> None:
        return
