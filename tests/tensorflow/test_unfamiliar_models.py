"""Budgets on TensorFlow where sizes depend on the data, or where its pool decides."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import added_by, assert_same, state
from processes import SUPPORT, run_python

import lowtide

MIB = 2**20
rests_on_one_batch = pytest.mark.filterwarnings("ignore:.*as it was in one batch")


def tower(h, weights):
    for weight in weights:
        h = tf.tanh(h @ weight)
    return tf.reduce_mean(h**2)


def step_on(rows_of):
    """A training step whose number of rows only shows as it runs, and its variables."""
    weights = [tf.Variable(tf.eye(64)) for _ in range(12)]
    generator = tf.random.Generator.from_seed(0)

    def step(given):
        with tf.GradientTape() as tape:
            loss = tower(rows_of(given), weights) * generator.uniform([], 1, 2)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.1 * gradient)
        return loss

    return step, [*weights, generator.state]


def words(text):
    return tf.one_hot(tf.strings.to_hash_bucket_fast(tf.strings.split(text).values, 64), 64)


@rests_on_one_batch
@pytest.mark.costly
def test_a_size_that_was_guessed_too_small_is_learnt_and_no_state_changes():
    text = tf.constant(["a b c d " * 256] * 8)
    (plain, expected), (step, actual) = step_on(words), step_on(words)
    planned = lowtide.function(step, 18 * MIB)
    assert added_by(lambda: plain(text)).added > 24 * MIB
    assert added_by(lambda: planned(text)).added <= 18 * MIB
    assert_same([v.numpy() for v in actual], [v.numpy() for v in expected])


@rests_on_one_batch
def test_a_size_that_was_guessed_too_large_is_learnt():
    x = tf.reshape(tf.range(64 * 16384.0), (-1, 64)) / 2**20
    step, _ = step_on(lambda x: tf.boolean_mask(x, x[:, 0] < 0.01))
    report = lowtide.explain(lowtide.function(step, 8 * MIB), x)
    assert report.plain_peak < 8 * MIB


@rests_on_one_batch
def test_a_call_under_a_tape_learns_its_sizes():
    weights, text = (
        [tf.Variable(tf.eye(64)) for _ in range(12)],
        tf.constant(["a b c d " * 256] * 8),
    )

    def rows(text):
        return functools.reduce(lambda h, weight: tf.tanh(h @ weight), weights, words(text))

    def gradients(fn):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(fn(text))
        return tape.gradient(loss, weights)

    planned = lowtide.checkpoint(rows, budget=18 * MIB)
    assert added_by(lambda: gradients(rows)).added > 24 * MIB
    assert added_by(lambda: gradients(planned)).added <= 18 * MIB
    assert_same(gradients(planned), gradients(rows))


@rests_on_one_batch
def test_a_loops_bound_is_learnt():
    weights = [tf.Variable(tf.eye(64)) for _ in range(4)]

    def step(x, count):
        with tf.GradientTape() as tape:
            loss = 0.0
            for _ in tf.range(count):
                loss += tower(x + loss, weights)
        return tape.gradient(loss, weights)

    x, planned = tf.ones((1024, 64)), lowtide.function(step, 24 * MIB)
    assert added_by(lambda: planned(x, tf.constant(2))).added <= 24 * MIB
    with pytest.raises(lowtide.BudgetError, match="50 steps, as it was in one batch"):
        lowtide.function(step, 24 * MIB)(x, tf.constant(50))


@rests_on_one_batch
@pytest.mark.parametrize(
    ("rows", "count"),
    [([8, 8], 32), ([8, 8], 1), (range(9, 18), 1)],
    ids=["short", "tiny", "varied"],
)
def test_a_later_batch_that_is_larger_is_planned_for(rows, count):
    planned = lowtide.function(step_on(words)[0], 18 * MIB)
    long = tf.constant(["a b c d " * 256] * 8)
    for each in rows:
        planned(tf.constant(["a b c d " * count] * each))
    with pytest.warns(lowtide.LowtideWarning, match="likely cause is the size of .* leave room"):
        planned(long)
    # It fell back on the smallest plan, in which the gradients have the learnt size too.
    assert added_by(lambda: planned(long)).added <= 14 * MIB


@pytest.mark.costly
def test_a_step_that_runs_out_of_memory_is_taken_back_and_planned_lower(tmp_path):
    script = """
        import sys, warnings
        sys.path.insert(0, sys.argv[1])
        import keras, lowtide, numpy as np
        from helpers import batch, compiled, hidden, state

        keras.utils.set_random_seed(0)
        early = keras.layers.Dropout(0.1, seed=1), keras.layers.BatchNormalization()
        model = compiled(keras, *early, *hidden(keras, 24), depth=1)
        if sys.argv[3] == "limited":
            lowtide.limit(model, "1GB")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.train_on_batch(*batch(2**15))
        np.savez(sys.argv[2], *state(model)["model"])
        print([str(each.message) for each in caught])
    """
    files = {name: tmp_path / f"{name}.npz" for name in ("plain", "limited")}
    run_python(script, SUPPORT, files["plain"], "plain")
    capped = {"TF_MKL_ALLOC_MAX_BYTES": str(96 * MIB)}
    assert "ran out" in run_python(script, SUPPORT, files["limited"], "limited", **capped)
    assert_same(*(list(np.load(file).values()) for file in files.values()))


def test_a_model_with_a_training_step_and_no_call_can_be_explained():
    class Trainer(keras.Model):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.net(x) ** 2)
            weights = self.net.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            return {"loss": loss}

    model, x = Trainer(keras.layers.Dense(4, name="critic")), np.ones((8, 4), "float32")
    model.compile("sgd")
    with pytest.raises(ValueError, match="critic: no weights yet"):
        lowtide.explain(model, x)
    model.net(x)
    before = state(model)["model"]
    assert lowtide.explain(model, x).resident >= 4 * (20 + 32)
    assert_same(state(model)["model"], before, 0)


@pytest.mark.filterwarnings("ignore:.*over the budget")
def test_a_budget_that_the_plain_step_would_likely_fit_is_not_refused():
    """The pool may charge nearly double for the one large tensor, which no plan can avoid."""

    def step(x):
        return tf.reduce_sum(tf.matmul(x, x, transpose_b=True), 0)

    x = tf.ones((2100, 8))
    report = lowtide.explain(lowtide.function(step, split=False), x)
    assert report.plain_peak < report.minimum
    assert_same(lowtide.function(step, report.plain_peak, split=False)(x), step(x))
    with pytest.raises(lowtide.BudgetError):
        lowtide.function(step, "16MiB", split=False)(x)
