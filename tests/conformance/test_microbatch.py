"""Slices of a batch against the whole batch: lowtide.microbatch and limit(microbatch=...)."""

import framework as fw
import keras
import numpy as np
import pytest
from helpers import (
    ROWS,
    WIDTH,
    added_by,
    assert_same,
    batch,
    compiled,
    each_mode,
    precision,
    sgd,
    stack,
    state,
)

import lowtide

pytestmark = [pytest.mark.needs("loops"), pytest.mark.rotates]

X = fw.constant(batch(23)[0])


def contrastive(forward, model, transform=fw.as_usual):
    def loss(x):
        codes = forward(x, training=True)
        likeness = keras.ops.logsumexp(codes @ fw.transpose(codes), 1)
        return fw.mean(likeness) + sum(model.losses), codes

    return fw.with_gradients(loss, [model], transform)


@each_mode
@pytest.mark.parametrize("size", [1, 7, 23])
@pytest.mark.sample(every=5)
def test_a_loss_across_rows_is_exact(library, size, transform):
    model = stack(library, library.layers.ActivityRegularization(l2=0.1), depth=2)
    forward = lowtide.microbatch(model, size)
    assert_same(contrastive(forward, model, transform)(X), contrastive(model, model)(X))


@each_mode
@pytest.mark.sample
@pytest.mark.costly
def test_one_slice_is_held_at_a_time(transform):
    model, x = stack(keras, depth=12), fw.constant(batch(8 * ROWS)[0])

    def stepper(forward):
        step = fw.with_gradients(lambda _, x: forward(x), [model], transform)
        return lambda: step((), x)

    sliced = added_by(stepper(lowtide.microbatch(model, ROWS))).added
    assert 12 * ROWS * WIDTH * 4 <= sliced < added_by(stepper(model)).added / 5


def test_batch_norm_in_slices_warns_once(library):
    model = stack(library, library.layers.BatchNormalization(name="the_norm"), depth=1)
    forward = lowtide.microbatch(model, 8)
    assert_same(forward(X, training=False), model(X))
    with pytest.warns(lowtide.LowtideWarning, match="the_norm"):
        forward(X, training=True)
    forward(X, training=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lowtide.microbatch(abs, 0), ValueError, "size must be at least 1, not 0"),
        (lambda: lowtide.microbatch(abs, 2)(3.0), TypeError, "no tensor or array"),
        (
            lambda: lowtide.microbatch(lambda x, y: x + y, 2)(X, y=X[:5]),
            ValueError,
            r"args\[0\] has 23 .*\['y'\] has 5",
        ),
        (lambda: lowtide.microbatch(fw.total, 2)(X), ValueError, "reduce after joining"),
        (lambda: lowtide.limit(compiled(keras), microbatch=0), ValueError, "at least 1, not 0"),
        (lambda: lowtide.limit(compiled(keras), microbatch="few"), ValueError, '"auto", not'),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def tagger(keras, reduction):
    """A masked output and one without a mask, with regularizers of both kinds."""
    tokens = keras.Input((6,), dtype="int32")
    h = keras.layers.Embedding(9, 4, mask_zero=True)(tokens)
    h = keras.layers.Dense(5, "tanh", kernel_regularizer="l2", activity_regularizer="l1")(h)
    tags = keras.layers.Dense(3, "softmax", name="tags")(h)
    score = keras.layers.Dense(1, name="score")(
        keras.layers.Flatten()(keras.layers.Lambda(lambda t: t * 1)(h))
    )
    model = keras.Model(tokens, [tags, score])
    losses = [
        keras.losses.SparseCategoricalCrossentropy(reduction=reduction),
        keras.losses.MeanSquaredError(reduction=reduction),
    ]
    rate = keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.5)
    optimizer = keras.optimizers.AdamW(
        rate, weight_decay=0.1, clipnorm=5.0 if keras.__name__ == "tf_keras" else None
    )
    model.compile(
        optimizer,
        losses,
        loss_weights=[1.0, 0.3],
        metrics=[["accuracy"], ["mae"]],
        weighted_metrics=[[], ["mse"]],
    )
    return model


