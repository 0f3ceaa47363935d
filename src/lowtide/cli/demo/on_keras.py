"""The demo's model in Keras, for TensorFlow and JAX."""

from typing import Any

import keras

from lowtide.cli.demo import task
from lowtide.cli.demo.task import Array


class KerasTrainer:
    def __init__(self) -> None:
        _turn_off_tf32()
        keras.utils.set_random_seed(0)
        self.model = _network()
        self.model.compile(
            keras.optimizers.SGD(task.LEARNING_RATE),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )
        # Unlike the weights, the variables include each Dropout's seed.
        self._first_values = [variable.numpy() for variable in self.model.variables]

    def weights(self) -> list[Array]:
        return list(self.model.get_weights())

    def restart(self, weights: list[Array]) -> None:
        for variable, value in zip(self.model.variables, self._first_values, strict=True):
            variable.assign(value)
        self.model.set_weights(weights)

    def step(self, images: Array, labels: Array) -> float:
        return float(self.model.train_on_batch(images, labels))


def _network() -> Any:
    layers = keras.layers
    images = keras.Input((task.PIXELS,))
    x = layers.Dense(task.WIDTH)(images)
    for _ in range(task.BLOCKS):
        branch = layers.BatchNormalization()(layers.Dense(task.WIDTH, use_bias=False)(x))
        x = x + layers.Dropout(task.DROPOUT)(layers.Activation("tanh")(branch))
    return keras.Model(images, layers.Dense(task.CLASSES)(layers.BatchNormalization()(x)))


def _turn_off_tf32() -> None:
    """Have a GPU multiply in float32. Some of its kernels would round to TF32, and others not."""
    if keras.backend.backend() == "jax":
        import jax

        option = "jax_default_matmul_precision"
        jax.config.update(option, "highest")  # type: ignore[no-untyped-call]
    else:
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(False)
