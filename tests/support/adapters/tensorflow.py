"""The operations that tests need, in TensorFlow."""

import numpy as np
import tensorflow as tf

TRAITS = {
    "accumulation",
    "allocator_meter",
    "float64",
    "nested_metrics",
    "open_shapes",
    "sliced_draws",
    "stateful_random",
    "strings",
    "tf_keras",
    "while_loops",
    "xla",
}

nest, constant, cond = tf.nest, tf.constant, tf.cond
sin, tanh, square, mean, total = tf.sin, tf.tanh, tf.square, tf.reduce_mean, tf.reduce_sum
concat, stack, reverse, arange, sqrt = tf.concat, tf.stack, tf.reverse, tf.range, tf.sqrt
exp, argmax, transpose, relu = tf.exp, tf.argmax, tf.transpose, tf.nn.relu
custom_gradient, stop_gradient = tf.custom_gradient, tf.stop_gradient
cast, shape, gather, ensure_shape = tf.cast, tf.shape, tf.gather, tf.ensure_shape
rfft, irfft = tf.signal.rfft, tf.signal.irfft
ones, traced = tf.ones, tf.function
own_checkpoint, add_bias, as_numpy = tf.recompute_grad, tf.nn.bias_add, np.asarray


def as_usual(step):
    """Return a step as users mostly run it, which is eagerly."""
    return step


def jit(fn):
    return tf.function(fn, jit_compile=True, autograph=False)


def traced_as_written(fn):
    return tf.function(fn, autograph=False)


def same_noise(shape):
    return tf.random.stateless_uniform(shape, (7, 0))


def reseed():
    """Do nothing, since Keras's layers draw only from variables of their own."""


def next_draw():
    """Return numbers from the framework's global stream."""
    return tf.random.uniform([4])


def conv2d(x, kernel):
    """Convolve images with their channels last, in as many groups as the kernel implies."""
    return tf.nn.conv2d(x, kernel, 1, "SAME")


def repeat(count, body, x):
    return tf.while_loop(lambda i, _: i < count, lambda i, x: (i + 1, body(x)), (0, x))[1]


def allocate(size):
    """Return an array of `size` bytes whose memory is in use."""
    return tf.fill([size // 4], 1.0)


def out_of_memory():
    return tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")


def storage_of(weight):
    """Return the object that holds a Keras weight's memory."""
    return getattr(weight, "_value", weight)


def pure_callback(fn, x, shape=()):
    """Return `fn(x)`, which Python computes in float32 each time that the operation runs."""
    return tf.ensure_shape(tf.numpy_function(fn, [x], tf.float32), shape)


io_callback = pure_callback


def observe(fn, x):
    """Call `fn(x)` in Python as the operation runs, in the program's order."""
    tf.numpy_function(fn, [x], [])


def finish_effects():
    """Do nothing, since a call returns only after its effects."""


def hiding_memory(fn, x):
    """Return the number `fn(x, ones)`, where `ones` makes arrays that only `measure` sees."""
    return tf.ensure_shape(tf.py_function(lambda x: fn(x, tf.ones), [x], x.dtype), ())


def value_and_gradient(fn, x):
    """Return `fn(x)` and the gradient of its sum."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = fn(x)
    found = tape.gradient(value, x, unconnected_gradients="zero")
    return value, nest.map_structure(tf.convert_to_tensor, found)


def jacobian(fn, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = fn(x)
    return tape.jacobian(value, x)


def with_gradients(fn, layers=(), transform=as_usual):
    """Return a step that gives `fn(x, *rest)`, and the gradients of its first leaf's sum.

    Those are by `x`, and by the trainable weights of `layers`. `transform` may trace the step.
    """

    def step(x, *rest):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = fn(x, *rest)
        weights = [weight for layer in layers for weight in layer.trainable_variables]
        found = tape.gradient(nest.flatten(result)[0], [x, weights])
        return result, *nest.map_structure(_dense, found)

    return transform(step)


def _dense(gradient):
    return None if gradient is None else tf.convert_to_tensor(gradient)
