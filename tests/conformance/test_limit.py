"""`limit` and `unlimit`, with the same model trained without a limit as the reference."""

import gc
import itertools
import re
import weakref

import framework as fw
import keras
import numpy as np
import pytest
from helpers import (
    FEATURES,
    ROWS,
    assert_recomputed,
    assert_same,
    batch,
    compiled,
    fit,
    hidden,
    same_as_plain,
    sgd,
    stack,
    state,
    status_lines,
    untraceable_at,
)
from processes import run_python

import lowtide

pytestmark = pytest.mark.rotates


def subclassed(keras, call=None):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.head = hidden(keras), keras.layers.Dense(1)

        def call(self, x):
            for layer in self.body:
                x = layer(x)
            return self.head(x if call is None else call(x))

    keras.utils.set_random_seed(0)
    model = Net()
    model.compile(sgd(keras), "mse")
    return model


@pytest.mark.sample
def test_sequential(library, capsys):
    same_as_plain(
        capsys, lambda: compiled(library, metrics=["mae"]), lambda model: fit(model, epochs=2)
    )


@pytest.mark.sample
def test_subclassed_and_unbuilt(library, capsys):
    same_as_plain(capsys, lambda: subclassed(library))


@pytest.mark.sample
def test_functional_with_several_inputs_and_outputs(library, capsys):
    def build():
        library.utils.set_random_seed(0)
        inputs = {name: library.Input((FEATURES,), name=name) for name in "ab"}
        h = library.layers.Concatenate(name="both")(list(inputs.values()))
        for layer in hidden(library):
            h = layer(h)
        model = library.Model(inputs, {n: library.layers.Dense(1, name=n)(h) for n in "pq"})
        model.compile(sgd(library), {"p": "mse", "q": "huber"}, loss_weights={"p": 1, "q": 0.3})
        return model

    (a, p), (b, q) = batch(3 * ROWS), batch(3 * ROWS, seed=1)
    logs = same_as_plain(
        capsys, build, lambda model: fit(model, {"a": a, "b": b}, {"p": p, "q": q})
    )
    assert set(logs) == {"loss", "p_loss", "q_loss"}


@pytest.mark.sample
@pytest.mark.costly
def test_adam_with_a_schedule_clipping_and_weight_decay(library, capsys):
    def build():
        rate = library.optimizers.schedules.ExponentialDecay(0.01, 1, 0.5)
        adam = library.optimizers.Adam(rate, epsilon=1e-3, weight_decay=0.1, global_clipnorm=0.5)
        return compiled(library, optimizer=adam)

    same_as_plain(capsys, build)


@pytest.mark.sample
def test_train_on_batch(library, capsys):
    def train(model):
        weights = np.linspace(0, 2, ROWS, dtype="float32")
        return [
            model.train_on_batch(*batch()),
            model.train_on_batch(*batch(seed=1), sample_weight=weights),
            model.train_on_batch(*batch(seed=2), return_dict=True),
        ]

    same_as_plain(capsys, lambda: compiled(library, metrics=["mae"]), train)


@pytest.mark.sample
def test_callbacks_and_validation(library, capsys):
    def train(model):
        steps = []

        def stop(epoch, logs):
            model.stop_training = epoch == 1

        callbacks = [
            library.callbacks.LearningRateScheduler(lambda epoch: 0.02 / (1 + 4 * epoch)),
            library.callbacks.LambdaCallback(
                on_batch_end=lambda index, logs: steps.append((index, logs["loss"])),
                on_epoch_end=stop,
            ),
        ]
        return fit(model, epochs=5, callbacks=callbacks, validation_data=batch(64, 1)), steps

    history, steps = same_as_plain(capsys, lambda: compiled(library), train)
    assert len(history["val_loss"]) == 2
    assert [index for index, _ in steps] == [0, 1, 2] * 2


@pytest.mark.parametrize(
    "weights",
    [{"class_weight": {0: 0.2, 1: 3.0}}, {"sample_weight": np.linspace(0, 2, 3 * ROWS)}],
    ids=lambda weights: next(iter(weights)),
)
@pytest.mark.sample
def test_weighted_rows(library, capsys, weights):
    def build():
        loss = library.losses.BinaryCrossentropy(from_logits=True)
        return compiled(library, loss=loss, weighted_metrics=["mae"])

    x, y = batch(3 * ROWS)
    same_as_plain(capsys, build, lambda model: fit(model, x, (y > 0).astype("int32"), **weights))


@pytest.mark.sample
def test_steps_per_execution_that_does_not_divide_the_epoch(library, capsys):
    def train(model):
        return fit(model, epochs=2), int(model.optimizer.iterations.numpy())

    assert same_as_plain(capsys, lambda: compiled(library, steps_per_execution=2), train)[1] == 6


