"""The trainer of Keras 3 on PyTorch, whose step is eager and is expected to see every change."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from lowtide import backends, structure
from lowtide.models.guarded_function import GuardedFunction
from lowtide.models.keras import detect, private
from lowtide.models.trainers.protocol import Accumulation, Scope
from lowtide.transforms.function import PlannedFunction
from lowtide.transforms.options import Options

IGNORES_LATE_FREEZING = False  # each step gathers the trainable weights anew


def check_supported(model: Any) -> None:
    """Accept every model. A step that cannot be traced runs eagerly, with its call planned."""


def uses_xla(model: Any) -> bool:
    return False


def planned_step(model: Any, options: Options, scope: Scope) -> PlannedFunction:
    # Guards look into a partial, but not into a closure of lowtide's own.
    return GuardedFunction(partial(_step, model), options, backends.load("torch"), scope=scope)


def accumulation(model: Any) -> Accumulation | None:
    return None


def train_function(model: Any, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    private.distribute_on_torch(model)

    def run(batches: Iterable[Any]) -> Any:
        logs = {}
        for data in batches:
            _drop_gradients(model)  # or those of a plain step would count as resident
            logs = step(data)
        return logs

    return run


def example_arguments(model: Any, data: Any) -> tuple[Any]:
    convert = detect.library(model).ops.convert_to_tensor
    data = structure.map_leaves(lambda leaf: None if leaf is None else convert(leaf), data)
    private.build_for(model, data)
    _drop_gradients(model)
    return (data,)


def _step(model: Any, data: Any) -> Any:
    logs = model.train_step(data)
    _drop_gradients(model)  # so that a plan can free each one after its update
    return logs


def _drop_gradients(model: Any) -> None:
    """Clear what Keras's own step would clear before it reads it. Another step may add to it."""
    if detect.is_stock(model, "train_step"):
        model.zero_grad()