@pytest.mark.filterwarnings("ignore:.*does not support masking", "ignore:.*known only at run time")
@pytest.mark.parametrize(
    ("library", "reduction"),
    [
        *(("keras", name) for name in ("sum_over_batch_size", "sum", "mean_with_sample_weight")),
        *(("tf_keras", name) for name in ("auto", "sum")),
    ],
    indirect=["library"],
)
@pytest.mark.sample
@pytest.mark.costly
@pytest.mark.needs("accumulation")
def test_accumulation_equals_the_whole_batch(library, reduction):
    """Slices of 7, 7 and 1 rows, the second all padding."""
    random = np.random.default_rng(0)
    lengths = random.integers(1, 7, (30, 1)) * ((np.arange(30) // 7 != 1)[:, None])
    x = (random.integers(1, 9, (30, 6)) * (np.arange(6) < lengths)).astype("int32")
    y, weights = [x % 3, random.normal(size=(30, 1))], [random.random((30, 6)), random.random(30)]

    def fitted(prepare):
        library.utils.set_random_seed(0)
        with precision(library, "float64"):
            model = prepare(tagger(library, reduction))
            options = {"batch_size": 15, "epochs": 2, "shuffle": False, "verbose": 0}
            return model.fit(x, y, sample_weight=weights, **options).history, state(model)

    assert_same(fitted(lambda m: lowtide.limit(m, microbatch=7)), fitted(lambda m: m), 1e-6)


@pytest.mark.costly
@pytest.mark.needs("accumulation")
def test_accumulation_runs_each_row_forward_once_in_little_memory(capsys):
    rows = []

    def count(h):
        return h * fw.io_callback(lambda t: rows.append(len(t)) or np.float32(1), h)

    x, y = map(fw.constant, batch(8 * ROWS))
    plain, model = (
        compiled(keras, keras.layers.Lambda(count, output_shape=(WIDTH,)), depth=12)
        for _ in range(2)
    )
    lowtide.limit(model, microbatch=ROWS)
    before = added_by(lambda: plain.train_on_batch(x, y)).added
    rows.clear()
    assert added_by(lambda: model.train_on_batch(x, y)).added < before / 5
    assert rows == [ROWS] * 16
    assert_same(state(model), state(plain))
    assert "in slices of 4,096 rows" in capsys.readouterr().err


def test_clipping_acts_on_the_sum():
    plain, model = (
        compiled(keras, optimizer=keras.optimizers.SGD(global_clipnorm=0.1)) for _ in "ab"
    )
    for each in (plain, lowtide.limit(model, microbatch=10)):
        each.train_on_batch(X, X[:, :1])
    assert_same(state(model), state(plain))


@pytest.mark.sample
def test_loss_scaling_and_a_frozen_layer(library):
    def trained(prepare):
        with precision(library, "mixed_float16"):
            optimizer = library.mixed_precision.LossScaleOptimizer(sgd(library), initial_scale=64.0)
            model = stack(library, depth=2)
            model.layers[0].trainable = False
            model.compile(optimizer, "mse")
            prepare(model).fit(*batch(50), batch_size=20, shuffle=False, verbose=0)
            return state(model)

    assert_same(trained(lambda m: lowtide.limit(m, microbatch=8)), trained(lambda m: m), 5e-3)


@pytest.mark.costly
@pytest.mark.needs("accumulation")
def test_auto_chooses_slices_that_fit_and_explain_and_verify_know_them():
    x, y = map(fw.constant, batch(8 * ROWS))
    plain, model = compiled(keras, depth=8), compiled(keras, depth=8)
    assert not lowtide.explain(lowtide.limit(model, microbatch="auto"), x, y).planned
    budget = lowtide.explain(lowtide.limit(model, split=False), x, y).minimum // 2
    report = lowtide.explain(lowtide.limit(model, budget, split=False, microbatch="auto"), x, y)
    assert 1 < report.microbatch < 4 * ROWS
    assert report.resident + added_by(lambda: model.train_on_batch(x, y)).added <= budget
    added_by(lambda: plain.train_on_batch(x, y))
    assert_same(state(model), state(plain))
    assert lowtide.verify(lowtide.limit(model, microbatch=10), X, X[:, :1]).compared > 8


def test_an_impossible_budget_changes_nothing_and_its_minimum_works():
    model = lowtide.limit(compiled(keras), "100KB", microbatch=ROWS // 2)
    with pytest.raises(lowtide.BudgetError) as caught:
        model.train_on_batch(*batch())
    assert_same(model.get_weights(), compiled(keras).get_weights(), 0)
    plain = compiled(keras)
    for each in (plain, lowtide.limit(model, caught.value.minimum, microbatch=ROWS // 2)):
        each.train_on_batch(*batch())
    assert_same(state(model), state(plain))


@pytest.mark.sample
@pytest.mark.needs("accumulation")
def test_batch_norm_is_split_only_on_request(library):
    def build():
        return compiled(library, library.layers.BatchNormalization(name="the_norm"), depth=8)

    plain, model = build(), lowtide.limit(build(), "60%", microbatch="auto")
    for each in (plain, model):
        each.train_on_batch(*batch())
    assert_same(state(model), state(plain))
    lowtide.limit(model, microbatch=10)
    with pytest.warns(lowtide.LowtideWarning, match="the_norm") as caught:
        model.fit(*batch(55), batch_size=30, verbose=0)
    assert sum(w.category is lowtide.LowtideWarning for w in caught) == 1


@pytest.mark.needs("accumulation")
def test_a_loss_that_couples_rows_and_a_tape_slice_the_call():
    def spread(y_true, y_pred):
        return keras.ops.std(y_pred - y_true)

    plain, model = compiled(keras, loss=spread), compiled(keras, loss=spread)
    lowtide.limit(model, microbatch=10)
    with pytest.warns(lowtide.LowtideWarning, match="not a sum or a mean.*sliced instead"):
        model.train_on_batch(X, X[:, :1])
    plain.train_on_batch(X, X[:, :1])
    assert_same(state(model), state(plain))
    assert_same(contrastive(model, model)(X), contrastive(plain, plain)(X))


class Penalised(keras.layers.Layer):
    def call(self, x):
        self.add_loss(1e-4 * keras.ops.sum(x * x))
        return x


@pytest.mark.parametrize(
    "layer", [Penalised, lambda: keras.layers.SpectralNormalization(keras.layers.Dense(WIDTH))]
)
@pytest.mark.needs("accumulation")
def test_auto_never_changes_the_mathematics(layer):
    model = lowtide.limit(compiled(keras, layer(), depth=8), "min", microbatch="auto")
    assert lowtide.explain(model, *batch()).microbatch is None


def test_nested_arguments_and_masks():
    embed, dense = keras.layers.Embedding(9, 4, mask_zero=True), keras.layers.Dense(3)
    pool = keras.layers.GlobalAveragePooling1D()
    tokens = fw.constant(np.random.default_rng(0).integers(0, 9, (10, 5), "int32"))
    dense(embed(tokens))

    def block(parts, *, scale):
        return {"out": dense(parts["h"]), "scaled": parts["x"] * scale, "none": None}

    def step(fn):
        def forward(x):
            result = fn({"h": embed(tokens), "x": x}, scale=fw.constant(2.0))
            return pool(result["out"]), result["scaled"]

        return fw.with_gradients(forward, [embed, dense])(fw.ones((10, 2)))

    assert_same(step(lowtide.microbatch(block, 4)), step(block))
