"""The known faults of memory-saving tools, with the plain framework as the reference."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from fault_cases import CASES
from helpers import (
    WIDTH,
    assert_recomputed,
    assert_same,
    hidden,
    sgd,
    state,
)

import lowtide

# Two cases leave weights without a gradient on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def next_draws(keras, model, x):
    """Shows any random stream that has advanced too far, or not far enough."""
    draws = [model(tf.constant(x), training=True), tf.random.uniform([4])]
    return [*draws, keras.random.uniform([4])] if hasattr(keras, "random") else draws


def fit(keras, model, batches):
    losses = []
    record = keras.callbacks.LambdaCallback(on_batch_end=lambda i, logs: losses.append(dict(logs)))
    x, y = map(np.concatenate, zip(*batches, strict=True))
    model.fit(x, y, len(batches[0][0]), shuffle=False, verbose=0, callbacks=[record])
    return losses


def train_on_batch(keras, model, batches):
    return [model.train_on_batch(x, y, return_dict=True) for x, y in batches]


def prepared(case, keras):
    model, optimizer = case.model(keras), case.optimizer(keras)
    if case.built:
        optimizer.build(model.trainable_variables)  # spares tf.function a second trace
    return model, optimizer


def train_with_keras(case, keras, method, prepare):
    batches = case.batches(3)
    with case.seeded(keras):
        model, optimizer = prepared(case, keras)
        model.compile(optimizer, "mse")
        losses = method(keras, prepare(model), batches)
        return {"losses": losses, **state(model), "draws": next_draws(keras, model, batches[0][0])}


def train_with_own_step(case, transform):
    batches = case.batches(3)
    with case.seeded(keras):
        model, optimizer = prepared(case, keras)

        @transform
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x, training=True) - y)) + sum(model.losses)
                scaled = optimizer.scale_loss(loss)
            gradients = tape.gradient(scaled, model.trainable_variables)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
            return loss, [None if g is None else tf.convert_to_tensor(g) for g in gradients]

        steps = [step(x, y) for x, y in batches]
        draws = next_draws(keras, model, batches[0][0])
        return {"steps": steps, **state(model, optimizer), "draws": draws}


# Both methods run the same train function, so one package for each covers both packages too.
@each_case
@pytest.mark.parametrize(
    ("library", "method"), [("keras", fit), ("tf_keras", train_on_batch)], indirect=["library"]
)
# tf_keras merges repeated rows of a sparse gradient, and their number depends on the data.
@pytest.mark.filterwarnings(r"ignore:.*run time. the size of \S+ \(UnsortedSegmentSum\)\.$")
@pytest.mark.sample(every=3)
def test_limit(case, library, method, capsys):
    expected = train_with_keras(case, library, method, lambda model: model)
    actual = train_with_keras(case, library, method, lambda model: lowtide.limit(model, "min"))
    assert_same(actual, expected, case.tolerance)
    assert_recomputed(capsys)


@each_case
@pytest.mark.sample(every=11)
def test_function(case, capsys, tmp_path, pytestconfig):
    expected = train_with_own_step(case, tf.function)
    actual = train_with_own_step(case, lowtide.function("min"))
    assert_same(actual, expected, case.tolerance)
    assert_recomputed(capsys)
    if case.name == "batch_norm_without_backward_pass":
        return  # nothing waits for a backward pass, so nothing is swapped
    with lowtide.measure() as measured:
        actual = train_with_own_step(case, lowtide.function(budget=None, swap=tmp_path))
    assert_same(actual, expected, case.tolerance)
    if not pytestconfig.getoption("force_slices"):  # loops leave nothing large enough to swap
        assert measured.swapped > 0


@pytest.mark.slow
def test_memory_is_flat_over_twenty_models(capsys):
    def train_and_delete():
        # The table is large enough for the allocator to count it.
        table = keras.layers.Embedding(4096, WIDTH)
        layers = [table, *hidden(keras, 4), keras.layers.Dense(1, use_bias=False)]
        model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
        model.compile(sgd(keras), "mse")
        lowtide.limit(model, "min").train_on_batch(np.arange(4096), np.ones((4096, 1)))
        return weakref.ref(table.embeddings.value)

    def in_use():
        gc.collect()
        return tf.config.experimental.get_memory_info("CPU:0")["current"]

    before = in_use()
    tables = [train_and_delete() for _ in range(20)]
    assert in_use() <= before
    assert not any(table() is not None for table in tables)
    assert_recomputed(capsys)
