"""Lets a random mask wait for the backward pass in bits, eight elements to a byte.

Packing gets a loop of its own, and each loop that uses the mask unpacks its own slices. So a keyed
draw is not repeated for every loop, and the mask of a stateful one takes an eighth of the memory.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from lowtide.graph import axes
from lowtide.graph.ir import MADE, Graph, Op, Value, Work
from lowtide.graph.kinds import Kind
from lowtide.graph.passes.editing import renumbered

BITS = 8
_PASSES = 4  # over the mask, by the few kernels that pack or unpack it


class Mask(NamedTuple):
    value: int
    is_keyed: bool
    """Whether its draw can be made again, slice by slice."""


def masks_in(graph: Graph, least: float) -> Iterator[Mask]:
    """Yield the masks of `least` elements or more that follow from a draw and wait for backward."""
    awaited = {value for op in graph.ops if op.backward for value in op.inputs}
    for op in reversed(graph.ops):  # a mask may reach the backward pass as scaled numbers
        is_scaling = len(op.inputs) == 1 and (op.smooth or op.kind == "division")
        if is_scaling and not awaited.isdisjoint(op.outputs):
            awaited.add(op.inputs[0])
    keyed: dict[int, bool] = {}
    for op in graph.ops:
        large = [value for value in op.inputs if math.prod(graph.values[value].shape) >= least]
        if (op.kind == "random" or op.work.draws) and op.outputs:
            keyed[op.outputs[0]] = op.axes is not None and not op.effect
        elif op.axes and not (op.heavy or op.backward) and large and set(large) <= keyed.keys():
            keyed[op.outputs[0]] = all(keyed[each] for each in large)
        else:
            continue
        if (made := op.outputs[0]) in awaited and is_packable(graph.values[made], least):
            yield Mask(made, keyed[made])


def is_packable(value: Value, least: float) -> bool:
    """Whether a value is a mask of `least` elements or more, whose rows fill a byte."""
    return value.dtype == "bool" and math.prod(value.shape) >= least and value.shape[-1] >= BITS


def with_bits(graph: Graph, masks: Collection[int]) -> Graph:
    """Pack each of these masks, and give its users the result of unpacking it."""
    values, ops, unpacked = list(graph.values), list[tuple[int, Op]](), dict[int, int]()

    def add(kind: Kind, maker: Op, given: int, made: Value, size: int) -> int:
        values.append(made)
        rank, work = len(made.shape), Work(traffic=_PASSES * size)
        labels = axes.along((rank,), (rank - 1,))
        op = Op(maker.name, (given,), (len(values) - 1,), 0, kind, work, labels, scratch=size)
        ops.append((MADE, op))
        return len(values) - 1

    for index, op in enumerate(graph.ops):
        if not unpacked.keys().isdisjoint(op.inputs):
            inputs, reuses = (
                tuple(unpacked.get(value, value) for value in each)
                for each in (op.inputs, op.reuses)
            )
            op = replace(op, inputs=inputs, reuses=reuses)
            for value in op.outputs:
                if (base := values[value].base) in unpacked:
                    values[value] = replace(values[value], base=unpacked[base])
        ops.append((index, op))
        for value in filter(masks.__contains__, op.outputs):
            mask = replace(values[value], base=None)
            shape = (*mask.shape[:-1], -(-mask.shape[-1] // BITS))
            bits = add("pack", op, value, Value(math.prod(shape), shape, "uint8"), mask.size)
            unpacked[value] = add("unpack", op, bits, mask, mask.size)
    return renumbered(replace(graph, values=tuple(values), original=graph.plain), ops)


def left_whole(sliced: Graph, packed: Graph) -> set[int]:
    """Return the masks that `sliced` packs or unpacks outside a loop, as no backend can."""
    mask_of = {op.outputs[0]: op.inputs[0] for op in packed.ops if op.kind == "pack"}
    return {
        mask_of.get(op.inputs[0], op.inputs[0])
        for op in sliced.ops
        if op.kind in ("pack", "unpack")
    }
