"""What `output=` picks from a model's outputs."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from lowtide import structure
from lowtide.models.keras.detect import shape_of

Choice = int | str | tuple[int | str, ...] | Callable[[Any], Any] | None


def check_choice(choice: Any) -> None:
    if choice is None or callable(choice):
        return
    for key in choice if isinstance(choice, tuple) else (choice,):
        if isinstance(key, bool) or not isinstance(key, numbers.Integral | str):
            raise TypeError(
                "output must be an index, an output's name, a tuple of those, or a function of "
                f"the outputs, not {choice!r}. For several columns: output=lambda y: y[:, 2:5]."
            )


def pick(outputs: Any, choice: Choice, names: Sequence[str]) -> Any:
    """Return the chosen outputs.

    Each key goes one level down: into the list or dict of outputs, then along their axes.
    """
    if choice is None or callable(choice):
        return choice(outputs) if choice else outputs
    keys = choice if isinstance(choice, tuple) else (choice,)
    for depth, key in enumerate(keys):
        outputs = (
            _named(outputs, key, () if depth else names)
            if isinstance(key, str)
            else _numbered(outputs, int(key))
        )
    return outputs


def _named(outputs: Any, name: str, layer_names: Sequence[str]) -> Any:
    leaves = structure.flatten(outputs)[0]
    known = outputs if isinstance(outputs, dict) else dict(zip(layer_names, leaves, strict=False))
    if name not in known:
        others = f"Its outputs are {', '.join(map(repr, known))}" if known else "Give an index"
        raise ValueError(f"The model has no output named {name!r}. {others}.")
    return known[name]


def _numbered(outputs: Any, index: int) -> Any:
    if isinstance(outputs, dict):
        raise ValueError(
            f"The model's outputs have names, so pick one of {', '.join(map(repr, outputs))}, "
            f"not {index}. For a value of one of them: output=({next(iter(outputs))!r}, {index})."
        )
    if isinstance(outputs, list | tuple) and len(outputs) == 1:
        return _numbered(outputs[0], index)
    is_list = isinstance(outputs, list | tuple)
    if is_list:
        count = len(outputs)
    elif len(outputs.shape) > 1:
        count = outputs.shape[1]
    else:
        count = 1
    if count is not None and not -count <= index < count:
        raise ValueError(
            f"output={index} is out of range: there {'is' if count == 1 else 'are'} {count} to "
            "choose from, counted from 0."
        )
    if is_list:
        return outputs[index]
    return outputs[:, index] if len(outputs.shape) > 1 else outputs


def row_shapes(picked: Any, rows: int) -> list[tuple[int, ...]]:
    """Return the shape of one row of each tensor.

    Raises ValueError unless each has a gradient, and a value for every row.
    """
    shapes = []
    for path, tensor in zip(structure.paths(picked), structure.flatten(picked)[0], strict=True):
        dtype = getattr(tensor, "dtype", type(tensor).__name__)
        dtype = str(getattr(dtype, "name", dtype))
        if "float" not in dtype or not hasattr(tensor, "shape"):
            raise ValueError(
                f"The output{path} is of type {dtype}, which has no gradient. Pick floating-point "
                "values with output=, such as a score in place of its argmax."
            )
        shape = shape_of(tensor)
        if not shape or shape[0] not in (rows, None):
            raise ValueError(
                f"The output{path} has shape {shape} for a batch of {rows} rows, so it has no "
                "value for each row. Keep the first axis: reduce over the others only."
            )
        if not all(shape[1:]):
            raise ValueError(
                f"The output{path} has rows of shape {shape[1:]}, and their size must be fixed "
                "and above zero. Reshape or reduce it in a function given as output=."
            )
        shapes.append(shape[1:])
    return shapes
