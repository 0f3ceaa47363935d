"""Notices code that looks at a size which its trace has left open.

Such code sees None, and `if x.shape[0] == 1` then silently takes the other branch. TensorFlow and
Keras are written for that, and a user's step under `lowtide.function` need not be.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from types import FrameType
from typing import Any

import tensorflow as tf

from lowtide.runtime.patches import patched, unpatched
from lowtide.runtime.user_code import unconverted

_READERS = (
    "__eq__",
    "__getitem__",
    "__iter__",
    "__str__",
    "as_list",
    "dims",
    "is_compatible_with",
    "is_fully_defined",
    "num_elements",
)
_GO_BETWEENS = (
    __name__,
    "lowtide.runtime.patches",
    "tensorflow.python.autograph.",
    "tensorflow.python.framework.tensor_shape",
)
# These functions of the frameworks give their caller the size as a number, if it is known.
_HANDING_ON = ("shape", "int_shape")
_WRAPPERS = ("error_handler", "op_dispatch_handler")
_PREPARED = ("tensorflow", "keras", "tf_keras", "lowtide")


@contextmanager
def noting_readers() -> Iterator[set[str]]:
    """Yield a set that gains each module, other than a framework's, which reads an open size."""
    readers: set[str] = set()
    is_known = unpatched(tf.TensorShape.is_fully_defined)

    @unconverted
    def read(original: Callable[..., Any], shape: tf.TensorShape, *args: Any) -> Any:
        result = original(shape, *args)
        is_one_known_size = type(result) is int
        if not (is_one_known_size or is_known(shape)):
            note_caller()
        return result

    @unconverted
    def static_value(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note_caller()  # what it knows may come from any size
        return original(*args, **kwargs)

    @unconverted
    def note_caller() -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next(filterfalse(_only_hands_on, frames)).f_globals.get("__name__", "")
        if caller.partition(".")[0] not in _PREPARED:
            readers.add(caller)

    hooks = [(tf.TensorShape, name, read) for name in _READERS]
    with patched([*hooks, (tf, "get_static_value", static_value)]):
        yield readers


def _only_hands_on(frame: FrameType) -> bool:
    module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    is_helper = module.partition(".")[0] in _PREPARED and function in _HANDING_ON + _WRAPPERS
    return is_helper or module.startswith(_GO_BETWEENS)
