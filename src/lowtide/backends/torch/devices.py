"""The device that a budget is about, its memory, and its random generator."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch

from lowtide.backends.protocol import Call
from lowtide.devices import cards, host
from lowtide.devices.host import Usage
from lowtide.devices.links import HOST, disk_link
from lowtide.graph import costs
from lowtide.runtime.scopes import setting

CPU = torch.device("cpu")
_CONTEXT = 600 * 2**20  # an estimate of what CUDA and its libraries take outside the allocator

_placed = ContextVar[torch.device | None]("device", default=None)


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Return the first accelerator that holds any of the tensors, or else the CPU."""
    return next((tensor.device for tensor in tensors if tensor.device != CPU), CPU)


def current() -> torch.device:
    """Return the device of the call that is being planned, or else the GPU that is in use."""
    if device := _placed.get():
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else CPU


def placed(call: Call) -> AbstractContextManager[Any]:
    return setting(_placed, device_of(call.tensors))


def is_host(device: torch.device) -> bool:
    return device == CPU and cards.assumed() is None


def is_on_host() -> bool:
    return is_host(current())


def card_of(device: torch.device) -> cards.Card | None:
    """Return the card that is assumed, or else the one that `device` is, if that is listed."""
    if cards.assumed() or device.type != "cuda":
        return cards.assumed()
    name = torch.cuda.get_device_name(device)
    return cards.named(name) if cards.is_known(name) else None


def link(swap: str) -> costs.Link | None:
    if swap != HOST:
        return disk_link(swap, on_cpu=is_on_host())
    if card := card_of(current()):
        return card.host_link()
    return None if is_on_host() else costs.HOST_LINK


def available(resident: int) -> int:
    most = capacity(resident)
    if most is None:  # a CPU, or an accelerator that shares its memory
        return resident + host.available()
    return resident + max(0, int((most - resident) * host.POOL_SHARE))


def capacity(resident: int) -> int | None:
    if card := cards.assumed():
        return card.memory - _CONTEXT
    device = current()
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    pool = min(allowed, free + torch.cuda.memory_reserved(device))
    return pool - max(0, torch.cuda.memory_allocated(device) - resident)


def usage() -> Usage | None:
    device = current()
    if device.type != "cuda":
        return None
    return Usage(torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device))


def reset_peak() -> None:
    if current().type == "cuda":
        torch.cuda.reset_peak_memory_stats(current())


def live_bytes() -> int:
    """Return 0, since PyTorch keeps no count of its tensors on a CPU."""
    return 0


def synchronize() -> None:
    if current() != CPU:
        torch.accelerator.synchronize(current())


def random_state(device: torch.device) -> torch.Tensor:
    """Return the position of the device's default generator."""
    if device == CPU:
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device == CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
