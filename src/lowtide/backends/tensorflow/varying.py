"""Traces a step with open sizes, as Keras's own `fit` does, and gives it sizes afterwards."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import tensorflow as tf

from lowtide.backends import protocol
from lowtide.backends.protocol import Call, Shapes
from lowtide.backends.tensorflow import tracing
from lowtide.backends.tensorflow.capture.lowering import Lowered
from lowtide.backends.tensorflow.capture.prepare import Optimized, lowered_at, optimized
from lowtide.backends.tensorflow.emit.rehearsal import has_loose_sizes
from lowtide.backends.tensorflow.emit.trace import Trace
from lowtide.backends.tensorflow.graphdef.sizing import with_sizes


def trace(fn: Callable[..., Any], call: Call, xla: bool) -> "OpenTrace | None":
    if xla:  # it compiles for each shape, whatever was traced
        return None
    traced = tracing.with_open_sizes(fn, call, xla)
    return None if traced is None or traced.is_distributed else OpenTrace(traced)


class OpenTrace(protocol.OpenTrace):
    def __init__(self, traced: Trace) -> None:
        self._traced = traced

    def at(self, call: Call) -> Trace | None:
        return self._sized(call.shapes, None)

    def up_to(self, shapes: Shapes) -> Trace | None:
        return self._sized(shapes, self._open)

    @cached_property
    def _open(self) -> Optimized:
        concrete = self._traced.concrete
        return optimized(concrete, concrete.inputs, self._traced.graph_def)

    def _sized(self, shapes: Any, kept_open: Optimized | None) -> Trace | None:
        concrete = self._traced.concrete
        sizes = {t.op.name: shape for t, shape in zip(concrete.inputs, shapes, strict=False)}
        try:
            step = kept_open or optimized(
                concrete, concrete.inputs, with_sizes(self._traced.graph_def, sizes), sizes=sizes
            )
            prepared = lowered_at(step, sizes, stays_open=kept_open is not None)
        except (tf.errors.OpError, ValueError):  # the model does not take these sizes
            return None
        return self._traced.with_graph(prepared) if _has_all_sizes(prepared.parts[0]) else None


def _has_all_sizes(lowered: Lowered) -> bool:
    """Whether the sizes have reached all that they would in a trace of their own."""
    graph, inexact = lowered.graph, lowered.inexact
    sums = (op for op in graph.ops if lowered.type_of(op) == "Sum" and op.inputs[0] not in inexact)
    return not (
        has_loose_sizes(lowered)
        or any(op.trips or (op.apart and graph.guesses) for op in graph.ops)  # bodies stay open
        or any(op.outputs[0] in inexact and graph.large[op.inputs[0]] for op in sums)
    )
