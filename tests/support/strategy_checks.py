"""Training under tf.distribute. Devices are set up once in a process, so this is a script."""

import json
import os
import sys

os.environ.update(KERAS_BACKEND="tensorflow", TF_ENABLE_ONEDNN_OPTS="1")

import keras
import tensorflow as tf
import tf_keras
from helpers import ROWS, added_by, assert_same, batch, compiled, precision, stack, state

import lowtide
from lowtide import backends
from lowtide.backends.tensorflow import devices
from lowtide.backends.tensorflow.kernels import rates
from lowtide.graph import costs


def mirrored():
    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def fit(strategy, library, prepare, rows):
    with strategy.scope():
        model = compiled(library, library.layers.BatchNormalization(), depth=8)
    x, y = batch(rows)
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(2 * ROWS)
    history = prepare(model).fit(data, shuffle=False, verbose=0).history
    return model, (history, state(model))


def check_fit(strategy, library, budget="min", rows=5 * ROWS):
    _, actual = fit(strategy, library, lambda model: lowtide.limit(model, budget), rows)
    assert_same(actual, fit(strategy, library, lambda model: model, rows)[1])


def check_micro_batches(strategy):
    def weights(prepare):
        with strategy.scope():
            model = compiled(keras, depth=2)
        prepare(model).fit(*batch(), shuffle=False, batch_size=ROWS, verbose=0)
        return state(model)

    assert_same(weights(lambda m: lowtide.limit(m, microbatch=700)), weights(lambda m: m))


def check_budget_is_per_device(strategy):
    """Logical devices share one allocator, so it sees both budgets."""

    def added(budget):
        with strategy.scope():
            model = lowtide.limit(compiled(keras, depth=24), budget)
        x, y = map(tf.constant, batch(4 * ROWS))
        return added_by(lambda: model.train_on_batch(x, y)).added / 2**20

    assert 10 < added("20MiB") <= 2 * 20 < 60 < added(None)


@precision(keras, "float64")  # the rollout magnifies rounding errors a thousand times
def check_custom_loop(strategy):
    def train(transform, checkpoint, scan):
        with strategy.scope():
            model = stack(keras, keras.layers.BatchNormalization(), depth=3)
            optimizer = keras.optimizers.SGD(0.1)
            optimizer.build(model.trainable_variables)

        def replica(x, y):
            with tf.GradientTape() as tape:
                h = scan(lambda h, _: (tf.tanh(h + model(h, training=True)), None), x, 3)
                loss = tf.reduce_mean(tf.square(checkpoint(model)(h, training=True) - y))
            weights = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

        step = transform(lambda data: strategy.run(replica, data))
        rows = tuple(each.astype("float64") for each in batch(2 * ROWS))
        data = tf.data.Dataset.from_tensor_slices(rows).batch(ROWS, drop_remainder=True)
        for each in strategy.experimental_distribute_dataset(data):
            step(each)
        return state(model, optimizer)

    def python_loop(f, h, length):
        for _ in range(length):
            h, _ = f(h, None)
        return h

    def scan(f, h, length):
        return lowtide.scan(f, h, length=length, snapshots=2)[0]

    expected = train(tf.function, lambda fn: fn, python_loop)
    assert_same(train(tf.function, lowtide.checkpoint, scan), expected, 1e-9)
    assert_same(train(tf.function, lambda fn: lowtide.checkpoint(fn, "min"), scan), expected, 1e-9)
    assert_same(train(lowtide.function("min"), lambda fn: fn, scan), expected, 1e-9)


def check_loss_scaling(strategy):
    """Keras then updates all replicas inside one cond."""
    with precision(keras, "mixed_float16"), strategy.scope():
        plain, limited = (compiled(keras, depth=2) for _ in range(2))
    for model in (plain, lowtide.limit(limited, "min")):
        model.fit(*batch(), shuffle=False, batch_size=ROWS, verbose=0)
    assert_same(state(limited), state(plain), 5e-3)


def check_function_traced_earlier(strategy):
    with strategy.scope():
        weight = tf.Variable(tf.eye(4))
    step = tf.function(lambda: strategy.run(lambda: tf.sin(weight)))
    step()
    backend = backends.load("tensorflow")
    assert len(backend.steps.trace(step, backend.steps.bind((), {})).graph.peers) == 1


def on_two_devices(everything):
    strategy = mirrored()
    check_fit(strategy, keras, "50%", rows=2 * ROWS + 8)
    check_budget_is_per_device(strategy)
    check_function_traced_earlier(strategy)
    if everything:
        check_fit(strategy, tf_keras)
        check_micro_batches(strategy)
        check_loss_scaling(strategy)
        check_custom_loop(strategy)


def as_worker(everything, index, *addresses):
    """The workers' plans differ, and their collective operations still have to meet."""
    task = {"type": "worker", "index": int(index)}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with lowtide.measure() as measured:
        check_fit(strategy, tf_keras, "min" if int(index) else "70%", 2 * ROWS)
    assert measured.added > 0
    with strategy.scope():  # as for a large step, for which the device is timed
        assert rates.for_step(devices.current(), largest=1, total=2**40) != costs.CPU
    if everything:
        check_custom_loop(strategy)


if __name__ == "__main__":
    (as_worker if sys.argv[2:] else on_two_devices)(sys.argv[1] == "all", *sys.argv[2:])
