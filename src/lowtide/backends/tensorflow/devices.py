"""The device that a budget is about."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.devices import cards, host
from lowtide.graph import Allocator

HOST_DEVICE = "/device:CPU:0"

_CPU_INFO = Path("/proc/cpuinfo")
_USUAL_POOL_SHARE = (
    0.9  # TensorFlow leaves CUDA's libraries up to 2 GiB, and its context takes some
)


@dataclass(frozen=True)
class Device:
    name: str
    gpu: bool
    onednn: bool
    card: cards.Card | None = field(default=None, repr=False)
    """Set if it is not here, and only planned for."""

    @property
    def allocator(self) -> Allocator:
        if self.gpu:
            return Allocator("fixed pool")
        return Allocator("growing pool" if self.pooled else "exact")

    @property
    def pooled(self) -> bool:
        return self.gpu or self.onednn

    def holds(self, placement: str) -> bool:
        """Whether an operation with this requested placement allocates here."""
        if not placement:
            return True
        mine, other = map(tf.DeviceSpec.from_string, (self.name, placement))
        return other.device_type in (None, mine.device_type) and other.device_index in (
            None,
            mine.device_index,
        )


@cache
def onednn_dtypes() -> tuple[str, ...]:
    """Return the types that oneDNN computes in.

    TensorFlow gives it bfloat16 only on some processors.
    """
    flags = _CPU_INFO.read_text().split() if _CPU_INFO.exists() else ()
    return ("float32", "bfloat16") if {"avx512f", "avx_ne_convert"} & set(flags) else ("float32",)


def current() -> Device:
    """Return where a new operation would run: the enclosing tf.device, or else the default."""
    if card := cards.assumed():
        return Device("/device:GPU:0", gpu=True, onednn=False, card=card)
    with tf.init_scope():
        return named(tf.zeros([]).device)


def named(name: str) -> Device:
    spec = tf.DeviceSpec.from_string(name)
    kind = spec.device_type or ("GPU" if tf.config.list_logical_devices("GPU") else "CPU")
    gpu = kind != "CPU"
    return Device(
        f"/device:{kind}:{spec.device_index or 0}", gpu, not gpu and private.uses_onednn()
    )


def synchronize() -> None:
    """Wait for this process's devices. `sync_devices` fails on those of a cluster's workers."""
    if not tf.executing_eagerly():
        return
    own = tf.DeviceSpec.from_string(tf.zeros([]).device)
    for device in tf.config.list_logical_devices():
        spec = tf.DeviceSpec.from_string(device.name)
        if (spec.job, spec.task) in ((None, None), (own.job, own.task)):
            with tf.device(device.name):
                tf.raw_ops.SyncDevice()
    private.async_wait()


def available(resident: int) -> int:
    """Return the bytes that a step may use in all, `resident` of which it already holds."""
    device = current()
    rooms: list[float] = [] if device.gpu else [host.available()]
    cap = os.environ.get("TF_MKL_ALLOC_MAX_BYTES") if device.onednn else None
    most = int(cap) - _held_by_others(device, resident) if cap else capacity(resident)
    if most is not None:
        rooms.append((most - resident) * host.POOL_SHARE)
    return resident + max(0, int(min(rooms)))


def capacity(resident: int) -> int | None:
    """Return the size of a GPU's pool, less what others hold there.

    None if no pool sets a limit.
    """
    device = current()
    if device.card:
        return int(device.card.memory * _USUAL_POOL_SHARE)
    if not device.gpu:
        return None
    return private.memory_limit(device.name) - _held_by_others(device, resident)


def _held_by_others(device: Device, resident: int) -> int:
    used: int = tf.config.experimental.get_memory_info(device.name)["current"]
    return max(0, used - resident)
