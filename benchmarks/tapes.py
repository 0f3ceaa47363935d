"""Eager tapes: a subclassed 16-block model, and a loop that feeds a model its own output.

python benchmarks/tapes.py [blocks] [loop]
"""

import statistics
import sys

import keras
import tensorflow as tf
import zoo
from harness import MIB

import lowtide


def stepper(model, forward, x):
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(forward(model, x))) + sum(model.losses)
        return tape.gradient(loss, model.trainable_variables)

    return step


def compare(title, steps, rounds=5):
    """The first is the plain model. The first round checks gradients and is not timed."""
    gradients = {
        name: tf.concat([tf.reshape(g, [-1]) for g in step()], 0) for name, step in steps.items()
    }
    measured = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            with lowtide.measure() as measurement:
                step()
            measured[name].append(measurement)
    memory = {name: max(m.added for m in found) for name, found in measured.items()}
    seconds = {
        name: statistics.median(m.seconds for m in found) for name, found in measured.items()
    }
    print(title)
    for name in steps:
        error = tf.norm(gradients[name] - gradients["plain"]) / tf.norm(gradients["plain"])
        print(
            f"| {name} | {memory[name] / MIB:.0f} MiB | 1/{memory['plain'] / memory[name]:.1f} "
            f"| {seconds[name] / seconds['plain']:.2f}x | {float(error):.0e} |"
        )


def blocks():
    x = tf.random.stateless_normal((16, 64, 64, 3), (0, 0))

    def step(wrap=None, prepare=lambda model: model):
        keras.utils.set_random_seed(0)
        model = zoo.Blocks()
        model(x[:1])
        model.wrap = wrap or model.wrap
        return stepper(prepare(model), lambda model, x: model(x, training=True), x)

    steps = {
        "plain": step(),
        "tf.recompute_grad on each block": step(
            lambda block: tf.recompute_grad(lambda t: block(t))
        ),
        "checkpoint on each block": step(lowtide.checkpoint),
        "checkpoint(model)": step(prepare=lowtide.checkpoint),
        'limit(model, "300MiB")': step(prepare=lambda model: lowtide.limit(model, "300MiB")),
    }
    compare("16 blocks of Conv, BatchNorm and Dropout, 16x64x64", steps, rounds=7)


def loop():
    def rollout(model, y):
        for _ in range(200):
            y = model(y)
        return y

    def model():
        keras.utils.set_random_seed(0)
        hidden = [
            keras.layers.Dense(512, "tanh", kernel_initializer="orthogonal") for _ in range(4)
        ]
        last = keras.layers.Dense(128, kernel_initializer=keras.initializers.Orthogonal(2))
        return keras.Sequential([keras.Input((128,)), *hidden, last])

    y = tf.random.stateless_normal((512, 128), (0, 0), stddev=0.1)
    limited = lowtide.limit(model(), "100MiB")
    steps = {
        "plain": stepper(model(), rollout, y),
        'limit(model, "100MiB")': stepper(limited, rollout, y),
    }
    compare("200 calls under one tape, batch 512", steps, rounds=1)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("blocks", "loop"):
        {"blocks": blocks, "loop": loop}[name]()
