"""Swaps from inside an XLA program, through calls into Python. A ticket stands for the arrays."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lowtide.backends.fixed_loops import Store
from lowtide.backends.jax.equations import is_dense
from lowtide.backends.jax.gradients import spec_of
from lowtide.backends.protocol import HOST
from lowtide.errors import SwapError
from lowtide.storage.transfers import Stash, aligned_array

_TICKET = spec_of(np.int32(0))


class Parking(Store):
    """For lists of arrays like `like`. Random keys, which are small, stay in the record."""

    def __init__(self, swap: str, like: Sequence[Any]) -> None:
        self._swap = swap
        self._moved = {place: spec_of(x) for place, x in enumerate(like) if is_dense(x)}
        self._parked: dict[int, Any] = {}
        self._serial = itertools.count()
        weakref.finalize(self, _close_all, self._parked)

    def like(self, state: list[Any]) -> list[Any]:
        return [_TICKET, *self._staying(state)]

    def put(self, state: list[Any]) -> list[Any]:
        moved = [state[place] for place in self._moved]
        ticket = jax.pure_callback(self._write, _TICKET, *moved, vmap_method="sequential")
        return [ticket, *self._staying(state)]

    def get(self, record: list[Any], remove: bool) -> list[Any]:
        like, (ticket, *staying) = list(self._moved.values()), record
        back = jax.pure_callback(self._read, like, ticket, remove, vmap_method="sequential")
        supplies = iter(staying), iter(back)
        return [next(supplies[place in self._moved]) for place in range(len(like) + len(staying))]

    def _staying(self, state: list[Any]) -> list[Any]:
        return [array for place, array in enumerate(state) if place not in self._moved]

    def _write(self, *arrays: Any) -> np.int32:
        ticket = next(self._serial) % 2**31
        if self._swap == HOST:
            self._parked[ticket] = list(map(np.array, arrays))
        else:
            stash = self._parked[ticket] = Stash(self._swap)
            for key, array in enumerate(arrays):
                stash.start_write(key, np.asarray(array))
                stash.wait(key)
        return np.int32(ticket)

    def _read(self, ticket: Any, remove: Any) -> list[np.ndarray]:
        if int(ticket) not in self._parked:
            raise SwapError("What was swapped is read back once, so take its gradient only once.")
        parked = self._parked[int(ticket)]
        arrays = parked
        if isinstance(parked, Stash):
            arrays = [aligned_array(like.shape, like.dtype) for like in self._moved.values()]
            for key, array in enumerate(arrays):
                parked.start_read(key, array)
                parked.wait(key)
        if remove:
            _close_all({0: self._parked.pop(int(ticket))})
        return list(arrays)


def _close_all(parked: dict[int, Any]) -> None:
    for each in parked.values():
        if isinstance(each, Stash):
            each.close()
