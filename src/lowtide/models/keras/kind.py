"""Keras's layers as a kind of model."""

from typing import Any

from lowtide.models.keras import private
from lowtide.models.keras.detect import is_layer, is_model, weight_bytes
from lowtide.models.keras.hooks import calls_wrapped, twin
from lowtide.models.protocol import OptimizerState

__all__ = [
    "CALL",
    "calls_wrapped",
    "children",
    "descendants",
    "is_bookkeeping",
    "is_layer",
    "is_model",
    "is_outermost",
    "name",
    "names",
    "optimizer_state",
    "parameter_sizes",
    "twin",
]

CALL = "call"


def name(layer: Any) -> str:
    return str(layer.name)


def names(layer: Any) -> dict[int, str]:
    return {id(each): name(each) for each in descendants(layer)}


def is_bookkeeping(name: str, value: Any) -> bool:
    return name in private.LOOP_STATE or private.is_private_table(name, value)


def children(layer: Any) -> list[Any]:
    return private.sublayers(layer, recursive=False)


def descendants(layer: Any) -> list[Any]:
    return private.sublayers(layer, recursive=True)


def parameter_sizes(layer: Any) -> dict[int, int]:
    return {id(weight): weight_bytes([weight]) for weight in layer.weights}


def optimizer_state(model: Any) -> OptimizerState:
    variables = getattr(model.optimizer, "variables", ())
    if callable(variables):  # in Keras 2's legacy optimizers
        variables = variables()
    return OptimizerState(private.optimizer_name(model.optimizer), weight_bytes(variables))


def is_outermost(layer: Any) -> bool:
    outermost = private.entry_layer()
    return outermost is None or vars(outermost) is vars(layer)  # a twin shares its attributes
