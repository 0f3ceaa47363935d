"""Programs that take any size, with each kind of budget and means."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, sgd, state

import lowtide

WORDS, WIDTH = 50, 32
SIZES = [(16, 200), (16, 130), (16, 300), (16, 1), (16, 257), (3, 290), (1, 40)]


def tagger(keras):
    """It has attention, a strided convolution and a table of positions."""
    keras.utils.set_random_seed(0)
    layers = keras.layers

    class Positions(layers.Layer):
        def build(self, shape):
            self.table = self.add_weight(name="table", shape=(300, WIDTH))

        def call(self, x):
            return x + self.table[: tf.shape(x)[1]]

    tokens = keras.Input((None,), dtype="int32")
    x = Positions()(layers.Embedding(WORDS, WIDTH)(tokens))
    for _ in range(3):
        pooled = layers.Conv1D(WIDTH, 3, strides=8, padding="same", activation="relu")(x)
        x = layers.Add()([x, layers.MultiHeadAttention(1, WIDTH)(x, pooled)])
        x = layers.Dense(WIDTH, "tanh")(layers.LayerNormalization()(x))
    model = keras.Model(tokens, layers.Dense(WORDS, "softmax")(x))
    model.compile(sgd(keras), "sparse_categorical_crossentropy")
    return model


@pytest.mark.parametrize(
    ("budget", "options"),
    [("60%", {}), ("min", {"split": False}), ("min", {}), (None, {"swap": "disk"})],
    ids=["share", "min", "sliced", "swapped"],
)
@pytest.mark.filterwarnings("ignore:lowtide. (swapping saves|the peak rests on)")
@pytest.mark.sample
@pytest.mark.costly
def test_any_size_gives_the_plain_results(library, budget, options):
    tokens = [np.random.default_rng(0).integers(WORDS, size=size, dtype="int32") for size in SIZES]
    spec = tf.TensorSpec((None, None), tf.int32)
    pairs = [(each, each) for each in tokens]
    data = tf.data.Dataset.from_generator(lambda: pairs, output_signature=(spec, spec))
    models = tagger(library), lowtide.limit(tagger(library), budget, **options)
    for model in models:
        model.fit(data.repeat(), steps_per_epoch=len(SIZES), shuffle=False, verbose=0)
    assert_same(*map(state, models))
