"""The protocol for the device, on TensorFlow."""

from contextlib import AbstractContextManager, nullcontext

import tensorflow as tf

from lowtide.backends.protocol import Call
from lowtide.backends.tensorflow import devices
from lowtide.backends.tensorflow.devices import available, capacity, synchronize
from lowtide.backends.tensorflow.kernels import rates
from lowtide.devices.host import Usage
from lowtide.devices.links import HOST, disk_link
from lowtide.graph.costs import Link

__all__ = [
    "available",
    "capacity",
    "is_on_host",
    "link",
    "live_bytes",
    "placed",
    "reset_peak",
    "synchronize",
    "usage",
]


def is_on_host() -> bool:
    return not devices.current().gpu


def placed(call: Call) -> AbstractContextManager[None]:
    """Do nothing, since a function runs on the current device wherever its arguments are."""
    return nullcontext()


def link(swap: str) -> Link | None:
    device = devices.current()
    if swap != HOST:
        return disk_link(swap, on_cpu=not device.gpu)
    return None if device.name == devices.HOST_DEVICE else rates.host_link(device)


def usage() -> Usage | None:
    device = devices.current()
    if not device.pooled:
        return None
    info = tf.config.experimental.get_memory_info(device.name)
    return Usage(info["current"], info["peak"])


def reset_peak() -> None:
    tf.config.experimental.reset_memory_stats(devices.current().name)


def live_bytes() -> int:
    return 0
