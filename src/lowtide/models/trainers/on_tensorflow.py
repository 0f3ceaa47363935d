"""The trainer of Keras 3 on TensorFlow, and of Keras 2."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lowtide import backends
from lowtide.devices import cards
from lowtide.errors import UnsupportedError
from lowtide.models.accumulation.step import AccumulatingStep
from lowtide.models.keras import detect, private
from lowtide.models.keras.tensorflow_step import is_distributed, single_step
from lowtide.models.trainers.protocol import Accumulation, Scope
from lowtide.transforms.context import declaring
from lowtide.transforms.function import PlannedFunction
from lowtide.transforms.options import Options

IGNORES_LATE_FREEZING = True  # one graph serves all batch sizes


def check_supported(model: Any) -> None:
    import tensorflow as tf

    with tf.init_scope():
        if not tf.executing_eagerly():
            raise UnsupportedError(
                "lowtide cannot limit a model while eager execution is disabled. "
                "Remove the call to tf.compat.v1.disable_eager_execution()."
            )
    strategy = model.distribute_strategy
    mirrored = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy
    if is_distributed(model) and not isinstance(strategy, mirrored):
        raise UnsupportedError(
            f"lowtide cannot plan a step under {type(strategy).__name__}. Use MirroredStrategy or "
            "MultiWorkerMirroredStrategy, or build and compile the model outside any strategy."
        )


def uses_xla(model: Any) -> bool:
    if model.jit_compile or cards.assumed() is None:
        return bool(model.jit_compile)
    # `compile` turns its default into False on a machine without a GPU, and keeps no note of that.
    # On a card it does so only for what XLA cannot take, such as cuDNN's recurrent layers.
    if model.run_eagerly or private.is_keras_2(model) or is_distributed(model):
        return False
    layers = private.sublayers(model, recursive=True)
    has_cudnn = any(getattr(layer, "use_cudnn", False) for layer in layers)
    return not has_cudnn and all(layer.supports_jit for layer in (model, *layers))


def planned_step(model: Any, options: Options, scope: Scope) -> PlannedFunction:
    _build_optimizer(model)
    return PlannedFunction(single_step(model, scope), options, backends.load("tensorflow"))


def _build_optimizer(model: Any) -> None:
    """Make the optimizer's state now, if it is certain for which weights.

    TensorFlow traces a step twice if the first trace has created a variable.
    """
    if private.is_keras_2(model) or is_distributed(model) or model.optimizer is None:
        return
    is_complete = all(layer.built for layer in (model, *private.sublayers(model, recursive=True)))
    is_due = model.trainable_weights and not private.is_optimizer_built(model.optimizer)
    if is_due and is_complete and detect.is_stock(model, "train_step"):
        model.optimizer.build(model.trainable_weights)


def accumulation(model: Any) -> Accumulation | None:
    return None if is_distributed(model) else AccumulatingStep


def train_function(model: Any, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return the function that `fit` calls. It pulls batches in Python, where their shapes show."""
    import tensorflow as tf

    def without_optional(leaf: Any) -> Any:
        """Return None for the empty Optional that Keras 3 passes for a missing part of a batch."""
        return None if isinstance(leaf, tf.experimental.Optional) else leaf

    def run(iterator: Iterator[Any]) -> Any:
        logs, has_run = None, False
        specs = tf.nest.flatten(getattr(iterator, "element_spec", ()))
        shapes = (spec.shape for spec in specs if isinstance(spec, tf.TensorSpec))
        declared = tuple(tuple(shape) for shape in shapes if shape.rank is not None)
        for data in itertools.islice(iterator, private.steps_per_execution(model)):
            if not private.is_keras_2(model):
                data = tf.nest.map_structure(without_optional, data)
            with declaring(declared):
                logs, has_run = step(data), True
            del data  # or it would still be held while the next batch is made
        if not has_run:
            raise StopIteration
        return logs

    return run


def example_arguments(model: Any, data: Any) -> tuple[Any]:
    return (data,)
