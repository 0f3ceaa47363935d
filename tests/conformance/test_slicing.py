"""Large operations in slices, from each entry point, against the plain framework."""

import json
import re

import framework as fw
import keras
import numpy as np
import pytest
from helpers import added_by, assert_same, numbers, precision, sgd, state, status_lines, step_memory

import lowtide
from lowtide.budget import parse_budget
from lowtide.runtime import slices

LENGTH, WORDS, HEADS = 301, 1024, 2  # no number of slices divides the length
TOKENS = np.random.default_rng(0).integers(1, WORDS, (2, LENGTH), dtype="int32")
TOKENS[1, 200:] = 0
LABELS = np.where(TOKENS, np.roll(TOKENS, 1, axis=1), -1)
POINTS = numbers(1500, 4)
SIDE = 701


def language_model(library, ignore_class=-1, **options):
    """Build one causal block with padding masks and attention dropout, and a wide head."""
    library.utils.set_random_seed(0)
    layers, tokens = library.layers, library.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(WORDS, 8, mask_zero=True)(tokens)
    attention = layers.MultiHeadAttention(HEADS, 4, dropout=0.25, name="attention")
    x = layers.Add()([x, attention(x, x, use_causal_mask=True)])
    model = library.Model(tokens, layers.Dense(WORDS, name="head")(x))
    loss = library.losses.SparseCategoricalCrossentropy(True, ignore_class=ignore_class)
    model.compile(sgd(library), loss, **options)
    return model


def trained(model):
    weights = np.abs(numbers(*TOKENS.shape))
    losses = [model.train_on_batch(TOKENS, LABELS, weights) for _ in range(2)]
    return losses, state(model)


def closeness(x):
    """Make a table for all pairs of points, and reduce it."""
    table = keras.ops.tanh(keras.ops.matmul(x, keras.ops.transpose(x)))
    return keras.ops.mean(keras.ops.sin(table) * table, axis=1)


def has_sliced(capsys):
    return any("slicing tensors" in line for line in status_lines(capsys))


@pytest.fixture
def run_in_loops(monkeypatch):
    """The kinds of the operations that are traced inside loops over slices."""
    kinds, run = set(), slices._run
    monkeypatch.setattr(slices, "_run", lambda *given: kinds.add(given[1].kind) or run(*given))
    return kinds


@pytest.mark.sample
@pytest.mark.parametrize(
    "masks", ["in bits", pytest.param("drawn again", marks=pytest.mark.needs("sliced_draws"))]
)
@pytest.mark.parametrize(
    "form",
    [
        "uncompiled",
        *(
            pytest.param(each, marks=pytest.mark.needs("xla"))
            for each in ("compiled", "one program")
        ),
    ],
)
def test_masks_dropout_weights_and_ignored_labels_give_the_same_results(
    form, masks, request, run_in_loops
):
    if form == "one program":
        request.getfixturevalue("one_program")
    options = {"jit_compile": form != "uncompiled" or fw.BACKEND == "jax", "metrics": ["accuracy"]}
    expected = trained(language_model(keras, **options))
    budget = "15%" if masks == "in bits" and fw.has("sliced_draws") else "min"
    model = lowtide.limit(language_model(keras, **options), budget)
    assert_same(trained(model), expected, 1e-5)
    assert "product" in run_in_loops
    assert ("random" in run_in_loops) == fw.has("sliced_draws")
    if fw.has("sliced_draws"):  # otherwise a whole draw may be repeated instead
        assert ("unpack" in run_in_loops) == (masks == "in bits")


@pytest.mark.slow
@pytest.mark.needs("tf_keras")
def test_a_stateful_draw_keeps_its_mask_in_bits_while_the_rest_is_sliced(run_in_loops):
    library = pytest.importorskip("tf_keras")
    checked = lowtide.verify(language_model(library, None), TOKENS, TOKENS, budget="min")
    assert checked.largest_difference < 1e-5
    assert {"product", "unpack"} <= run_in_loops


@pytest.mark.slow
def test_mixed_precision_is_as_accurate_as_without_slices(capsys):
    with precision(keras, "mixed_bfloat16"):
        expected = trained(language_model(keras))
        assert_same(trained(lowtide.limit(language_model(keras), "min")), expected, 2e-2)
    assert has_sliced(capsys)


