"""Keras 2's recurrent layers under a budget, against the same layers without one."""

import numpy as np
import pytest
from helpers import assert_same, numbers, sgd, state

import lowtide

pytestmark = pytest.mark.needs("tf_keras")

ROWS, STEPS, WIDTH, UNITS = 6, 48, 3, 16
X, Y = np.array(numbers(ROWS, STEPS, WIDTH)), numbers(ROWS, 1)
X[1, 30:] = X[2, :9] = X[3, 11:20] = X[4] = 0  # padding at either end, a gap, and an empty row

CASES = {
    "could be fused": lambda layers: [layers.LSTM(UNITS, dropout=0.25)],
    "both ways": lambda layers: [
        layers.Masking(),
        layers.Bidirectional(layers.GRU(UNITS, return_sequences=True)),
    ],
    "recurrent dropout": lambda layers: [
        layers.Masking(),
        layers.LSTM(UNITS, recurrent_dropout=0.25, go_backwards=True, return_sequences=True),
    ],
    "stacked cells": lambda layers: [
        layers.RNN([layers.GRUCell(UNITS), layers.LSTMCell(UNITS)], stateful=True)
    ],
    "convolutional": lambda layers: [
        layers.Reshape((STEPS, WIDTH, 1)),
        layers.ConvLSTM1D(8, 3, padding="same"),
    ],
}


@pytest.mark.sample(every=3)
@pytest.mark.parametrize("case", CASES)
def test_a_layer_trains_the_same_with_a_planned_loop(case):
    keras = pytest.importorskip("tf_keras")

    def trained(prepare):
        # Only with these generators do seeded masks come out the same in another trace.
        keras.backend.experimental.enable_tf_random_generator()
        try:
            keras.utils.set_random_seed(0)
            given = keras.Input((STEPS, WIDTH), ROWS)
            head = [keras.layers.Flatten(), keras.layers.Dense(1)]
            model = keras.Sequential([given, *CASES[case](keras.layers), *head])
        finally:
            keras.backend.experimental.disable_tf_random_generator()
        model.compile(sgd(keras), "mse")
        prepare(model)
        return model, ([model.train_on_batch(X, Y) for _ in range(2)], state(model))

    model, results = trained(lambda model: lowtide.limit(model, "min", split=False))
    assert_same(results, trained(lambda _: None)[1], 1e-5)
    assert any(loop.repeated for loop in lowtide.explain(model, X, Y).loops)
