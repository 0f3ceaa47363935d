"""Seeded random Keras models, and a trial of each against the plain framework.

    python tests/random_models.py [--backend jax] [--count N] [--seed FIRST] [--together N]

runs many, and fails if any has a fault. The measurements come from `lowtide.measure`. Models that
share a process meet a memory pool that the earlier ones have shaped.
"""

import argparse
import contextlib
import gc
import io
import multiprocessing
import os
import random
import secrets
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

STEPS = 3
PROCESS_NOISE = 2 * 2**20  # bytes that Python and the runtime's threads take beside a step
TOLERANCE = {"float64": 1e-8, "float32": 2e-3, "mixed_float16": 3e-2, "mixed_bfloat16": 1e-1}


def _common_blocks(keras, rng, width):
    layers = keras.layers

    def dense(h):
        return layers.Dense(width, rng.choice(["relu", "tanh", "gelu", "swish", None]))(h)

    def shared(h):
        layer = layers.Dense(h.shape[-1], "tanh")
        return layer(layer(h))

    def gated(h):
        return dense(h) * layers.Dense(width, "sigmoid")(h)

    def normalized(h):
        kinds = [layers.BatchNormalization, layers.LayerNormalization, layers.RMSNormalization]
        return rng.choice(kinds)()(h)

    def dropped(h):
        return rng.choice([layers.Dropout, layers.GaussianNoise])(0.2)(h)

    return [dense, dense, shared, gated, normalized, normalized, dropped]


def _image_blocks(keras, rng, width):
    layers, same = keras.layers, {"padding": "same", "activation": "relu"}

    def convolved(h):
        return layers.Conv2D(width, rng.choice([1, 3]), **same)(h)

    def grouped(h):
        return layers.Conv2D(width, 3, groups=2, **same)(layers.Conv2D(width, 1)(h))

    def depthwise(h):
        return layers.DepthwiseConv2D(3, **same)(h)

    def down_and_up(h):
        pooling = rng.choice([layers.MaxPooling2D, layers.AveragePooling2D])
        h = convolved(pooling(2)(h))
        if rng.random() < 0.4:
            return layers.UpSampling2D()(h)
        return layers.Conv2DTranspose(width, rng.choice([2, 3]), 2, **same)(h)

    return [convolved, convolved, convolved, grouped, depthwise, down_and_up]


