"""Budgets against measured memory, and against each other."""

import gc
from functools import partial

import framework as fw
import keras
import numpy as np
import pytest
import zoo
from helpers import ROWS, WIDTH, assert_recomputed, batch, compiled, hidden, stack, step_memory

import lowtide

pytestmark = pytest.mark.rotates


@pytest.mark.filterwarnings("ignore:.*no plan needs less")
@pytest.mark.costly
def test_the_minimum_holds_where_the_plain_step_would_run_two_loops_at_once():
    both_ways = keras.layers.Bidirectional(keras.layers.GRU(128))
    model = keras.Sequential([keras.Input((16, 32)), both_ways])
    model.compile("sgd", "mse")
    x, y = np.ones((512, 16, 32), "float32"), np.ones((512, 256), "float32")
    limited = partial(lowtide.limit, model, recompute="cheap")  # so the layer keeps its own loops
    report = lowtide.explain(limited(), x, y)
    peak = report.resident + step_memory(limited(report.minimum), x, y)
    assert peak <= report.minimum


@pytest.mark.costly
def test_a_tighter_budget_never_has_a_higher_peak():
    model, example = compiled(keras, depth=12), batch()
    ends = lowtide.explain(model, *example, budget="min")
    budgets = np.linspace(ends.minimum, ends.plain_peak, 5, dtype=int).tolist()
    peaks = [lowtide.explain(model, *example, budget=budget).peak for budget in budgets]
    assert peaks == sorted(peaks)
    assert len(set(peaks)) > 2
    assert all(peak <= budget for peak, budget in zip(peaks, budgets, strict=True))


@pytest.mark.fails_on("jax", "on a CPU, XLA's draw of a mask takes several times its size")
def test_dropout_costs_at_most_a_byte_an_element(library):
    depth = 4

    def floor(rate):
        pairs = [(layer, library.layers.Dropout(rate)) for layer in hidden(library, depth)]
        model = compiled(library, *fw.nest.flatten(pairs), depth=1)
        return lowtide.explain(model, *batch()).minimum

    assert floor(0.5) <= floor(0.0) + depth * ROWS * WIDTH


@pytest.mark.costly
@pytest.mark.needs("allocator_meter")  # the process would also count the compiler
def test_the_budget_holds_over_a_shorter_last_batch(capsys):
    model = compiled(keras, depth=12)
    x, y = batch(7 * ROWS)
    budget = lowtide.explain(model, x[: 4 * ROWS], y[: 4 * ROWS]).plain_peak // 2
    lowtide.limit(model, budget)
    batches = [(x[: 4 * ROWS], y[: 4 * ROWS]), (x[4 * ROWS :], y[4 * ROWS :])]
    for example in batches:
        gc.collect()
        with lowtide.measure() as measured:
            model.train_on_batch(*example)
        assert budget / 4 < measured.added <= budget
    assert_recomputed(capsys)


@pytest.mark.needs("allocator_meter")  # the process would also count the compiler
def test_causal_masks_are_neither_made_by_explain_nor_kept_by_a_plan():
    given = h = keras.Input((1024, 16))
    for _ in range(4):
        h = h + keras.layers.MultiHeadAttention(2, 8)(h, h, use_causal_mask=True)
    model, x = keras.Model(given, h), np.zeros((1, 1024, 16), "float32")
    model.compile("sgd", "mse")
    report = lowtide.explain(model, x, x, budget="min")
    assert report.resident < 2**20
    with lowtide.measure() as measured:
        lowtide.limit(model, report.minimum).train_on_batch(x, x)
    assert measured.added <= report.minimum


@pytest.mark.parametrize(("options", "early"), [({}, True), ({"global_clipnorm": 1.0}, False)])
def test_weights_are_updated_as_soon_as_the_graph_allows(options, early):
    model = stack(keras, *(keras.layers.Dense(512, use_bias=False) for _ in range(12)), depth=1)
    model.compile(keras.optimizers.SGD(**options), "mse")
    report = lowtide.explain(lowtide.limit(model, "min", recompute=False), *batch(8))
    assert (report.peak - report.resident < 6 * 512 * 512 * 4) == early


MODELS = {
    "densenet": lambda: zoo.densenet((4, 4), batch=32),
    "unet": lambda: zoo.unet(batch=8, size=64, width=16, depth=2),
    "transformer": lambda: zoo.transformer(16, 128, blocks=4, width=64, heads=4, vocabulary=128),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sample
@pytest.mark.costly
@pytest.mark.needs("allocator_meter")  # the process also counts freed pages that libc keeps
def test_the_measured_peak_is_close_under_the_budget(name):
    model, x, y = MODELS[name]()
    plain = step_memory(model, x, y)
    report = lowtide.explain(model, x, y)
    assert report.plain_peak - report.resident == pytest.approx(plain, rel=0.2)
    for budget in (int(report.plain_peak * 0.6), int(report.plain_peak * 0.4), report.minimum):
        peak = report.resident + step_memory(lowtide.limit(model, budget), x, y)
        assert 0.7 * budget <= peak <= budget


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sample
@pytest.mark.costly
def test_the_smallest_plan_gives_the_same_results(name):
    if name == "unet" and fw.BACKEND == "torch":
        pytest.skip("the plain step fails in the gradient of one of PyTorch's convolutions")
    keras.utils.set_random_seed(0)
    model, x, y = MODELS[name]()
    assert lowtide.verify(model, x[:4], y[:4]).recomputed > 0


@pytest.mark.parametrize(
    "spelling",
    ["pair", pytest.param("list", marks=pytest.mark.fails_on("jax", "the exponent is 1.3"))],
)
@pytest.mark.slow
def test_a_dense_block_takes_linear_memory(spelling):
    def sizes(depth):
        model, x, y = zoo.densenet((depth,), batch=6, spelling=spelling)
        report = lowtide.explain(lowtide.limit(model, recompute="cheap"), x, y)
        return np.array([report.plain_peak, report.minimum]) - report.resident

    plain, planned = np.log2(sizes(16) / sizes(8))
    assert planned <= 1.15 < plain
