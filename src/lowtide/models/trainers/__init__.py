"""Keras's training step and the loop around it, for each of its backends."""

from typing import Any

from lowtide.errors import UnsupportedError
from lowtide.models.keras import detect
from lowtide.models.trainers import on_jax, on_tensorflow, on_torch
from lowtide.models.trainers.protocol import Trainer

TRAINERS: dict[str, Trainer] = {"tensorflow": on_tensorflow, "jax": on_jax, "torch": on_torch}
"""By the name that `keras.backend.backend()` returns."""


def trainer_for(model: Any) -> Trainer:
    """Return the trainer of a Keras model, or raise an error that says why it has none."""
    if not detect.is_model(model):
        hint = " For a function, use lowtide.function." if callable(model) else ""
        raise TypeError(
            f"Expected a Keras model or a PyTorch module, not {type(model).__name__}.{hint}"
        )
    name = detect.backend_name(model)
    if name not in TRAINERS:
        raise UnsupportedError(
            f"Keras runs on {name} here, and lowtide can limit models only on "
            "TensorFlow, JAX and PyTorch. Set KERAS_BACKEND to one of those before importing Keras."
        )
    TRAINERS[name].check_supported(model)
    return TRAINERS[name]
