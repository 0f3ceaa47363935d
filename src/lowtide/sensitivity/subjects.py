"""What is differentiated: a Keras model, a PyTorch module or a function of PyTorch's tensors."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lowtide import backends, structure
from lowtide.models import kinds
from lowtide.models.keras import detect, inference
from lowtide.models.keras.inference import Declared
from lowtide.models.taped.guards import guards_for
from lowtide.models.torch import calls
from lowtide.sensitivity.readers.columns import flag
from lowtide.transforms.context import planning


@dataclass(frozen=True)
class Subject:
    """All that input gradients need to know of a model."""

    backend: str
    predict: Callable[[Sequence[Any], Any], Any]
    """Gives the outputs, from stand-ins for `state` and from the inputs."""
    state: list[Any]
    weight_bytes: int
    float_type: np.dtype[Any] | None
    """The dtype of real inputs that are not declared. None leaves that to the data."""
    declared: Sequence[Declared] = ()
    outline: structure.Outline = None
    """How the declared inputs are nested."""
    output_names: Sequence[str] = ()
    session: Any = None


def subject_of(model: Any) -> Subject:
    """Describe a model, or raise the error that says why it has no input gradients."""
    if detect.is_model(model):
        return _of_keras(model)
    if not _is_pytorchs(model):
        raise TypeError(
            "Expected a Keras model, a PyTorch module or a function of PyTorch's tensors, not "
            f"{type(model).__name__}."
        )
    target = kinds.unwrapped(model)
    state = _reached_by(target)[1]
    if any(each.is_meta or sys.modules["torch.nn"].parameter.is_lazy(each) for each in state):
        raise ValueError(inference.NO_WEIGHTS)
    dtype = calls.float_type(state)
    return Subject(
        "torch",
        partial(_predict, target, dtype),
        state,
        weight_bytes=sum(each.numel() * each.element_size() for each in state),
        float_type=dtype and np.dtype("float64" if dtype.itemsize == 8 else "float32"),
    )


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Put a model in inference mode inside a block, unless each of its calls can ask for that.

    The block has to cover backward passes too, since a checkpoint runs its module again in them.
    """
    if detect.is_model(model):
        is_eager, modules = detect.backend_name(model) == "torch", []
    else:
        is_eager = _is_pytorchs(model)
        modules = _reached_by(model)[0] if is_eager else []
    if not is_eager:
        yield
        return
    # The batch size keeps to the budget, and a model's own limit is about its training.
    with planning(), calls.in_eval_mode(modules):
        yield


def _of_keras(model: Any) -> Subject:
    inference.check_usable(model)
    declared, outline = inference.declared_inputs(model)
    return Subject(
        detect.backend_name(model),
        inference.predictor(model),
        inference.state(model),
        detect.weight_bytes(model.weights),
        None if declared else inference.float_type(model),
        declared,
        outline,
        inference.output_names(model),
        inference.kept_session(model),
    )


def _is_pytorchs(model: Any) -> bool:
    if kinds.is_layer(model):
        return kinds.is_module(model)
    if not callable(model) or isinstance(model, type) or not sys.modules.get("torch"):
        return False
    return backends.owner(backends.names_used_by(model)) in ("torch", None)


def _reached_by(target: Any) -> tuple[list[Any], list[Any]]:
    """Return the modules and the tensors that a module holds, or that a function's code names."""
    is_tensor = sys.modules["torch"].is_tensor
    if kinds.is_module(target):
        layers, loose = list(target.modules()), []
    else:
        guards = guards_for(target, ((), {}), is_tensor, backends.load("torch").eager)
        held = structure.flatten([place.get() for place in guards.tensors])[0]
        layers, loose = guards.layers, [*guards.objects, *held]
    modules = list(filter(kinds.is_module, layers))
    weights = [x for each in modules for x in (*each.parameters(False), *each.buffers(False))]
    return modules, list({id(x): x for x in (*weights, *loose) if is_tensor(x)}.values())


def _predict(target: Any, dtype: Any, state: Sequence[Any], inputs: Any) -> Any:
    """Call a module or a function, with real inputs in the dtype of its weights."""
    if dtype:
        inputs = structure.map_leaves(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)
    args, kwargs = calls.arguments_for(target, inputs)
    try:
        return target(*args, **kwargs)
    except RuntimeError as error:
        if backends.is_out_of_memory(error):
            raise
        raise ValueError(_refused(structure.flatten(inputs)[0], error)) from error


def _refused(tensors: Sequence[Any], error: Exception) -> str:
    rows = " and ".join(f"{tuple(x.shape[1:])} of {calls.dtype_name(x.dtype)}" for x in tensors)
    if not all(each.is_floating_point() for each in tensors):
        fix = "Whole numbers reach it as they are, so convert those that it takes as real ones."
    elif len(tensors) == 1 and tensors[0].dim() == 2:
        fix = f"Choose its columns with {flag('columns')}, or leave some out with {flag('drop')}."
    else:
        fix = "The first axis of the data must count the rows."
    return f"The model fails on rows of shape {rows}: {str(error).strip()}\n{fix}"
