"""`lowtide.function` on TensorFlow, with tf.function or eager code as the reference."""

import gc
import weakref
from collections import namedtuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    ROWS,
    WIDTH,
    added_by,
    assert_recomputed,
    assert_same,
    line_of,
)

import lowtide
from lowtide.backends.tensorflow import tracing
from lowtide.transforms.plans import CAPACITY


def activations(rows=ROWS):
    return tf.constant(np.random.default_rng(0).normal(size=(rows, WIDTH)), tf.float32)


def slope(x, middle=tf.identity, depth=4):
    """The gradient of a chain of sines with `middle` halfway along it."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        h = x
        for index in range(2 * depth):
            h = tf.sin(middle(h) if index == depth else h)
    return tape.gradient(h, x)


class Trainer:
    def __init__(self, gain):
        self.gain = tf.Variable(gain)

    def plain(self, x):
        self.gain.assign_add(1.0)
        return slope(x * self.gain)

    @lowtide.function("min")
    def step(self, x):
        return self.plain(x)


def test_a_method_updates_the_variables_of_its_own_instance(capsys):
    x = activations()
    pairs = [(Trainer(gain), Trainer(gain)) for gain in (0.0, -0.5)]
    for trainer, reference in pairs * 2:
        assert_same(trainer.step(x), reference.plain(x))
    assert [float(trainer.gain) for trainer, _ in pairs] == [2.0, 1.5]
    assert_recomputed(capsys)


def test_a_method_does_not_keep_its_instance_alive():
    trainer = Trainer(0.0)
    trainer.step(activations())
    references = weakref.ref(trainer), weakref.ref(trainer.gain)
    del trainer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.costly
def test_variables_and_ragged_tensors_among_the_arguments(capsys):
    result = namedtuple("Result", "slope extras")

    def step(inputs, variable, *, shift=None, rows=None):
        x = inputs["x"] * inputs["scales"][0] * variable + (0 if shift is None else shift)
        return result(slope(x), {"none": None, "sums": tf.reduce_sum(rows, 1), "rows": rows * 2})

    args = {"x": activations().numpy(), "scales": [np.float32(0.5)]}, tf.Variable(2.0)
    kwargs = {"shift": tf.constant(1.0), "rows": tf.ragged.constant([[1, 2], [3]])}
    actual = lowtide.function(step, "min")(*args, **kwargs)
    assert actual.extras.pop("rows").to_list() == [[2, 4], [6]]
    expected = step(*args, **kwargs)
    del expected.extras["rows"]
    assert_same(actual, expected)
    assert_recomputed(capsys)


def test_variables_created_by_the_first_call_serve_later_shapes(capsys):
    def train(transform):
        keras.utils.set_random_seed(0)
        layer = keras.layers.Dense(WIDTH)
        step = transform(lambda x: slope(x, layer))
        return [step(activations(rows)) for rows in (ROWS, ROWS // 2)], layer.get_weights()

    assert_same(train(lowtide.function("min")), train(tf.function))
    assert_recomputed(capsys)


def test_python_control_flow_on_tensors_is_converted(capsys):
    def step(x, flip):
        gradient = slope(x)
        if flip:
            gradient = -gradient
        return gradient

    planned, x = lowtide.function(step, "min"), activations()
    for flip in map(tf.constant, (True, False)):
        assert_same(planned(x, flip), step(x, flip))
    assert_recomputed(capsys)


def test_effects_in_cond_and_while_loop_happen_once(capsys):
    count = tf.Variable(0)

    def counted(h):
        count.assign_add(1)
        return tf.cos(h)

    def middle(h):
        h = tf.cond(count < 3, lambda: counted(h), lambda: h)
        return tf.while_loop(lambda i, _: i < 2, lambda i, t: (i + 1, counted(t)), (0, h))[1]

    def run(step):
        count.assign(0)
        return [(step(activations(), middle), count.numpy()) for _ in range(2)]

    actual = run(lowtide.function(slope, "min"))
    assert [total for _, total in actual] == [3, 5]
    assert_same(actual, run(slope))
    assert_recomputed(capsys)


@pytest.mark.costly
def test_a_size_known_only_at_run_time_is_estimated_with_one_notice():
    def step(x):
        return slope(tf.boolean_mask(x, x[:, 0] > 0))

    planned, x = lowtide.function(step, "min"), activations()
    with pytest.warns(lowtide.LowtideWarning, match="known only at run time") as caught:
        results = [planned(x), planned(-x)]
    assert sum("rests on estimates" in str(warning.message) for warning in caught) == 1
    assert_same(results, [step(x), step(-x)])
    assert lowtide.explain(planned, x).guesses


@pytest.mark.slow
def test_only_so_many_plans_are_kept():
    graphs = weakref.WeakSet()

    @lowtide.function("min")
    def step(x):
        graphs.add(x.graph if x.shape[0] else None)  # so that each size needs its own trace
        return slope(x, depth=3)

    lengths = range(ROWS + CAPACITY + 4, ROWS, -1)
    with pytest.warns(lowtide.LowtideWarning, match="different shapes"):
        sizes = [len(step(activations(rows))) for rows in lengths]
    assert sizes == list(lengths)
    gc.collect()
    assert 0 < len(graphs) <= CAPACITY
    evicted = activations(lengths[0])
    assert_same(step(evicted), slope(evicted, depth=3))


def test_one_trace_with_open_sizes_serves_further_lengths_under_a_plan(capsys):
    traced = []

    def step(x):
        traced.append(x.shape)
        return slope(x)

    report = lowtide.explain(slope, activations(), budget=None)
    planned = lowtide.function(step, (report.minimum + report.plain_peak) // 2)
    for rows in range(ROWS, ROWS - 100, -10):
        assert_same(planned(activations(rows)), slope(activations(rows)))
    assert "more time a step" in capsys.readouterr().err
    assert [shape[0] for shape in traced] == [ROWS, ROWS - 10, None]


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    "is_short",
    [
        lambda x: x.shape[0] == 1,
        lambda x: x.shape == (1,),
        lambda x: tuple(x.shape) == (1,),
        lambda x: x.shape.as_list() == [1],
        lambda x: int(x.shape[0]) < 2,
        lambda x: x.shape.dims[0].value == 1,
        lambda x: x.shape.is_compatible_with([1]),
        lambda x: str(x.shape) == "(1,)",
        lambda x: isinstance(size := keras.ops.shape(x)[0], int) and size == 1,
        lambda x: tf.keras.backend.int_shape(x) == (1,),
        lambda x: np.array_equal(tf.get_static_value(tf.shape(x)), [1]),
    ],
)
@pytest.mark.sample(3)
def test_a_step_that_looks_at_a_size_is_traced_for_each(is_short, jit_compile):
    @lowtide.function("1GB", jit_compile=jit_compile)
    def step(x):
        return -x if is_short(x) else x

    signs = [int(step(tf.ones([length]))[0]) for length in range(12, 0, -1)]
    assert signs == [1] * 11 + [-1]


@pytest.mark.parametrize("lengths", [(520, 530, 1000, 990), (520, 1024, 1000)], ids=str)
@pytest.mark.filterwarnings("ignore:.*planned to leave room")
def test_a_tensor_that_is_larger_for_a_shorter_input_keeps_the_budget(lengths):
    weight, budget = tf.Variable(tf.eye(32) / 5), 40 * 2**20

    @lowtide.function(budget)
    def step(x):
        with tf.GradientTape() as tape:
            h = x[:, tf.shape(x)[1] // 512 * 512 :]
            for _ in range(4):
                h += tf.nn.softmax(h @ weight @ tf.linalg.matrix_transpose(h)) @ h / 10
            loss = tf.reduce_sum(h**2)
        return tape.gradient(loss, weight)

    for length in lengths:
        x = tf.ones((8, length, 32))
        assert added_by(lambda x=x: step(x)).added <= budget


def test_many_shapes_with_ample_room_are_not_each_traced():
    traced = []

    @lowtide.function("1GB")
    def step(x):
        traced.append(x.shape)
        return tf.reduce_sum(x)

    lengths = range(1, 2 * CAPACITY)
    assert [int(step(tf.ones([length]))) for length in lengths] == list(lengths)
    assert len(traced) < CAPACITY


@pytest.mark.parametrize("budget", ["min", "1GB"])
@pytest.mark.parametrize("seed", [None, 7], ids=["global seed", "own seed"])
@pytest.mark.sample
def test_a_new_shape_does_not_restart_a_random_stream(budget, seed):
    tf.random.set_seed(0)

    @lowtide.function(budget)
    def step(x):
        return slope(x), tf.random.uniform([4], seed=seed)

    # Enough shapes to reach whatever a function does once it has met many.
    lengths = [ROWS, *range(ROWS, ROWS - 12, -1), ROWS]
    draws = {step(activations(rows))[1].numpy().tobytes() for rows in lengths}
    assert len(draws) == len(lengths)


def test_forward_and_backward_see_the_same_unseeded_draw(capsys):
    tf.random.set_seed(None)

    @lowtide.function("min")
    def step(x):
        noise = tf.random.uniform(tf.shape(x))
        return slope(x, lambda h: h * noise), noise

    x = activations()
    (gradient, noise), (_, later) = step(x), step(x)
    assert_same(gradient, slope(x, lambda h: h * noise))
    assert float(tf.reduce_mean(noise)) == pytest.approx(0.5, abs=0.01)
    assert not np.array_equal(noise, later)
    assert_recomputed(capsys)


def test_an_assertion_in_the_step_still_fails_it():
    @lowtide.function("min")
    def step(x):
        tf.debugging.assert_less(x[0, 0], 100.0, "too large")
        return slope(x)

    assert_same(step(activations()), slope(activations()))
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        step(activations() + 1000)


def test_inside_tf_function(capsys):
    planned = lowtide.function(slope, "min")
    assert_same(tf.function(lambda x: planned(x) + 1)(activations()), slope(activations()) + 1)
    assert_recomputed(capsys)


def test_a_gradient_from_outside_is_an_error_and_not_none():
    planned, x = lowtide.function(slope, "min"), activations()
    with tf.GradientTape() as tape:
        tape.watch(x)
        out = planned(x)
    with pytest.raises(lowtide.UnsupportedError, match="Move the tape"):
        tape.gradient(out, x)


def test_an_impossible_budget_changes_nothing_and_its_minimum_works(capsys):
    trainer, x = Trainer(0.0), activations()
    with pytest.raises(lowtide.BudgetError) as caught:
        lowtide.function(trainer.plain, "1MB")(x)
    assert float(trainer.gain) == 0
    assert_same(lowtide.function(trainer.plain, caught.value.minimum)(x), slope(x))
    assert_recomputed(capsys)


def test_asking_for_a_value_is_named_by_its_line():
    def helper(x):
        return x / x.numpy().max()

    with pytest.raises(lowtide.TraceError) as caught:
        lowtide.function(lambda x: helper(x) + 1)(activations())
    assert f'{__file__}", line {line_of(helper, "numpy")}' in str(caught.value)


def test_an_unrolled_loop_is_refused_while_it_is_traced(monkeypatch):
    monkeypatch.setattr(tracing, "MOST_OPERATIONS", 100)

    def endless(x):
        while True:
            x = tf.sin(x)

    with pytest.raises(lowtide.UnsupportedError, match=r"over 100 operations.*scan"):
        lowtide.function(endless)(tf.ones(3))
