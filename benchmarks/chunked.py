"""The causal Transformer of zoo.py, as an expert would rewrite it by hand to save memory.

python benchmarks/chunked.py   compares its loss and gradients with the stock model's

Each half of a block is checkpointed, so a block keeps only its input and the attention's result.
Attention, and the head with the loss, run in checkpointed chunks of positions, one at a time.
Nothing runs forward more than twice, and a repeat draws the same dropout mask as the first run.
Like the stock layer, a chunk scores all keys and then masks the later ones.
"""

import functools

import keras
import numpy as np
import zoo
from keras import layers, ops

ON_JAX = keras.backend.backend() == "jax"
if ON_JAX:
    import jax
else:
    import tensorflow as tf


class ChunkedTransformer(keras.Model):
    """A compiled copy of `stock`, a causal `zoo.transformer`, that takes `chunk` positions at once.

    Its call returns the last block's result. The head is part of the loss.
    """

    def __init__(self, stock, chunk):
        super().__init__()
        if stock.input_shape[1] % chunk:
            raise ValueError(f"The length {stock.input_shape[1]} is no multiple of {chunk}.")
        attentions = [each for each in stock.layers if isinstance(each, layers.MultiHeadAttention)]
        self.chunk, self.depth, self.rate = chunk, len(attentions), attentions[0].dropout
        self.seeds = keras.random.SeedGenerator(0)
        table, *inner, scale, shift, kernel, bias = (v.numpy() for v in stock.trainable_weights)
        size = len(inner) // self.depth
        blocks = [inner[start : start + size] for start in range(0, len(inner), size)]
        if ON_JAX:  # A scan over the blocks would otherwise stack their weights in every step.
            blocks = [[np.stack(same) for same in zip(*blocks, strict=True)]]
        self.table = self._copy(table)
        self.blocks = [[self._copy(array) for array in block] for block in blocks]
        self.head = [self._copy(array) for array in (scale, shift, kernel, bias)]
        self.built = True
        self.compile(type(stock.optimizer).from_config(stock.optimizer.get_config()))

    def _copy(self, array):
        weight = self.add_weight(shape=array.shape, initializer="zeros")
        weight.assign(array)
        return weight

    def call(self, tokens, training=False):
        rate = self.rate if training else 0.0
        seed = self.seeds.next()

        def block(x, index, weights):
            own = _seed(seed, index, self.depth)
            first, second = _seed(own, 0, 2), _seed(own, 1, 2)
            attend = functools.partial(_attention, self.chunk, rate, first)
            mixed = _checkpoint(attend)(x, *weights[:8])
            return _checkpoint(functools.partial(_rest, rate, second))(x, mixed, *weights[8:])

        x = ops.take(self.table, tokens, axis=0)
        blocks = [[ops.convert_to_tensor(v) for v in weights] for weights in self.blocks]
        if ON_JAX:  # Outside a loop, XLA's CPU compiler merges each repeat with its first run.
            steps = ops.arange(self.depth), blocks[0]
            return jax.lax.scan(lambda x, step: (block(x, *step), None), x, steps)[0]
        for index, weights in enumerate(blocks):
            x = block(x, index, weights)
        return x

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        scale, shift, kernel, bias = (ops.convert_to_tensor(v) for v in self.head)
        labels = ops.reshape(y, (-1, y.shape[0] * self.chunk))

        def losses(index, rows, kernel, bias):
            logits = ops.matmul(rows, kernel) + bias
            return ops.sparse_categorical_crossentropy(labels[index], logits, from_logits=True)

        rows = ops.reshape(_norm(y_pred, scale, shift), (*labels.shape, -1))
        return ops.mean(_map_checkpointed(losses, rows, kernel, bias))


