"""The benchmark models. Each builder returns a compiled model and one batch for it."""

import functools

import keras
import numpy as np
from keras import layers

LOSS = "sparse_categorical_crossentropy"


def _classification(model, batch, loss=LOSS):
    random = np.random.default_rng(0)
    *label_shape, classes = model.output_shape[1:]
    x = random.random((batch, *model.input_shape[1:]), dtype="float32")
    model.compile("adam", loss)
    return model, x, random.integers(classes, size=(batch, *label_shape), dtype="int32")


def application(name, batch=16, size=224):
    build = getattr(keras.applications, name)
    return _classification(build(weights=None, input_shape=(size, size, 3)), batch)


def densenet(blocks=(16, 16, 16), growth=12, batch=64, size=32, spelling="pair"):
    """DenseNet-BC. `spelling` is "pair" for concat([x, new]) or "list" for concat(features)."""

    def unit(x, filters, kernel):
        x = layers.ReLU()(layers.BatchNormalization()(x))
        return layers.Conv2D(filters, kernel, padding="same", use_bias=False)(x)

    inputs = keras.Input((size, size, 3))
    x = layers.Conv2D(2 * growth, 3, padding="same", use_bias=False)(inputs)
    for index, count in enumerate(blocks):
        if index:
            x = unit(x, x.shape[-1] // 2, 1)
            x = layers.AveragePooling2D(2)(x) if x.shape[1] > 8 else x
        features = [x]
        for _ in range(count):
            features.append(unit(unit(x, 4 * growth, 1), growth, 3))
            x = layers.Concatenate()([x, features[-1]] if spelling == "pair" else list(features))
    x = layers.GlobalAveragePooling2D()(layers.ReLU()(layers.BatchNormalization()(x)))
    return _classification(keras.Model(inputs, layers.Dense(10, activation="softmax")(x)), batch)


def unet(batch=16, size=128, width=32, depth=4):
    def block(x, filters):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    x = inputs = keras.Input((size, size, 3))
    skips = []
    for level in range(depth):
        skips.append(block(x, width << level))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, width << depth)
    for level in reversed(range(depth)):
        x = layers.Conv2DTranspose(width << level, 2, strides=2)(x)
        x = block(layers.Concatenate()([x, skips[level]]), width << level)
    return _classification(keras.Model(inputs, layers.Conv2D(4, 1, activation="softmax")(x)), batch)


def transformer(
    batch=4, length=512, blocks=8, width=256, heads=8, vocabulary=4096, dropout=0.1, causal=False
):
    model = language_model(length, blocks, width, heads, vocabulary, dropout, causal)
    model, _, tokens = _classification(model, batch, model.loss)
    return model, np.roll(tokens, 1, axis=1), tokens


