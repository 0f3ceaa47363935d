"""`scan` and `microbatch` under XLA, against the Python loop."""

import sys

import framework as fw
import keras
import numpy as np
import pytest
from helpers import added_by, assert_same, sgd, state
from rollouts import python_loop

import lowtide


def numbers(*shape):
    return fw.constant(np.random.default_rng(0).normal(0, 0.5, shape).astype("float32"))


def gradients(loop, **options):
    def loss(given):
        weight, start, xs = given

        def f(carry, x):
            h = fw.tanh(carry["h"] @ weight + x)
            unused = fw.sqrt(0 * h)  # its gradient would be NaN
            return {"h": h, "steps": carry["steps"] + 1, "unused": unused}, fw.mean(h * x)

        carry, ys = loop(f, {"h": start, "steps": 0, "unused": start}, xs, **options)
        return fw.total(carry["h"]) + fw.total(fw.square(ys)) * fw.cast(carry["steps"], "float32")

    given = numbers(4, 4), numbers(3, 4), numbers(11, 3, 4)
    return fw.jit(lambda given: fw.value_and_gradient(loss, given))(given)


@pytest.mark.parametrize(
    "options", [{}, {"snapshots": 2}, {"budget": "min"}, {"snapshots": 3, "truncate": 4}], ids=str
)
@pytest.mark.sample
def test_scan(options):
    assert_same(gradients(lowtide.scan, **options), gradients(python_loop, **options))


@pytest.mark.skipif(sys.platform != "linux", reason="may read the high-water mark")
@pytest.mark.costly
def test_a_scan_keeps_its_budget():
    def step(weight, budget):
        def loss(weight):
            f = lambda h, _: (fw.tanh(h @ weight), None)  # noqa: E731
            return fw.mean(lowtide.scan(f, start, length=200, budget=budget)[0])

        return fw.value_and_gradient(loss, weight)

    weight, start = numbers(16, 16), numbers(4096, 16)
    tight, ample = (fw.jit(lambda w, b=budget: step(w, b)) for budget in ("10MiB", None))
    assert added_by(lambda: tight(weight)).added <= 10 * 2**20
    assert added_by(lambda: ample(weight)).added > 45 * 2**20
    assert_same(tight(weight), ample(weight))
    with pytest.raises(lowtide.BudgetError, match="scan of 200 steps"):
        fw.jit(lambda w: step(w, "1MiB"))(weight)


class Rollout(keras.Model):
    def __init__(self, loop):
        super().__init__()
        regularizer = keras.regularizers.L2(1e-3)
        self.dense = keras.layers.Dense(4, "tanh", activity_regularizer=regularizer)
        self.norm, self.dropout = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
        self.loop = loop

    def build(self, shape):
        self.dense.build(shape)
        self.norm.build(shape)

    def call(self, x, training=None):
        def f(h, bias):
            h = self.dropout(self.norm(self.dense(h + bias), training=training), training=training)
            return h, h

        return fw.mean(self.loop(f, x, numbers(5, 4), snapshots=2)[1], 0)


@pytest.mark.parametrize("budget", [None, "1GB"])
@pytest.mark.sample
@pytest.mark.costly
@pytest.mark.needs("xla")
def test_a_step_that_changes_variables_and_adds_losses(budget):
    def train(loop, prepare):
        keras.utils.set_random_seed(0)
        model, x = Rollout(loop), np.asarray(numbers(4096, 4))
        model.build(x.shape)
        model.compile(sgd(keras), "mse", jit_compile=True)
        return [prepare(model).train_on_batch(x, x) for _ in range(1)], state(model)

    actual = train(lowtide.scan, lambda model: lowtide.limit(model, budget) if budget else model)
    assert_same(actual, train(python_loop, lambda model: model))


@pytest.mark.parametrize("rows", [6, 7, 2])
def test_microbatch(rows):
    def both(wrap):
        def loss(given):
            weight, x = given
            h = wrap(lambda x, scale: fw.tanh(x @ weight) * scale)(x, 2.0)
            return fw.total(fw.square(h - fw.mean(h, 0)))

        return fw.jit(lambda g: fw.value_and_gradient(loss, g))((numbers(4, 4), numbers(rows, 4)))

    assert_same(both(lambda fn: lowtide.microbatch(fn, 3)), both(lambda fn: fn))
