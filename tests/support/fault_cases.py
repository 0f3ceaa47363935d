"""Models on which memory-saving tools are known to give wrong numbers or to crash.

A case knows no entry point. Its builder takes a Keras package and `wrap`, which the model
applies to the block that holds the tricky part each time it calls that block:

    with case.seeded(keras):
        model = case.model(keras, wrap)
        for x, y in case.batches(3):
            ...  # train on the mean squared error plus model.losses
"""

from collections import namedtuple
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import framework as fw
import numpy as np
from helpers import precision, sgd

# Activations are ROWS x STEPS x WIDTH: large enough to be planned, even in half precision.
ROWS, STEPS, FEATURES, WIDTH, VOCABULARY = 256, 8, 4, 16, 20

_TOLERANCE = {"float64": 1e-9, "float32": 1e-4, "mixed_float16": 5e-3, "mixed_bfloat16": 4e-2}


def unwrapped(block):
    return block


def _numbers(random):
    return random.normal(size=(ROWS, STEPS, FEATURES))


def _tokens(random):
    """Sequences of different lengths, padded with zeros."""
    lengths = random.integers(1, STEPS + 1, (ROWS, 1))
    tokens = random.integers(1, VOCABULARY, (ROWS, STEPS))
    return (tokens * (np.arange(STEPS) < lengths)).astype("int32")


@dataclass(frozen=True)
class Case:
    build: Callable
    inputs: Callable = _numbers
    policy: str = "float64" if fw.has("float64") else "float32"
    built: bool = True
    """False if the first training step has to create the weights."""
    needs: tuple = ()
    """The abilities without which no budget can be planned for it."""

    @property
    def name(self):
        return self.build.__name__

    @property
    def tolerance(self):
        return _TOLERANCE[self.policy]

    @contextmanager
    def seeded(self, keras):
        """Build and train inside this: it sets the seeds and the dtype policy."""
        keras.utils.set_random_seed(0)
        with precision(keras, self.policy):
            yield

    def model(self, keras, wrap=unwrapped):
        model = self.build(keras, wrap)
        if self.built:
            model(fw.constant(self.batches(1)[0][0]))
        return model

    def optimizer(self, keras):
        if self.policy == "mixed_float16":
            return keras.mixed_precision.LossScaleOptimizer(sgd(keras), initial_scale=256.0)
        return sgd(keras)

    def batches(self, count):
        random = np.random.default_rng(0)
        dtype = "float64" if self.policy == "float64" else "float32"
        pairs = [(self.inputs(random), 1 + random.normal(size=(ROWS, 1))) for _ in range(count)]
        return [(x.astype(dtype) if x.dtype.kind == "f" else x, y.astype(dtype)) for x, y in pairs]


CASES: list[Case] = []


def case(**options):
    def register(build):
        CASES.append(Case(build, **options))
        return build

    return register


def _subclass(base, methods, parts):
    # An explicit build keeps Keras 3 from running `call` one more time to build the parts.
    instance = type("Custom", (base,), {"build": lambda self, input_shape: None, **methods})()
    for name, part in parts.items():
        setattr(instance, name, part)
    return instance


def _layer(keras, call, methods=(), **parts):
    """A subclassed layer with this `call`, and `parts` as its attributes."""
    return _subclass(keras.layers.Layer, {"call": call, **dict(methods)}, parts)


def _dense(keras, **options):
    # Tracing takes most of a test's time, and each variable adds to it.
    return keras.layers.Dense(WIDTH, activation="tanh", use_bias=False, **options)


def _sandwich(keras, *middle):
    """A block that hands neither `training` nor the mask to its layers; Keras has to."""

    def call(self, h):
        for layer in self.chain:
            h = layer(h)
        return h

    return _layer(keras, call, chain=[_dense(keras), *middle, _dense(keras)])


def _network(keras, middle, stem=None, **parts):
    """A model that runs `middle(model, h, training)` between a stem and a head.

    The layers after it give the planner a reason to drop what the block made.
    """

    def call(self, x, training=None):
        h = middle(self, self.stem(x), training)
        for layer in self.tail:
            h = layer(h)
        return self.head(self.pool(h))

    ends = {
        "stem": stem or _dense(keras),
        "tail": [keras.layers.Activation("tanh") for _ in range(4)],
        "pool": keras.layers.GlobalAveragePooling1D(),
        "head": keras.layers.Dense(1, use_bias=False, dtype=keras.backend.floatx()),
    }
    return _subclass(keras.Model, {"call": call}, ends | parts)


