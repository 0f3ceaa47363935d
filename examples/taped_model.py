"""A subclassed model with BatchNormalization and Dropout, under an eager tape, within a budget.

python examples/taped_model.py
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import lowtide


class Network(keras.Model):
    def __init__(self, depth):
        super().__init__()
        self.convolutions = [layers.Conv2D(32, 3, padding="same") for _ in range(depth)]
        self.norms = [layers.BatchNormalization() for _ in range(depth)]
        self.dropout, self.head = layers.Dropout(0.1), layers.Dense(10)

    def call(self, x, training=False):
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = self.dropout(tf.nn.gelu(norm(convolution(x), training=training)), training=training)
        return self.head(tf.reduce_mean(x, axis=(1, 2)))


def gradients(prepare, depth, images, labels):
    """Of a fresh model, which has the same weights and dropout masks every time."""
    keras.utils.set_random_seed(0)
    model = Network(depth)
    model(images[:1])
    model = prepare(model)
    with lowtide.measure() as measured:
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        found = tape.gradient(loss, model.trainable_variables)
    return np.concatenate([np.ravel(gradient) for gradient in found]), measured.added


def main(depth=12, rows=32, budget="25%"):
    random = np.random.default_rng(0)
    images = tf.constant(random.random((rows, 48, 48, 3), dtype="float32"))
    labels = random.integers(10, size=rows)
    ways = {
        "plain": lambda model: model,
        "checkpoint": lowtide.checkpoint,  # takes any eager code
        "limit": lambda model: lowtide.limit(model, budget),  # traces the call, and plans it
    }
    results = {name: gradients(prepare, depth, images, labels) for name, prepare in ways.items()}
    expected = results["plain"][0]
    for name, (found, added) in results.items():
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        print(f"{name}: adds {added / 2**20:.0f} MiB, gradients differ by {error:.0e}")
    return results


if __name__ == "__main__":
    main()
