"""Keras's recurrent layers under a budget, against the same layers without one."""

import warnings
from contextlib import nullcontext
from dataclasses import replace

import framework as fw
import keras
import numpy as np
import pytest
from helpers import added_by, assert_same, numbers, precision, sgd, state, step_memory
from keras import layers

import lowtide
from lowtide.graph import costs
from lowtide.transforms import candidates

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")

ROWS, STEPS, WIDTH, UNITS = 6, 48, 3, 16
X = np.array(numbers(ROWS, STEPS, WIDTH))
X[1, 30:] = X[2, :9] = X[3, 11:20] = X[4] = 0  # padding at either end, a gap, and an empty row


class NoisyCell(layers.Layer):
    """Its output is not its state, and on TensorFlow it draws at each step."""

    state_size, output_size = [UNITS], UNITS

    def __init__(self):
        super().__init__()
        self.mix = layers.Dense(UNITS, "tanh")
        self.drop = layers.Dropout(0.25 if fw.BACKEND == "tensorflow" else 0)

    def build(self, shape):
        self.mix.build((None, shape[-1] + UNITS))

    def call(self, x, states, training=False):
        mixed = self.mix(keras.ops.concatenate([x, states[0]], -1))
        return keras.ops.sin(mixed), [self.drop(keras.ops.tanh(mixed), training=training)]


def from_learnt_states(x):
    start = [layers.Dense(UNITS)(x[:, 0]) for _ in range(2)]
    return layers.LSTM(UNITS, return_sequences=True, return_state=True)(x, initial_state=start)


def convolved(x):
    frames = layers.Reshape((STEPS, WIDTH, 1, 1))(x)
    return layers.ConvLSTM2D(8, (3, 1), padding="same", dropout=0.25)(frames)


def stacked(x):
    return layers.RNN([layers.LSTMCell(UNITS, dropout=0.25), layers.LSTMCell(UNITS)])(x)


def on_each_step(x):
    wide = layers.Dense(128, "tanh", activity_regularizer="l2")
    parts = [wide, layers.BatchNormalization(), layers.Dropout(0.25), layers.Dense(2)]
    return layers.TimeDistributed(keras.Sequential(parts))(x[:, :6])


# Each has how it is applied, and whether its input is masked.
CASES = {
    "dropout": (lambda x: layers.LSTM(UNITS, dropout=0.25)(x), False),
    "recurrent dropout": (lambda x: layers.GRU(UNITS, recurrent_dropout=0.25)(x), True),
    "fused on JAX": (lambda x: layers.GRU(UNITS, dropout=0.25, go_backwards=True)(x), False),
    "backwards": (lambda x: layers.GRU(UNITS, go_backwards=True, return_sequences=True)(x), True),
    "zeros for the mask": (lambda x: layers.LSTM(UNITS, zero_output_for_mask=True)(x), True),
    "both ways": (
        lambda x: layers.Bidirectional(layers.GRU(UNITS, return_sequences=True))(x),
        True,
    ),
    "stateful": (lambda x: layers.LSTM(UNITS, stateful=True)(x), False),
    "initial state": (from_learnt_states, True),
    "convolutional": (convolved, False),
    "stacked cells": (stacked, True),
    "own cell": (lambda x: layers.RNN(NoisyCell(), return_sequences=True)(x), True),
}


def model_for(case, **options):
    keras.utils.set_random_seed(0)
    apply, is_masked = CASES.get(case) or (on_each_step, True)
    given = keras.Input(batch_shape=(ROWS, None if case == "dropout" else STEPS, WIDTH))
    made = keras.tree.flatten(apply(layers.Masking()(given) if is_masked else given))
    # Masked steps count too, so that what stands in their place is compared.
    means = [keras.ops.mean(keras.ops.sin(y), tuple(range(1, y.ndim)))[:, None] for y in made]
    model = keras.Model(given, layers.Dense(1)(keras.ops.concatenate(means, -1)))
    model.compile(sgd(keras), "mse", **options)
    return model


def trained(model, batches=(X, X)):
    return [model.train_on_batch(x, numbers(ROWS, 1)) for x in batches], state(model)


@pytest.fixture
def chosen(monkeypatch):
    """For each step that was planned, whether its loops are not the layers' own."""
    from lowtide.transforms.decision import Decision

    flags, program = [], Decision.program

    def noted(decision, stream):
        flags.append(decision.trace is not decision.whole)
        return program(decision, stream)

    monkeypatch.setattr(Decision, "program", noted)
    if fw.has("eager"):  # a layer's own loop is traced unrolled, and its plan may need less
        smallest = candidates._Forms._smallest
        monkeypatch.setattr(
            candidates._Forms,
            "_smallest",
            lambda forms: None if forms._traced.again else smallest(forms),
        )
    return flags


@pytest.mark.sample(every=5)
@pytest.mark.parametrize(
    "compiled", {"jax": [True], "torch": [False]}.get(fw.BACKEND, [False, True])
)
@pytest.mark.parametrize("case", CASES)
def test_a_layer_trains_the_same_with_a_planned_loop(case, compiled, chosen):
    expected = trained(model_for(case, jit_compile=compiled))
    model = lowtide.limit(model_for(case, jit_compile=compiled), "min", split=False)
    assert_same(trained(model), expected, 1e-5)
    assert chosen == [True]


@pytest.mark.rotates
@pytest.mark.filterwarnings("ignore:lowtide. no plan needs less")
def test_time_distributed_trains_the_same_as_a_loop(monkeypatch):
    expected = trained(model_for("on each step"))
    monkeypatch.setattr(candidates._Forms, "_smallest", lambda _: None)  # its rival, unrolled
    model = lowtide.limit(model_for("on each step"), "min")
    assert_same(trained(model), expected)
    assert [loop.steps for loop in lowtide.explain(model, X, numbers(ROWS, 1)).loops] == [6]


