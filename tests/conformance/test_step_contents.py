"""What a planned step may hold: control flow, custom gradients, effects and odd results."""

from collections import namedtuple

import framework as fw
import keras
import numpy as np
import pytest
from helpers import (
    FEATURES,
    ROWS,
    WIDTH,
    assert_recomputed,
    assert_same,
    batch,
    hidden,
    numbers,
    stack,
)

import lowtide

pytestmark = pytest.mark.rotates

X = numbers(ROWS, WIDTH)
WEIGHTS = [numbers(WIDTH, WIDTH, seed=seed) * WIDTH**-0.5 for seed in range(4)]
TABLE = np.linspace(0.5, 1.5, WIDTH, dtype="float32")


def dense(weight, x):
    return fw.tanh(x @ weight)


def gradients_of(block):
    def loss(given):
        weights, x = given
        for weight in weights:
            x = block(weight, x)
        return fw.total(x**2)

    return lambda weights, x: fw.value_and_gradient(loss, (weights, x))


@fw.custom_gradient
def halve_gradient(x):
    return x * 1.0, lambda upstream: upstream / 2


def nested_calls(weight, x):
    x = fw.own_checkpoint(fw.traced(lambda weight, x: dense(weight, x) * fw.constant(TABLE)))(
        weight, x
    )
    return fw.relu(halve_gradient(x)) + x


def control_flow(weight, x):
    h = dense(weight, x)
    h = fw.cond(h[0, 0] > 0, lambda: -h, lambda: fw.tanh(h))
    return dense(weight, fw.repeat(2, lambda h: h + weight[0], h))


def convolution(weight, x):
    kernel = fw.stack([weight, fw.transpose(weight)])[None]
    image = keras.ops.conv(keras.ops.reshape(x, (4, -1, 8, WIDTH)), kernel, padding="same")
    return keras.ops.reshape(fw.tanh(image), x.shape)


@pytest.mark.parametrize("block", [nested_calls, control_flow, convolution])
@pytest.mark.sample
def test_gradients_equal_the_plain_ones(block, capsys):
    step = gradients_of(block)
    assert_same(lowtide.function(step, "min")(WEIGHTS, X), fw.traced(step)(WEIGHTS, X))
    assert_recomputed(capsys)


@pytest.mark.costly
def test_compiled_parts_that_differ_only_in_a_number_are_not_shared(capsys):
    def chain(x):
        for scale in (0.6, 0.7, 0.8, 0.9, 1.1, 1.2):
            x = fw.tanh(x @ WEIGHTS[0] * scale)
        return x

    def step(x):
        return fw.value_and_gradient(chain, x)[1]

    assert_same(lowtide.function(step, "min", jit_compile=True)(X), step(X))
    assert_recomputed(capsys)


def test_effects_run_once_and_in_order(capsys):
    seen = []

    def block(weight, x):
        fw.observe(lambda mean: seen.append(float(mean)), fw.mean(x**2))
        return dense(weight, x)

    step = gradients_of(block)
    planned = lowtide.function(step, "min")
    lowtide.explain(planned, WEIGHTS * 2, X)
    assert not seen
    for run in planned, fw.traced(step):
        run(WEIGHTS * 2, X)
        fw.finish_effects()
    assert_same(seen[:8], seen[8:])
    assert_recomputed(capsys)


@pytest.mark.parametrize("budget", ["min", "auto"])
@pytest.mark.sample
def test_results_that_are_not_computed(budget):
    def step(weights, x, count):
        return gradients_of(dense)(weights, x), x, x, count, 2.5, TABLE, None

    arguments = WEIGHTS * 2, X, fw.constant(3)
    assert_same(lowtide.function(step, budget)(*arguments), fw.traced(step)(*arguments))


@pytest.mark.costly
def test_nested_arguments_and_results(capsys):
    result = namedtuple("Result", "gradients extras")

    def step(inputs, *, shift=None, absent=None):
        x = inputs["x"] * inputs["scales"][0] + shift
        return result(gradients_of(dense)(WEIGHTS * 2, x), {"none": absent, "shift": shift * 2})

    planned = lowtide.function(step, "min")
    inputs, shift = {"x": np.asarray(X), "scales": [np.float32(0.5)]}, fw.constant(1.0)
    expected = step({**inputs, "x": X}, shift=shift)
    assert_same(planned(inputs, shift=shift), expected)
    assert_recomputed(capsys)


def test_a_batch_of_zero_rows_between_full_ones(capsys):
    model = stack(keras)

    def steps(transform):
        step = fw.with_gradients(lambda x: fw.total(fw.square(model(x))), [model], transform)
        return [step(fw.constant(batch(rows)[0])) for rows in (ROWS, 0, ROWS)]

    assert_same(steps(lowtide.function("min")), steps(fw.traced))
    assert_recomputed(capsys)


@pytest.mark.costly
@pytest.mark.needs("loops")
def test_two_gradients_through_an_lstm(capsys):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4, FEATURES)), *hidden(keras), keras.layers.LSTM(2)])
    x = fw.constant(batch()[0].reshape(-1, 4, FEATURES))

    def jacobian(x):
        return [fw.value_and_gradient(lambda x, i=i: model(x)[:, i], x)[1] for i in range(2)]

    assert_same(lowtide.function(jacobian, "min")(x), fw.traced(jacobian)(x))
    assert_recomputed(capsys)


def test_a_loop_is_counted_by_what_its_trips_keep():
    def plain(trips):
        def step(x):
            return fw.value_and_gradient(lambda x: fw.repeat(trips, fw.sin, x), x)[1]

        return lowtide.explain(step, X).plain_peak

    assert plain(40) - plain(10) == pytest.approx(30 * ROWS * WIDTH * 4, rel=0.25)


@pytest.mark.needs("while_loops")
def test_memory_inside_a_loop_is_counted():
    def step(x):
        return fw.repeat(3, lambda h: fw.mean(keras.ops.sort(h[:, None] * x), 0), x)

    assert lowtide.explain(step, fw.ones(512)).minimum >= 512 * 512 * 4
