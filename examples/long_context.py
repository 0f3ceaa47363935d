"""A stock causal Transformer on a long sequence, whose attention and logits are run in slices.

python examples/long_context.py
"""

import keras
import numpy as np
from keras import layers

import lowtide


def transformer(length, blocks, width, vocabulary, heads=4):
    """Build it as anyone would: each block scores all pairs, and the head makes all logits."""
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(vocabulary, width)(tokens)
    for _ in range(blocks):
        y = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(heads, width // heads, dropout=0.1)
        x = x + attention(y, y, use_causal_mask=True)
        y = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(y)
    model = keras.Model(tokens, layers.Dense(vocabulary)(layers.LayerNormalization()(x)))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def main(length=4096, blocks=4, width=128, vocabulary=32768, budget="500MB", epochs=3):
    keras.utils.set_random_seed(0)
    text = np.random.default_rng(0).integers(vocabulary, size=(1, length + 1), dtype="int32")
    x, y = text[:, :-1], text[:, 1:]
    model = transformer(length, blocks, width, vocabulary)

    lowtide.limit(model, budget)  # The logits alone are 537 MB in the plain step.

    report = lowtide.explain(model, x, y)
    print(report)
    history = model.fit(x, y, batch_size=1, epochs=epochs, verbose=2)
    return report, history.history["loss"]


if __name__ == "__main__":
    main()
