"""The device that a budget is about, and its memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lowtide.backends import host
from lowtide.backends.protocol import Usage
from lowtide.errors import UnsupportedError

Device = Any
Sharding = Any


_live_arrays: Callable[[], list[jax.Array]] = jax.live_arrays


def current(arrays: Iterable[jax.Array] = ()) -> Device:
    """Where jax.jit would run on `arrays`: where they are committed, or else the default."""
    devices = {device for array in _committed(arrays) for device in array.devices()}
    with jax.core.eval_context():
        return min(devices or jnp.zeros(()).devices(), key=lambda device: device.id)


def shardings(arrays: Sequence[jax.Array]) -> list[Sharding]:
    """How each array is to lie on a step's devices. Empty if there is only one."""
    spread: list[Any] = [array.sharding for array in _committed(arrays) if len(array.devices()) > 1]
    if not spread:
        return []
    if not all(isinstance(s, jax.NamedSharding) and s.is_fully_addressable for s in spread):
        raise UnsupportedError(
            "lowtide plans JAX steps for the devices of one process, over which arrays are spread "
            "with NamedSharding. Use jax.jit, with lowtide.checkpoint on the model's blocks."
        )
    everywhere = jax.NamedSharding(spread[0].mesh, jax.P())
    return [array.sharding if _committed([array]) else everywhere for array in arrays]


def _committed(arrays: Iterable[Any]) -> list[jax.Array]:
    concrete = (array for array in arrays if not isinstance(array, jax.core.Tracer))
    return [array for array in concrete if isinstance(array, jax.Array) and array.committed]


def available(resident: int) -> int:
    """The bytes that a step may use in all, `resident` of which it already holds."""
    stats = current().memory_stats()
    if not stats or "bytes_limit" not in stats:
        return resident + host.available()
    room = stats["bytes_limit"] - max(stats["bytes_in_use"], resident)
    return resident + max(0, int(room * host.POOL_SHARE))


def usage() -> Usage | None:
    stats = current().memory_stats()
    return Usage(stats["bytes_in_use"], stats["peak_bytes_in_use"]) if stats else None


def reset_peak() -> None:
    """JAX has no way to."""


def live_bytes() -> int:
    # Several arrays can share one buffer.
    device = current()
    arrays = (array for array in _live_arrays() if array.devices() == {device})
    return sum({array.unsafe_buffer_pointer(): array.nbytes for array in arrays}.values())


def synchronize() -> None:
    for array in _live_arrays():
        array.block_until_ready()
    jax.effects_barrier()
