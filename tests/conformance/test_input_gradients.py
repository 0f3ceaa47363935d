"""Input gradients against one plain tape over all rows."""

import gc
import pickle
import re
import weakref

import framework as fw
import keras
import numpy as np
import pandas as pd
import pytest
from gradient_helpers import assert_close, mlp, rows, taped

import lowtide
from lowtide import input_gradients
from lowtide.devices import host
from lowtide.sensitivity import gradients, lazy
from lowtide.sensitivity.readers.columns import Reading

pytestmark = [pytest.mark.needs("input_gradients"), pytest.mark.rotates]

X = rows(23, 4)


@pytest.fixture(scope="module")
def model():
    return mlp(keras)


@pytest.fixture(scope="module")
def branched():
    """Two real inputs and an integer one, and two outputs."""
    layers = keras.layers
    inputs = {
        "image": keras.Input((4, 4, 2)),
        "age": keras.Input((1,)),
        "town": keras.Input((1,), dtype="int32"),
    }
    parts = [layers.Conv2D(2, 3)(inputs["image"]), layers.Embedding(5, 2)(inputs["town"])]
    hidden = layers.Concatenate()([inputs["age"], *(layers.Flatten()(part) for part in parts)])
    heads = [
        layers.Dense(n, activation="tanh", name=name) for name, n in (("price", 1), ("kind", 3))
    ]
    data = {"town": np.arange(7)[:, None] % 5, "image": rows(7, 4, 4, 2), "age": rows(7, 1)}
    return keras.Model(inputs, [head(hidden) for head in heads]), data


def test_every_batch_size_gives_the_tapes_values(library):
    model = mlp(library)
    before, expected = model.get_weights(), taped(model, X)
    for batch_size in (None, 1, 5, 1000):
        assert_close(input_gradients(model, X, batch_size=batch_size), expected)
    assert all(map(np.array_equal, before, model.get_weights()))


def test_zero_rows(model):
    assert input_gradients(model, X[:0]).shape == (0, 4)
    assert input_gradients(mlp(keras, outputs=3), X[:0]).shape == (0, 3, 4)


def test_a_softmax_gives_its_jacobian_and_not_zeros():
    model = mlp(keras, outputs=13, activation="softmax")  # two uneven groups of backward passes
    expected = np.stack([taped(model, X, lambda y, i=i: y[:, i]) for i in range(13)], axis=1)
    assert np.abs(expected).max() > 0.01
    assert_close(input_gradients(model, X, batch_size=10), expected)
    assert_close(input_gradients(model, X, output=-2), expected[:, -2])
    assert_close(input_gradients(model, X, output=lambda y: y[:, 2:4] * 2), 2 * expected[:, 2:4])


def test_a_jacobian_through_an_lstm(library):
    model = library.Sequential([library.Input((None, 3)), library.layers.LSTM(2)])
    x = rows(5, 4, 3)
    expected = np.stack([taped(model, x, lambda y, i=i: y[:, i]) for i in range(2)], axis=1)
    assert_close(input_gradients(model, x), expected)


def test_several_inputs_and_outputs(branched):
    model, data = branched
    price, kind = input_gradients(model, data, batch_size=3)
    named = input_gradients(model, data, output=("kind", 2))
    assert list(price) == list(data)
    assert price["town"] is kind["town"] is named["town"] is None
    first, last = taped(model, data, lambda y: y[0]), taped(model, data, lambda y: y[1][:, 2])
    for name in ("image", "age"):
        assert_close(price[name], first[name])
        assert_close(kind[name][:, 2], last[name])
        assert_close(named[name], last[name])


def test_a_file_for_each_input(branched, tmp_path):
    model, data = branched
    with pytest.raises(ValueError, match=r"result\['image'\], result\['age'\]"):
        input_gradients(model, data, output="price", out=tmp_path / "all.npy")
    out = {name: tmp_path / f"{name}.npy" for name in ("age", "image")}
    assert input_gradients(model, data, output="price", out=out) == out
    expected = taped(model, data, lambda y: y[0])
    for name, path in out.items():
        assert_close(np.load(path), expected[name])


def test_a_subclassed_model_is_traced_anew_and_then_freed(library):
    class Scaled(library.Model):
        scale = 1.0

        def call(self, inputs):
            return {"y": self.scale * inputs[0] ** 2 * fw.cast(inputs[1], "float32")}

    model, x, counts = Scaled(), X[:, 0], np.arange(len(X))
    model([x, counts])
    for model.scale in (1.0, 3.0):
        found, none = input_gradients(model, [x.astype(float), counts], output="y")
        assert_close(found, 2 * model.scale * x * counts)
        assert (found.dtype, none) == (np.float32, None)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_whole_numbers_have_a_gradient_only_as_real_ones(model):
    whole = np.arange(8).reshape(2, 4)
    assert_close(input_gradients(model, whole.tolist()), taped(model, whole.astype("float32")))
    embedded = keras.Sequential([keras.Input((4,)), keras.layers.Embedding(8, 1)])
    with pytest.warns(lowtide.LowtideWarning, match="no gradient"):
        assert input_gradients(embedded, whole) is None


def test_a_limited_model_gives_the_same(model):
    assert_close(input_gradients(lowtide.limit(mlp(keras), "1GB"), X), taped(model, X))


