"""Batches of many lengths under one budget."""

import re
from contextlib import ExitStack

import framework as fw
import keras
import numpy as np
import pytest
from helpers import assert_same, sgd, state

import lowtide

WIDTH = 32
LENGTHS = [300, 420, 260, 500, 330, 290, 470, 512]


class Counted(keras.layers.Layer):
    """Notes each time that Python runs through it."""

    def __init__(self, calls):
        super().__init__()
        self.note = calls.append

    def call(self, x):
        self.note(None)
        return x


def sequence_model(calls):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((None, WIDTH)), Counted(calls)]
    for _ in range(4):
        layers += [keras.layers.Dense(WIDTH, "tanh"), keras.layers.Dense(WIDTH, "relu")]
    layers += [keras.layers.BatchNormalization(), keras.layers.Dropout(0.2, seed=1)]
    model = keras.Sequential(layers)
    model.compile(sgd(keras), "mse")
    calls.clear()
    return model


def batches(sizes):
    random = np.random.default_rng(0)
    return [tuple(random.normal(size=(2, *size, WIDTH)).astype("float32")) for size in sizes]


def budget_for(batch):
    report = lowtide.explain(sequence_model([]), *batch, budget=None)
    return report.resident + (report.plain_peak - report.resident) * 2 // 3


@pytest.mark.rotates
def test_many_lengths_and_a_short_last_batch_give_the_plain_results(capsys):
    data = batches([*((8, length) for length in LENGTHS[:4]), (3, 400)])
    plain = sequence_model([])
    limited = lowtide.limit(sequence_model([]), budget_for(data[3]))
    for model in plain, limited:
        model.fit((pair for pair in data), steps_per_epoch=len(data), shuffle=False, verbose=0)
    assert re.search(r"slicing tensors|[1-9]\d*% more time", capsys.readouterr().err)
    assert_same(state(limited), state(plain))


@pytest.mark.skipif(fw.BACKEND != "tensorflow", reason="only its `fit` declares open sizes")
def test_one_trace_serves_a_fit_and_each_length_keeps_the_budget():
    data, calls = batches([(16, length) for length in LENGTHS] + [(5, 400)]), []
    budget = budget_for(data[-2])
    model = lowtide.limit(sequence_model(calls), budget)
    added, block = [], ExitStack()
    meter = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: added.append(block.enter_context(lowtide.measure())),
        on_train_batch_end=lambda *_, **__: block.close(),
    )
    options = {"steps_per_epoch": len(data), "shuffle": False, "verbose": 0}
    model.fit((pair for pair in data), callbacks=[meter], **options)
    assert len(calls) == 1
    assert budget / 2 < max(step.added for step in added) <= budget
