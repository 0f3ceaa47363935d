"""Holds a running step's tensors, and carries out its transfers."""

import weakref
from typing import Any

import torch

from lowtide.backends.torch import devices
from lowtide.devices.links import HOST
from lowtide.storage.transfers import Stash


class Frame:
    """Each method is named after a step's action. A tensor moves as the bytes of its storage."""

    def __init__(self, values: dict[int, Any], swap: str | None) -> None:
        self.values = values
        self._place: _Host | _Disk | None = None
        self._swap = swap
        self._layouts: dict[int, tuple[torch.Tensor, int, torch.device]] = {}

    def free(self, value: int) -> None:
        self.values.pop(value, None)

    def swap_out(self, value: int) -> None:
        tensor = self.values[value]
        if self._place is None:
            self._place = _Host(tensor.device) if self._swap == HOST else _Disk(str(self._swap))
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        self._layouts[value] = meta, int(tensor.storage_offset()), tensor.device
        self._place.write(value, _bytes(tensor))

    def swap_in(self, value: int) -> None:
        assert self._place is not None
        meta, offset, device = self._layouts[value]
        memory = torch.empty(self._place.size(value), dtype=torch.uint8, device=device)
        self._place.read(value, memory)
        self.values[value] = memory.view(meta.dtype).as_strided(meta.shape, meta.stride(), offset)

    def wait(self, value: int) -> None:
        assert self._place is not None
        self._place.wait(value)


class _Host:
    """Pinned memory, with the copies on a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self._away: dict[int, torch.Tensor] = {}
        self._copies: dict[int, tuple[Any, torch.Tensor]] = {}
        """The event and the target of each copy that nothing has waited for."""
        self._streams = torch.get_device_module(device)
        self._device, self._side = device, self._streams.Stream(device)

    def __del__(self) -> None:
        # A step can be given up halfway. Its copies must not land in memory that is used again.
        for value in list(self._copies):
            self.wait(value)

    def size(self, value: int) -> int:
        return len(self._away[value])

    def write(self, value: int, memory: torch.Tensor) -> None:
        is_pinned = self._device != devices.CPU
        self._away[value] = torch.empty_like(memory, device="cpu", pin_memory=is_pinned)
        self._copy(value, self._away[value], memory)

    def read(self, value: int, memory: torch.Tensor) -> None:
        self._copy(value, memory, self._away[value])

    def wait(self, value: int) -> None:
        # The schedule holds the tensor until now, so its memory is not handed out too early.
        self._copies[value][0].wait(self._streams.current_stream(self._device))
        del self._copies[value]

    def _copy(self, value: int, target: torch.Tensor, source: torch.Tensor) -> None:
        self._side.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._side):
            target.copy_(source, non_blocking=True)
        self._copies[value] = self._streams.Event(), target
        self._copies[value][0].record(self._side)


class _Disk:
    """A swap file. On a CPU, a tensor and its NumPy view are the same memory."""

    def __init__(self, folder: str) -> None:
        self._stash = Stash(folder)
        self._sizes: dict[int, int] = {}
        self._arriving: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        weakref.finalize(self, self._stash.close)

    def size(self, value: int) -> int:
        return self._sizes[value]

    def write(self, value: int, memory: torch.Tensor) -> None:
        self._sizes[value] = len(memory)
        self._stash.start_write(value, memory.cpu().numpy())

    def read(self, value: int, memory: torch.Tensor) -> None:
        staging = memory if memory.device == devices.CPU else torch.empty_like(memory, device="cpu")
        self._arriving[value] = memory, staging
        self._stash.start_read(value, staging.numpy())

    def wait(self, value: int) -> None:
        self._stash.wait(value)
        memory, staging = self._arriving.pop(value, (None, None))
        if memory is not None and staging is not None and memory is not staging:
            memory.copy_(staging)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
