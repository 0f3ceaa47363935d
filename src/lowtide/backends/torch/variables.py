"""The state that a step may change, in the form in which `verify` saves and compares it."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from lowtide.backends.torch import devices


class Variable(NamedTuple):
    name: str
    read: Callable[[], np.ndarray]
    write: Callable[[np.ndarray], Any]


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Return a copy. A type that NumPy lacks, such as bfloat16, becomes float32."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    widened = tensor.detach().float() if is_narrow and tensor.dtype != torch.float16 else tensor
    return widened.numpy(force=True).copy()


def of_tensor(name: str, tensor: torch.Tensor) -> Variable:
    return Variable(
        name, lambda: as_numpy(tensor), lambda x: tensor.detach().copy_(torch.tensor(x))
    )


def of_gradient(name: str, tensor: torch.Tensor) -> Variable:
    """A missing gradient is read as an empty array."""

    def write(value: np.ndarray) -> None:
        tensor.grad = torch.empty_like(tensor).copy_(torch.tensor(value)) if value.size else None

    def read() -> np.ndarray:
        return np.empty(0) if tensor.grad is None else as_numpy(tensor.grad)

    return Variable(f"{name}.grad", read, write)


def of_generator(device: torch.device) -> Variable:
    return Variable(
        f"the generator of {device}",
        lambda: devices.random_state(device).numpy(),
        lambda state: devices.set_random_state(device, torch.tensor(state)),
    )


def of_actor(actor: Any) -> Variable:
    """An optimizer or a scheduler is restored, and compared only through the parameters."""
    return Variable(
        type(actor).__name__,
        lambda: np.array(_Uncompared(copy.deepcopy(actor.state_dict()))),
        lambda saved: actor.load_state_dict(copy.deepcopy(saved.item().state)),
    )


class _Uncompared:
    def __init__(self, state: Any) -> None:
        self.state = state

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Uncompared)
