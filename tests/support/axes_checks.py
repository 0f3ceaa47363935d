"""Checks the axes that a backend gives an operation against the operation itself."""

import numpy as np

import lowtide.backends
from lowtide.graph.axes import WHOLE

_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def assert_axes_hold(backend, fn, shapes, expected):
    """`fn` traces to one operation on its arguments, whose axes read as `expected`.

    Each letter is then cut in two uneven parts, which must give the result of the whole.
    """
    numbers = np.random.default_rng(0)
    arrays = [numbers.normal(size=shape).astype("float32") for shape in shapes]
    steps = lowtide.backends.load(backend).steps
    graph = steps.trace(fn, steps.bind(tuple(arrays), {})).graph.plain
    arguments = graph.inputs[: len(arrays)]
    op = next(op for op in graph.ops if set(op.inputs) >= set(arguments))
    if expected is None:
        assert op.axes is None
        return
    given = [op.axes.inputs[op.inputs.index(value)] for value in arguments]
    (made,), whole = op.axes.outputs, np.asarray(fn(*arrays))
    assert _renamed(f"{','.join(given)}->{made}") == _renamed(expected)
    assert graph.values[op.outputs[0]].shape == whole.shape
    for letter in set("".join(given)) - {WHOLE}:
        parts = [
            np.asarray(fn(*(_cut(*pair, letter, part) for pair in zip(arrays, given, strict=True))))
            for part in (slice(1), slice(1, None))
        ]
        if letter in made:
            joined = np.concatenate(parts, made.index(letter))
        else:
            joined = _COMBINE[op.axes.combine](*parts)
        np.testing.assert_allclose(joined, whole, atol=1e-4, err_msg=letter)


def _cut(array, letters, letter, part):
    return array[tuple(part if each == letter else slice(None) for each in letters)]


def _renamed(equation):
    """Letters are numbered in the order in which they first appear."""
    letters = list(dict.fromkeys(filter(str.isalpha, equation)))
    return [letters.index(each) if each.isalpha() else each for each in equation]
