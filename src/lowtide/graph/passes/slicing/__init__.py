"""Replaces the operations around large tensors with loops that run them slice by slice.

No pattern is matched. The pass follows the axes that a backend's table gives each operation, as
Shardy's factor rules do, and has the effect of blockwise attention (Rabe and Staats, 2021) and of
a chunked loss. MAGIS (Chen et al., 2024) also combines slicing with recomputation.

1. `survey` finds the large tensors, and what each operation depends on.
2. `regions` grows a region from the first operation on such a tensor, along each of its axes, and
   keeps the best. An operation that needs a region's finished result starts a later region, which
   makes its slices of the large tensors again. That is all there is to the backward pass.
3. `loops` turns the regions that pay into one operation each.

Before that, `masks` may pack random masks into bits.

The loops that come out have one row in each slice, and no cost. `planning.slicing` gives them both.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Literal

from lowtide.graph.ir import Graph
from lowtide.graph.passes.slicing.loops import with_loops
from lowtide.graph.passes.slicing.masks import left_whole, masks_in, with_bits
from lowtide.graph.passes.slicing.regions import regions_in
from lowtide.graph.passes.slicing.survey import Survey, made_values

SMALLEST_BYTES = 2**20
"""A loop's overhead would outweigh the work on a smaller tensor."""

_RANGE = 64  # tensors this many times smaller than the largest no longer set the peak


def ever_more_sliced(
    graph: Graph,
    recompute: bool | Literal["cheap"] = True,
    cotangents: Sequence[int] = (),
    redraw: bool = True,
) -> Iterator[Graph]:
    """Yield the graph with its largest tensors sliced, then with the next largest too, and so on.

    `recompute` says what a later loop may make again. If the graph has `cotangents` among its
    inputs, no loop mixes what depends on one of them with what does not. Without `redraw`, the
    masks of keyed draws are kept in bits, as those of stateful draws always are.
    """
    values = [graph.values[value] for value in made_values(graph)]
    counts = {math.prod(value.shape) for value in values if value.size >= SMALLEST_BYTES}
    graph, least = _without_idle_waits(graph), math.inf
    for count in sorted(counts, reverse=True):
        if count >= least or count * _RANGE < max(counts):
            continue
        least = count / 2  # a gated unit has tensors of two sizes
        masks = {each.value for each in masks_in(graph, least) if not (redraw and each.is_keyed)}
        if sliced := _sliced(graph, least, masks, recompute, cotangents):
            graph = sliced
            yield graph


def _sliced(
    graph: Graph,
    least: float,
    masks: set[int],
    recompute: bool | Literal["cheap"],
    cotangents: Sequence[int],
) -> Graph | None:
    """Slice the tensors of `least` elements or more, and pack the `masks` that only loops use."""
    while True:
        packed = with_bits(graph, masks) if masks else graph
        survey = Survey(packed, least, cotangents)
        sliced = with_loops(survey, regions_in(survey), recompute)
        if not (sliced and (whole := left_whole(sliced, packed))):
            return sliced
        masks = masks - whole


def _without_idle_waits(graph: Graph) -> Graph:
    """Let no pure operation wait for another on a large tensor, unless it reads its result.

    TensorFlow's gradients do so to start late, which a plan sees to. An operation that another
    waits for cannot move into a loop.
    """

    def is_idle(index: int) -> bool:
        op = graph.ops[index]
        return not op.effect and any(graph.large[value] for value in (*op.inputs, *op.outputs))

    ops = (
        replace(op, after=tuple(filterfalse(is_idle, op.after)))
        if op.after and not op.effect
        else op
        for op in graph.ops
    )
    return replace(graph, ops=tuple(ops))
