"""`limit` and `function` under XLA, if the backend has it."""

import sys

import framework as fw
import keras
import numpy as np
import pytest
from helpers import ROWS, added_by, assert_recomputed, assert_same, batch, compiled, state

import lowtide

MIB = 2**20
measurable = pytest.mark.skipif(sys.platform != "linux", reason="may read the high-water mark")


def model_with_state(**options):
    middle = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1, name="dropout")
    return compiled(keras, *middle, depth=4, jit_compile=fw.has("xla"), **options)


def trained(model, rows=3 * ROWS):
    history = model.fit(*batch(rows), ROWS, shuffle=False, verbose=0).history
    return history, state(model)


@pytest.fixture(scope="module")
def expected():
    return trained(model_with_state())


def gradient(weights, x):
    def loss(weights):
        h = x
        for weight in weights:
            h = fw.tanh(h @ weight)
        return fw.mean(fw.square(h))

    return fw.value_and_gradient(loss, weights)


def example(rows=16384, width=32, depth=24):
    random = np.random.default_rng(0)
    weights = random.normal(0, width**-0.5, (depth, width, width)).astype("float32")
    return list(map(fw.constant, weights)), fw.constant(random.random((rows, width), "float32"))


@measurable
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.sample
@pytest.mark.costly
def test_the_measured_peak_keeps_the_budget(swap, tmp_path):
    arguments, plain = example(), fw.jit(gradient)
    options = {"swap": tmp_path, "recompute": False, "split": False} if swap else {}
    planned = lowtide.function(gradient, "20MiB", jit_compile=True, **options)
    measured = added_by(lambda: planned(*arguments))
    assert 6 * MIB < measured.added <= 18 * MIB  # the input takes 2 MiB
    assert added_by(lambda: plain(*arguments)).added > 40 * MIB
    assert (measured.swapped > 0) == swap
    assert_same(planned(*arguments), plain(*arguments))


def test_the_plain_peak_is_the_compilers():
    arguments, plain = example(depth=8), fw.jit(gradient)
    report = lowtide.explain(lowtide.function(gradient, jit_compile=True), *arguments)
    assert not report.planned
    added = added_by(lambda: plain(*arguments)).added
    assert report.plain_peak - report.resident == pytest.approx(added, rel=0.5)


@pytest.mark.parametrize(
    "options",
    [{"budget": "auto"}, {"budget": None, "cuts": ["dropout"]}, {"budget": None, "swap": "disk"}],
    ids=["plain", "cuts", "swap"],
)
@pytest.mark.sample
@pytest.mark.costly
def test_fit(options, expected, capsys):
    with lowtide.measure() as measured:
        assert_same(trained(lowtide.limit(model_with_state(), **options)), expected)
    assert (measured.swapped > 0) == ("swap" in options)
    if "cuts" in options:
        assert_recomputed(capsys)


@pytest.mark.costly
def test_several_steps_at_a_time_and_a_shorter_last_batch(capsys):
    plain, limited = (model_with_state(steps_per_execution=2) for _ in range(2))
    rows = 3 * ROWS - 5
    assert_same(trained(lowtide.limit(limited, "min"), rows), trained(plain, rows))
    assert_recomputed(capsys)


@pytest.mark.needs("loops")
def test_micro_batches_of_uneven_size():
    plain, sliced = (compiled(keras, depth=2, jit_compile=fw.has("xla")) for _ in range(2))
    lowtide.limit(sliced, None, microbatch=1500)
    assert_same(trained(sliced), trained(plain))


@pytest.mark.costly
def test_a_budget_error_leaves_the_model_whole_and_names_a_budget_that_works(expected):
    model = lowtide.limit(model_with_state(), 1000)
    weights = model.get_weights()
    with pytest.raises(lowtide.BudgetError) as caught:
        trained(model)
    assert_same(model.get_weights(), weights, 0)
    assert_same(trained(lowtide.limit(model, caught.value.minimum)), expected)


@pytest.mark.costly
def test_explain_and_verify_change_nothing(expected):
    model = model_with_state()
    report = lowtide.explain(model, *batch(), budget="min")
    assert report.resident < report.peak == report.minimum < report.plain_peak
    assert lowtide.verify(model, *batch()).recomputed > 0
    assert not model.optimizer.built
    assert_same(trained(model), expected)
