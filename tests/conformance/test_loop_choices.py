"""What a step's budget does with the loops in it, and what it says of them."""

import queue

import framework as fw
import keras
import pytest
from helpers import added_by, assert_same, numbers

import lowtide

pytestmark = [pytest.mark.needs("loops"), pytest.mark.rotates]

STEPS, ROWS, WIDTH = 60, 1024, 64
STATE = ROWS * WIDTH * 4
X = fw.constant(numbers(ROWS, WIDTH))


def dense(width):
    layer = keras.layers.Dense(width, "tanh")
    layer.build((None, WIDTH))
    return layer


def explained(fn, layers, budget, x=X):
    """Return the report on the step, after comparing its results with the plain step's."""
    reports = []

    def planned(step):
        def run(*arguments):
            reports.append(lowtide.explain(step, *arguments, budget=budget))
            return lowtide.function(step, budget)(*arguments)

        return run

    assert_same(fw.with_gradients(fn, layers, planned)(x), fw.with_gradients(fn, layers)(x))
    return reports[0]


def test_spare_memory_goes_to_the_loop_that_it_saves_most_time_in():
    layer = dense(WIDTH)

    def two_loops(h):
        h, _ = lowtide.scan(lambda h, _: (layer(h), None), h, length=STEPS)
        return lowtide.scan(lambda h, _: (fw.square(h) - 0.5, None), h, length=STEPS)[0]

    report = explained(two_loops, [layer], "70%")
    dear, cheap = report.loops
    assert dear.repeated < cheap.repeated < STEPS
    assert f"{STEPS}  {cheap.repeated:>15}" in str(report)


def test_a_tight_budget_takes_three_traces():
    layer, traces = dense(WIDTH), queue.SimpleQueue()

    def rollout(h):
        traces.put(None)
        return lowtide.scan(lambda h, _: (layer(h), None), h, length=400)[0]

    step = fw.with_gradients(rollout, [layer], lowtide.function(30 * STATE))
    assert added_by(lambda: step(X)).added <= 30 * STATE
    assert traces.qsize() == 3


@pytest.mark.costly
def test_large_steps_are_planned_and_sliced_inside():
    wide, narrow = dense(4096), keras.layers.Dense(WIDTH)
    narrow.build((None, 4096))

    def rollout(h):
        return lowtide.scan(lambda h, _: (narrow(wide(h)), h), h, length=3, reverse=True)[1]

    hidden = ROWS * 4096 * 4
    assert explained(rollout, [wide, narrow], hidden).sliced


@pytest.mark.needs("while_loops")
def test_a_loop_of_unknown_length_is_named_with_what_to_write_instead():
    def settle(x):
        def is_large(h):
            return fw.mean(fw.square(h)) > 0.1

        (h,) = keras.ops.while_loop(is_large, lambda h: (fw.sin(h),), (x,))
        return fw.total(h)

    advice = "while takes .* known only at run time; write it as a lowtide.scan"
    with pytest.raises(lowtide.BudgetError, match=advice):
        lowtide.explain(settle, X, budget=1000)
    report = lowtide.explain(settle, X)
    assert len(report.opaque_loops) == 1
    assert f"opaque loop      {report.opaque_loops[0]}" in str(report)
