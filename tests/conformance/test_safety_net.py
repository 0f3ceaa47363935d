"""Steps that take more than their plans say, and errors that must leave training as it was."""

import time
import warnings

import framework as fw
import keras
import numpy as np
import pytest
from helpers import ROWS, WIDTH, added_by, assert_same, batch, compiled, state, status_lines

import lowtide
from lowtide import backends
from lowtide.errors import LowtideWarning
from lowtide.transforms.safety_net import Watch

LONG = 16 * ROWS
ACTIVATION = LONG * WIDTH * 4
HIDDEN = 6 * ACTIVATION


def take_hidden_memory(total, ones):
    block = ones(HIDDEN // 4, "float32")
    time.sleep(0.02)
    return total * 0 * block[0]


class Greedy(keras.layers.Layer):
    """Passes its input on, and meanwhile takes memory that no trace shows."""

    def compute_output_shape(self, shape):
        return shape

    def call(self, h):
        total = fw.stop_gradient(fw.total(h))
        return h + fw.hiding_memory(take_hidden_memory, total)


def greedy():
    return compiled(keras, Greedy(), depth=20)


def train(model, steps):
    """Return what lowtide said of its budget."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            model.train_on_batch(*batch(LONG))
    return [str(each.message) for each in caught if "over the budget" in str(each.message)]


@pytest.mark.costly
def test_a_plan_that_goes_over_is_corrected_and_says_so_once(capsys):
    budget, plain = 17 * ACTIVATION, greedy()
    model = lowtide.limit(greedy(), budget)
    (said,) = train(model, 3)
    assert "planned to leave room" in said
    assert added_by(lambda: train(model, 1)).added <= budget
    first, *_, corrected = status_lines(capsys)
    assert first != corrected
    train(plain, 5)
    assert_same(state(model), state(plain))


@pytest.mark.parametrize("budget", ["min", 7 * ACTIVATION])
@pytest.mark.sample
@pytest.mark.costly
def test_if_no_plan_helps_the_excess_is_named(budget):
    said = train(lowtide.limit(compiled(keras, Greedy(), depth=8), budget, split=False), 5)
    assert "MiB over the budget" in said[-1]
    assert "no plan needs less" in said[-1]


def test_failed_work_of_others_does_not_fail_a_timed_step(monkeypatch):
    def fail():
        raise RuntimeError("Array has been deleted.")

    monkeypatch.setattr(backends.choose().device, "synchronize", fail)
    model = lowtide.limit(compiled(keras, depth=1), "1GB")
    assert model.train_on_batch(*batch()) > 0


def test_a_step_that_fits_is_measured_only_at_first(monkeypatch):
    runs, run = [], Watch.run
    monkeypatch.setattr(Watch, "run", lambda *given: runs.append(1) or run(*given))
    assert not train(lowtide.limit(compiled(keras), "80%"), 7)
    assert len(runs) == 4


@pytest.mark.parametrize("trained", [False, True])
def test_a_refusal_leaves_weights_averages_and_seeds_as_they_were(trained):
    layers = keras.layers.Dropout(0.1), keras.layers.BatchNormalization()
    model = compiled(keras, *layers, depth=2, optimizer=keras.optimizers.Adam(use_ema=True))
    model.optimizer.build(model.trainable_variables)
    for _ in range(2 * trained):
        model.train_on_batch(*batch(8))
    before = state(model)
    with pytest.raises(lowtide.BudgetError) as refusal:
        lowtide.limit(model, "100kB").fit(*batch(), batch_size=ROWS, verbose=0)
    for group in ("model", "optimizer"):
        assert_same(state(model)[group], before[group], 0)
    lowtide.limit(model, refusal.value.minimum).fit(*batch(), batch_size=ROWS, verbose=0)
    averages = [np.array(each) for each in model.optimizer._model_variables_moving_average]
    assert_same([np.array(each) for each in model.trainable_variables], averages)


def test_a_mistake_in_the_data_leaves_trained_weights_as_they_were():
    model = compiled(keras, depth=1, optimizer=keras.optimizers.Adam(use_ema=True))
    x, y = batch(8)
    for _ in range(2):
        lowtide.limit(model).train_on_batch(x, y)
    before = state(model)
    with pytest.raises((ValueError, lowtide.TraceError)):
        model.fit(x[:, 1:], y, verbose=0)
    assert_same(state(model)["model"], before["model"], 0)


@pytest.mark.costly
def test_each_remedy_that_is_named_lowers_the_floor():
    def refusal(**options):
        model = lowtide.limit(compiled(keras, depth=12), 1000, **options)
        with pytest.raises(lowtide.BudgetError) as caught:
            model.train_on_batch(*batch())
        return caught.value

    first = refusal(recompute=False)
    remedies = {"recompute=True": {"recompute": True}, 'swap="disk"': {"swap": "disk"}}
    if fw.has("accumulation"):
        remedies['microbatch="auto"'] = {"microbatch": "auto"}
    for text, options in remedies.items():
        assert text in str(first)
        assert refusal(**{"recompute": False, **options}).minimum < first.minimum
    assert "optimizer without state" not in str(first)


def test_swapping_is_not_advised_where_one_operation_sets_the_floor():
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2048)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    lowtide.limit(model, "1MB", split=False)
    with pytest.raises(lowtide.BudgetError) as caught:
        model.train_on_batch(batch(1024)[0], np.zeros(1024, "int32"))
    assert "split=True" in str(caught.value)
    assert "swap" not in str(caught.value)


@pytest.mark.needs("open_shapes")
def test_freezing_without_compiling_is_ignored_for_every_shape():
    plain, model = compiled(keras, depth=2), lowtide.limit(compiled(keras, depth=2), "1GB")
    for each in (plain, model):
        each.fit(*batch(64), batch_size=48, shuffle=False, verbose=0)
        each.layers[0].trainable = False
    plain.fit(*batch(64), batch_size=40, shuffle=False, verbose=0)
    with pytest.warns(LowtideWarning, match="until the model is compiled again"):
        model.fit(*batch(64), batch_size=40, shuffle=False, verbose=0)
    assert_same(model.get_weights(), plain.get_weights())
    assert not model.layers[0].trainable_weights