@pytest.mark.sample
def test_loss_scaling_skips_a_step_that_overflows(library, capsys):
    def build():
        scaled = library.mixed_precision.LossScaleOptimizer(sgd(library), initial_scale=1024.0)
        return compiled(library, optimizer=scaled)

    def train(model):
        x, y = batch()
        model.train_on_batch(x, y)
        before = model.get_weights()
        model.train_on_batch(x, np.full_like(y, 3e38))
        assert_same(model.get_weights(), before, tolerance=0)
        model.reset_metrics()
        return model.train_on_batch(x, y)

    same_as_plain(capsys, build, train)


@pytest.mark.sample
def test_a_second_compile_keeps_the_limit_and_sees_what_changed(library, capsys):
    def train(prepare):
        class Gain(library.layers.Layer):
            beta = 1.0

            def call(self, h):
                return h * self.beta

        gain = Gain()
        model = prepare(compiled(library, gain))
        first = fit(model)
        gain.beta, model.layers[1].trainable = 0.5, False
        model.compile(library.optimizers.SGD(0.1), "huber")
        capsys.readouterr()
        return first, fit(model), state(model)

    expected = train(lambda model: model)
    assert_same(train(lambda model: lowtide.limit(model, "min")), expected)
    assert_recomputed(capsys)


@pytest.mark.sample
def test_limit_before_compile(library, capsys):
    model = stack(library)
    assert lowtide.limit(model, "min") is model
    model.compile(sgd(library), "mse")
    assert_same(fit(model), fit(compiled(library)))
    assert_recomputed(capsys)


@pytest.mark.sample
def test_limit_and_unlimit_in_the_middle_of_training(library, capsys):
    plain, model = compiled(library), compiled(library)
    for change, planned in [
        (lowtide.unlimit, False),
        (lambda model: lowtide.limit(model, "min"), True),
        (lowtide.unlimit, False),
    ]:
        assert change(model) is model
        assert_same(fit(model), fit(plain))
        assert bool(status_lines(capsys)) == planned
    assert_same(state(model), state(plain))


@pytest.mark.costly
def test_unlimit_lifts_a_budget_that_cannot_be_met():
    model = lowtide.limit(compiled(keras), "1KB")
    with pytest.raises(lowtide.BudgetError):
        fit(model)
    assert_same(fit(lowtide.unlimit(model)), fit(compiled(keras)))


def test_other_models_and_inference_are_not_limited(library):
    limited, other = lowtide.limit(compiled(library), "1KB"), compiled(library)
    x, y = batch(64)
    assert_same(limited.predict(x, verbose=0), other.predict(x, verbose=0))
    assert_same(limited.evaluate(x, y, verbose=0), other.evaluate(x, y, verbose=0))
    assert np.isfinite(other.train_on_batch(x, y))


@pytest.mark.parametrize("budget", ["auto", "1GB", "100%", None])
@pytest.mark.sample
def test_the_plain_step_runs_in_silence_when_it_fits(budget, capsys):
    model, plain = lowtide.limit(compiled(keras, depth=3), budget), compiled(keras, depth=3)
    assert_same((fit(model), state(model)), (fit(plain), state(plain)))
    assert status_lines(capsys) == []


@pytest.mark.costly
def test_one_status_line_comes_before_the_first_step(capsys, monkeypatch):
    # A plan that the safety net corrects gets another.
    monkeypatch.setattr("lowtide.transforms.function.watch_for", lambda *_: None)
    model = lowtide.limit(compiled(keras, depth=12), "60%")
    printed = []
    look = keras.callbacks.LambdaCallback(
        on_batch_end=lambda index, logs: printed.append(status_lines(capsys))
    )
    fit(model, *batch(2 * ROWS + ROWS // 2), epochs=2, callbacks=[look])
    assert [len(lines) for lines in printed] == [1, 0, 0, 0, 0, 0]
    pattern = r"lowtide: estimated peak ([\d.]+) MiB -> ([\d.]+) MiB.* \d+% more time"
    before, after = map(float, re.match(pattern, printed[0][0]).groups())
    assert after <= 0.61 * before


@pytest.mark.sample
def test_eager_mode_is_set_aside_with_one_notice(library, capsys):
    model = lowtide.limit(compiled(library, run_eagerly=True), "min")
    with pytest.warns(lowtide.LowtideWarning, match="run_eagerly") as caught:
        losses = [fit(model), fit(model)]
    assert sum(warning.category is lowtide.LowtideWarning for warning in caught) == 1
    assert model.run_eagerly
    assert_recomputed(capsys)
    plain = compiled(library)
    assert_same(losses, [fit(plain), fit(plain)])


@pytest.mark.costly
def test_another_keras_backend_gets_a_clear_error():
    script = """
        import keras, lowtide
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        try:
            lowtide.limit(model, "1GB")
        except lowtide.UnsupportedError as error:
            print(error)
    """
    message = run_python(script, KERAS_BACKEND="numpy")
    assert "numpy" in message
    assert "KERAS_BACKEND" in message


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": "lots"}, ValueError, "lots"),
        ({"budget": 0}, ValueError, "positive"),
        ({"budget": -1}, ValueError, "positive"),
        ({"budget": float("nan")}, ValueError, "nan"),
        ({"budget": 0.5}, ValueError, '"50%"'),
        ({"budget": True}, TypeError, "bool"),
        ({"recompute": "always"}, ValueError, "cheap"),
    ],
)
def test_bad_options_leave_the_model_untouched(options, error, message):
    model = compiled(keras, depth=1)
    before = dict(vars(model))
    with pytest.raises(error, match=message):
        lowtide.limit(model, **options)
    assert vars(model).keys() == before.keys()
    assert all(value is before[name] for name, value in vars(model).items())