def language_model(length, blocks, width, heads, vocabulary, dropout=0.1, causal=False):
    """Build a compiled Transformer. Without a `length` it takes any."""
    inputs = keras.Input((length,), dtype="int32")
    x = layers.Embedding(vocabulary, width)(inputs)
    for _ in range(blocks):
        y = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(heads, width // heads, dropout=dropout)
        y = attention(y, y, use_causal_mask=causal)
        x = x + layers.Dropout(dropout)(y)
        y = layers.Dense(4 * width, activation="gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dropout(dropout)(layers.Dense(width)(y))
    model = keras.Model(inputs, layers.Dense(vocabulary)(layers.LayerNormalization()(x)))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def chain(batch=4096, depth=200, width=256):
    hidden = [layers.Dense(width, activation="tanh") for _ in range(depth)]
    model = keras.Sequential([keras.Input((width,)), *hidden])
    model.compile("adam", "mse")
    x = np.random.default_rng(0).standard_normal((batch, width), dtype="float32")
    return model, x, np.tanh(x)


def pointnet(batch=32, points=2048, width=1024):
    """Build a PointNet without BatchNormalization: one MLP for each point, then their maximum."""
    shared = [layers.Dense(units, activation="relu") for units in (64, 128, width)]
    head = [layers.Dense(256, activation="relu"), layers.Dense(40, activation="softmax")]
    model = keras.Sequential(
        [keras.Input((points, 3)), *shared, layers.GlobalMaxPooling1D(), *head]
    )
    return _classification(model, batch)


def many_classes(batch=1536, classes=100_000, width=64):
    """Build a small MLP whose logits are far larger than all its other activations."""
    hidden = [layers.Dense(units, activation="relu") for units in (512, width)]
    model = keras.Sequential([keras.Input((256,)), *hidden, layers.Dense(classes)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return _classification(model, batch, loss)


def additive(batch=8, length=256, width=128):
    """Build a sequence classifier with Bahdanau's attention, which has a vector for each pair."""
    inputs = keras.Input((length, 32))
    query, value = (layers.Conv1D(width, 5, padding="same")(inputs) for _ in range(2))
    x = layers.Concatenate()([query, layers.AdditiveAttention()([query, value])])
    outputs = layers.Dense(10, activation="softmax")(layers.GlobalAveragePooling1D()(x))
    return _classification(keras.Model(inputs, outputs), batch)


def lstm(batch=288, length=400, features=16, units=256):
    """Build a sequence classifier that reads an LSTM's last output."""
    recurrent = layers.LSTM(units, dropout=0.1)
    head = layers.Dense(10, activation="softmax")
    return _classification(
        keras.Sequential([keras.Input((length, features)), recurrent, head]), batch
    )


def conv_lstm(batch=1, frames=64, size=64, filters=32):
    """Build a classifier of videos."""
    recurrent = layers.ConvLSTM2D(filters, 3, padding="same")
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10, activation="softmax")]
    video = keras.Input((frames, size, size, 3))
    return _classification(keras.Sequential([video, recurrent, *head]), batch)


def tagger(batch=256, length=128, units=256, words=1000, tags=10):
    """Build two bidirectional GRUs that label each word of sentences with padding."""
    tokens = keras.Input((length,), dtype="int32")
    x, mask = layers.Embedding(words, 64)(tokens), keras.ops.not_equal(tokens, 0)
    for _ in range(2):
        x = layers.Bidirectional(layers.GRU(units, return_sequences=True))(x, mask=mask)
    model = keras.Model(tokens, layers.Dense(tags, activation="softmax")(x))
    model.compile("adam", LOSS)
    random = np.random.default_rng(0)
    is_word = np.arange(length) < random.integers(length // 2, length + 1, (batch, 1))
    x = random.integers(1, words, (batch, length), "int32") * is_word
    return model, x, random.integers(0, tags, (batch, length), "int32")


class ScannedBlocks(layers.Layer):
    """Transformer blocks whose weights are stacked and run by `lax.scan`, as in Flax. JAX only."""

    def __init__(self, blocks, heads):
        super().__init__()
        self.blocks, self.heads = blocks, heads

    def build(self, shape):
        width = shape[-1]
        sizes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        start = keras.initializers.RandomNormal(stddev=0.02)
        self.kernels = [self.add_weight((self.blocks, *size), start) for size in sizes]

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        import jax

        def block(x, kernels):
            joint, merge, up, down = kernels
            parts = (jax.nn.standardize(x) @ joint).reshape(*x.shape[:2], 3, self.heads, -1)
            attended = jax.nn.dot_product_attention(
                *jax.numpy.unstack(parts, axis=2), is_causal=True
            )
            x += attended.reshape(x.shape) @ merge
            return x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down, None

        return jax.lax.scan(block, x, [kernel.value for kernel in self.kernels])[0]


def scanned(batch=4, length=256, blocks=24, width=256, heads=4, words=1000):
    """Build a language model whose blocks are stacked with `lax.scan`."""
    stack = [layers.Embedding(words, width), ScannedBlocks(blocks, heads)]
    head = layers.Dense(words, activation="softmax")
    model = keras.Sequential([keras.Input((length,), dtype="int32"), *stack, head])
    model.compile("adam", LOSS)
    tokens = np.random.default_rng(0).integers(0, words, (2, batch, length), "int32")
    return model, *tokens


MODELS = {
    "densenet121": lambda: application("DenseNet121"),
    "densenet-bc-100": densenet,
    "resnet50": lambda: application("ResNet50"),
    "unet": unet,
    "transformer": transformer,
    "chain": chain,
}
# Each of these makes a large tensor and then reduces it, so recomputing alone saves little.
SLICEABLE = {
    "transformer": functools.partial(transformer, causal=True),
    "long-context": functools.partial(
        transformer,
        batch=1,
        length=4096,
        blocks=4,
        width=128,
        heads=4,
        vocabulary=32768,
        causal=True,
    ),
    "pointnet": pointnet,
    "many-classes": many_classes,
    "additive": additive,
}


class Blocks(keras.Model):
    """A subclassed stack of Conv + BatchNorm + Dropout blocks, for eager tapes."""

    def __init__(self, count=16, width=64, wrap=lambda block: block):
        super().__init__()
        self.stem = layers.Conv2D(width, 3, padding="same")
        self.blocks = [Block(width) for _ in range(count)]
        self.pool, self.head = layers.GlobalAveragePooling2D(), layers.Dense(10)
        self.wrap = wrap

    def call(self, x, training=False):
        x = self.stem(x)
        for block in self.blocks:
            x = self.wrap(functools.partial(block, training=training))(x)
        return self.head(self.pool(x))


class Block(layers.Layer):
    def __init__(self, width):
        super().__init__()
        self.conv = layers.Conv2D(width, 3, padding="same")
        self.norm, self.dropout = layers.BatchNormalization(), layers.Dropout(0.1)

    def call(self, x, training=False):
        x = keras.ops.relu(self.norm(self.conv(x), training=training))
        return self.dropout(x, training=training)


RECURRENT = {"lstm": lstm, "conv-lstm": conv_lstm, "tagger": tagger, "scanned": scanned}