def test_a_frame_comes_back_as_one(model):
    frame = pd.DataFrame(X, index=list("abcdefghijklmnopqrstuvw"), columns=list("pqrs"))
    found = input_gradients(model, frame.assign(id="text"), drop="id")
    expected = pd.DataFrame(taped(model, X), frame.index, frame.columns)
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)
    two = mlp(keras, outputs=2)
    second = input_gradients(two, frame)[1]
    assert list(second) == list("pqrs")
    assert_close(second, taped(two, X, lambda y: y[:, 1]))
    with pytest.raises(ValueError, match="row 'a', column 'id' holds 'text'"):
        input_gradients(model, frame.assign(id="text"))


def test_rows_that_are_not_finite_are_counted():
    root = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(keras.ops.sqrt)])
    x = np.array([[4], [1], [0], [1], [np.nan], [-1]], "float32")
    with pytest.warns(lowtide.LowtideWarning) as caught:
        assert input_gradients(root, x, batch_size=2)[0] == 0.25
    gradients, inputs = (str(warning.message) for warning in caught)
    assert re.search("3 of 6 rows .* not finite.* index 2", gradients)
    assert re.search("1 of 6 rows hold NaN.* index 4", inputs)


def test_a_model_that_mixes_rows_is_reported():
    x = keras.Input((4,))
    mixing = keras.Model(x, keras.layers.BatchNormalization()(x, training=True))
    with pytest.warns(lowtide.LowtideWarning, match="depend on the batch size"):
        input_gradients(mixing, X, output=lambda y: y[:, 0] ** 3, batch_size=8)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (X, {"output": 1}, "out of range"),
        (X, {"output": "price"}, "no output named 'price'"),
        (X, {"output": [0]}, "output must be"),
        (X, {"output": fw.mean}, "no value for each row"),
        (X, {"output": lambda y: fw.argmax(y, 1)}, r"int\d+, which has no gradient"),
        (X, {"batch_size": 0}, "at least 1"),
        (X, {"session": "mine"}, "Session"),
        (X, {"decimal": ","}, "does not apply to an array"),
        (X, {"out": "gradients.xlsx"}, "End it in .npy"),
        (X[:, :3], {}, "has 3 columns .* takes 4"),
        (X[0], {}, "first axis must count the rows"),
        (X.astype(complex), {}, "complex"),
        (X.astype(str), {}, "holds text"),
        ([X, X], {}, "takes 1 input"),
        ([X, X[1:]], {}, "same number of rows"),
        (iter(X), {}, "Give an array"),
    ],
)
def test_mistakes_are_named(model, data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        input_gradients(model, data, **options)


def test_models_that_have_no_answer_are_refused():
    with pytest.raises(ValueError, match="no weights yet"):
        input_gradients(keras.Sequential([keras.layers.Dense(1)]), X)
    layers = [keras.Input(batch_shape=(2, 3, 4)), keras.layers.SimpleRNN(1, stateful=True)]
    with pytest.raises(lowtide.UnsupportedError, match="stateful"):
        input_gradients(keras.Sequential(layers), rows(2, 3, 4))


@pytest.mark.needs("allocator_meter")  # the process would also count the compiler
def test_the_budget_holds():
    layers = [keras.layers.Dense(size, activation="tanh") for size in (8192, 1)]
    model, x = keras.Sequential([keras.Input((4,)), *layers]), rows(600, 4)
    with lowtide.measure(fw.BACKEND) as plain:
        expected = taped(model, x)
    for budget, most in (("8 MiB", 8 * 2**20), ("25%", plain.added / 4)):
        with lowtide.measure(fw.BACKEND) as measured:
            found = input_gradients(model, x, budget=budget)
        assert most / 8 < measured.added <= most < plain.added
        assert_close(found, expected)


def test_a_result_too_large_for_memory_is_refused(model):
    endless = np.broadcast_to(X[0], (host.free_bytes() // 8, 4))
    with pytest.raises(lowtide.BudgetError, match="out="):
        input_gradients(model, endless)


def test_the_bar_shows_rate_and_time_left(model, capsys):
    input_gradients(model, X)
    assert capsys.readouterr().err == ""
    input_gradients(model, X, progress=True)
    assert re.search(r"100%.*<00:00, +[\d.k]+ rows/s", capsys.readouterr().err)


def step_of(model):
    return gradients.prepare(model, X, Reading(), batch_size=8).step


def test_only_equal_weights_give_an_equal_digest():
    digests = [step_of(mlp(keras, seed=seed)).program(8).digest() for seed in (0, 0, 1)]
    assert digests[0] == digests[1] != digests[2]


def test_a_step_survives_the_trip_to_a_worker(model):
    step = step_of(model)
    parcel = lazy._Parcel("key", fw.BACKEND, step.program(None).freeze(), step.layout, 8)
    assert_close(lazy._block_gradients(pickle.loads(pickle.dumps(parcel)), X)[0], taped(model, X))


def test_a_budget_that_is_too_small_names_one_that_works():
    layers = [keras.layers.Dense(size, activation="tanh") for size in (8192, 1)]
    model, x = keras.Sequential([keras.Input((4,)), *layers]), rows(600, 4)
    with pytest.raises(lowtide.BudgetError, match="batch_size=600"):
        input_gradients(model, x, budget="8 MiB", batch_size=600)
    with pytest.raises(lowtide.BudgetError, match="one row") as refusal:
        input_gradients(model, x[:3], budget=1000)
    assert_close(input_gradients(model, x[:3], budget=refusal.value.minimum), taped(model, x[:3]))
