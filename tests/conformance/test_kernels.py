"""What kernels take beyond their results, against the measured peak."""

import framework as fw
import keras
import numpy as np
import pytest
from helpers import ROWS, WIDTH, added_by, numbers, precision, step_memory

import lowtide

pytestmark = pytest.mark.rotates


@pytest.mark.parametrize(
    "policy",
    [
        pytest.param("float64", marks=pytest.mark.needs("float64")),
        "mixed_float16",
        "mixed_bfloat16",
    ],
)
@pytest.mark.costly
def test_the_scratch_of_a_convolutions_gradient_is_counted(policy):
    with precision(keras, policy):
        layers = [keras.layers.Conv2D(8, 3, padding="same", activation="relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((32, 32, 8)), *layers])
        model.compile("sgd", "mse", auto_scale_loss=False)
        x = np.ones((64, 32, 32, 8), keras.config.floatx())
        budget = lowtide.explain(model, x, x, budget="min").minimum
        assert step_memory(lowtide.limit(model, budget), x, x) <= budget


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kernel", ["product", "grouped", "grouped by XLA"])
@pytest.mark.costly
def test_the_copies_of_a_half_precision_kernel_are_counted(kernel, dtype):
    x, weights = fw.ones((16, 32, 32, 32), dtype), fw.ones((3, 3, 16, 32), dtype)

    def grouped(x):
        return fw.conv2d(x, weights)

    step = {
        "product": lambda x: x @ fw.ones((32, 32), dtype),
        "grouped": grouped,
        "grouped by XLA": fw.jit(grouped),
    }[kernel]
    planned = lowtide.function(lambda x: step(x), "1GB", split=False)
    minimum = lowtide.explain(planned, x).minimum
    assert added_by(lambda: planned(x)).added <= minimum


@pytest.mark.parametrize("groups", [2, 16])
def test_the_workspace_of_a_grouped_convolution_is_counted(groups):
    x, kernel = fw.ones((32, 32, 32, 16)), fw.ones((3, 3, 16 // groups, 16))
    planned = lowtide.function(lambda x: fw.conv2d(x, kernel), "1GB")
    assert added_by(lambda: planned(x)).added <= lowtide.explain(planned, x).minimum


def test_a_transposed_convolutions_gradient_is_estimated_near_what_it_takes():
    def step(kernel, x):
        def forward(kernel):
            return fw.sin(keras.ops.conv_transpose(x, kernel, 2, "same"))

        return fw.value_and_gradient(forward, kernel)[1]

    given, plain = (fw.ones((2, 2, 32, 32)), fw.ones((8, 32, 32, 32))), fw.traced(step)
    measured = added_by(lambda: plain(*given)).added
    assert lowtide.explain(step, *given, budget="min").plain_peak < 3 * measured


@pytest.mark.costly
def test_the_budget_holds_with_the_workspace_of_convolutions():
    x = numbers(4, 1024, 8, WIDTH)
    kernels = [numbers(1, 2, WIDTH, WIDTH, seed=seed) / 8 for seed in range(16)]

    def step(kernels, x):
        def forward(kernels):
            h = x
            for kernel in kernels:
                h = fw.tanh(fw.conv2d(h, kernel))
            return fw.mean(h**2)

        return fw.value_and_gradient(forward, kernels)

    planned, plain = lowtide.function(step, "40%", split=False), fw.traced(step)
    report = lowtide.explain(planned, kernels, x)
    peak = report.resident + added_by(lambda: planned(kernels, x)).added
    assert report.budget / 2 < peak <= report.budget
    assert peak < added_by(lambda: plain(kernels, x)).added / 2


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.sample
def test_an_rnn_is_counted(library, kind):
    model = library.Sequential([library.Input((12, WIDTH)), getattr(library.layers, kind)(WIDTH)])
    model.compile("sgd", "mse")
    x, y = fw.ones((ROWS, 12, WIDTH)), fw.ones((ROWS, WIDTH))
    report = lowtide.explain(model, x, y)
    assert report.plain_peak - report.resident == pytest.approx(step_memory(model, x, y), rel=0.35)


def test_a_convolutions_bias_keeps_the_accuracy_of_its_gradient_in_bfloat16():
    def gradient(x, kernel, bias):
        def forward(weights):
            h = x
            for _ in range(4):
                h = fw.tanh(fw.add_bias(fw.conv2d(h, weights[0]), weights[1]))
            return h

        return fw.value_and_gradient(forward, [kernel, bias])[1]

    exact = fw.same_noise((16, 32, 32, 8)), fw.ones((3, 3, 8, 8)) / 64, 0 * fw.ones(8)
    given = [fw.cast(each, "bfloat16") for each in exact]
    expected = fw.as_numpy(gradient(*(fw.cast(each, "float32") for each in given))[1])

    def error(step):
        return np.abs(fw.as_numpy(fw.cast(step(*given)[1], "float32")) / expected - 1).max()

    assert error(lowtide.function(gradient, "min")) <= error(fw.traced(gradient)) + 0.03
