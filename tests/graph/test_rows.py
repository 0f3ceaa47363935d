"""Sizes for another batch, derived from one graph."""

import math

from lowtide.graph import Graph, Op, Value, axes
from lowtide.graph.passes.rows import degrees_in, with_rows

N = 256  # the rows, and also every other size, so that only the axes tell them apart


def square_step():
    shapes = {"flat": (N * N,), "bias": (N,)}
    names = ["x", "weight", "hidden", "mask", "masked", "pairs", "gradient", "flat", "odd", "bias"]
    every = [shapes.get(name, (N, N)) for name in names]
    values = [Value(4 * math.prod(shape), shape) for shape in every]
    square = (N, N), (N, N)

    def op(inputs, output, labels):
        given = tuple(map(names.index, inputs.split()))
        return Op(output, given, (names.index(output),), cost=1.0, axes=labels, scratch=100)

    ops = [
        op("x weight", "hidden", axes.einsum("mk,kn->mn", square, (N, N))),
        op("", "mask", axes.filled(2)),
        op("hidden mask", "masked", axes.elementwise(square, (N, N))),
        op("masked hidden", "pairs", axes.einsum("mk,nk->mn", square, (N, N))),
        op("x masked", "gradient", axes.einsum("mk,mn->kn", square, (N, N))),
        op("masked", "flat", axes.reshaped((N, N), (N * N,))),
        op("masked", "odd", None),
        op("odd", "bias", axes.reduction(2, (0,), False, "sum")),
    ]
    return names, Graph(tuple(values), tuple(ops), (0, 1), (5, 6, 7, 9))


def test_the_batch_is_followed_through_axes_and_not_through_equal_sizes():
    names, graph = square_step()
    degrees = dict(zip(names, degrees_in(graph, [0], N), strict=True))
    fixed, growing = (
        ["weight", "gradient", "bias"],
        ["x", "hidden", "mask", "masked", "flat", "odd"],
    )
    assert degrees == dict.fromkeys(fixed, 0) | dict.fromkeys(growing, 1) | {"pairs": 2}


def test_bytes_costs_and_scratch_grow_with_the_rows():
    names, graph = square_step()
    longer = with_rows(graph, degrees_in(graph, [0], N), 3)
    growth = {
        n: b.size // a.size for n, a, b in zip(names, graph.values, longer.values, strict=True)
    }
    assert [growth[name] for name in ("weight", "hidden", "pairs")] == [1, 3, 9]
    assert (longer.ops[0].cost, longer.ops[0].scratch) == (3, 300)