@pytest.mark.rotates
def test_the_report_names_layers_axes_and_counts_and_the_budget_holds():
    model = language_model(keras)
    report = lowtide.explain(model, TOKENS, LABELS, budget="min")
    assert report.peak == report.minimum
    described = {(each.layer, each.backward): each for each in report.sliced}
    scores, logits = described["attention", False], described["head", True]
    rows = (2, HEADS) if fw.has("xla") else (2 * HEADS,)  # as the product has them
    assert (scores.shape, scores.axis) == ((*rows, LENGTH, LENGTH), len(rows))
    assert (logits.shape, logits.axis) == ((2, LENGTH, WORDS), 1)
    assert re.search(rf"head +backward +2 x 301 x 1024 .* 1 +{logits.slices}\n", str(report))
    assert json.loads(report.to_json())["sliced"][0]["slices"] == report.sliced[0].slices
    assert report.minimum < report.resident + logits.size
    if fw.has("allocator_meter"):  # the process's own noise is more than this budget
        added = step_memory(lowtide.limit(model, report.minimum), TOKENS, LABELS)
        assert report.resident + added <= report.minimum


def test_a_function_keeps_a_budget_below_one_of_its_tensors(capsys):
    step, x = fw.with_gradients(closeness, transform=lambda step: step), fw.constant(POINTS)
    budget = len(POINTS) ** 2 * 4 * 2 // 3
    planned = lowtide.function(step, budget)
    assert_same(planned(x), step(x))
    assert has_sliced(capsys)
    assert added_by(lambda: planned(x)).added <= budget


def shifted_loss(table):
    labels = np.arange(2 * (SIDE - 1)).reshape(2, -1) % SIDE
    return keras.losses.sparse_categorical_crossentropy(labels, table[:, :-1], from_logits=True)


def picked_loss(table):
    labels = np.arange(2 * SIDE, dtype="int32").reshape(2, -1, 1) % SIDE
    return keras.ops.take_along_axis(keras.ops.log_softmax(table), labels, -1)


def without_diagonal(table):
    return keras.ops.logsumexp(table - 1e9 * keras.ops.eye(SIDE), -1)


def gated(table):
    return keras.ops.mean(keras.ops.silu(table) * keras.ops.tril(table), -1)


def pointwise(table):
    return keras.ops.sin(keras.ops.conv(keras.ops.tanh(table), numbers(1, SIDE, 2) / SIDE))


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("reduce", [shifted_loss, picked_loss, without_diagonal, gated, pointwise])
def test_slices_go_through_crops_picks_diagonals_and_pointwise_convolutions(reduce):
    def block(x):
        return reduce(keras.ops.einsum("bqd,bkd->bqk", x, keras.ops.cos(x)))

    step = fw.with_gradients(block, transform=lambda step: step)
    x = fw.constant(numbers(2, SIDE, 4))
    report = lowtide.explain(step, x, budget="min")
    assert report.minimum - report.resident < 2 * SIDE * SIDE * 4
    assert_same(lowtide.function(step, "min")(x), step(x), 1e-5)


@pytest.mark.sample
@pytest.mark.parametrize("pool", ["points", "everything", "windows"])
def test_a_maximum_keeps_its_gradient_although_slices_round_differently(pool):
    weights = numbers(4, 128), numbers(128, 777) / 8

    def block(x):
        features = keras.ops.matmul(keras.ops.relu(keras.ops.matmul(x, weights[0])), weights[1])
        if pool == "windows":
            peaks = keras.ops.max_pool(features[:, None], (1, 143), (1, 143))
        else:
            peaks = keras.ops.max(features, 1 if pool == "points" else None, keepdims=True)
        return keras.ops.sin(peaks - keras.ops.mean(peaks) / 2)

    step = fw.with_gradients(block, transform=lambda step: step)
    x = fw.constant(numbers(3, 1001, 4))
    assert_same(lowtide.function(step, "min")(x), step(x), 1e-4)
    assert pool == "everything" or lowtide.explain(step, x, budget="min").sliced


def entropy_of_rescaled(table):
    low = keras.ops.min(table, 1, keepdims=True)
    rescaled = (table - low) / (keras.ops.max(table, 1, keepdims=True) - low)
    shares = rescaled / keras.ops.sum(rescaled, 0, keepdims=True)
    return shares * keras.ops.log(shares + 1e-12)


def winners(table):
    threshold = keras.ops.stop_gradient(keras.ops.top_k(table, 9)[0][:, -1:])
    totals = keras.ops.sum(keras.ops.relu(table - threshold), 1)
    return keras.ops.sin(totals - keras.ops.mean(totals))


