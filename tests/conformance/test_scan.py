"""lowtide.scan against the Python loop that defines it."""

import gc
import weakref
from functools import partial

import framework as fw
import keras
import numpy as np
import pytest
from fault_cases import CASES, unwrapped
from helpers import added_by, assert_same, each_mode, explain_gradients, sgd, state, unchanged
from own_steps import draws_statefully, train
from rollouts import X, network, python_loop

import lowtide
from lowtide import structure
from lowtide.transforms import loop_budget

pytestmark = [pytest.mark.needs("loops"), pytest.mark.rotates]


def nested_rollout(loop, transform=fw.as_usual, **options):
    model = network(keras, keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1))

    def rollout(given):
        start, xs, gain = given

        def f(carry, x):
            h = model(carry["h"] + x["push"] * gain, training=True)
            after = {"n": carry["n"] + x["tick"], "h": h, "none": None}
            return after, (fw.total(h * h), {"h": h, "n": after["n"]})

        items = {"push": xs, "tick": fw.arange(12)}
        final, ys = loop(f, {"h": start, "n": fw.constant(0), "none": None}, items, **options)
        return fw.total(final["h"]) + fw.mean(ys[0]) + fw.total(ys[1]["h"][3]), final, ys

    step = fw.with_gradients(rollout, [model], transform)
    return [step((X[0], X, fw.constant(gain))) for gain in (0.5, 0.7)], state(model)


@each_mode
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"snapshots": 2},
        {"budget": "min", "truncate": 5},
        {"budget": None, "swap": "disk"},
        {"reverse": True, "snapshots": 3, "truncate": 5},
    ],
    ids=str,
)
@pytest.mark.sample
def test_results_gradients_and_state_equal_the_loops(options, transform):
    assert_same(
        nested_rollout(lowtide.scan, transform, **options),
        nested_rollout(python_loop, **options),
    )


@each_mode
def test_a_reversed_loop_without_a_gradient_leaves_each_y_in_the_place_of_its_x(transform):
    def tails(xs):
        return lowtide.scan(lambda total, x: (total + x, total), xs[0] * 0, xs, reverse=True)

    total, seen = transform(tails)(fw.constant(np.array([1, 2, 4], "float32")))
    assert (float(total), np.array(seen).tolist()) == (7, [6, 4, 0])


def twice(loop):
    """Each fault case's block runs in two steps, the first of which has to run again."""

    def wrap(block):
        def both(*args, **kwargs):
            _, ys = loop(lambda c, _: (c, block(*args, **kwargs)), None, length=2, snapshots=1)
            return structure.map_leaves(lambda y: y if y is None else (y[0] + y[1]) / 2, ys)

        return both

    return wrap


FAILING = {
    "stateful_rnn": pytest.mark.fails_on("jax", "the layer cannot create its state inside a scan")
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.name, marks=FAILING.get(case.name, ())) for case in CASES]
)
@pytest.mark.sample(every=7)
def test_known_faults(case):
    if draws_statefully(case, keras):
        pytest.skip("no plain loop has these streams; see the test of stateful draws")
    if not case.built and not fw.has("tapes"):
        pytest.skip("without a tape, weights have to exist before their gradient is asked for")
    if case.name == "variable_read_then_written" and fw.has("eager"):
        pytest.skip("plain autograd refuses a change to a variable that it has saved")
    if case.name == "gradient_penalty":
        with pytest.raises(lowtide.UnsupportedError, match="no second-order"):
            train(case, keras, twice(lowtide.scan), unwrapped, True)
        return
    actual, expected = (
        train(case, keras, twice(loop), unwrapped, True) for loop in (lowtide.scan, python_loop)
    )
    assert_same(actual, expected, case.tolerance)


@pytest.mark.parametrize(
    ("length", "options", "most"),
    [
        (10, {"snapshots": 3}, 25),
        (100, {"snapshots": 5}, 416),
        (1000, {"snapshots": 10}, 4636),
        (50, {}, 50),
    ],
)
def test_kernels_run_as_often_as_revolve_says(length, options, most):
    runs = []

    def count(value):
        runs.append(1)
        return np.float32(1)

    def f(carry, _):
        return fw.sin(carry) * fw.pure_callback(count, carry), None

    def forward(start):
        final, _ = lowtide.scan(f, start, length=length, **options)
        assert final > 0  # waits for the loop
        assert len(runs) == length
        return final

    assert fw.value_and_gradient(forward, fw.constant(1.0))[1] > 0
    assert len(runs) == most


