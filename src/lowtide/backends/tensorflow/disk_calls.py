"""The Python that a planned function calls in order to swap to disk.

A step's first call returns a ticket that all later ones take. The step's stash lives as long as
that tensor, so it also goes when a step fails or a tape is dropped without a backward pass.
"""

import itertools
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.devices import HOST_DEVICE
from lowtide.errors import SwapError
from lowtide.storage import transfers
from lowtide.storage.transfers import Stash

_ALIGNMENT = 64  # TensorFlow wraps an array that is aligned, and copies any other


@dataclass
class _Step:
    stash: Stash
    specs: dict[int, tuple[tf.TensorShape, tf.DType]] = field(default_factory=dict)
    arriving: dict[int, tf.Tensor] = field(default_factory=dict)


_steps: dict[int, _Step] = {}
_serial = itertools.count()


def _begin(folder: np.ndarray | bytes) -> np.ndarray:
    number = next(_serial)
    _steps[number] = _Step(Stash(os.fsdecode(np.asarray(folder).item())))
    memory = np.full(_ALIGNMENT // 8 + 1, number, np.int64)
    weakref.finalize(memory, _forget, number)
    return memory[-memory.ctypes.data % _ALIGNMENT // 8 :][:1]


def _forget(number: int) -> None:
    if step := _steps.pop(number, None):
        step.stash.close()


def _number(tensor: tf.Tensor) -> int:
    return int(private.memory_of(tensor).item())


def _write(ticket: tf.Tensor, key: tf.Tensor, tensor: tf.Tensor) -> None:
    step = _steps[_number(ticket)]
    step.specs[_number(key)] = tensor.shape, tensor.dtype
    step.stash.start_write(_number(key), private.memory_of(tensor))


def _read(ticket: tf.Tensor, key: tf.Tensor) -> None:
    """Into memory from TensorFlow's own allocator, so that the budget's meter sees it."""
    step = _steps[_number(ticket)]
    shape, dtype = step.specs[_number(key)]
    with private.eager_mode(), tf.device(HOST_DEVICE):
        tensor = tf.raw_ops.Empty(shape=shape.as_list(), dtype=dtype)
    step.arriving[_number(key)] = tensor
    step.stash.start_read(_number(key), private.memory_of(tensor))


def _wait(ticket: tf.Tensor, key: tf.Tensor) -> tf.Tensor | None:
    step = _steps[_number(ticket)]
    step.stash.wait(_number(key))
    return step.arriving.pop(_number(key), None)


BEGIN = private.Callback(_begin, tensors=False)
WRITE, READ, WAIT = (private.Callback(fn, tensors=True) for fn in (_write, _read, _wait))
END = private.Callback(lambda ticket: _forget(_number(ticket)), tensors=True)


@contextmanager
def swap_errors() -> Iterator[None]:
    """TensorFlow turns what a callback raises into the text of an error of its own."""
    try:
        yield
    except tf.errors.OpError as error:
        tf.constant(0)  # freeing any tensor lets go of the arrays that dead ones had wrapped
        transfers.settle()
        if found := re.search(r"SwapError: (.*)", error.message):
            raise SwapError(f"{found[1]} The step stopped before its updates.") from None
        raise
