"""Checkpointed and limited calls beside other threads, which share generators and layers."""

import gc
import queue
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import random as uniform

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, stack
from numpy.random import normal
from processes import run_python

import lowtide
from lowtide.backends.tensorflow.checkpoint import generators

X = tf.constant(np.random.default_rng(0).normal(size=(512, 8)), "float32")
BUDGETS = pytest.mark.parametrize("budget", [None, "min"])


def gradients(fn, weights=()):
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = fn(X)
    return y, tape.gradient(y, [X, *weights])


def seed():
    random.seed(0)
    np.random.seed(0)
    tf.random.set_seed(0)


@contextmanager
def loader():
    """Yields a function that has another thread draw at once, and a list for what it drew.

    The list is filled at the end, since a plan depends on the lists that its function can reach.
    """
    drawn, arrivals = [], queue.SimpleQueue()

    def draw():
        arrivals.put([random.random(), np.random.random(), float(tf.random.uniform([]))])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda: pool.submit(draw).result(), drawn
    drawn += (arrivals.get() for _ in range(arrivals.qsize()))


@BUDGETS
def test_a_loaders_random_streams_go_on(budget):
    seed()
    with loader() as (load, drawn):
        block = lowtide.checkpoint(lambda x: (load(), tf.sin(x))[1], budget)
        for _ in range(3):
            assert_same(gradients(block), gradients(tf.sin))
            load()
    seed()
    with loader() as (load, expected):
        for _ in drawn:
            load()
    assert drawn == expected


def shuffled():
    columns = np.arange(8, dtype="float32")
    np.random.shuffle(columns)
    return columns


def changed_in_place():
    noise = np.random.rand(8)
    noise += 1
    return noise


DRAWS = {
    "python": lambda: random.gauss(0, 1),
    "numpy": lambda: np.random.normal(size=8),
    "large": lambda: np.random.normal(size=X.shape),
    "imported": lambda: uniform() + normal(),
    "shuffled": shuffled,
    "changed_in_place": changed_in_place,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_block_that_draws_beside_a_loader(draw):
    with loader() as (load, drawn):

        def noisy(x):
            load()
            return x * np.float32(draw())

        nested = lowtide.checkpoint(lambda x: lowtide.checkpoint(noisy)(noisy(x)))
        y, (slope,) = gradients(nested)
        load()
    assert_same(slope * X, y)
    assert len(np.unique(drawn)) == np.size(drawn)


@BUDGETS
@pytest.mark.parametrize("name", ["numpy", "imported", "shuffled"])
@pytest.mark.filterwarnings("ignore:.*cannot be planned")
def test_seeded_draws_are_the_plain_ones_while_another_thread_waits(name, budget):
    def steps(wrap):
        seed()
        block = wrap(lambda x: tf.sin(x * np.float32(DRAWS[name]())))
        return gradients(block), gradients(block), random.random(), np.random.random()

    with loader():
        assert_same(steps(lambda fn: lowtide.checkpoint(fn, budget)), steps(lambda fn: fn))


def like_a_library(x):
    return tf.sin(x * np.random.mtrand._rand.normal())


@BUDGETS
@pytest.mark.filterwarnings("ignore:.*cannot be planned")
def test_a_generator_that_is_reached_directly_is_wound_back_only_when_alone(budget, monkeypatch):
    def steps(block):
        seed()
        return gradients(block), gradients(block), np.random.random()

    with loader(), pytest.raises(lowtide.ReplayError, match="while other threads run"):
        steps(lowtide.checkpoint(like_a_library, budget))
    monkeypatch.setattr(generators, "_is_only_thread", lambda: True)  # earlier tests leave some
    assert_same(steps(lowtide.checkpoint(like_a_library, budget)), steps(like_a_library))


@pytest.mark.slow
def test_a_fresh_process_counts_as_alone():
    run_python("""
        import lowtide.backends.tensorflow.backend, lowtide.backends.tensorflow.tape.tapes
        from lowtide.backends.tensorflow.checkpoint import generators
        assert generators._is_only_thread()
    """)


def test_a_data_pipeline_counts_as_another_thread(monkeypatch):
    monkeypatch.setattr("sys._current_frames", lambda: {0: None})
    data = tf.data.Dataset.from_generator(list, output_signature=tf.TensorSpec([]))
    assert not generators._is_only_thread()
    del data


def test_seeds_that_a_trace_draws_to_build_layers_are_used_up():
    def step(wrap):
        seed()
        made = []

        def block(x):
            made[:] = made or [keras.layers.Dense(4)]
            return made[0](x)

        return gradients(wrap(block)), random.random()

    assert_same(step(lambda fn: lowtide.checkpoint(fn, "min")), step(lambda fn: fn))


def test_two_threads_that_leave_a_model_in_the_order_they_entered(library):
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))
    role = threading.local()

    class Meeting(library.layers.Layer):
        def call(self, x):
            if hasattr(role, "arrived"):
                role.arrived.set()
                assert role.awaited.wait(60)
            return x

    def run(arrived, awaited):
        role.arrived, role.awaited = arrived, awaited
        try:
            return gradients(checkpointed, model.trainable_variables)
        finally:
            first_is_out.set()

    model = stack(library, Meeting())
    expected, checkpointed = gradients(model, model.trainable_variables), lowtide.checkpoint(model)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, first_is_in, second_is_in)
        assert first_is_in.wait(60)
        bystander = gradients(model, model.trainable_variables)
        second = pool.submit(run, second_is_in, first_is_out)
        assert_same([first.result(), second.result(), bystander], [expected] * 3)
    assert not any("call" in vars(layer) for layer in model.layers)


def test_threads_are_counted_without_a_collection_which_could_deadlock(monkeypatch):
    collecting, frames = [], sys._current_frames
    monkeypatch.setattr(
        sys, "_current_frames", lambda: collecting.append(gc.isenabled()) or frames()
    )
    x = tf.Variable(2.0)
    with tf.GradientTape() as tape:
        y = lowtide.checkpoint(tf.square)(x)
    assert float(tape.gradient(y, x)) == 4
    assert set(collecting) == {False}
    assert gc.isenabled()
