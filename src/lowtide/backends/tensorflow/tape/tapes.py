"""The protocol for tapes, on TensorFlow."""

from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from lowtide.backends.protocol import SecondRun
from lowtide.backends.tensorflow import devices, private
from lowtide.backends.tensorflow.checkpoint import eager_blocks, graph_blocks
from lowtide.backends.tensorflow.tape.joint import JointTrace as trace_joint
from lowtide.backends.tensorflow.tape.joint import watched
from lowtide.backends.tensorflow.tape.sites import site
from lowtide.notices import caution

__all__ = [
    "chain",
    "context_key",
    "convertible",
    "device",
    "is_inside_block",
    "is_tensor",
    "is_traced",
    "may_differentiate",
    "scope",
    "site",
    "trace_joint",
    "watched",
    "will_differentiate",
]


def may_differentiate() -> bool:
    if private.any_accumulator():
        message = "under a ForwardAccumulator calls run as they are, and save no memory."
        caution(message)
        return False
    if tf.executing_eagerly():
        return private.any_tape()
    # Keras works out shapes in a graph that it throws away.
    name = getattr(tf.compat.v1.get_default_graph(), "name", "")
    return "scratch_graph" not in name and not private.is_saving()


def will_differentiate() -> bool:
    return may_differentiate() and (
        private.any_tape() or not tf.compat.v1.executing_eagerly_outside_functions()
    )


def is_inside_block() -> bool:
    return private.interceptor() is not None


def scope() -> Hashable:
    if tf.executing_eagerly():
        return 0, device()
    return id(private.enclosing_function(tf.compat.v1.get_default_graph())), device()


def context_key() -> Hashable:
    return device(), private.variable_scope_key()


def device() -> str:
    return devices.current().name


def convertible(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn if tf.executing_eagerly() else private.with_callers_autograph(fn)


def is_traced(leaf: Any) -> bool:
    return any(map(tf.is_symbolic_tensor, tf.nest.flatten(leaf, expand_composites=True)))


def is_tensor(value: Any) -> bool:
    return private.is_eager_tensor(value) or bool(tf.is_symbolic_tensor(value))


def chain(spare: int = 0) -> "_EagerChain | _GraphChain":
    return _EagerChain() if tf.executing_eagerly() else _GraphChain()


class _EagerChain:
    """Each block runs again by itself; within a segment, from what the blocks before it remake."""

    def __init__(self) -> None:
        self._segment: eager_blocks.Segment = {}

    def single(self, fn: Callable[..., Any], arguments: Any, second_run: SecondRun) -> Any:
        return eager_blocks.checkpoint(fn, arguments, second_run, {})

    def whole(self, fn: Callable[..., Any], arguments: Any) -> Any:
        return fn(*arguments[0], **arguments[1])

    def block(self, fn: Callable[..., Any], arguments: Any, second_run: SecondRun) -> Any:
        if not (tf.executing_eagerly() and private.any_tape()):
            return self.whole(fn, arguments)
        return eager_blocks.checkpoint(fn, arguments, second_run, self._segment)

    def cut(self) -> None:
        self._segment = {}


class _GraphChain:
    """The whole call is one block, whose operations are copied a segment at a time."""

    def __init__(self) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._ends: list[int] = []

    def single(self, fn: Callable[..., Any], arguments: Any, second_run: SecondRun) -> Any:
        return self.whole(fn, arguments)

    def whole(self, fn: Callable[..., Any], arguments: Any) -> Any:
        return graph_blocks.checkpoint(fn, arguments, self._ends)

    def block(self, fn: Callable[..., Any], arguments: Any, second_run: SecondRun) -> Any:
        return fn(*arguments[0], **arguments[1])

    def cut(self) -> None:
        if tf.compat.v1.get_default_graph() is self._graph:
            self._ends.append(graph_blocks.now())
