"""A model as a function from inputs to outputs, in Keras 3 and in Keras 2."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowtide import backends, structure
from lowtide.errors import UnsupportedError
from lowtide.models.keras import private
from lowtide.models.keras.detect import backend_name, library, shape_of
from lowtide.models.keras.stateless import has_pure_traces

NO_WEIGHTS = (
    "The model has no weights yet, so its gradients would be those of random ones. "
    "Train it, or build it and load its weights."
)


@dataclass(frozen=True)
class Declared:
    """One `keras.Input`."""

    name: str
    path: str
    """Its place among the model's inputs, such as "['age']"."""
    shape: tuple[int | None, ...]
    """Of one row."""
    dtype: np.dtype[Any]


def check_usable(model: Any) -> None:
    """Raise unless a model is built, and its rows do not depend on earlier ones."""
    if not model.built:
        raise ValueError(NO_WEIGHTS)
    for layer in private.sublayers(model, recursive=True):
        if hasattr(layer, "cell") and getattr(layer, "stateful", False):
            raise UnsupportedError(
                f"The layer {layer.name!r} is stateful, so a row's gradient would depend on the "
                "rows before it. Copy the weights into a model with stateful=False."
            )


def declared_inputs(model: Any) -> tuple[list[Declared], structure.Outline]:
    """Return the model's inputs and how they are nested. A subclassed model declares none."""
    tensors = list(getattr(model, "inputs", None) or ())
    if not tensors:
        return [], None
    nested = getattr(model, "input", None) if private.is_functional(model) else None
    if nested is None:
        nested = tensors if len(tensors) > 1 else tensors[0]
    leaves, outline = structure.flatten(nested)
    declared = [
        Declared(leaf.name.partition(":")[0], path, shape_of(leaf)[1:], _numpy_type(leaf.dtype))
        for leaf, path in zip(leaves, structure.paths(nested), strict=True)
    ]
    return declared, outline


def float_type(model: Any) -> np.dtype[Any]:
    """Return the dtype to feed a model that does not declare its inputs."""
    return _numpy_type(model.dtype or library(model).backend.floatx())


def output_names(model: Any) -> list[str]:
    return list(getattr(model, "output_names", None) or ())


def state(model: Any) -> list[Any]:
    """List the framework's own variables or arrays behind the model."""
    is_wrapped = hasattr(library(model), "StatelessScope")
    return [variable.value if is_wrapped else variable for variable in model.variables]


def predictor(model: Any) -> Callable[[Sequence[Any], Any], Any]:
    """Return the model in inference mode, as a function of stand-ins for `state` and the inputs."""

    def predict(_: Sequence[Any], inputs: Any) -> Any:
        return model(inputs, training=False)

    def predict_purely(values: Sequence[Any], inputs: Any) -> Any:
        with library(model).StatelessScope(list(zip(model.variables, values, strict=True))):
            return predict(values, inputs)

    return predict_purely if has_pure_traces(backends.load(backend_name(model))) else predict


def kept_session(model: Any) -> Any:
    """Return the session that a model of Keras 2 trains in, or None."""
    return private.kept_session(library(model))


def _numpy_type(dtype: Any) -> np.dtype[Any]:
    """Return the dtype that an input is fed in. Files hold no half precision, and Keras casts."""
    name = getattr(dtype, "name", dtype)
    return np.dtype({"string": "O", "float16": "float32", "bfloat16": "float32"}.get(name, name))
