"""Learns the sizes that depend on the data, from a run of a step that changes nothing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import tensorflow as tf

from lowtide.backends.protocol import Rehearsal
from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.capture.lowering import Lowered, Seen
from lowtide.backends.tensorflow.capture.prepare import Prepared
from lowtide.backends.tensorflow.emit.emitter import Emitter
from lowtide.backends.tensorflow.emit.slices import kit_scratch, with_slices
from lowtide.backends.tensorflow.graphdef import nodes
from lowtide.backends.tensorflow.graphdef.effects import changes_nothing
from lowtide.backends.tensorflow.graphdef.functions import Assembler
from lowtide.backends.tensorflow.graphdef.nodes import Library
from lowtide.graph import Graph
from lowtide.graph.dependencies import depth_first
from lowtide.planning.planner import Planner
from lowtide.planning.schedule import runs
from lowtide.planning.slicing.pricing import Sliceable
from lowtide.planning.slicing.search import SliceSearch

_INT64 = tf.int64.as_datatype_enum

# An embedding's update, whose estimate is a close bound that holds for every batch, and shapes.
_WELL_ESTIMATED = ("BroadcastGradientArgs", "Unique", "UnsortedSegmentSum")


def rehearse(prepared: Prepared, inputs: Sequence[tf.Tensor], rehearsal: Rehearsal) -> Seen | None:
    """Return the shapes and loop bounds that `inputs` lead to, where the graph has only estimates.

    Nothing is known yet about what fits, so the run follows the smallest plan. It leaves out each
    operation that would change state, and all that needs its results or further arguments.
    """
    lowered, library = prepared.parts[0], prepared.library
    is_loose = has_loose_sizes(lowered)
    if not (is_loose or lowered.counts):
        return None
    if rehearsal.may_slice:
        lowered = _sliced_if_smaller(prepared)
    graph, assembler = lowered.graph, Assembler(library)
    reached = _harmless(lowered, library, missing=lowered.arguments[len(inputs) :])
    wanted = (reached & lowered.inexact).difference(graph.inputs) if is_loose else set()
    counts = {key: value for key, value in lowered.counts.items() if value in reached}
    if not ((wanted or counts) and rehearsal.may_run(_without_guesses(lowered))):
        return None
    needed = set(
        depth_first(
            (p for value in (*wanted, *counts.values()) if (p := graph.producer[value]) >= 0),
            lambda index: (p for v in graph.ops[index].inputs if (p := graph.producer[v]) >= 0),
            set(),
        )
    )
    emitter, ports = Emitter(lowered, assembler, None), []
    emitter.take(lowered.arguments[: len(inputs)])
    for index in filter(needed.__contains__, runs(Planner(graph).smallest().schedule)):
        emitter.run(index)
        for position, value in enumerate(graph.ops[index].outputs):
            if value in wanted:
                wanted.remove(value)
                _give_shape(assembler, emitter.tensors[value], lowered.spec(value).dtype)
                ports.append((lowered.node(graph.ops[index]).name, position))
    emitter.give(counts.values())
    try:
        with private.stop_recording():
            found = [each.numpy() for each in assembler.finish(0, optimize=False)(inputs)]
    except tf.errors.OpError:  # the estimates stand, and a fault in the data shows in the step
        return None
    shapes = {port: tuple(shape.tolist()) for port, shape in zip(ports, found, strict=False)}
    return Seen(shapes, dict(zip(counts, found[len(ports) :], strict=True)))


def _sliced_if_smaller(prepared: Prepared) -> Lowered:
    whole = prepared.parts[0]
    build = partial(with_slices, whole, library=prepared.library, xla=False)
    step = Sliceable(whole.graph, prepared.rates, kit_scratch=kit_scratch)
    form = SliceSearch(step, build, Planner(whole.graph)).better(limit=None)
    return form.trace if form else whole


def _without_guesses(lowered: Lowered) -> Graph:
    """Return the graph in which the values of unknown size take no memory."""
    values = (
        replace(value, size=0) if index in lowered.inexact else value
        for index, value in enumerate(lowered.graph.values)
    )
    return replace(lowered.graph, values=tuple(values))


def has_loose_sizes(lowered: Lowered) -> bool:
    """Whether an unknown size starts at an operation for which the estimate may be far off."""
    return any(
        lowered.inexact.isdisjoint(op.inputs)
        and not lowered.inexact.isdisjoint(op.outputs)
        and lowered.node(op).op not in _WELL_ESTIMATED
        for op in lowered.graph.ops
    )


def _harmless(lowered: Lowered, library: Library, missing: Sequence[int]) -> set[int]:
    """Return the values that can be computed without changing anything, and without `missing`."""
    graph = lowered.graph
    reached = set(graph.inputs).difference(missing)
    for op in graph.ops:
        is_harmless = not op.effect or changes_nothing(lowered.node(op), library)
        if is_harmless and reached.issuperset(op.inputs):
            reached.update(op.outputs)
    return reached


def _give_shape(assembler: Assembler, tensor: str, dtype: int) -> None:
    types = {"T": nodes.attribute_type(dtype), "out_type": nodes.attribute_type(_INT64)}
    node = assembler.add(nodes.new_node("seen", "Shape", **types), [tensor])
    assembler.result(f"{node.name}:output:0", _INT64)
