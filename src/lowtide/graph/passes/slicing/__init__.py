"""Replaces the operations around large tensors with loops that run them slice by slice.

No pattern is matched. The pass follows the axes that a backend's table gives each operation, as
Shardy's factor rules do, and has the effect of blockwise attention (Rabe and Staats, 2021) and of
a chunked loss. MAGIS (Chen et al., 2024) also combines slicing with recomputation.

1. `survey` finds the large tensors, and what each operation depends on.
2. `regions` grows a region from the first operation on such a tensor, along each of its axes, and
   keeps the best. An operation that needs a region's finished result starts a later region, which
   makes its slices of the large tensors again. That is all there is to the backward pass.
3. `loops` turns the regions that pay into one operation each.

Before that, `masks` may pack random masks into bits. Afterwards `ties` checks that no result
depends on how a copy rounds. If one does, the pass starts again with more care.

The loops that come out have one row in each slice, and no cost. `planning.slicing` gives them both.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Literal

from lowtide.graph.ir import Graph
from lowtide.graph.passes.slicing.loops import in_loops, with_loops
from lowtide.graph.passes.slicing.masks import is_packable, left_whole, masks_in, with_bits
from lowtide.graph.passes.slicing.regions import region_of_one, regions_in
from lowtide.graph.passes.slicing.survey import Survey, made_values
from lowtide.graph.passes.slicing.ties import Care, broken_ties, with_remedies

SMALLEST_BYTES = 2**20
"""A loop's overhead would outweigh the work on a smaller tensor."""

_RANGE = 64  # tensors this many times smaller than the largest no longer set the peak
_MUCH_SCRATCH = 1 / 4
_WORTH_STARTING_OVER = 0.75  # of what the neediest operation takes with the loops as they are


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
    whole = graph = _without_idle_waits(graph)
    least = math.inf
    for count in sorted(counts, reverse=True):
        if count >= least or count * _RANGE < max(counts):
            continue
        least = count / 2  # a gated unit has tensors of two sizes
        sliced = _sliced(graph, least, recompute, cotangents, redraw)
        if _has_large_tensors_at_loops(graph, least):
            # A loop cannot grow, so only one that is made anew can take those tensors in.
            anew = _sliced(whole, least, recompute, cotangents, redraw)
            if anew and anew.neediest <= _WORTH_STARTING_OVER * (sliced or graph).neediest:
                sliced = anew
        if sliced:
            graph = sliced
            yield graph


def with_less_scratch(graph: Graph) -> Graph | None:
    """Give a loop of its own to each operation whose scratch is much of what any operation needs.

    No tensor is hidden by that, but a kernel's copies of its operands shrink with its slice.
    """
    survey, least = Survey(graph, math.inf, (), Care()), graph.neediest * _MUCH_SCRATCH
    hungry = (i for i, op in enumerate(graph.ops) if op.scratch >= max(least, SMALLEST_BYTES))
    regions = [region for index in hungry if (region := region_of_one(survey, index))]
    return in_loops(survey, regions) if regions else None


def _has_large_tensors_at_loops(graph: Graph, least: float) -> bool:
    values = (value for op in graph.ops if op.loop for value in (*op.inputs, *op.outputs))
    return any(
        graph.bytes_made([value]) and math.prod(graph.values[value].shape) >= least
        for value in values
    )


def _sliced(
    graph: Graph,
    least: float,
    recompute: bool | Literal["cheap"],
    cotangents: Sequence[int],
    redraw: bool,
) -> Graph | None:
    """Slice the tensors of `least` elements or more, and pack the masks that only loops use."""
    masks = {each.value for each in masks_in(graph, least) if not (redraw and each.is_keyed)}
    care = Care()
    while True:
        packed = with_bits(graph, masks) if masks else graph
        survey = Survey(packed, least, cotangents, care)
        if (sliced := with_loops(survey, regions_in(survey), recompute)) is None:
            return None
        if whole := left_whole(sliced, packed):
            masks -= whole
        elif ties := list(broken_ties(sliced)):
            if (more := with_remedies(care, ties)) == care:
                return None
            made = (op.outputs[0] for op in graph.ops if op.source in more.once - care.once)
            masks.update(value for value in made if is_packable(graph.values[value], least))
            care = more
        else:
            return sliced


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