@pytest.mark.parametrize("entry", [lowtide.limit, lowtide.unlimit])
def test_only_models_are_accepted(entry):
    with pytest.raises(TypeError, match="Keras model or a PyTorch module, not Dense"):
        entry(keras.layers.Dense(1))


def test_an_own_make_train_function_is_not_bypassed():
    class Custom(keras.Sequential):
        def make_train_function(self, force=False):
            return super().make_train_function(force)

    with pytest.raises(lowtide.UnsupportedError, match="Custom overrides make_train_function"):
        lowtide.limit(Custom())


def test_fit_without_compile_still_asks_for_it(library):
    with pytest.raises((ValueError, RuntimeError), match="compile"):
        fit(lowtide.limit(stack(library), "min"))


def test_untraceable_code_is_named_by_its_line(library):
    def normalise(h):
        return h / np.abs(np.asarray(fw.stop_gradient(h))).max() if before else h

    # A first step builds the loss, for which Keras on JAX traces the model by itself.
    def started():
        model = subclassed(library, normalise)
        model.train_on_batch(*batch(2))
        return model

    before = None
    model, plain = started(), started()
    before = model.get_weights()
    with untraceable_at(normalise, "np.asarray"):
        fit(lowtide.limit(model, "min"))
    if fw.has("eager"):
        fit(plain)
    assert_same(model.get_weights(), plain.get_weights(), tolerance=0)


@pytest.mark.sample
@pytest.mark.costly
def test_an_impossible_budget_changes_nothing_and_its_minimum_works(library, capsys):
    def build():
        return compiled(library, library.layers.BatchNormalization())

    model = lowtide.limit(build(), "100KB")
    before = model.get_weights()
    with pytest.raises(lowtide.BudgetError) as caught:
        fit(model)
    minimum = caught.value.minimum
    assert caught.value.budget == 100_000 < minimum
    assert str(minimum) in str(caught.value)
    assert_same(model.get_weights(), before, tolerance=0)
    assert model.optimizer.iterations.numpy() == 0

    with pytest.raises(lowtide.BudgetError):
        fit(lowtide.limit(model, minimum - 1))
    plain = build()
    assert_same((fit(lowtide.limit(model, minimum)), state(model)), (fit(plain), state(plain)))
    assert_recomputed(capsys)


@pytest.mark.sample
@pytest.mark.costly
def test_a_saved_model_loads_and_trains_without_lowtide(library, tmp_path):
    x, y = batch()
    np.savez(tmp_path / "batch.npz", x=x, y=y)
    model = lowtide.limit(compiled(library), "min")
    fit(model)
    model.save(tmp_path / "model.keras")
    model.reset_metrics()
    script = f"""
        import sys
        sys.modules["lowtide"] = None  # makes any import of it fail
        import numpy, {library.__name__} as keras
        data = numpy.load(sys.argv[1] + "/batch.npz")
        model = keras.models.load_model(sys.argv[1] + "/model.keras")
        print(float(model.train_on_batch(data["x"], data["y"])))
    """
    assert_same(float(run_python(script, tmp_path)), float(model.train_on_batch(x, y)))


@pytest.mark.sample
def test_a_deleted_model_is_freed(library, capsys):
    model = lowtide.limit(compiled(library), "min")
    fit(model)
    kernel = model.weights[0]
    references = [weakref.ref(model), weakref.ref(kernel), weakref.ref(model.optimizer)]
    del model, kernel
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert_recomputed(capsys)


def batches_of(rows):
    x, y = batch(rows)
    return [(x[start : start + ROWS], y[start : start + ROWS]) for start in range(0, rows, ROWS)]


@pytest.mark.sample
def test_a_generator_of_unknown_length_with_a_shorter_last_batch(library, capsys):
    def train(model):
        # Plain tf_keras may also count the step that finds the data exhausted.
        fit(model, (each for each in batches_of(2 * ROWS + 100)), batch_size=None)
        steps.append(int(model.optimizer.iterations.numpy()))
        model.optimizer.iterations.assign(0)

    steps = []
    same_as_plain(capsys, lambda: compiled(library), train)
    assert steps[-1] == 3


@pytest.mark.sample
def test_an_endless_generator_gives_the_batches_that_plain_gets(library, capsys):
    def train(model):
        data = (each for each in itertools.cycle(batches_of(3 * ROWS)))
        return fit(model, data, epochs=2, steps_per_epoch=2, batch_size=None)

    same_as_plain(capsys, lambda: compiled(library), train)