@pytest.mark.slow
def test_lengths_may_vary_and_precision_may_be_mixed(chosen):
    with precision(keras, "mixed_bfloat16"):
        batches = X, X[:, :37]
        expected = trained(model_for("dropout"), batches)
        assert_same(trained(lowtide.limit(model_for("dropout"), "min"), batches), expected, 2e-2)
    assert chosen == [True, True]


@pytest.mark.filterwarnings("ignore:lowtide. no plan needs less")
def test_the_layers_own_loop_stays_where_it_fits_or_nothing_may_be_recomputed(chosen):
    trained(lowtide.limit(model_for("dropout"), "1GB"))
    trained(lowtide.limit(model_for("dropout"), "min", recompute=False))
    assert chosen == [False, False]
    assert "lowtide" not in keras.layers.LSTM.inner_loop.__code__.co_filename


@pytest.mark.rotates
def test_a_long_sequence_keeps_a_budget_far_below_its_tape():
    rows, steps, units = 256, 100, 256
    model = keras.Sequential([keras.Input((steps, 4)), layers.LSTM(units), layers.Dense(1)])
    model.compile(sgd(keras), "mse")
    x, y = numbers(rows, steps, 4), numbers(rows, 1)
    room = 2 * rows * steps * units * 4  # the four gates alone take twice this
    budget = lowtide.explain(model, x, y, budget="1GB").resident + room
    assert step_memory(lowtide.limit(model, budget), x, y) <= room


@pytest.mark.rotates
def test_a_loops_extra_time_does_not_depend_on_which_trace_had_the_device_timed(monkeypatch):
    def extra_time():
        model = keras.Sequential([keras.Input((24, 4)), keras.layers.LSTM(64, dropout=0.1)])
        model.compile("sgd", "mse")
        x, y = np.ones((512, 24, 4), "float32"), np.ones((512, 64), "float32")
        return lowtide.explain(model, x, y, budget="40%").extra_time

    def traced_with(choice, *given, real=candidates.traced_with):
        """Only the first trace holds all residuals, so only it may be large enough for timing."""
        with monkeypatch.context() as patch:
            patch.setattr(costs, "CPU", costs.CPU if choice.repeats else slow)
            trace, loops = real(choice, *given)
            assert trace.sliceable()
        return trace, loops

    typical, names = extra_time(), ("flops", "bandwidth", "functions", "draws")
    tenths = {name: getattr(costs.CPU, name) / 10 for name in names}
    slow = replace(costs.CPU, launch=10 * costs.CPU.launch, **tenths)
    monkeypatch.setattr(candidates, "traced_with", traced_with)
    assert abs(typical) < 0.8
    assert extra_time() == pytest.approx(typical, abs=0.05)


def test_a_function_plans_the_layers_that_it_calls(chosen):
    layer, x = layers.LSTM(UNITS), fw.constant(X)
    layer.build(X.shape)
    planned = fw.with_gradients(layer, [layer], lambda step: lowtide.function(step, "min"))
    assert_same(planned(x), fw.with_gradients(layer, [layer])(x), 1e-5)
    assert chosen == [True]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lowtide. the peak rests on estimates")
def test_a_second_order_gradient_keeps_the_layers_own_loop():
    layer, x = layers.SimpleRNN(UNITS), fw.constant(X)
    layer.build(X.shape)

    def penalty(x):
        return keras.ops.square(fw.value_and_gradient(layer, x)[1])

    step = fw.with_gradients(penalty, transform=lambda step: step)
    # On JAX the layer's own loop is a scan, which is planned after it has been differentiated.
    warned = pytest.warns(lowtide.LowtideWarning, match="recurrent layers cannot be planned: ")
    with nullcontext() if fw.BACKEND == "jax" else warned:
        lowtide.explain(step, x, budget="min")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_same(lowtide.function(step, "min")(x), step(x), 1e-5)


@pytest.mark.rotates
def test_a_checkpoint_plans_the_layers_that_it_calls():
    layer, x = layers.GRU(64), fw.constant(np.tile(X, (20, 4, 1)))
    layer.build(x.shape)
    planned = lowtide.checkpoint(layer, x.shape[0] * x.shape[1] * 64 * 4)
    assert_same(fw.with_gradients(planned, [layer])(x), fw.with_gradients(layer, [layer])(x), 1e-5)


@pytest.mark.costly
@pytest.mark.needs("tapes")
def test_calls_under_one_tape_share_the_budget():
    steps, units, x = 40, 128, fw.constant(numbers(1024, 40, 4))
    model = keras.Sequential([keras.Input((steps, 4)), layers.LSTM(units), layers.Dense(1)])
    step = fw.with_gradients(lambda x: sum(model(x * k) ** 2 for k in (1, 2, 3)), [model])
    expected, budget = step(x), 4 * len(x) * steps * units * 4  # the gates of one call
    lowtide.limit(model, budget)
    assert_same(step(x), expected)
    assert added_by(lambda: step(x)).added <= budget


@pytest.mark.slow
def test_a_layer_inside_time_distributed_is_planned():
    inner = layers.TimeDistributed(layers.LSTM(64))
    model = keras.Sequential([keras.Input((2, 50, 3)), inner, layers.Dense(1)])
    model.compile(sgd(keras), "mse")
    report = lowtide.explain(model, numbers(64, 2, 50, 3), numbers(64, 2, 1), budget="min")
    assert [loop.steps for loop in report.loops] == [50, 50]
