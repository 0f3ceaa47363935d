"""Gradients of Dask arrays, as Dask arrays.

Workers get the traced step and its weights, not the model, so they need none of its Python. A
backend that runs steps eagerly sends the pickled model instead.
"""

import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowtide.extras import require
from lowtide.notices import caution
from lowtide.sensitivity import pipeline
from lowtide.sensitivity.readers.columns import Reading
from lowtide.sensitivity.step import GradientStep, ResultLayout, Runner, gradients_on
from lowtide.sensitivity.tally import Tally, not_finite

_KEPT = 2  # steps that a worker keeps loaded

_loaded: dict[str, Runner] = {}
# One block at a time: a step uses every core, and the budget is for the whole worker.
_lock = threading.Lock()


@dataclass(frozen=True)
class _Parcel:
    """All that a worker needs to run the step."""

    key: str
    framework: str
    frozen: Any
    layout: ResultLayout
    rows: int


def gradients(step: GradientStep, leaves: Sequence[Any], reading: Reading, rows: int) -> list[Any]:
    """Return an array for each result, with the first Dask array's blocks of rows."""
    dask, da = require("dask", "dask"), require("dask.array", "dask")
    if reading.selects:
        leaves = [leaves[0][:, list(step.source.parts[0].names or ())]]
    sizes = next(leaf for leaf in leaves if isinstance(leaf, da.Array)).chunks[0]
    arrays = [da.asarray(leaf) for leaf in leaves]
    arrays = [array.rechunk((sizes, *[-1] * (array.ndim - 1))) for array in arrays]
    layout, key = step.layout, f"lowtide-step-{uuid.uuid4().hex}"
    parcel = _Parcel(key, step.subject.backend, step.program(None).freeze(), layout, rows)
    shared = dask.delayed(parcel, name=key, traverse=False)
    blocks = [
        dask.delayed(_block_gradients)(shared, *parts)
        for parts in zip(*(array.to_delayed().ravel() for array in arrays), strict=True)
    ]
    return [
        da.concatenate(
            [
                da.from_delayed(block[place], (size, *result.shape), result.dtype)
                for block, size in zip(blocks, sizes, strict=True)
            ]
        )
        for place, result in enumerate(layout.results)
    ]


def _block_gradients(parcel: _Parcel, *parts: np.ndarray) -> list[np.ndarray]:
    count, tally = len(parts[0]), Tally()
    results = [np.empty((count, *r.shape), r.dtype) for r in parcel.layout.results]
    with _lock:
        runner = _runner(parcel)
        for start in range(0, count, parcel.rows):
            rows = slice(start, start + parcel.rows)
            arrays = pipeline.cast([part[rows] for part in parts], parcel.layout.dtypes)
            blocks = runner(arrays)
            tally = tally.plus(not_finite(arrays), blocks, width=0)
            for result, block in zip(results, blocks, strict=True):
                result[rows] = block
    for complaint in tally.complaints():
        caution(f"in one block, {complaint}")
    return results


def _runner(parcel: _Parcel) -> Runner:
    runner = _loaded.pop(parcel.key, None)
    if runner is None:
        run = gradients_on(parcel.framework).thaw(parcel.frozen)
        runner = Runner(parcel.layout, lambda rows: run, parcel.rows)
    _loaded[parcel.key] = runner
    for key in list(_loaded)[:-_KEPT]:
        del _loaded[key]
    return runner