def _attention(chunk, rate, seed, x, scale, shift, *projections):
    """Return the heads' results, before the output projection."""
    x = _norm(x, scale, shift)
    query, key, value = (
        ops.einsum("btw,whd->bhtd", x, kernel) + bias[:, None]
        for kernel, bias in zip(projections[::2], projections[1::2], strict=True)
    )
    batch, heads, length, depth = query.shape

    def attend(index, queries, keys, values):
        visible = ops.arange(length) <= index * chunk + ops.arange(chunk)[:, None]
        scores = ops.matmul(queries, keys) + ops.where(visible, 0.0, -1e9)
        shares = _dropout(ops.softmax(scores), rate, _seed(seed, index, length // chunk))
        return ops.matmul(shares, values)

    chunks = ops.moveaxis(ops.reshape(query * depth**-0.5, (batch, heads, -1, chunk, depth)), 2, 0)
    mixed = _map_checkpointed(attend, chunks, ops.swapaxes(key, 2, 3), value)
    return ops.reshape(ops.transpose(mixed, (1, 0, 3, 2, 4)), (batch, length, heads * depth))


def _rest(rate, seed, x, mixed, out, out_bias, scale, shift, up, up_bias, down, down_bias):
    """Return the block's result, from its input and the heads' results."""
    y = ops.matmul(mixed, ops.reshape(out, (-1, out.shape[-1]))) + out_bias
    x = x + _dropout(y, rate, _seed(seed, 0, 2))
    y = keras.activations.gelu(ops.matmul(_norm(x, scale, shift), up) + up_bias)
    return x + _dropout(ops.matmul(y, down) + down_bias, rate, _seed(seed, 1, 2))


def _norm(x, scale, shift):
    mean, variance = ops.moments(x, axes=[-1], keepdims=True)
    return (x - mean) * ops.rsqrt(variance + 1e-3) * scale + shift


def _dropout(x, rate, seed):
    # On TensorFlow, Keras takes no tensor as a seed, so this is the function that it would call.
    drop = keras.random.dropout if ON_JAX else tf.nn.experimental.stateless_dropout
    return drop(x, rate, seed=seed) if rate else x


def _seed(seed, index, count):
    """Derive the seed for one of `count` parts from that of the whole."""
    return ops.stack([seed[0], seed[1] * count + ops.cast(index, seed.dtype)])


def _checkpoint(fn):
    return jax.checkpoint(fn, prevent_cse=False) if ON_JAX else tf.recompute_grad(fn)


def _map_checkpointed(fn, chunks, *shared):
    """Stack `fn(index, chunk, *shared)` over the chunks, and keep only the arguments."""
    if ON_JAX:
        steps = ops.arange(len(chunks)), chunks
        return jax.lax.map(lambda step: _checkpoint(fn)(*step, *shared), steps)

    # TensorFlow starts every operation that is ready, so chunks under tf.recompute_grad would
    # overlap. These loops take one chunk at a time in both directions.
    def loop(body, *sums):
        def step(index, stacked, sums):
            result, *terms = body(index)
            sums = [total + term for total, term in zip(sums, terms, strict=True)]
            return index + 1, stacked.write(index, result), sums

        count = chunks.shape[0]
        start = 0, tf.TensorArray(chunks.dtype, count), list(sums)
        _, stacked, sums = tf.while_loop(
            lambda i, *_: i < count, step, start, parallel_iterations=1
        )
        return stacked.stack(), *sums

    @tf.custom_gradient
    def mapped(chunks, *shared):
        def gradient(upstream):
            def repeat(index):
                given = [chunks[index], *shared]
                with tf.GradientTape() as tape:
                    tape.watch(given)
                    result = fn(index, *given)
                return tape.gradient(result, given, upstream[index])

            return loop(repeat, *map(tf.zeros_like, shared))

        return loop(lambda index: [fn(index, chunks[index], *shared)])[0], gradient

    return mapped(chunks, *shared)


def differences():
    """Return how far the loss and the gradients are from the stock model's, without dropout."""
    keras.utils.set_random_seed(0)
    sizes = {"batch": 2, "length": 24, "blocks": 2, "width": 16, "heads": 2, "vocabulary": 50}
    stock, x, y = zoo.transformer(**sizes, dropout=0.0, causal=True)
    random = np.random.default_rng(0)
    for weight in stock.trainable_weights:  # Biases of zero would hide a misplaced one.
        weight.assign(weight.numpy() + random.normal(0, 0.1, weight.shape))
    stock.compile(keras.optimizers.SGD(1.0), stock.loss)  # A step then subtracts the gradients.

    def flat(model):
        return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])

    peer = ChunkedTransformer(stock, chunk=8)
    before = flat(peer)
    expected, loss = stock.train_on_batch(x, y), peer.train_on_batch(x, y)
    after = flat(ChunkedTransformer(stock, chunk=8))
    error = np.linalg.norm(flat(peer) - after) / np.linalg.norm(before - after)
    return float(abs(loss / expected - 1)), float(error)


if __name__ == "__main__":
    of_loss, of_gradients = differences()
    print(f"The loss differs by {of_loss:.1e} and the gradients by {of_gradients:.1e}.")
    raise SystemExit(not (of_loss < 1e-5 and of_gradients < 1e-5))
