"""`cut` and `cuts=`, against the same model without them."""

import pickle

import framework as fw
import keras
import numpy as np
import pytest
from cut_models import (
    ACTIVATION,
    DEPTH,
    ENDS,
    NAMES,
    WAYS,
    X,
    Y,
    added,
    functional,
    gradients,
    subclassed,
)
from helpers import FEATURES, ROWS, assert_recomputed, assert_same, sgd, state, unchanged
from processes import run_python

import lowtide

pytestmark = pytest.mark.rotates


@pytest.mark.parametrize("way", ["functional", "by_name"])
@pytest.mark.sample
def test_fit_applies_cuts_although_the_plain_step_would_fit(library, way, capsys):
    def trained(model):
        model.compile(sgd(library), "mse")
        model.fit(X, Y, batch_size=ROWS, epochs=2, verbose=0, shuffle=False)
        return state(model)

    model = WAYS[way](library, "1GB")
    assert_same(trained(model), trained(functional(library)))
    assert_recomputed(capsys)
    if fw.has("allocator_meter"):  # the process's memory is too coarse for a few MiB
        assert added(lambda: model.train_on_batch(X, Y)) < 0.6 * DEPTH * ACTIVATION


@pytest.mark.parametrize("build", [functional, subclassed])
def test_function_sees_cuts(build, capsys):
    model = build(keras, lowtide.cut)
    assert_same(gradients(model, lowtide.function(budget=None)), gradients(build(keras)))
    assert_recomputed(capsys)


def test_cut_changes_no_value_dtype_or_mask(library):
    def build(cut):
        library.utils.set_random_seed(0)
        tokens = library.Input((4,), dtype="int32")
        x = library.layers.Embedding(5, 3, mask_zero=True, dtype="float64")(cut(tokens))
        x = cut({"x": x, "other": None})["x"]
        return library.Model(tokens, library.layers.GlobalAveragePooling1D(dtype="float64")(x))

    tokens = np.array([[1, 2, 0, 0]])
    model = build(lowtide.cut)
    copy = library.Model.from_config(model.get_config())
    copy.set_weights(model.get_weights())
    assert_same([model(tokens), copy(tokens)], [build(unchanged)(tokens)] * 2, 1e-12)
    assert lowtide.cut(X) is X


def test_names_are_checked_at_once(library):
    model = functional(library)
    with pytest.raises(ValueError, match=r"no layer named 'layre11'.*nearest names are 'layer11'"):
        lowtide.limit(model, cuts=["layer5", "layre11"])
    with pytest.raises(TypeError, match="list of layer names"):
        lowtide.limit(model, cuts="layer5")
    with pytest.raises(ValueError, match="recompute=False"):
        lowtide.limit(model, cuts=NAMES, recompute=False)


def test_fit_keeps_cuts_even_where_the_budget_then_fails():
    model = functional(keras)
    model.compile(sgd(keras), "mse")
    lowtide.limit(model, 12 * ACTIVATION, cuts=[f"layer{index}" for index in range(DEPTH)])
    with pytest.raises(lowtide.BudgetError, match="fewer cut points"):
        model.train_on_batch(X, Y)


def test_a_cut_that_saves_nothing_says_so():
    model = lowtide.limit(functional(keras), None, cuts=["layer0"])
    model.compile(sgd(keras), "mse")
    with pytest.warns(lowtide.LowtideWarning, match="save nothing"):
        model.train_on_batch(X, Y)
    if fw.has("tapes"):
        with pytest.warns(lowtide.LowtideWarning, match="save nothing"):
            gradients(lowtide.limit(functional(keras), None, cuts=["layer0"]))


@pytest.mark.slow
def test_cuts_survive_saving_and_need_no_lowtide(library, tmp_path):
    model = functional(library, lowtide.cut)
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "result.npy", fw.as_numpy(model(np.ones((2, FEATURES)))))
    copy = lowtide.limit(pickle.loads(pickle.dumps(model)), None)
    copy.compile(sgd(library), "mse")
    repeated = {row.name for row in lowtide.explain(copy, X, Y).layers if row.recomputed}
    assert {f"layer{index}" for index in range(ENDS[-1] + 1)} - repeated == set(NAMES)
    script = """
        import importlib, sys
        sys.modules["lowtide"] = None
        import numpy as np
        folder, library = sys.argv[1], importlib.import_module(sys.argv[2])
        model = library.models.load_model(f"{folder}/model.keras")
        result = model.predict_on_batch(np.ones((2, 8)))
        np.testing.assert_allclose(result, np.load(f"{folder}/result.npy"), 1e-5)
    """
    run_python(script, tmp_path, library.__name__)
