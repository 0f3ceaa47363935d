"""Checks the axes that a backend gives an operation against the operation itself.

The operation is put alone into loops over slices, which the backend emits and runs beside it.
"""

import zlib
from dataclasses import replace
from itertools import count

import ml_dtypes
import numpy as np

from lowtide.graph import MADE, Op, Piece, SliceLoop
from lowtide.graph.axes import WHOLE, Factor
from lowtide.graph.passes.slicing.survey import Survey
from lowtide.graph.passes.slicing.ties import Care

_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float64": 1e-12, "complex128": 1e-12}


def numbers(shape, dtype="float32", low=-2, high=2):
    """Return random numbers, which are the same for the same arguments."""
    random = _seeded((shape, dtype, low, high))
    real, imaginary = random.uniform(low, high, (2, *shape))
    if dtype == "bool":
        return np.asarray(real > 0)
    if "int" in dtype:
        return np.asarray(np.floor(real), dtype)
    return np.asarray(real + 1j * imaginary if "complex" in dtype else real, _dtype(dtype))


def arrays_for(arguments):
    """A shape stands for float32 numbers, which differ from one argument to the next."""
    return [
        numbers(each, high=2 + place / 8) if isinstance(each, tuple) else each
        for place, each in enumerate(arguments)
    ]


def with_nans(shape):
    """Return numbers among which the first, the last and one in the middle are NaN."""
    array = numbers(shape)
    array.flat[[0, array.size // 2, -1]] = np.nan
    return array


def assert_labelled(op, expected):
    """The inputs with no letter, which only configure the operation, may be left out at the end.

    A border is written after the axes, as the rows that are added before and after: "a_->a_ 0 -1".
    """
    if expected is None:
        assert op.axes is None
        return
    assert op.axes is not None
    expected, *border = expected.split()
    assert tuple(map(int, border)) == (op.axes.border or ())[2:]
    listed = expected.partition("->")[0].count(",") + (not expected.startswith("->"))
    assert set("".join(op.axes.inputs[listed:])) <= {WHOLE}
    found = op.axes._replace(inputs=op.axes.inputs[:listed])
    assert _renamed(str(found)) == _renamed(expected), str(found)


def loops_around(graph, index):
    """Return loops that could each replace an operation.

    Each letter is cut into uneven slices, and as a factor of its axis into single rows. A reshape
    is also cut along every factor of every axis that passes through it, and a pad or a crop along
    the axis of its border.
    """
    op, survey = graph.ops[index], Survey(graph, 1, (), Care())
    survey.sliceable[index] = True
    shapes = [graph.values[value].shape for value in (*op.inputs, *op.outputs)]
    labels = (*op.axes.inputs, *op.axes.outputs)
    assert list(map(len, labels)) == list(map(len, shapes))
    if op.axes.regroups:
        starts = [(p, a) for p in (0, len(op.inputs)) for a in range(len(shapes[p]))]
    else:
        found = {c: (p, a) for p, each in enumerate(labels) for a, c in enumerate(each)}
        starts = [start for letter, start in found.items() if letter != WHOLE]
    loops = {}
    for place, axis in starts:
        size = shapes[place][axis]
        factors = _factors(axis, size)
        if factors and not op.axes.regroups:
            inner = factors[1:] or factors
            factors = [factors[0], inner[_seeded((shapes, place, axis)).integers(len(inner))]]
        for turn, factor in enumerate(factors):
            length = size // (factor.outer * factor.inner)
            uneven = next(rows for rows in count(2) if length % rows)
            rows = uneven if turn % 2 == 0 and uneven < length else 1
            if sliced := survey.through(index, place, factor):
                loops.setdefault((sliced, rows), loop_around(graph, op, sliced, length, rows))
    if border := op.axes.border:
        sizes = [shapes[place][border.axis] for place in (border.place, len(op.inputs))]
        place = border.place if sizes[0] > sizes[1] else len(op.inputs)
        for margins, rows in (((0, 0), 4), ((2, 1), 1)):
            sliced = survey.through(index, place, Factor(border.axis, margins=margins))
            loops[sliced, rows] = loop_around(graph, op, sliced, max(sizes) + sum(margins), rows)
    return list(loops.values())


def loop_around(graph, op, sliced, length, rows):
    """Return a loop that takes slices of an operation's inputs, and runs it on them."""
    inputs = tuple(dict.fromkeys(op.inputs))
    pieces, ops = [], []

    def piece(value, factor=None):
        pieces.append(Piece(replace(graph.values[value], base=None), factor))
        return len(pieces) - 1

    wholes, given = {value: piece(value) for value in inputs}, []
    for value, factor in zip(op.inputs, sliced.inputs, strict=True):
        given.append(piece(value, factor) if factor else wholes[value])
        if factor:
            ops.append(Op("slice", (wholes[value],), (given[-1],), kind="slice"))
    made = tuple(map(piece, op.outputs, sliced.outputs))
    ops.append(replace(op, inputs=tuple(given), outputs=made, reuses=(), after=()))
    loop = SliceLoop(tuple(pieces), tuple(ops), tuple(wholes.values()), made, length, rows)
    return Op(op.name, inputs, op.outputs, kind="call", source=MADE, loop=loop)


def assert_loops_agree(loops, results, exact=False):
    """`results` has the outputs of the whole operation, and then those of each loop."""
    assert loops
    wholes, *others = results
    for op, outputs in zip(loops, others, strict=True):
        how = f"{op.loop.rows} rows of {[piece.factor for piece in op.loop.pieces]}"
        for found, whole in zip(map(np.asarray, outputs), map(np.asarray, wholes), strict=True):
            assert (found.shape, found.dtype) == (whole.shape, whole.dtype), how
            if exact or whole.dtype.kind in "biu":
                assert found.tobytes() == whole.tobytes(), how
                continue
            wide = found.astype("complex128"), whole.astype("complex128")
            tolerance = _TOLERANCES.get(whole.dtype.name, 1e-5)
            scale = np.abs(wide[1][np.isfinite(wide[1])]).max(initial=0)
            np.testing.assert_allclose(*wide, rtol=0, atol=tolerance * scale, err_msg=how)


def _factors(axis, size):
    """List the factors of an axis that have two rows or more, the whole axis first."""
    return [
        Factor(axis, outer, inner)
        for outer in range(1, size)
        for inner in range(1, size)
        if size % (outer * inner) == 0 and size > outer * inner
    ]


def _seeded(key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def _dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def _renamed(equation):
    """Letters are numbered in the order in which they first appear."""
    letters = list(dict.fromkeys(filter(str.isalpha, equation)))
    return [letters.index(each) if each.isalpha() else each for each in equation]
