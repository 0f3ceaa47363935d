"""Notices code that looks at a size which its trace has left open.

Such code sees None, and `if x.shape[0] == 1` then silently takes the other branch. TensorFlow and
Keras are written for that, and a user's step under `lowtide.function` need not be.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from lowtide.runtime.patches import patched
from lowtide.runtime.user_code import unconverted

_READERS = ("__getitem__", "__iter__", "__eq__", "as_list", "num_elements")
_GO_BETWEENS = ("lowtide.runtime.patches", __name__, "tensorflow.python.autograph.")
_PREPARED = ("tensorflow", "keras", "tf_keras", "lowtide")


@contextmanager
def noting_readers() -> Iterator[set[str]]:
    """Yield a set that gains each module, other than a framework's, which reads an open size."""
    readers: set[str] = set()

    @unconverted
    def read(original: Callable[..., Any], shape: tf.TensorShape, *args: Any) -> Any:
        result = original(shape, *args)
        is_one_known_size = type(result) is int
        if not (is_one_known_size or shape.is_fully_defined()):
            names = (
                f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(sys._getframe())
            )
            caller = next(name for name in names if not name.startswith(_GO_BETWEENS))
            if caller.partition(".")[0] not in _PREPARED:
                readers.add(caller)
        return result

    with patched((tf.TensorShape, name, read) for name in _READERS):
        yield readers
