"""Opens whatever the user gave as data."""

import os
import sys
from collections import UserDict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from lowtide import structure
from lowtide.sensitivity.readers import arrays, files, frames, parquet_rows, tf_data, torch_data
from lowtide.sensitivity.readers.columns import Reading
from lowtide.sensitivity.readers.csv import reader
from lowtide.sensitivity.readers.rows import Chunks, Cursor, Source

_READERS = {
    ".npy": files.open_npy,
    **dict.fromkeys(parquet_rows.SUFFIXES, parquet_rows.open_parquet),
    **dict.fromkeys((".csv", ".tsv", ".txt"), reader.open_csv),
    **dict.fromkeys((".h5", ".hdf5"), files.open_hdf5),
}


def is_instance(value: Any, module: str, name: str) -> bool:
    """Whether `value` is a `module.name`. If nobody has imported the module, it cannot be."""
    imported = sys.modules.get(module)  # None is also how an import is blocked
    return imported is not None and isinstance(value, attrgetter(name)(imported))


def open_source(data: Any, reading: Reading, model: Any, sessions: Sequence[Any]) -> Source:
    if is_instance(data, "tensorflow", "data.Dataset"):
        reading.check_only("a tf.data.Dataset")
        return tf_data.open_dataset(data, model, sessions)
    if any(is_instance(data, "torch.utils.data", name) for name in ("DataLoader", "Dataset")):
        reading.check_only("a dataset of PyTorch's")
        return torch_data.open_dataset(data, model)
    if isinstance(data, UserDict):  # as Hugging Face's tokenizers return
        data = dict(data)
    if _is_list_of_numbers(data):
        data = np.asarray(data)
    leaves, outline = structure.flatten(data)
    if not leaves:
        raise ValueError(f"The data is an empty {type(data).__name__}. Give an array of rows.")
    if len(leaves) > 1:
        reading.check_only("several inputs")
    labels = [f"data{path}" if path else "The data" for path in structure.paths(data)]
    sources = [_open(leaf, label, reading) for leaf, label in zip(leaves, labels, strict=True)]
    return replace(sources[0] if len(sources) == 1 else _side_by_side(sources), outline=outline)


def _is_list_of_numbers(data: Any) -> bool:
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return first is not data and isinstance(first, int | float | np.number)


def _open(data: Any, label: str, reading: Reading) -> Source:
    if isinstance(data, str | os.PathLike):
        path = checked_file(data)
        if path.is_dir():
            return parquet_rows.open_parquet(path, reading)
        return replace(_READERS[path.suffix.lower()](path, reading), files=[path])
    if is_instance(data, "pandas", "DataFrame") or is_instance(data, "pandas", "Series"):
        return frames.open_pandas(data, label, reading)
    if is_instance(data, "torch", "Tensor"):
        return torch_data.open_tensor(data, label, reading)
    if not all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__", "__array__")):
        raise TypeError(
            f"{label} is a {type(data).__name__}. Give an array, a pandas frame, a "
            "tf.data.Dataset, a DataLoader, the path of a file, or a list or dict of those."
        )
    return arrays.open_array(data, label, reading)


def checked_file(name: str | os.PathLike[str]) -> Path:
    """Return the path of a file that can be read, or of a folder of Parquet files."""
    path = Path(name).expanduser()
    if path.is_dir() and parquet_rows.files_in(path):
        return path
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise FileNotFoundError(
            f"{path} {problem}. Give the path of one file of rows, or of a folder of Parquet files."
        )
    if path.suffix.lower() not in _READERS:
        raise ValueError(
            f"Cannot tell how to read {path}. Give a file that ends in {', '.join(_READERS)}."
        )
    return path


def _side_by_side(sources: list[Source]) -> Source:
    parts = [part for source in sources for part in source.parts]

    def unequal(counts: Sequence[Any]) -> ValueError:
        held = ", ".join(f"{p.label} has {n}" for p, n in zip(parts, counts, strict=True))
        return ValueError(f"The inputs must have the same number of rows, but {held}.")

    def read(size: int) -> Chunks:
        with ExitStack() as stack:
            cursors = [stack.enter_context(closing(Cursor(s.read(size)))) for s in sources]
            done = 0
            while any(chunks := [cursor.take(size) for cursor in cursors]):
                counts = [done + len(chunk[0]) if chunk else done for chunk in chunks]
                if len(set(counts)) > 1:
                    raise unequal([n if n == min(counts) else "more" for n in counts])
                yield [chunk[0] for chunk in chunks if chunk]
                done = counts[0]

    known = {source.rows for source in sources} - {None}
    if len(known) > 1:
        raise unequal(["an unknown number" if s.rows is None else s.rows for s in sources])
    rows = known.pop() if known else None
    about = sources[0].about if rows is None else rows
    return Source(parts, read, rows, about, [path for source in sources for path in source.files])
