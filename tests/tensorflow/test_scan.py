"""`scan` with TensorFlow's tapes, graphs, variables and random streams."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from fault_cases import unwrapped
from helpers import added_by, assert_same, each_mode
from processes import run_python
from rollouts import X, network, python_loop

import lowtide


@each_mode
def test_stateful_draws_are_new_in_each_step_and_the_same_when_it_runs_again(transform):
    def f(carry, _):
        draw = tf.cond(carry[0] > -1, lambda: tf.random.uniform([500]), lambda: tf.zeros([500]))
        draw *= tf.nn.dropout(tf.ones([500]), 0.1) + 0.5
        return carry * draw, draw

    def step():
        start = tf.ones([500])
        with tf.GradientTape() as tape:
            tape.watch(start)
            final, draws = lowtide.scan(f, start, length=6, snapshots=2)
        return final, draws, tape.gradient(final, start)

    step = transform(step)
    (final, draws, gradient), (_, later, _) = step(), step()
    assert_same(gradient, final)
    assert len({*draws[:, 0].numpy(), *later[:, 0].numpy()}) == 12
    assert np.mean(draws) == pytest.approx(0.75, abs=0.05)


@pytest.mark.costly
def test_a_persistent_tape_a_tape_outside_the_graph_and_changed_weights():
    def gradients(loop, wrap):
        model = network(keras)
        forward = wrap(lambda: loop(lambda h, x: (model(h + x), h), X[0], X, snapshots=3))
        forward()
        with tf.GradientTape(persistent=True) as tape:
            final, ys = forward()
        model.weights[0].assign(model.weights[0] * 2)
        return [tape.gradient(y, model.trainable_variables) for y in (final, ys, final)]

    expected = gradients(python_loop, unwrapped)
    assert_same(gradients(lowtide.scan, unwrapped), expected)
    assert_same(gradients(lowtide.scan, tf.function), expected)


def test_an_unused_result_gives_neither_nan_nor_zeros():
    used, unused = tf.Variable(2.0), tf.Variable(0.0)
    with tf.GradientTape() as tape:
        final, _ = lowtide.scan(lambda c, _: (c * used, tf.sqrt(c * unused)), 1.0, length=3)
    assert_same(tape.gradient(final, [used, unused]), [tf.constant(12.0), None])


def test_an_equal_step_compiles_once():
    from lowtide.backends.tensorflow.loops import call as loop_call

    def power(factor):
        def f(carry, _):
            return tf.cond(carry > 0, lambda: carry * factor, lambda: carry), None

        return float(lowtide.scan(f, 1.0, length=3)[0]), next(reversed(loop_call._compiled))

    (first, key), (second, other), (third, again) = map(power, (2.0, 3.0, 2.0))
    assert (first, second, third) == (8, 27, 8)
    assert key == again != other


@pytest.mark.costly
def test_a_length_that_is_known_only_at_run_time_and_a_scan_in_a_scan():
    def gradient(loop, length):
        def outer(carry, _):
            return loop(lambda c, _: (tf.sin(c) * carry, None), carry, length=3, snapshots=1)[
                0
            ], None

        with tf.GradientTape() as tape:
            tape.watch(X)
            final, _ = loop(outer, X, length=length, snapshots=2)
        return tape.gradient(final, X)

    traced = tf.function(lambda length: gradient(lowtide.scan, length))
    for length in (2, 3):
        assert_same(traced(tf.constant(length)), gradient(python_loop, length))


def test_in_an_exported_graph(tmp_path):
    def gradient(fn):
        with tf.GradientTape() as tape:
            tape.watch(X)
            result = fn(X)
        return tape.gradient(result, X)

    def rollout(loop):
        return lambda xs: loop(lambda c, x: (tf.sin(c + x), c), xs[0], xs, truncate=5)[1]

    module = tf.Module()
    module.f = tf.function(rollout(lowtide.scan), input_signature=[tf.TensorSpec(X.shape)])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_same(tf.convert_to_tensor(gradient(loaded.f)), gradient(rollout(python_loop)))


@pytest.mark.costly
def test_with_eager_execution_disabled():
    code = """
        import tensorflow as tf, lowtide
        tf.compat.v1.disable_eager_execution()
        gain, calls = tf.Variable(2.0), tf.Variable(0)
        def f(carry, _):
            calls.assign_add(1)
            return carry * gain, None
        final, _ = lowtide.scan(f, 1.0, length=5, snapshots=2)
        with tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.global_variables_initializer())
            print(*session.run([final, *tf.gradients(final, gain)]), session.run(calls))
    """
    assert run_python(code).split() == ["32.0", "80.0", "5"]


def test_a_step_that_cannot_run_again_is_refused_before_it_runs():
    numbers, gain = iter(tf.data.Dataset.range(9, output_type=tf.float32)), tf.Variable(1.0)
    with tf.GradientTape(), pytest.raises(lowtide.UnsupportedError, match="IteratorGetNext"):
        lowtide.scan(lambda c, _: (c * gain * next(numbers), None), 1.0, length=3)
    assert next(numbers) == 0


def test_two_loops_under_a_global_seed_draw_different_numbers():
    def draws():
        return lowtide.scan(lambda c, _: (c, tf.random.uniform([])), 0, length=3)[1]

    runs = []
    for _ in range(2):
        tf.random.set_seed(1)
        runs.append(np.ravel(tf.function(lambda: (draws(), draws()))()))
    assert len(set(runs[0])) == 6
    assert_same(*runs, 0)


def test_under_xla_a_loop_that_swaps_is_plain_and_says_so(tmp_path):
    def gradient(loop):
        with tf.GradientTape() as tape:
            tape.watch(X)
            _, ys = loop(lambda c, x: (tf.sin(c + x), c), X[0], X)
        return tf.convert_to_tensor(tape.gradient(ys, X))

    compiled = tf.function(gradient, jit_compile=True)
    with pytest.warns(lowtide.LowtideWarning, match="under XLA"):
        assert_same(compiled(lambda *a: lowtide.scan(*a, swap=tmp_path)), gradient(python_loop))


@pytest.mark.costly
def test_a_limited_model_in_the_step_lends_its_budget():
    model, start = lowtide.limit(network(keras, width=64, hidden=256), "16MiB"), tf.ones((1024, 64))

    def step():
        with tf.GradientTape() as tape:
            final, _ = lowtide.scan(lambda h, _: (model(h), None), start, length=40)
        return tape.gradient(final, model.trainable_variables)

    assert added_by(step).added <= 16 * 2**20 < 40 * 1024 * 256 * 4


class Particle(tf.experimental.ExtensionType):
    position: tf.Tensor
    name: str


def test_an_extension_type_can_be_carried():
    rate = tf.Variable(2.0)
    with tf.GradientTape() as tape:
        start = Particle(tf.constant(1.0), "first")
        last, _ = lowtide.scan(
            lambda p, _: (Particle(p.position * rate, p.name), None), start, None, 4
        )
    assert (float(last.position), last.name) == (16, "first")
    assert float(tape.gradient(last.position, rate)) == 32
