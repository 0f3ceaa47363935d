"""A DenseNet block, whose memory is quadratic in its depth until it is limited.

python examples/dense_block.py
"""

import gc

import keras
import numpy as np
from keras import layers

import lowtide


def densenet(depth, side):
    """As anyone would write it: each concatenation is a tensor of its own."""
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((side, side, 3))
    for _ in range(depth):
        new = layers.Conv2D(12, 3, padding="same")(layers.ReLU()(layers.BatchNormalization()(x)))
        x = layers.Concatenate()([x, new])
    model = keras.Model(inputs, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def train(model, images, labels):
    """The loss after two steps, and the memory that the second one adds."""
    model.train_on_batch(images, labels)
    gc.collect()  # or the previous model might be freed in mid-measurement
    with lowtide.measure() as measured:
        loss = model.train_on_batch(images, labels)
    return float(loss), measured.added


def main(depths=(8, 16, 32), rows=16, side=32):
    random = np.random.default_rng(0)
    batch = random.random((rows, side, side, 3), dtype="float32"), random.integers(10, size=rows)
    for depth in depths:
        results = {
            "plain": train(densenet(depth, side), *batch),
            # "cheap" runs no convolution twice.
            "limited": train(
                lowtide.limit(densenet(depth, side), "min", recompute="cheap"), *batch
            ),
        }
        for name, (loss, added) in results.items():
            print(f"{depth} layers, {name}: a step adds {added / 2**20:.0f} MiB, loss {loss:.5f}")
    return results


if __name__ == "__main__":
    main()
