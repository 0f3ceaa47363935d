"""Rows from .npy, Parquet and HDF5 files, in constant memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lowtide.extras import require
from lowtide.sensitivity.arrays import array_source
from lowtide.sensitivity.columns import Reading, bad_cell, flag, listed
from lowtide.sensitivity.rows import Chunks, Part, Source

_PARQUET_BUFFER = 64 * 1024  # for each column; without one, a whole row group is read at once


@contextmanager
def _explained(path: Path, kind: str, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except errors as error:
        raise ValueError(
            f"{path} is not a complete {kind} ({str(error).rstrip('.')}). Save it again."
        ) from error


def open_npy(path: Path, reading: Reading) -> Source:
    reading.check_only("a .npy file", "columns", "drop")
    # This checks the header and the length, and refuses objects, which only pickle could read.
    with _explained(path, ".npy file of numbers", ValueError, EOFError):
        mapped = np.lib.format.open_memmap(path, mode="r")
    shape, dtype, offset = mapped.shape, mapped.dtype, mapped.offset
    is_fortran = not mapped.flags.c_contiguous

    # The map is not used for reading, as its pages would count as this process's memory.
    def read(size: int) -> Chunks:
        width = math.prod(shape[1:])
        with path.open("rb") as file:

            def fill(array: np.ndarray, item: int) -> None:
                file.seek(offset + item * dtype.itemsize)
                if file.readinto(array.view(np.uint8).data) != array.nbytes:
                    raise ValueError(f"{path} became shorter while it was being read.")

            for start in range(0, shape[0], size):
                count = min(size, shape[0] - start)
                values = np.empty(count * width, dtype)
                if is_fortran:
                    for place, column in enumerate(values.reshape(width, count)):
                        fill(column, place * shape[0] + start)
                else:
                    fill(values, start * width)
                yield [values.reshape((count, *shape[1:]), order="F" if is_fortran else "C")]

    return array_source(str(path), shape, dtype, read, reading)


def open_hdf5(path: Path, reading: Reading) -> Source:
    reading.check_only("an HDF5 file", "columns", "drop", "dataset")
    h5py = require("h5py", "files")
    with _explained(path, "HDF5 file", OSError), h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        names = [name for name in names if isinstance(file[name], h5py.Dataset)]
        name = (reading.dataset or (names[0] if len(names) == 1 else "")).lstrip("/")
        if name not in names:
            raise ValueError(
                f"{path} holds the datasets [{listed(names)}]. Pick one with {flag('dataset')}."
            )
        shape, dtype = list(file[name].shape or ()), file[name].dtype

    def read(size: int) -> Chunks:
        with h5py.File(path, "r") as file:
            dataset = file[name]
            for start in range(0, shape[0], size):
                yield [dataset[start : start + size]]

    return array_source(str(path), shape, dtype, read, reading)


def open_parquet(path: Path, reading: Reading) -> Source:
    reading.check_only("a Parquet file", "columns", "drop")
    arrow, parquet = require("pyarrow", "files"), require("pyarrow.parquet", "files")

    @contextmanager
    def opened() -> Iterator[Any]:
        with (
            _explained(path, "Parquet file", arrow.ArrowException, OSError),
            parquet.ParquetFile(path, buffer_size=_PARQUET_BUFFER, pre_buffer=False) as file,
        ):
            yield file

    with opened() as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
    index = (schema.pandas_metadata or {}).get("index_columns", ())
    columns = [field for field in schema if field.name not in index]
    chosen = reading.chosen(str(path), len(columns), [field.name for field in columns])
    fields = [columns[place] for place in chosen]
    names = [field.name for field in fields]
    if repeated := [name for name in names if len(schema.get_all_field_indices(name)) > 1]:
        raise ValueError(f"{path} has several columns named {repeated[0]!r}. Rename them.")
    is_whole = all(arrow.types.is_integer(field.type) for field in fields)
    is_single = all(field.type == arrow.float32() for field in fields)
    dtype = np.dtype(np.int64 if is_whole else np.float32 if is_single else np.float64)

    def read(size: int) -> Chunks:
        done = 0
        with opened() as file:
            for batch in file.iter_batches(size, columns=list({*names}), use_threads=False):
                values = np.empty((len(names), len(batch)), dtype)
                for name, column in zip(names, values, strict=True):
                    column[:] = _numbers(batch.column(name), str(path), name, done)
                yield [values.T]
                done += len(batch)

    return Source([Part(str(path), (len(names),), dtype, names)], read, rows, rows)


def _numbers(column: Any, label: str, name: str, done: int) -> np.ndarray:
    """Raises ValueError at the first cell that is not one, counting rows from 1."""
    arrow = require("pyarrow", "files")

    def converted(part: Any) -> np.ndarray | None:
        try:
            if not (arrow.types.is_floating(part.type) or arrow.types.is_integer(part.type)):
                part = part.cast(arrow.float64())
        except (arrow.ArrowInvalid, arrow.ArrowNotImplementedError):
            return None
        return None if part.null_count else part.to_numpy()

    if (values := converted(column)) is not None:
        return values
    row = next(row for row in range(len(column)) if converted(column[row : row + 1]) is None)
    raise bad_cell(label, f"row {done + row + 1}", name, column[row].as_py())
