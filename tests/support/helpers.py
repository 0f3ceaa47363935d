"""Small models, and comparisons with the plain framework."""

import gc
import inspect
import re
from contextlib import contextmanager

import framework as fw
import numpy as np
import pytest

import lowtide

# An activation of ROWS x WIDTH is large enough to be planned and for the allocator to count it.
ROWS, FEATURES, WIDTH = 4096, 8, 32

each_mode = pytest.mark.parametrize(
    "transform",
    [pytest.param(lambda step: step, marks=pytest.mark.needs("tapes")), fw.traced],
    ids=["eager", "graph"],
)


def batch(rows=ROWS, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, FEATURES)).astype("float32")
    return x, np.sin(x[:, :1]) + x[:, 1:2]


def hidden(keras, depth=5):
    return [keras.layers.Dense(WIDTH, activation="tanh", use_bias=False) for _ in range(depth)]


def sgd(keras):
    """Has state like Adam, but does not blow rounding errors up to the size of a step."""
    return keras.optimizers.SGD(0.02, momentum=0.9)


def stack(keras, *middle, depth=5):
    """A built, uncompiled model with the same weights every time."""
    keras.utils.set_random_seed(0)
    layers = [*hidden(keras, depth), *middle, keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((FEATURES,)), *layers])


def compiled(keras, *middle, depth=5, **options):
    model = stack(keras, *middle, depth=depth)
    model.compile(**{"optimizer": sgd(keras), "loss": "mse", **options})
    return model


@contextmanager
def precision(keras, policy):
    """Layers, losses and optimizers all compute under this dtype policy."""
    floatx, before = keras.backend.floatx(), keras.mixed_precision.global_policy()
    keras.backend.set_floatx("float64" if policy == "float64" else "float32")
    keras.mixed_precision.set_global_policy(policy)
    try:
        yield
    finally:
        keras.backend.set_floatx(floatx)
        keras.mixed_precision.set_global_policy(before)


def state(model, optimizer=None):
    """Weights, moving statistics, seed streams, metrics and optimizer state."""
    optimizer = optimizer or getattr(model, "optimizer", None)
    slots = optimizer.variables if optimizer else []
    metrics = [variable for metric in model.metrics for variable in metric.variables]
    groups = {
        "model": model.variables,
        "metrics": metrics,
        "optimizer": slots() if callable(slots) else slots,
    }
    return {name: [np.array(v.numpy()) for v in group] for name, group in groups.items()}


def assert_same(actual, expected, tolerance=1e-4):
    """Compare nested results, each relative to its largest element. Integers must be equal."""
    fw.nest.assert_same_structure(actual, expected)
    for index, (got, wanted) in enumerate(
        zip(*map(fw.nest.flatten, (actual, expected)), strict=True)
    ):
        path = f"leaf {index}"
        if got is None or wanted is None:
            assert got is wanted, path
            continue
        got, wanted = fw.as_numpy(got), fw.as_numpy(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), path
        if "float" not in wanted.dtype.name:
            np.testing.assert_array_equal(got, wanted, err_msg=path)
            continue
        got, wanted = got.astype("float64"), wanted.astype("float64")
        # The floor covers results that are zero but for rounding, such as a bias before a norm.
        allowed = tolerance * max(np.abs(wanted).max(initial=0), 1e-2)
        np.testing.assert_allclose(got, wanted, 0, allowed, equal_nan=False, err_msg=path)


def added_by(step):
    """The measurement of a second run, when tracing and planning are over."""
    for _ in range(2):
        gc.collect()
        with lowtide.measure() as measured:
            results = step()  # on JAX, only live arrays are waited for
        del results
    return measured


def step_memory(model, x, y):
    """The bytes that a second training step adds."""
    example = fw.constant(x), fw.constant(y)
    return added_by(lambda: model.train_on_batch(*example)).added


def explain_gradients(fn, layers, x):
    """The report on the step that `fw.with_gradients` makes of `fn`."""
    reports = []

    def explained(step):
        def run(*arguments):
            reports.append(lowtide.explain(step, *arguments))
            return step(*arguments)

        return run

    fw.with_gradients(fn, layers, explained)(x)
    return reports[0]


def status_lines(capsys):
    """What lowtide printed since the last look."""
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("lowtide:")]


def assert_recomputed(capsys):
    """The step that ran had a plan that does more than choose an order."""
    lines = status_lines(capsys)
    assert lines, "the plain step ran"
    assert re.search(r"slicing tensors|[1-9]\d*% more time", lines[0]), lines


def line_of(function, text):
    """The number of the line in `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def untraceable_at(function, text):
    """Expect a line to be blamed: by an error, or by a warning where the step then runs eagerly."""
    line = re.escape(f'{function.__code__.co_filename}", line {line_of(function, text)}')
    if fw.has("eager"):
        return pytest.warns(lowtide.LowtideWarning, match=line)
    return pytest.raises(lowtide.TraceError, match=line)


def unchanged(fn):
    return fn


def numbers(*shape, seed=0):
    return fw.constant(np.random.default_rng(seed).normal(size=shape).astype("float32"))


def fit(model, *data, **options):
    """Train for three steps, or on `data`, and return the history."""
    options = {"batch_size": ROWS, "shuffle": False, "verbose": 0, **options}
    return model.fit(*(data or batch(3 * ROWS)), **options).history


def same_as_plain(capsys, build, train=fit):
    """Train a model from `build` plain and another limited, and return what `train` did."""
    plain = build()
    expected = train(plain), state(plain)
    limited = lowtide.limit(build(), "min")
    actual = train(limited), state(limited)
    assert_same(actual, expected)
    assert_recomputed(capsys)
    return actual[0]