def _around(keras, wrap, block, stem=None):
    return _network(keras, lambda self, h, _: wrap(self.block)(h), stem, block=block)


# Wrong numbers without an error


@case()
def dropout(keras, wrap):
    layers = keras.layers.Dropout(0.5), _dense(keras), keras.layers.Dropout(0.2)
    return _around(keras, wrap, _sandwich(keras, *layers))


@case()
def attention_dropout(keras, wrap):
    def call(self, h, training=None):
        return h + self.attention(h, h, training=training)

    attention = keras.layers.MultiHeadAttention(2, WIDTH // 2, dropout=0.3)
    return _around(keras, wrap, _layer(keras, call, attention=attention))


@case()
def random_augmentation(keras, wrap):
    layers = keras.layers
    image = layers.Reshape((STEPS, WIDTH, 1))
    changes = layers.RandomFlip("horizontal"), layers.GaussianNoise(0.3)
    return _around(keras, wrap, _sandwich(keras, image, *changes, layers.Reshape((STEPS, WIDTH))))


@case()
def stateful_random(keras, wrap):
    import tensorflow as tf

    def call(self, h):
        h = h * tf.random.uniform(fw.shape(h), 0, 2, h.dtype, seed=1)
        return h * self.generator.normal(fw.shape(h), 1, 0.5, h.dtype)

    noise = _layer(keras, call, generator=tf.random.Generator.from_seed(2))
    return _around(keras, wrap, _sandwich(keras, noise))


@case()
def draw_with_a_constant_seed(keras, wrap):
    def drop(self, h):
        return fw.cast(fw.same_noise((STEPS, WIDTH)), h.dtype) * h

    return _around(keras, wrap, _sandwich(keras, _layer(keras, drop)))


@case()
def batch_norm(keras, wrap):
    return _around(keras, wrap, _sandwich(keras, keras.layers.BatchNormalization(momentum=0.5)))


@case()
def batch_norm_without_backward_pass(keras, wrap):
    def middle(self, h, training):
        wrap(self.block)(h, training=training)
        return h

    block = _sandwich(keras, keras.layers.BatchNormalization(momentum=0.5))
    return _network(keras, middle, block=block)


@case()
def inherited_training(keras, wrap):
    def call(self, h, training=None):
        return h * h if training else -h

    return _around(keras, wrap, _sandwich(keras, _layer(keras, call)))


@case()
def losses_and_metrics_in_call(keras, wrap):
    def call(self, h):
        h = self.dense(h)
        self.add_loss(fw.mean(fw.square(h - 0.5)))
        if fw.has("nested_metrics"):
            self.total.update_state(fw.mean(fw.square(h)))
        return h

    dense = _dense(keras, activity_regularizer=keras.regularizers.L2(1e-4))
    inner = _layer(keras, call, dense=dense, total=keras.metrics.Sum(name="total"))
    return _around(keras, wrap, _sandwich(keras, inner))


@case(inputs=_tokens)
def mask_enters_block(keras, wrap):
    def call(self, h, mask=None):
        return self.dense(h * fw.cast(mask, h.dtype)[..., None])

    block = _layer(keras, call, dense=_dense(keras), supports_masking=True)
    return _around(keras, wrap, block, keras.layers.Embedding(VOCABULARY, WIDTH, mask_zero=True))


@case(inputs=_tokens)
def mask_leaves_block(keras, wrap):
    def call(self, tokens):
        return self.dense(self.embedding(tokens))

    def compute_mask(self, tokens, mask=None):
        return tokens != 0

    embedding = keras.layers.Embedding(VOCABULARY, WIDTH)
    methods = {"compute_mask": compute_mask}
    block = _layer(keras, call, methods, embedding=embedding, dense=_dense(keras))
    return _around(keras, wrap, block, keras.layers.Identity())


@case(needs=("loops",))
def stateful_rnn(keras, wrap):
    rnn = keras.layers.SimpleRNN(WIDTH, stateful=True, return_sequences=True)
    fixed = _layer(keras, lambda self, h: fw.ensure_shape(h, (ROWS, STEPS, WIDTH)))
    return _around(keras, wrap, _sandwich(keras, fixed, rnn))


@case()
def variable_read_then_written(keras, wrap):
    def build(self, input_shape):
        self.gain = self.add_weight(name="gain", shape=(), initializer="ones", trainable=False)

    def call(self, h):
        h = fw.sin(h * self.gain)
        self.gain.assign(self.gain * 0.5 + 1)
        return fw.sin(h * self.gain)

    return _around(keras, wrap, _sandwich(keras, _layer(keras, call, {"build": build})))


@case()
def closed_over_tensor(keras, wrap):
    def middle(self, h, training):
        gate = self.gate(h)
        return wrap(lambda t: self.block(t * gate))(h)

    return _network(keras, middle, gate=_dense(keras), block=_sandwich(keras))


@case()
def tensor_by_keyword(keras, wrap):
    def call(self, h, gate=None):
        return self.dense(h) * gate

    def middle(self, h, training):
        return wrap(self.block)(h, gate=self.gate(h))

    block = _layer(keras, call, dense=_dense(keras))
    return _network(keras, middle, gate=_dense(keras), block=block)


@case()
def lambdas_made_in_a_loop(keras, wrap):
    def middle(self, h, training):
        for block in self.blocks:
            h = wrap(lambda t: block(t))(h)  # noqa: B023 - the late binding is the trap
        return h

    return _network(keras, middle, blocks=[_dense(keras) for _ in range(3)])


@case()
def one_tensor_in_two_slots(keras, wrap):
    block = _layer(keras, lambda self, a, b: self.dense(a) * b, dense=_dense(keras))
    return _network(keras, lambda self, h, _: wrap(self.block)(h, h), block=block)


@case()
def shared_layer(keras, wrap):
    def middle(self, h, training):
        return wrap(self.second)(wrap(self.first)(h))

    shared = _dense(keras)
    return _network(keras, middle, first=_sandwich(keras, shared), second=_sandwich(keras, shared))


@case()
def frozen_prefix(keras, wrap):
    return _around(keras, wrap, _sandwich(keras), _dense(keras, trainable=False))


Pair = namedtuple("Pair", "first second")


@dataclass
class Record:
    value: object


@case()
def structured_and_unused_outputs(keras, wrap):
    def middle(self, h, training):
        def block(t):
            a, b, c, d = (layer(t) for layer in self.branches)
            return {"pair": Pair(a, b), "record": Record(c), "unused": d, "nothing": None}

        out = wrap(block)(h)
        return out["pair"].first * out["pair"].second + out["record"].value

    return _network(keras, middle, branches=[_dense(keras) for _ in range(4)])


# Crashes


@case()
def arguments_that_are_not_tensors(keras, wrap):
    def call(self, h, *, training=None, bias=0, flip=False, power=1, axes=(), activation="relu"):
        assert bias is None
        h = self.dropout(self.dense(h), training=training) ** power
        return getattr(fw, activation)(fw.reverse(h, axes) if flip else h)

    def middle(self, h, training):
        options = {"bias": None, "flip": True, "power": 2, "axes": (1, 2), "activation": "tanh"}
        return wrap(self.block)(h, training=True, **options)

    block = _layer(keras, call, dense=_dense(keras), dropout=keras.layers.Dropout(0.2))
    return _network(keras, middle, block=block)


@case(policy="mixed_float16")
def mixed_float16(keras, wrap):
    return _around(keras, wrap, _sandwich(keras, _dense(keras), keras.layers.Dropout(0.2)))


@case(policy="mixed_bfloat16")
def mixed_bfloat16(keras, wrap):
    return _around(keras, wrap, _sandwich(keras, _dense(keras), keras.layers.Dropout(0.2)))


@case(inputs=_tokens)
def embedding_in_two_blocks(keras, wrap):
    def middle(self, tokens, training):
        return wrap(self.first)(tokens) * wrap(self.second)(VOCABULARY - 1 - tokens)

    embedding = keras.layers.Embedding(VOCABULARY, WIDTH, embeddings_initializer="orthogonal")
    first, second = (
        _layer(keras, lambda self, t: self.dense(self.table(t)), table=embedding, dense=dense)
        for dense in (_dense(keras), _dense(keras))
    )
    return _network(keras, middle, keras.layers.Identity(), first=first, second=second)


@case()
def gather_after_block(keras, wrap):
    def middle(self, h, training):
        return fw.gather(wrap(self.block)(h), fw.arange(fw.shape(h)[0]) // 2)

    return _network(keras, middle, block=_sandwich(keras))


@case()
def gradient_penalty(keras, wrap):
    def middle(self, h, training):
        out, slope = fw.value_and_gradient(wrap(self.block), h)
        self.add_loss(fw.mean(fw.square(slope)))
        return out

    return _network(keras, middle, block=_sandwich(keras))


@case(needs=("loops",))
def lstm_in_block(keras, wrap):
    return _around(keras, wrap, _sandwich(keras, keras.layers.LSTM(4, return_sequences=True)))


@case(inputs=_tokens, needs=("loops",))
def masked_rnn_in_both_directions(keras, wrap):
    layers = keras.layers
    both = layers.Bidirectional(layers.GRU(WIDTH // 2, return_sequences=True, reset_after=False))

    def call(self, h, mask=None):
        return self.after(self.both(self.before(h), mask=mask))

    parts = {"before": _dense(keras), "both": both, "after": _sandwich(keras)}
    block = _layer(keras, call, supports_masking=True, **parts)
    return _around(keras, wrap, block, layers.Embedding(VOCABULARY, WIDTH, mask_zero=True))


@case(needs=("loops",))
def time_distributed(keras, wrap):
    layers = keras.layers
    each_step = keras.Sequential([_dense(keras), layers.BatchNormalization(momentum=0.5)])
    return _around(keras, wrap, _sandwich(keras, layers.TimeDistributed(each_step)))


@case()
def cond_in_block(keras, wrap):
    def build(self, input_shape):
        self.sign = self.add_weight(name="sign", shape=(), initializer="ones", trainable=False)

    def call(self, h):
        self.sign.assign(-self.sign)  # so that the steps take the branches in turn
        return fw.cond(self.sign > 0, lambda: fw.sin(h), lambda: fw.square(h))

    return _around(keras, wrap, _sandwich(keras, _layer(keras, call, {"build": build})))


@case()
def block_in_while_loop(keras, wrap):
    def middle(self, h, training):
        for _ in range(12):  # a loop cannot be recomputed, so something before it has to be
            h = fw.sin(h)
        return fw.repeat(2, lambda t: wrap(self.block)(t), h)

    block = _dense(keras)
    block.build((None, STEPS, WIDTH))  # JAX cannot make weights inside a loop
    return _network(keras, middle, block=block)


@case()
def bare_ops_between_layers(keras, wrap):
    ops = getattr(keras, "ops", fw)
    inputs = keras.Input((STEPS, WIDTH))
    h = ops.sin(_dense(keras)(inputs)) * 2 + inputs
    return _around(keras, wrap, keras.Model(inputs, _dense(keras)(ops.square(h))))


@case()
def custom_gradient(keras, wrap):
    @fw.custom_gradient
    def surrogate(h):
        return fw.sin(h), lambda upstream: upstream * (2 - h * h)

    return _around(keras, wrap, _sandwich(keras, _layer(keras, lambda self, h: surrogate(h))))


@case(built=False)
def weights_built_on_first_call(keras, wrap):
    return _around(keras, wrap, _sandwich(keras))


@case()
def zero_rows_in_block(keras, wrap):
    def middle(self, h, training):
        return fw.concat([wrap(self.block)(h[:0]), wrap(self.block)(h)], 0)

    return _network(keras, middle, block=_sandwich(keras))


# Graphs that no single tensor cuts in two


@case()
def u_net(keras, wrap):
    def call(self, h):
        skips = []
        for layer in self.down:
            skips.append(h)
            h = layer(h)
        for layer in self.up:
            h = layer(fw.concat([h, skips.pop()], -1))
        return h

    down, up = ([_dense(keras) for _ in range(2)] for _ in range(2))
    return _around(keras, wrap, _layer(keras, call, down=down, up=up))


@case()
def unrolled_rnn(keras, wrap):
    def call(self, h):
        memory = h
        for _ in range(3):
            memory = self.cell(memory) * h
        return memory

    return _around(keras, wrap, _layer(keras, call, cell=_dense(keras)))
