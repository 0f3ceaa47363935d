"""A batch for a model that comes without data."""

from collections.abc import Sequence
from itertools import starmap, zip_longest
from typing import Any, NamedTuple

import numpy as np

from lowtide import structure
from lowtide.models.keras.detect import library

_EXAMPLE = "as in --input-shape 224,224,3 for images or --input-shape 512:int32 for tokens"


class Row(NamedTuple):
    """A tensor without its batch axis. The dtype None stands for the model's own."""

    shape: tuple[int, ...]
    dtype: str | None = None
    name: str = ""
    """The keyword by which a PyTorch module takes it."""


class Signature(NamedTuple):
    """Keras's symbolic tensors, in the containers that the model takes and returns."""

    inputs: Any
    outputs: Any


def signature(model: Any, given: Sequence[Row]) -> Signature:
    """Call the model on symbolic inputs, which builds it. `given` is in its inputs' order."""
    keras = library(model)
    declared = _declared_inputs(model)
    if not declared and not given:
        raise ValueError(f"The model declares no input shape. Give it, {_EXAMPLE}.")
    if declared and given and len(given) != len(declared):
        raise ValueError(
            f"The model's inputs are {', '.join(x.name for x in declared)}. Give one "
            f"--input-shape for each, in that order, not {len(given)}."
        )
    rows = list(starmap(_completed, zip_longest(declared, given))) if declared else given
    inputs = [keras.Input(row.shape, fixed_batch_size(model), dtype=row.dtype) for row in rows]
    packed = inputs[0] if len(inputs) == 1 else inputs
    if declared and isinstance(named := getattr(model, "input", None), dict):
        places = {id(tensor): place for place, tensor in enumerate(declared)}
        packed = structure.map_leaves(lambda tensor: inputs[places[id(tensor)]], named)
    return Signature(packed, model(packed))


def fixed_batch_size(model: Any) -> int | None:
    return next((x.shape[0] for x in _declared_inputs(model) if x.shape[0] is not None), None)


def usual_loss(model: Any, found: Signature) -> str:
    """Return a loss on labels for a model that ends in a softmax, and otherwise squared error."""
    last = model.layers[-1] if model.layers else None
    activation = getattr(getattr(last, "activation", type(last)), "__name__", "")
    is_single = len(structure.flatten(found.outputs)[0]) == 1
    is_classifier = is_single and activation.lower() == "softmax"
    return "sparse_categorical_crossentropy" if is_classifier else "mse"


def random_batch(model: Any, found: Signature, rows: int) -> tuple[Any, Any]:
    """Return (x, y) for a compiled model. Whole numbers are 0 or 1, which any embedding takes."""
    random = np.random.default_rng(0)

    def values(shape: Sequence[int], dtype: str, below: int = 2) -> np.ndarray:
        size = (rows, *shape)
        drawn = (
            random.random(size, np.float32) if "float" in dtype else random.integers(0, below, size)
        )
        return drawn.astype(dtype)

    def target(output: Any, loss: Any) -> np.ndarray:
        shape = tuple(output.shape)[1:]
        if None in shape:
            raise ValueError(
                f"The model has an output of shape {shape}, so the size of its targets is unknown. "
                "Call lowtide.explain(model, x, y) with a batch of your data."
            )
        if "sparse" in loss_name(loss).lower():
            return values(shape[:-1], "int32", below=shape[-1])
        return values(shape, "float64" if _dtype(output) == "float64" else "float32")

    x = structure.map_leaves(lambda tensor: values(tensor.shape[1:], _dtype(tensor)), found.inputs)
    if not model.loss:
        return x, None
    outputs, outline = structure.flatten(found.outputs)
    return x, structure.unflatten(outline, map(target, outputs, _losses(model, found.outputs)))


def loss_name(loss: Any) -> str:
    if isinstance(loss, str):
        return loss
    return str(getattr(loss, "name", None) or getattr(loss, "__name__", type(loss).__name__))


def _losses(model: Any, outputs: Any) -> list[Any]:
    """Return the compiled loss of each output."""
    loss, count = model.loss, len(structure.flatten(outputs)[0])
    if isinstance(loss, dict):
        names = outputs if isinstance(outputs, dict) else model.output_names
        return [loss.get(name, "") for name in names]
    losses = structure.flatten(loss)[0]
    return losses * count if len(losses) == 1 else losses


def _declared_inputs(model: Any) -> list[Any]:
    return list(getattr(model, "inputs", None) or ())


def _completed(declared: Any, given: Row | None) -> Row:
    shape, dtype = tuple(declared.shape)[1:], _dtype(declared)
    if dtype == "string":
        raise ValueError(
            f"The input {declared.name} takes text, whose size lowtide cannot know. Give a "
            "module:function that returns the part of the model after its preprocessing."
        )
    if given is None and None in shape:
        raise ValueError(
            f"The input {declared.name} has the shape {shape}, and memory depends on the sizes "
            f"that are None. Give them, {_EXAMPLE}."
        )
    given = given or Row(shape)
    sizes = zip(shape, given.shape, strict=False)
    if len(shape) != len(given.shape) or any(own not in (None, size) for own, size in sizes):
        raise ValueError(
            f"The input {declared.name} has the shape {shape}, which {given.shape} does not "
            "match. Leave the batch size out of --input-shape."
        )
    return Row(given.shape, given.dtype or dtype)


def _dtype(tensor: Any) -> str:
    return str(getattr(tensor.dtype, "name", tensor.dtype))