def wide_step(transform, **options):
    """Each state is 256 KiB, so that the allocator counts it."""
    model, start = network(keras, width=64, hidden=256), fw.ones((1024, 64))

    def f(h, _):
        h = model(h)
        return h, fw.mean(h * h)

    def loss(_, start):
        return fw.total(lowtide.scan(f, start, length=60, **options)[1])

    return partial(fw.with_gradients(loss, [model], transform), (), start)


@each_mode
@pytest.mark.sample
@pytest.mark.costly
@pytest.mark.needs("allocator_meter")
def test_the_budget_holds(transform):
    plain = added_by(wide_step(transform)).added
    with pytest.raises(lowtide.BudgetError, match="scan of 60 steps") as caught:
        wide_step(transform, budget="1MB")()
    assert caught.value.minimum < plain / 6
    for budget in (plain // 2, plain // 5, caught.value.minimum):
        assert 0.5 * budget < added_by(wide_step(transform, budget=budget)).added <= budget


@pytest.mark.costly
def test_snapshots_on_disk_take_no_memory(tmp_path):
    kept = added_by(wide_step(fw.as_usual, snapshots=60))
    swapped = added_by(wide_step(fw.as_usual, snapshots=60, swap=tmp_path))
    assert swapped.swapped >= 59 * 2**18
    assert swapped.added < kept.added - 50 * 2**18


@pytest.mark.costly
def test_host_on_a_cpu_warns_and_gives_the_same_results():
    with pytest.warns(lowtide.LowtideWarning, match="cannot save anything"):
        actual = nested_rollout(lowtide.scan, snapshots=3, swap="host")
    assert_same(actual, nested_rollout(python_loop))


def simulator(keras, loop, width=4, hidden=8, length=9, **options):
    class Simulator(keras.Model):
        def __init__(self):
            super().__init__()
            penalty = keras.layers.ActivityRegularization(l2=1e-3)
            self.cell = network(keras, penalty, width=width, hidden=hidden)

        def call(self, x, training=False):
            return loop(lambda h, _: (self.cell(h), None), x, length=length, **options)[0]

    model = Simulator()
    model(fw.ones((1, width)))
    model.compile(sgd(keras), "mse")
    return model


@pytest.mark.sample
@pytest.mark.costly
def test_under_a_plain_fit_with_an_open_batch_size(library, capsys):
    def fitted(model):
        x = np.asarray(X).reshape(-1, 4)
        history = model.fit(x, x, batch_size=50, epochs=2, shuffle=False, verbose=0).history
        return history, state(model), model.predict(x, verbose=0)

    loop_budget._say_once.cache_clear()  # the other library's case says the same
    actual = fitted(simulator(library, lowtide.scan, snapshots=2))
    assert "steps run again" in capsys.readouterr().err
    assert_same(actual, fitted(simulator(library, python_loop)))


@pytest.mark.parametrize(
    "taped", [False, pytest.param(True, marks=pytest.mark.needs("tapes"))], ids=["fit", "tape"]
)
@pytest.mark.sample
@pytest.mark.costly
def test_a_models_budget_reaches_the_scan_inside(taped):
    x, budget = fw.ones((1024, 64)), 20 * 2**20

    def stepper(model):
        step = fw.with_gradients(lambda _: fw.mean(model(x) ** 2) + sum(model.losses), [model])
        return partial(step, ()) if taped else partial(model.train_on_batch, x, x)

    plain, model = (simulator(keras, loop, 64, 256, 40) for loop in (python_loop, lowtide.scan))
    lowtide.limit(model, budget)
    assert added_by(stepper(model)).added <= budget < added_by(stepper(plain)).added / 2
    assert_same((stepper(model)(), state(model)), (stepper(plain)(), state(plain)))
    report = lowtide.explain(model, x, x)
    assert report.minimum < report.peak <= budget < report.plain_peak / 2
    assert report.extra_time > 0.1


@each_mode
@pytest.mark.parametrize("length", [0, 1])
def test_the_shortest_loops(length, transform):
    def rollout(given):
        return lowtide.scan(lambda c, x: (3 * c + x, c), *given, budget="min")

    step = fw.with_gradients(rollout, transform=transform)
    (final, ys), (by_start, by_xs), _ = step((X[0], X[:length]))
    assert_same(final, 3 * X[0] + X[0] if length else X[0])
    assert_same((ys, by_start, by_xs), (X[:length], 3.0**length + 0 * X[0], 1 + 0 * X[:length]))


def test_a_deleted_model_is_freed():
    def use():
        model = network(keras)

        def rollout(start):
            return lowtide.scan(lambda h, _: (model(h), None), start, length=4, snapshots=2)[0]

        fw.with_gradients(rollout, [model])(X[0])
        return weakref.ref(fw.storage_of(model.weights[0]))

    weight = use()
    gc.collect()
    assert weight() is None


def same(carry, _):
    return carry, None


@pytest.mark.parametrize(
    ("f", "arguments", "error", "message"),
    [
        (
            lambda c, _: ({"h": c["h"][:1]}, None),
            {},
            ValueError,
            r"carry\['h'\].*\(6, 4\).*\(1, 4\)",
        ),
        (lambda c, _: ({"h": c["h"] > 0}, None), {}, ValueError, r"carry\['h'\] is float32.*bool"),
        (lambda c, _: ({"g": c["h"]}, None), {}, ValueError, r"carry\['h'\].*absent after"),
        (lambda c, _: c, {}, TypeError, r"pair \(carry, y\)"),
        (same, {"xs": [X, X[:5]], "length": None}, ValueError, r"xs\[0\] has 12 .* xs\[1\] has 5"),
        (same, {"xs": X}, ValueError, "length is 3, but xs has 12"),
        (same, {"xs": object()}, TypeError, "xs is a object"),
        (same, {"length": None}, ValueError, "needs xs or length"),
        (same, {"length": -1}, ValueError, "length must be at least 0, not -1"),
        (same, {"snapshots": 0}, ValueError, "snapshots must be at least 1, not 0"),
        (same, {"truncate": 2.5}, TypeError, "truncate must be a whole number"),
    ],
)
def test_bad_input(f, arguments, error, message):
    with pytest.raises(error, match=message):
        lowtide.scan(f, {"h": X[0]}, **{"length": 3, **arguments})


def test_a_step_that_cannot_be_traced_is_named():
    """An eager framework runs it all the same."""
    warned = pytest.warns(lowtide.LowtideWarning, match=r"test_scan\.py")
    with warned if fw.has("eager") else pytest.raises(lowtide.TraceError, match=r"test_scan\.py"):
        lowtide.scan(lambda c, _: (c, np.asarray(c)), X[0], length=3)


def test_python_state_never_goes_stale():
    def power(factor):
        def f(carry, _):
            return fw.cond(carry > 0, lambda: carry * factor, lambda: carry), None

        return float(lowtide.scan(f, fw.constant(1.0), length=3)[0])

    assert [power(factor) for factor in (2.0, 3.0, 2.0)] == [8, 27, 8]


def test_a_scan_in_a_scan():
    def gradient(loop):
        def outer(carry, _):
            final, _ = loop(lambda c, _: (fw.sin(c) * carry, None), carry, length=3, snapshots=1)
            return final, None

        return fw.value_and_gradient(lambda x: loop(outer, x, length=3, snapshots=2)[0], X)

    assert_same(gradient(lowtide.scan), gradient(python_loop))


def test_inside_a_checkpoint():
    def gradient(loop, wrap):
        def rollout(xs):
            return loop(lambda c, x: (fw.sin(c + x), c), xs[0], xs, truncate=5)[1]

        return fw.value_and_gradient(wrap(rollout), X)

    assert_same(gradient(lowtide.scan, lowtide.checkpoint), gradient(python_loop, unchanged))


def test_the_trace_does_not_grow_with_the_length():
    def steps_traced(length):
        traces = []

        def rollout(start):
            f = lambda c, _: (fw.sin(c), traces.append(None))  # noqa: E731
            return lowtide.scan(f, start, length=length, snapshots=4)[0]

        return explain_gradients(rollout, [], X).operations, len(traces)

    assert steps_traced(50) == steps_traced(500)


def test_effects_run_once():
    seen = []

    def rollout(loop):
        def f(h, x):
            fw.observe(lambda x: seen.append(int(x)), x)
            return fw.sin(h * x), None

        xs = fw.constant(np.arange(1, 7, dtype="float32"))
        return fw.value_and_gradient(lambda h: loop(f, h, xs, snapshots=2)[0], fw.constant(0.3))

    actual = rollout(lowtide.scan)
    fw.finish_effects()
    assert seen == [1, 2, 3, 4, 5, 6]
    assert_same(actual, rollout(python_loop))


def test_an_unused_result_gives_no_nan():
    def rollout(gains):
        used, unused = gains
        return lowtide.scan(lambda c, _: (c * used, fw.sqrt(c * unused)), 1.0, length=3)[0]

    found = fw.value_and_gradient(rollout, [fw.constant(2.0), fw.constant(0.0)])[1]
    assert_same(found, [fw.constant(12.0), fw.constant(0.0)])