@pytest.mark.sample
@pytest.mark.filterwarnings("ignore:lowtide. no plan needs less")
@pytest.mark.parametrize("use", [entropy_of_rescaled, winners])
def test_an_element_minus_itself_stays_zero(use):
    keys = numbers(67, 1001) / 8
    step = fw.with_gradients(
        lambda x: keras.ops.mean(use(keras.ops.matmul(x, keys))), transform=lambda step: step
    )
    x = fw.constant(numbers(777, 67))
    found, expected = lowtide.function(step, "min")(x)[1], step(x)[1]
    assert np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected)


def test_a_checkpoint_slices_both_of_its_halves(capsys):
    x, planned = fw.constant(POINTS), lowtide.checkpoint(closeness, "6MB")
    assert_same(fw.with_gradients(planned)(x), fw.with_gradients(closeness)(x))
    assert has_sliced(capsys)
    with pytest.raises(lowtide.BudgetError, match=r"split=True \(down to"):
        fw.with_gradients(lowtide.checkpoint(closeness, "6MB", split=False))(x)


@pytest.mark.slow
def test_a_checkpoint_keeps_its_dropout_mask_in_bits(run_in_loops):
    def block(x):
        table = keras.ops.tanh(keras.ops.matmul(x, keras.ops.transpose(x)))
        return keras.ops.mean(keras.random.dropout(table, 0.25, seed=1) * table, axis=1)

    x = fw.constant(POINTS)
    assert_same(fw.with_gradients(lowtide.checkpoint(block, "6MB"))(x), fw.with_gradients(block)(x))
    assert "unpack" in run_in_loops


@pytest.mark.rotates
def test_a_refusal_allows_for_slices_and_names_them_if_they_are_off():
    step, x = fw.with_gradients(closeness, transform=lambda step: step), fw.constant(POINTS)
    with pytest.raises(lowtide.BudgetError, match=r"in \d+ slices") as sliced:
        lowtide.function(step, 1000)(x)
    with pytest.raises(lowtide.BudgetError) as whole:
        lowtide.function(step, 1000, split=False)(x)
    named = re.search(r"split=True \(down to (.*?)\)", str(whole.value))[1]
    assert parse_budget(named).amount == pytest.approx(sliced.value.minimum, rel=0.01)
    assert sliced.value.minimum < whole.value.minimum / 4
    assert_same(lowtide.function(step, sliced.value.minimum)(x), step(x))


@pytest.mark.rotates
def test_the_advice_to_recompute_counts_the_slices_that_it_allows():
    def spread(x):
        table = keras.ops.tanh(keras.ops.matmul(x, keras.ops.transpose(x)))
        return keras.ops.mean(keras.ops.sin(table - keras.ops.mean(table)), axis=1)

    step, x = fw.with_gradients(spread, transform=lambda step: step), fw.constant(POINTS)
    with pytest.raises(lowtide.BudgetError) as refused:
        lowtide.function(step, 1000, recompute=False)(x)
    named = re.search(r"recompute=True \(down to (.*?)\)", str(refused.value))[1]
    assert parse_budget(named).amount == pytest.approx(lowtide.explain(step, x).minimum, rel=0.01)


@pytest.mark.rotates
@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda table: table, "is returned"),
        (lambda table: keras.ops.sum(keras.ops.det(table)), "is needed whole by"),
    ],
)
def test_a_refusal_says_what_keeps_a_tensor_whole(use, cause):
    def step(x):
        return use(keras.ops.matmul(x, keras.ops.transpose(x)))

    with pytest.raises(
        lowtide.BudgetError, match=f"cannot help, since a tensor of 8.58 MiB {cause}"
    ):
        lowtide.function(step, 1000)(fw.constant(POINTS))


def test_an_option_of_limit_is_no_part_of_an_example():
    with pytest.raises(TypeError, match=r"has no split=.*lowtide\.limit"):
        lowtide.explain(language_model(keras), TOKENS, LABELS, split=False)


def test_nothing_is_sliced_where_the_plain_step_fits():
    step = fw.with_gradients(closeness, transform=lambda step: step)
    assert lowtide.explain(step, fw.constant(POINTS), budget="1GB").sliced == ()


def test_a_number_of_slices_is_refused():
    with pytest.raises(TypeError, match="The budget sets the number of slices"):
        lowtide.function(closeness, split=4)
