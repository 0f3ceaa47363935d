import gc
import weakref

import framework as fw
import keras
import numpy as np
import pytest
from helpers import assert_same, batch

import lowtide
from lowtide.tuner import PEAK, TOO_LARGE, Budgeted

pytestmark = pytest.mark.rotates

keras_tuner = pytest.importorskip("keras_tuner")

MIB = 2**20
X, Y = batch(64)


def build(hp, widths=(1500, 1501, 1502, 1503, 1504, 8, 16)):
    width = hp.Choice("width", widths)
    layers = [keras.layers.Dense(units, "tanh") for units in (width, width, 1)]
    model = keras.Sequential([keras.Input((8,)), *layers])
    model.compile("sgd", "mse")
    return model


class Grid(Budgeted, keras_tuner.GridSearch):
    pass


class PerSample(Grid):
    def run_trial(self, trial):
        model = self.hypermodel.build(trial.hyperparameters)

        def per_sample(_):
            return sum(fw.total((model(X[i : i + 1]) - fw.constant(Y[i])) ** 2) for i in range(4))

        loss, _, gradients = fw.with_gradients(per_sample, [model])(())
        model.optimizer.apply(gradients, model.trainable_variables)
        self.save_model(trial.trial_id, model)
        self.seen.append((weakref.ref(model.weights[0].value), model.get_weights()))
        return {"loss": float(loss)}


def searcher(kind, folder, hypermodel=build, **options):
    search = kind(hypermodel, "loss", **{"budget": "8MB", "directory": folder, **options})
    search.seen = []
    return search


def outcomes(search):
    return [
        (t.status, (t.message or "").startswith(TOO_LARGE)) for t in search.oracle.trials.values()
    ]


@pytest.mark.parametrize("kind", [Grid, pytest.param(PerSample, marks=pytest.mark.needs("tapes"))])
@pytest.mark.sample
@pytest.mark.costly
def test_five_oversized_trials_in_a_row_do_not_end_the_search(kind, tmp_path):
    arguments = (X, Y) if kind is Grid else ()
    search = searcher(kind, tmp_path)
    search.search(*arguments)
    assert outcomes(search) == [("FAILED", True)] * 5 + [("COMPLETED", False)] * 2
    first, *_, last = search.oracle.trials.values()
    assert "The smallest budget that works" in first.message
    assert first.metrics.get_last_value(PEAK) > 9e6
    assert last.metrics.exists(PEAK)
    best, _ = search.get_best_models(5)
    assert np.isfinite(best.evaluate(X, Y, verbose=0))
    for _, weights in search.seen:
        if weights[0].shape == best.weights[0].shape:
            assert_same(best.get_weights(), weights, 0)


@pytest.mark.slow
def test_a_search_resumes_after_oversized_trials(tmp_path):
    class Random(Budgeted, keras_tuner.RandomSearch):
        pass

    for trials, budget in ((3, "1kB"), (4, "auto")):
        search = searcher(Random, tmp_path, budget=budget, max_trials=trials, seed=1)
        search.search(X, Y)
    assert outcomes(search) == [("FAILED", True)] * 3 + [("COMPLETED", False)]


def test_other_failures_in_a_row_still_end_it(tmp_path):
    class Broken(Grid):
        def run_trial(self, trial):
            raise KeyError("a mistake")

    with pytest.raises(RuntimeError, match="consecutive failures"):
        searcher(Broken, tmp_path).search()


@pytest.mark.slow
@pytest.mark.needs("tapes")
def test_memory_is_flat_over_20_trials(tmp_path):
    search = searcher(PerSample, tmp_path, lambda hp: build(hp, list(range(520, 500, -1))))
    search.search()
    peaks = [trial.metrics.get_last_value(PEAK) for trial in search.oracle.trials.values()]
    assert outcomes(search) == [("COMPLETED", False)] * 20
    assert max(peaks[10:]) - max(peaks[:10]) < 2**20  # one model's weights
    gc.collect()
    assert [weight() for weight, _ in search.seen] == [None] * 20


def test_a_trial_that_the_budget_did_not_reach_warns(tmp_path):
    class Own(Grid):
        def run_trial(self, trial):
            return {"loss": trial.hyperparameters.Choice("loss", [1.0])}

    with pytest.warns(lowtide.LowtideWarning, match=r"self\.limit\(model\)"):
        searcher(Own, tmp_path, None).search()


def test_bad_input(tmp_path):
    with pytest.raises(ValueError, match="Cannot read the budget"):
        searcher(Grid, tmp_path, budget="lots")
    with pytest.raises(TypeError, match="goes before"):
        Budgeted()


class Allocating(Grid):
    def run_trial(self, trial):
        size = trial.hyperparameters.Choice("MiB", [1000, 64])
        if size > 100:
            raise fw.out_of_memory()
        return {"loss": float(fw.allocate(size * MIB)[0])}


def test_trials_are_measured_and_a_full_device_is_no_mistake(tmp_path):
    search = Allocating(objective="loss", directory=tmp_path, max_consecutive_failed_trials=1)
    with pytest.warns(UserWarning, match="built no Keras model"):
        search.search()
    large, small = search.oracle.trials.values()
    assert large.message.startswith(TOO_LARGE)
    assert small.metrics.get_last_value(PEAK) > 60 * MIB
