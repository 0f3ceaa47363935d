"""The protocol for steps, on TensorFlow."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from lowtide.backends.protocol import CUT, Call, Program
from lowtide.backends.tensorflow.arguments import bind
from lowtide.backends.tensorflow.tracing import trace, with_open_sizes

__all__ = ["any_size", "bind", "leaves", "mark_cut", "trace"]


def mark_cut(leaf: Any) -> Any:
    return tf.identity(leaf, name=CUT) if tf.is_symbolic_tensor(leaf) else leaf


def any_size(fn: Callable[..., Any], call: Call, stream: int, xla: bool) -> Program | None:
    traced = with_open_sizes(fn, call, xla)
    return traced.plain(stream) if traced else None


def leaves(result: Any) -> list[tuple[str, np.ndarray]]:
    if isinstance(result, dict):
        return [(f"[{k!r}]{path}", leaf) for k, v in result.items() for path, leaf in leaves(v)]
    parts = tf.nest.flatten(result, expand_composites=True)
    return [
        (
            f"[{index}]" if len(parts) > 1 else "",
            np.asarray(part.numpy() if tf.is_tensor(part) else part),
        )
        for index, part in enumerate(parts)
        if part is not None
    ]
