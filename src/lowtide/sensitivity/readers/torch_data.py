"""Rows from PyTorch's tensors, datasets and data loaders."""

import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from lowtide import backends, structure
from lowtide.models.keras import detect, inference
from lowtide.models.torch import calls
from lowtide.notices import caution
from lowtide.sensitivity.readers.arrays import array_source
from lowtide.sensitivity.readers.columns import Reading
from lowtide.sensitivity.readers.rows import Chunks, Part, Source, checked_type

_ITEMS_AT_ONCE = 32


def open_tensor(tensor: Any, label: str, reading: Reading) -> Source:
    """Open a tensor on any device. It comes to the host one slice at a time."""
    reading.check_only("a tensor", "columns", "drop")
    if tensor.layout != sys.modules["torch"].strided:
        raise TypeError(f"{label} is a sparse tensor. Make it dense with to_dense().")

    def read(size: int) -> Chunks:
        for start in range(0, len(tensor), size):
            yield [_as_numpy(tensor.detach()[start : start + size])]

    return array_source(label, tensor.shape, _as_numpy(tensor.new_empty(0)).dtype, read, reading)


def open_dataset(data: Any, model: Any) -> Source:
    """Open a data loader, or a dataset of single rows. A tuple in it starts with the inputs."""
    torch = sys.modules["torch"]
    loader = data
    if not isinstance(data, torch.utils.data.DataLoader):
        # Without a generator of its own, each pass would draw from the user's.
        loader = torch.utils.data.DataLoader(data, _ITEMS_AT_ONCE, generator=torch.Generator())
    _check_order(loader)

    def batches() -> Iterator[Any]:
        return (_inputs_in(element, model) for element in loader)

    peeked = batches()
    if (first := next(peeked, None)) is None:
        raise ValueError("The dataset is empty, so the shape of its rows is not known.")
    unread = [chain([first], peeked)]  # an iterable dataset may have only one pass
    labels = [f"dataset{path}" for path in structure.paths(first)]
    parts = [
        Part(label, array.shape[1:], checked_type(array.dtype, label))
        for label, array in zip(labels, _arrays_in(first), strict=True)
    ]
    shapes = [part.shape for part in parts]

    def read(size: int) -> Chunks:
        for arrays in map(_arrays_in, unread.pop() if unread else batches()):
            if (found := [array.shape[1:] for array in arrays]) != shapes:
                raise ValueError(
                    f"The dataset's rows change shape, from {shapes} to {found}, so their "
                    "gradients make no array. Pad them all to one length."
                )
            yield arrays

    about = _estimated_rows(loader, len(_arrays_in(first)[0]))
    return Source(parts, read, None, about, outline=structure.flatten(first)[1])


def _check_order(loader: Any) -> None:
    samplers = sys.modules["torch.utils.data"]
    shuffling = samplers.RandomSampler, samplers.SubsetRandomSampler, samplers.WeightedRandomSampler
    if isinstance(loader.sampler, shuffling):
        caution(
            "the DataLoader shuffles, so the results are not in the order of its dataset. Pass "
            "loader.dataset, or a loader with shuffle=False."
        )
    elif loader.drop_last:
        caution("the DataLoader has drop_last=True, so its last rows may get no gradient.")


def _inputs_in(element: Any, model: Any) -> Any:
    """Return a batch without the targets that follow the model's inputs."""
    if not isinstance(element, list | tuple):
        return dict(element) if isinstance(element, Mapping) else element
    if detect.is_model(model):
        count = len(inference.declared_inputs(model)[0])
    else:
        count = calls.required_count(model)
    first = dict(element[0]) if isinstance(element[0], Mapping) else element[0]
    return first if len(structure.flatten(first)[0]) >= count else list(element[:count])


def _arrays_in(inputs: Any) -> list[np.ndarray]:
    arrays = []
    for path, leaf in zip(structure.paths(inputs), structure.flatten(inputs)[0], strict=True):
        if not getattr(leaf, "shape", None):
            raise TypeError(
                f"A batch of the dataset holds a {type(leaf).__name__} without rows"
                f"{path and f' at {path}'}. Have it give only the model's inputs, in batches."
            )
        arrays.append(leaf if isinstance(leaf, np.ndarray) else _as_numpy(leaf))
    return arrays


def _estimated_rows(loader: Any, first_rows: int) -> int | None:
    try:
        most = len(loader) * first_rows
        return most if loader.batch_sampler is None else min(most, len(loader.dataset))
    except TypeError:  # it has no length
        return None


def _as_numpy(tensor: Any) -> np.ndarray:
    return backends.load("torch").steps.leaves(tensor)[0][1]
