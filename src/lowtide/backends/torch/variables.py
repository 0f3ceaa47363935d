"""The state that a step may change, in the form in which `verify` saves and compares it."""

import numpy as np
import torch

from lowtide.backends.torch import devices
from lowtide.runtime.state import State


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Return a copy. A type that NumPy lacks, such as bfloat16, becomes float32."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    widened = tensor.detach().float() if is_narrow and tensor.dtype != torch.float16 else tensor
    return widened.numpy(force=True).copy()


def of_tensor(name: str, tensor: torch.Tensor) -> State:
    return State(name, lambda: as_numpy(tensor), lambda x: tensor.detach().copy_(torch.tensor(x)))


def of_gradient(name: str, tensor: torch.Tensor) -> State:
    """A missing gradient is read as an empty array."""

    def write(value: np.ndarray) -> None:
        tensor.grad = torch.empty_like(tensor).copy_(torch.tensor(value)) if value.size else None

    def read() -> np.ndarray:
        return np.empty(0) if tensor.grad is None else as_numpy(tensor.grad)

    return State(f"{name}.grad", read, write)


def of_generator(device: torch.device) -> State:
    return State(
        f"the generator of {device}",
        lambda: devices.random_state(device).numpy(),
        lambda state: devices.set_random_state(device, torch.tensor(state)),
    )
