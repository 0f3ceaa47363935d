"""`lowtide.function`, with the same code without it as the reference."""

import gc
import weakref

import framework as fw
import numpy as np
import pytest
from helpers import (
    ROWS,
    WIDTH,
    assert_recomputed,
    assert_same,
    numbers,
    status_lines,
    unchanged,
    untraceable_at,
)

import lowtide

pytestmark = pytest.mark.rotates

WEIGHT = numbers(WIDTH, WIDTH, seed=1) * WIDTH**-0.5


def activations(rows=ROWS):
    return numbers(rows, WIDTH)


def slope(x, middle=unchanged, depth=3):
    """The gradient of a chain of layers with `middle` halfway along it."""

    def chain(h):
        for index in range(2 * depth):
            h = fw.tanh((middle(h) if index == depth else h) @ WEIGHT)
        return h

    return fw.value_and_gradient(chain, x)[1]


@pytest.mark.parametrize(
    "decorate",
    [
        lambda fn: lowtide.function(fn, "min"),
        lambda fn: lowtide.function(fn, budget="70%"),
        lowtide.function("min"),
        lowtide.function(budget="min"),
    ],
    ids=["call", "call by keyword", "decorator", "decorator by keyword"],
)
def test_ways_to_give_a_budget(decorate, capsys):
    planned = decorate(slope)
    assert_same(planned(activations()), slope(activations()))
    assert (planned.__name__, planned.__doc__) == (slope.__name__, slope.__doc__)
    assert_recomputed(capsys)


@pytest.mark.parametrize("decorate", [lowtide.function, lowtide.function()], ids=["bare", "empty"])
def test_without_a_budget_a_small_step_runs_plain(decorate, capsys):
    assert_same(decorate(slope)(activations()), slope(activations()))
    assert status_lines(capsys) == []


@pytest.mark.costly
def test_new_python_values_count():
    def step(x, beta, mode):
        return getattr(fw, mode)(slope(x * beta))

    planned, x = lowtide.function(step, "min"), activations()
    for arguments in [(1.0, "exp"), (0.5, "exp"), (0.5, "square"), (1.0, "exp")]:
        assert_same(planned(x, *arguments), step(x, *arguments))


def test_each_shape_is_traced_once():
    traced = []
    note = traced.append  # which guards cannot see into, and so do not repeat

    @lowtide.function("min")
    def step(x):
        note(x.shape[0])
        return slope(x)

    for rows in (ROWS, 2 * ROWS) * 2:  # a third would get a trace with open sizes
        assert_same(step(activations(rows)), slope(activations(rows)))
    assert traced == [ROWS, 2 * ROWS]


def test_a_python_callback_runs_once_a_step(capsys):
    calls = []

    def double(array):
        calls.append(None)
        return array * 2

    @lowtide.function("min")
    def step(x):
        return slope(fw.io_callback(double, x, x.shape))

    assert_same(step(activations()), slope(activations() * 2))
    assert len(calls) == 1
    assert_recomputed(capsys)


def test_a_step_with_nothing_to_save_says_so():
    with pytest.warns(lowtide.LowtideWarning, match="no plan needs less"):
        result = lowtide.function(lambda x: x + 1, "min")(fw.constant(1.0))
    assert float(result) == 2


def test_without_recomputation_the_error_suggests_it():
    minimum = lowtide.explain(slope, activations()).minimum
    with pytest.raises(lowtide.BudgetError, match="recompute=True"):
        lowtide.function(slope, minimum, recompute=False)(activations())


@pytest.mark.parametrize("budget", ["lots", 0, -1, float("nan"), 0.5])
def test_a_bad_budget_fails_where_it_is_written(budget):
    with pytest.raises(ValueError, match="budget"):
        lowtide.function(slope, budget)
    with pytest.raises(ValueError, match="budget"):
        lowtide.function(budget)


def test_the_users_own_exception_keeps_its_type():
    def step(x):
        raise KeyError("no such feature")

    with pytest.raises(KeyError, match="no such feature"):
        lowtide.function(step)(activations())


def test_compiled_by_xla(capsys):
    """It is in this file so that the oldest TensorFlow runs it too."""
    planned = lowtide.function(slope, "min", jit_compile=True)
    assert_same(planned(activations()), slope(activations()))
    assert len(status_lines(capsys)) == 1


def test_static_arguments_select_a_trace_for_any_number_of_shapes():
    def step(x, mode, *, training, mask=None):
        assert mask is None
        return getattr(fw, mode)(x) * (2 if training else 1)

    planned = lowtide.function(step, backend=fw.BACKEND)
    for rows in range(1, 11):
        x = np.ones(rows, np.float32)
        assert_same(planned(x, "sin", training=True, mask=None), np.sin(x) * 2)
    assert_same(planned(x, "sin", training=False, mask=None), np.sin(x))
    assert_same(planned(x, "tanh", training=False, mask=None), np.tanh(x))


def test_the_minimum_that_an_error_names_is_the_smallest_budget_that_works(capsys):
    x = activations()
    with pytest.raises(lowtide.BudgetError) as caught:
        lowtide.function(slope, 1000)(x)
    minimum = caught.value.minimum
    assert_same(lowtide.function(slope, minimum)(x), slope(x))
    assert_recomputed(capsys)
    with pytest.raises(lowtide.BudgetError):
        lowtide.function(slope, minimum - 1)(x)


def test_closed_over_arrays_are_resident():
    x, other = activations(), activations(2 * ROWS)
    report = lowtide.explain(lambda: (fw.sin(x), fw.tanh(other)))
    assert report.resident == 3 * ROWS * WIDTH * 4


@pytest.mark.parametrize(("budget", "shapes"), [("min", 1), ("auto", 10)])
@pytest.mark.sample
def test_a_deleted_model_is_freed(budget, shapes):
    class Model:
        def __init__(self):
            self.gain = numbers(WIDTH)

        @lowtide.function(budget, backend=fw.BACKEND)
        def step(self, x):
            return slope(x * self.gain, depth=3 if budget == "min" else 1)

    model = Model()
    for rows in range(ROWS, ROWS + shapes):
        model.step(np.ones((rows, WIDTH), np.float32))
    references = weakref.ref(model), weakref.ref(model.gain)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_method_keeps_its_instances_apart(capsys):
    class Model:
        def __init__(self, gain):
            self.gain = fw.constant(gain)

        @lowtide.function("min")
        def step(self, x):
            return slope(x * self.gain)

    x, models = activations(), [Model(gain) for gain in (1.0, 0.5)]
    for model in models * 2:
        assert_same(model.step(x), slope(x * model.gain))
    assert_recomputed(capsys)


def test_a_tensor_that_is_handed_to_numpy_is_named_by_its_line():
    def helper(x):
        return np.linalg.norm(x)

    with untraceable_at(helper, "norm"):
        lowtide.function(lambda x: helper(x) + 1)(activations())
