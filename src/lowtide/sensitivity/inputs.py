"""Matches the parts of the data to the model's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lowtide import structure
from lowtide.models.keras.inference import Declared
from lowtide.sensitivity.readers.columns import flag, listed
from lowtide.sensitivity.readers.rows import Part, Source
from lowtide.sensitivity.subjects import Subject


@dataclass(frozen=True)
class Feed:
    dtypes: list[np.dtype[Any]]
    """What each part of the data is cast to."""
    arrange: Callable[[Sequence[Any]], Any]
    """Turns one tensor for each part into the model's argument."""


def match(subject: Subject, source: Source) -> Feed:
    declared, outline = subject.declared, subject.outline
    if not declared:
        dtypes = [_fed_as(subject, part) for part in source.parts]
        return Feed(dtypes, partial(structure.unflatten, source.outline))
    places = _places(declared, source)
    inputs = [declared[places.index(place)] for place in range(len(places))]
    for part, wanted in zip(source.parts, inputs, strict=True):
        _check_fit(part, wanted)
    return Feed(
        [wanted.dtype for wanted in inputs],
        lambda tensors: structure.unflatten(outline, (tensors[place] for place in places)),
    )


def _fed_as(subject: Subject, part: Part) -> np.dtype[Any]:
    """Return the dtype for an input that the model does not declare."""
    if part.dtype.kind == "O" and subject.backend == "torch":
        raise ValueError(f"{part.label} holds text, but PyTorch takes only numbers.")
    if part.dtype.kind != "f":
        return part.dtype
    return subject.float_type or np.promote_types(part.dtype, np.float32)


def _places(declared: Sequence[Declared], source: Source) -> list[int]:
    """Return, for each input of the model, which part of the data it takes."""
    given = structure.unflatten(source.outline, range(len(source.parts)))
    paths = structure.paths(given)
    for wanted in ([d.path for d in declared], [f"[{d.name!r}]" for d in declared]):
        if sorted(wanted) == sorted(paths):
            return [paths.index(path) for path in wanted]
    is_keyed = declared[0].path.startswith("['")
    if len(paths) == len(declared) and (
        len(paths) == 1 or not (is_keyed or isinstance(given, dict))
    ):
        return list(range(len(paths)))
    names = [d.path[1:-1] if is_keyed else repr(d.name) for d in declared]
    held = f"the keys {listed(list(given))}" if isinstance(given, dict) else f"{len(paths)}"
    noun = "inputs" if len(names) > 1 else "input"
    raise ValueError(
        f"The model takes {len(names)} {noun} ({', '.join(names)}), but "
        f"the data has {held}. Give a dict with one array for each."
    )


def _check_fit(part: Part, wanted: Declared) -> None:
    if (part.dtype.kind == "O") != (wanted.dtype.kind == "O"):
        held, takes = ("text", "numbers") if part.dtype.kind == "O" else ("numbers", "text")
        raise ValueError(f"{part.label} holds {held}, but the input {wanted.name!r} takes {takes}.")
    # Keras adds or drops a last axis of size 1.
    shapes = [part.shape, (*part.shape, 1)]
    if part.shape[-1:] == (1,):
        shapes.append(part.shape[:-1])
    for shape in shapes:
        if len(shape) == len(wanted.shape) and all(
            size in (actual, None) for size, actual in zip(wanted.shape, shape, strict=True)
        ):
            return
    if len(part.shape) == len(wanted.shape) == 1:
        names = f" ({listed(part.names)})" if part.names else ""
        raise ValueError(
            f"{part.label} has {part.shape[0]} columns{names} from its first row on, but the "
            f"model takes {wanted.shape[0]}. Choose them with {flag('columns')}, or leave out ids "
            f"and labels with {flag('drop')}."
        )
    raise ValueError(
        f"{part.label} has rows of shape {part.shape}, but the input {wanted.name!r} takes rows of "
        f"shape {wanted.shape}. The first axis must count the rows, even if there is only one."
    )
