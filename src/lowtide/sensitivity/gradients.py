"""`lowtide.input_gradients`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lowtide import structure
from lowtide.budget import BudgetLike, parse_budget
from lowtide.errors import UnsupportedError
from lowtide.notices import caution
from lowtide.sensitivity import lazy, sizing
from lowtide.sensitivity.jobs import Job
from lowtide.sensitivity.outputs import Choice, check_choice
from lowtide.sensitivity.readers.columns import Names, Reading, flag
from lowtide.sensitivity.readers.sources import is_instance, open_source
from lowtide.sensitivity.step import GradientStep
from lowtide.sensitivity.subjects import evaluating, subject_of
from lowtide.sensitivity.writers.formats import format_of
from lowtide.sensitivity.writers.sinks import check_targets
from lowtide.transforms.options import check_count

PathLike = str | os.PathLike[str]

NO_GRADIENT = (
    "the output has no gradient with respect to any input. Integer inputs have none, and nor do "
    "those that only index an embedding or pass through argmax or stop_gradient."
)


def input_gradients(
    model: Any,
    data: Any,
    *,
    out: PathLike | Sequence[Any] | Mapping[str, Any] | None = None,
    output: Choice = None,
    budget: BudgetLike = "auto",
    batch_size: int | None = None,
    progress: bool | None = None,
    session: Any = None,
    columns: Names = None,
    drop: Names = None,
    dataset: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
) -> Any:
    """Return the gradient of a model's output with respect to each row, in inference mode.

    Example:
        >>> import keras, lowtide, numpy as np
        >>> doubling = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(2.0))
        >>> model = keras.Sequential([keras.Input((3,)), doubling])
        >>> lowtide.input_gradients(model, np.ones((2, 3), "float32")).tolist()
        [[2.0, 2.0, 2.0], [2.0, 2.0, 2.0]]

    Args:
        model: A built model of Keras 3 or tf_keras, a `torch.nn.Module`, or a function of PyTorch's
            tensors.
        data: An array, a pandas frame, a Dask array, the path of a .npy, Parquet, CSV or HDF5 file,
            or a list or dict with one of those for each input. It may also be a tf.data.Dataset,
            or a DataLoader or Dataset of PyTorch's.
        out: The path of a .npy, Parquet or CSV file, or one for each input. Results stream there
            in constant memory. If the run is interrupted, the same call goes on where it stopped.
        output: Picks one of a row's output values: an index, a name, a tuple of those, or a
            function of the outputs.
        budget: The most that the work may add, apart from a result that is returned.
        batch_size: The rows in a batch, instead of as many as the budget suggests.
        progress: Whether to show a progress bar. By default a terminal or a notebook gets one.
        session: With eager execution off, the session that holds the weights.
        columns: The columns to read, by name or position.
        drop: The columns to leave out, by name or position.
        dataset: The name of the array in an HDF5 file.
        delimiter: What parts the cells of a CSV file. This and the rest are for files whose first
            lines do not settle them.
        decimal: A CSV file's decimal mark.
        header: Whether a CSV file has a line of column names.
        skip_rows: How many lines to skip at the start of a CSV file.
        encoding: A CSV file's text encoding.

    Returns:
        Gradients shaped like `data`, with None for integer inputs. If a row has several output
        values and `output` picks none, they are its Jacobian, shaped (rows, outputs..., inputs...).
        With `out`, the path is returned instead.
    """
    reading = Reading(columns, drop, dataset, delimiter, decimal, header, skip_rows, encoding)
    targets = None if out is None else checked_paths(out)
    leaves = structure.flatten(data)[0]
    is_lazy = any(is_instance(leaf, "dask.array", "Array") for leaf in leaves)
    if is_lazy and out is not None:
        raise UnsupportedError(
            "A Dask array gives a lazy Dask array, whose workers may not share this disk. Leave "
            "out= out, and store the result with Dask, as in result.to_zarr(path)."
        )
    with evaluating(model):
        job = prepare(model, data, reading, output, budget, batch_size, progress, session)
        step = job.step
        if not any(step.connected):
            if out is not None:
                raise ValueError(f"There is nothing to write: {NO_GRADIENT}")
            caution(NO_GRADIENT)
            if not step.layout.results:
                return step.nested([])
        if is_lazy:
            return step.nested(lazy.gradients(step, leaves, reading, job.rows))
        if targets is None:
            results, tally = job.to_memory()
        else:
            tally = job.to_files(files_for(step, targets))
    for complaint in tally.complaints():
        caution(complaint)
    return step.nested(results) if targets is None else targets


def prepare(
    model: Any,
    data: Any,
    reading: Reading,
    output: Choice = None,
    budget: BudgetLike = "auto",
    batch_size: int | None = None,
    progress: bool | None = None,
    session: Any = None,
) -> Job:
    """Check the arguments, open the data, trace the step and choose the batch size.

    This call and the job's run belong inside `evaluating(model)`.
    """
    subject = subject_of(model)
    check_choice(output)
    parsed = parse_budget(budget)
    asked = None if batch_size is None else check_count("batch_size", batch_size)
    if session is not None and not (hasattr(session, "run") and hasattr(session, "graph")):
        raise TypeError(f"session must be a tf.compat.v1.Session, not {type(session).__name__}.")
    sessions = [session] if session else [None, subject.session]
    step = GradientStep(subject, open_source(data, reading, model, sessions), output, sessions)
    return Job(step, sizing.batch_rows(step, parsed, asked), progress)


def checked_paths(out: Any) -> Any:
    """Return `out` with a Path for each name."""

    def checked(name: Any) -> Path | None:
        if name is None:
            return None
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"out must be the path of a file, not {type(name).__name__}.")
        path = Path(name).expanduser()
        format_of(path)
        return path

    return structure.map_leaves(checked, out)


def files_for(step: GradientStep, targets: Any) -> list[Path]:
    """Return the file for each result. Several results need `targets` nested as they are."""
    given = _by_path(targets)
    places = _by_path(step.nested(range(len(step.layout.results))))
    if len(given) == len(places) == 1:
        given = dict(zip(places, given.values(), strict=True))
    if given.keys() != places.keys():
        raise ValueError(
            "The results to write are "
            f"{', '.join(f'result{path}' for path in places)}. Give out= a list or dict with a "
            f"file for each, nested in that way, or pick one output with {flag('output')}."
        )
    paths = [given[path] for path in sorted(places, key=places.__getitem__)]
    check_targets(paths, step.source.files)
    return paths


def _by_path(nested: Any) -> dict[str, Any]:
    pairs = zip(structure.paths(nested), structure.flatten(nested)[0], strict=True)
    return {path: leaf for path, leaf in pairs if leaf is not None}