def _sequence_blocks(keras, rng, width):
    def attention(h):
        layer = keras.layers.MultiHeadAttention(2, width // 2, dropout=rng.choice([0, 0, 0.1]))
        return layer(h, h, use_causal_mask=rng.random() < 0.5)

    def convolved(h):
        return keras.layers.Conv1D(width, 3, padding="causal", activation="tanh")(h)

    if keras.backend.backend() == "jax" and keras.config.dtype_policy().name == "mixed_float16":
        return [convolved]  # plain JAX has no attention in float16 on a CPU
    return [attention, attention, convolved]


def _recurrent_blocks(keras, rng, width):
    layers = keras.layers

    def recurrent(h):
        options = {name: rng.choice([0, 0, 0.1]) for name in ("dropout", "recurrent_dropout")}
        kind = rng.choice([layers.LSTM, layers.GRU, layers.SimpleRNN])
        direction = rng.choice(["forwards", "backwards", "both"])
        layer = kind(width, return_sequences=True, go_backwards=direction == "backwards", **options)
        return (layers.Bidirectional(layer) if direction == "both" else layer)(h)

    def on_each_step(h):
        return layers.TimeDistributed(layers.Dense(width, "tanh"))(h)

    return [recurrent, recurrent, recurrent, on_each_step]


def _network(keras, rng, numbers):
    """Returns a model and a batch for it."""
    kind, width = rng.choice(["vector", "image", "sequence"]), rng.choice([16, 24, 32])
    blocks, floatx = _common_blocks(keras, rng, width), keras.config.floatx()
    # TensorFlow's meter misses tensors under 256 KiB. Elsewhere the process's memory is the meter,
    # which is too noisy for steps of a few megabytes.
    scale = 1 if keras.backend.backend() == "tensorflow" else 4
    if kind == "vector":
        x = numbers.normal(size=(scale * rng.choice([8192, 10000, 12000]), 8)).astype(floatx)
    elif kind == "image":
        x = numbers.normal(size=(scale * rng.choice([8, 12, 16]), 32, 32, 3)).astype(floatx)
        blocks += _image_blocks(keras, rng, width) * 2
    else:
        rows, length, more = scale * rng.choice([128, 160]), 64, _sequence_blocks
        if numbers.random() < 0.5:  # the meter has to see the tensors of one step
            rows, length, more = 8192, 12, _recurrent_blocks
        x = numbers.integers(1, 50, (rows, length), "int32")
        x *= np.arange(length) < numbers.integers(8, length + 1, (len(x), 1))
        blocks += more(keras, rng, width)
    given = keras.Input(x.shape[1:], dtype=x.dtype.name)
    embedding = keras.layers.Embedding(50, width, mask_zero=rng.random() < 0.5)
    made = [(embedding if kind == "sequence" else keras.layers.Dense(width))(given)]
    for _ in range(rng.randint(3, 8)):
        h, other, joint = rng.choice(blocks)(made[-1]), rng.choice(made), rng.random()
        if joint < 0.25 and other.shape == h.shape:
            h = keras.layers.Add()([h, other])
        elif joint < 0.4:
            h = keras.layers.Dense(width)(keras.layers.Concatenate()([h, other]))
        made.append(h)
    return keras.Model(given, keras.layers.Dense(1, dtype=floatx)(made[-1])), x


def _with_gradient_penalty(keras, network):
    import framework as fw

    class Penalized(keras.Model):
        def __init__(self):
            super().__init__()
            self.network, self.critic = network, keras.layers.Dense(32, "tanh")
            self.critic.build((None, 1))

        def call(self, x, training=None):
            y = self.network(x, training=training)
            _, slope = fw.value_and_gradient(self.critic, y)
            self.add_loss(keras.ops.mean(keras.ops.square(slope)))
            return y

    return Penalized()


def _optimizer(keras, rng):
    """A large epsilon keeps rounding errors from growing to the size of a step."""
    options = rng.choice([{}, {}, {"clipnorm": 0.5}, {"global_clipnorm": 0.5}, {"clipvalue": 0.1}])
    if rng.random() < 0.25:
        options |= {"use_ema": True, "ema_overwrite_frequency": 2}
    if rng.random() < 0.2:
        options |= {"gradient_accumulation_steps": 2}
    if rng.random() < 0.3:
        return keras.optimizers.SGD(1e-3, momentum=0.9, **options)
    kind = rng.choice([keras.optimizers.Adam, keras.optimizers.AdamW, keras.optimizers.RMSprop])
    return kind(1e-3, epsilon=0.1, **options)


@contextlib.contextmanager
def random_model(seed, in_float32=False):
    """Gives a compiled model, a batch and the name of the dtype policy, which holds meanwhile."""
    import framework as fw
    import keras
    from helpers import precision

    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    policy = rng.choice(["float32", "float32", "float64", "mixed_float16", "mixed_bfloat16"])
    if in_float32 or (policy == "float64" and not fw.has("float64")):
        policy = "float32"
    with precision(keras, policy):
        keras.utils.set_random_seed(seed % 2**31)
        model, x = _network(keras, rng, numbers)
        y = numbers.normal(size=(len(x), *model.output_shape[1:])).astype(keras.config.floatx())
        if rng.random() < 0.15:
            model = _with_gradient_penalty(keras, model)
            model(x[:1])
        model.compile(_optimizer(keras, rng), "mse")
        model.optimizer.build(model.trainable_variables)
        # As tensors they are on the device before a step, and do not count as added by it.
        yield model, tuple(map(keras.ops.convert_to_tensor, (x, y))), policy


@dataclass
class Trial:
    faults: list = field(default_factory=list)
    """Pairs of a kind and its details."""
    shares: list = field(default_factory=list)
    """Of each budget, what the last step took."""
    remarks: set = field(default_factory=set)
    """What happened and is no fault."""


def _trained(model, data, start):
    """Return the results of a few steps from `start`, the bytes that each added, and warnings."""
    import framework as fw

    import lowtide

    variables, losses, added = [*model.variables, *model.optimizer.variables], [], []
    for variable, value in zip(variables, start, strict=True):
        variable.assign(value)
    fw.reseed()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(STEPS):
            gc.collect()
            with lowtide.measure() as measured:
                losses.append(float(model.train_on_batch(*data)))
            added.append(measured.added)
    # The process's memory holds what tracing and compiling took, so there the first step is unseen.
    added = added if measured.source == "allocator" else added[1:]
    is_warned = any("over the budget" in str(each.message) for each in caught)
    return [losses, [np.array(v.numpy()) for v in variables]], added, is_warned


def _values(model):
    return [np.array(v.numpy()) for v in (*model.variables, *model.optimizer.variables)]


def _is_as_accurate(seed, results, plain_results):
    """Whether results in bfloat16 are at most twice as far from float32's as the plain ones."""
    with random_model(seed, in_float32=True) as (model, data, _):
        (_, exact), _, _ = _trained(model, data, _values(model))

    def error(values):
        pairs = zip(values, exact, strict=True)
        return max(np.abs(a - b).max() / max(np.abs(b).max(), 1e-2) for a, b in pairs)

    return error(results[1]) <= 2 * error(plain_results[1])


def trial(seed):
    """Train a model plainly, at "min" and at a budget halfway to its plain peak.

    If the minimum is above the plain peak, the second budget is that peak.
    """
    import framework as fw
    from helpers import assert_same

    import lowtide
    from lowtide.transforms.plans import Plans

    found, noise = Trial(), 0 if fw.has("allocator_meter") else PROCESS_NOISE
    with random_model(seed) as (model, data, policy):
        start = _values(model)
        expected, plain_added, _ = _trained(model, data, start)
        # `explain` would give the same two figures, but only by planning once more.
        with mock.patch.object(Plans, "add", autospec=True, side_effect=Plans.add) as add:
            runs = {"min": _trained(lowtide.limit(model, "min"), data, start)}
        entry = add.call_args.args[2]
        plain = entry.resident + max(plain_added)
        if entry.limit > plain:
            found.remarks.add("minimum above the plain peak")
        middle = min(plain, (entry.limit + plain) // 2)
        try:
            runs[middle] = _trained(lowtide.limit(model, middle), data, start)
        except lowtide.BudgetError:
            found.faults.append(("refused", f"minimum {entry.limit}, plain {plain}"))
        for budget, (results, added, is_warned) in runs.items():
            limit = entry.limit if budget == "min" else middle
            peaks = [entry.resident + each for each in added]
            details = f"budget {budget} ({limit}), peaks {peaks}"
            try:
                assert_same(results, expected, TOLERANCE[policy])
            except AssertionError as error:
                if policy == "mixed_bfloat16" and _is_as_accurate(seed, results, expected):
                    found.remarks.add("other rounding errors")
                else:
                    found.faults.append(("wrong", f"{details}: {_in_short(error)}"))
            if max(peaks) > limit + noise and not is_warned:
                found.faults.append(("silently over", details))
            if peaks[-1] > limit + noise:
                found.faults.append(("still over", details))
            found.shares.append(peaks[-1] / limit)
            if is_warned:
                found.remarks.add("warned")
    return found


def _in_short(error):
    return " ".join(str(error).split())[:300]


def _quiet_trial(seed, is_sliced):
    """Run a trial in a worker process."""
    if os.environ["KERAS_BACKEND"] != "tensorflow":
        sys.modules["tensorflow"] = None  # or `measure` would have to be told whose memory counts
    import keras

    if os.environ["KERAS_BACKEND"] != "tensorflow":
        import process_meter

        process_meter.give_back_large_blocks()
    keras.backend.clear_session()
    if is_sliced:
        import pytest
        from forced_slices import force_slices

        force_slices(pytest.MonkeyPatch())
    gc.collect()
    gc.freeze()  # each collection would otherwise walk all that the framework has imported
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return trial(seed)
    except Exception as error:
        return Trial([("crashed", f"{type(error).__name__}: {_in_short(error)}")])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["tensorflow", "jax", "torch"], default="tensorflow")
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="the first")
    parser.add_argument("--together", type=int, default=1, help="how many share a process")
    parser.add_argument("--force-slices", action="store_true", help="slice wherever it is legal")
    options = parser.parse_args()
    os.environ.update(KERAS_BACKEND=options.backend, TF_ENABLE_ONEDNN_OPTS="1")
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # for speed alone
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([options.backend])
    seeds = range(options.seed, options.seed + options.count)
    faults, remarks, shares = Counter(), Counter(), []
    with ProcessPoolExecutor(1, context, max_tasks_per_child=options.together) as workers:
        for seed in seeds:
            found = workers.submit(_quiet_trial, seed, options.force_slices).result()
            print(f"seed {seed}:", *(f"{s:.0%}" for s in found.shares), *found.remarks, flush=True)
            for kind, details in found.faults:
                print(f"seed {seed}, {kind}: {details}", flush=True)
            faults.update({kind for kind, _ in found.faults})
            remarks.update(found.remarks)
            shares += found.shares
    print(f"{options.count} models on {options.backend} from seed {options.seed}")
    print(f"faults: {dict(faults)}; remarks: {dict(remarks)}")
    print(f"peak over budget: median {np.median(shares):.0%}, highest {max(shares):.0%}")
    return not faults


if __name__ == "__main__":
    sys.exit(not main())
