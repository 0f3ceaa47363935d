"""The operations that tests need, in JAX."""

import jax
import jax.experimental
import jax.numpy as jnp
import keras
import numpy as np

TRAITS = {"host_memory", "own_remat", "sliced_draws", "unbounded_loops", "while_loops", "xla"}

nest, constant, cond = keras.tree, jnp.asarray, jax.lax.cond
sin, tanh, square, mean, total = jnp.sin, jnp.tanh, jnp.square, jnp.mean, jnp.sum
concat, stack, reverse, arange, sqrt = jnp.concatenate, jnp.stack, jnp.flip, jnp.arange, jnp.sqrt
exp, argmax, transpose, relu = jnp.exp, jnp.argmax, jnp.transpose, jax.nn.relu
custom_gradient, stop_gradient = jax.custom_gradient, jax.lax.stop_gradient
cast, shape, ones = keras.ops.cast, jnp.shape, jnp.ones
rfft, irfft = jnp.fft.rfft, jnp.fft.irfft
own_checkpoint, add_bias, as_numpy = jax.checkpoint, jnp.add, np.asarray
jit = traced = traced_as_written = jax.jit


def as_usual(step):
    """Return a step as users mostly run it, which is compiled."""
    return jax.jit(step)


def same_noise(shape):
    return jax.random.uniform(jax.random.key(7), shape)


def reseed():
    """Do nothing, since Keras's layers draw only from variables of their own."""


def next_draw():
    """Return numbers from Keras's global stream, since JAX has none."""
    return keras.random.uniform([4])


def gather(x, rows):
    return x[rows]


def conv2d(x, kernel):
    """Convolve images with their channels last, in as many groups as the kernel implies."""
    layout, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // kernel.shape[2]
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


def ensure_shape(x, _):
    return x


def repeat(count, body, x):
    return jax.lax.fori_loop(0, count, lambda _, x: body(x), x)


def allocate(size):
    """Return an array of `size` bytes whose memory is in use."""
    return jnp.ones(size // 4).block_until_ready()


def out_of_memory():
    return jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")


def storage_of(weight):
    """Return the object that holds a Keras weight's memory."""
    return weight.value


def pure_callback(fn, x, shape=()):
    """Return `fn(x)`, which Python computes in float32 each time that the operation runs."""
    return jax.pure_callback(fn, jax.ShapeDtypeStruct(shape, "float32"), stop_gradient(x))


def io_callback(fn, x, shape=()):
    """Return the same as `pure_callback`, as an effect."""
    result = jax.ShapeDtypeStruct(shape, "float32")
    return jax.experimental.io_callback(fn, result, stop_gradient(x))


def observe(fn, x):
    """Call `fn(x)` in Python as the operation runs, in the program's order."""
    jax.debug.callback(fn, x, ordered=True)


def finish_effects():
    jax.effects_barrier()


def hiding_memory(fn, x):
    """Return the number `fn(x, ones)`, where `ones` makes arrays that only `measure` sees."""
    return pure_callback(lambda x: fn(x, np.ones), x)


def value_and_gradient(fn, x):
    """Return `fn(x)` and the gradient of its sum."""
    value, pull = jax.vjp(fn, x)
    return value, pull(jnp.ones_like(value))[0]


def jacobian(fn, x):
    return jax.jacrev(fn)(x)


def with_gradients(fn, layers=(), transform=as_usual):
    """Return a step that gives `fn(x, *rest)`, and the gradients of its first leaf's sum.

    Those are by `x`, and by the trainable weights of `layers`. `transform` may trace the step.
    """
    weights = [weight for layer in layers for weight in layer.trainable_variables]
    others = [variable for layer in layers for variable in layer.non_trainable_variables]

    def loss(x, values, other_values, rest):
        mapping = list(zip([*weights, *others], [*values, *other_values], strict=True))
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            result = fn(x, *rest)
        updated = [scope.get_current_value(variable) for variable in others]
        return jnp.sum(nest.flatten(result)[0]), (result, updated)

    pure_step = transform(jax.grad(loss, argnums=(0, 1), has_aux=True))

    def step(x, *rest):
        values, other_values = ([each.value for each in group] for group in (weights, others))
        gradients, (result, updated) = pure_step(x, values, other_values, rest)
        for variable, value in zip(others, updated, strict=True):
            variable.assign(value)
        return result, *gradients

    return step
