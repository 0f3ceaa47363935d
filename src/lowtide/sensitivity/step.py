"""The gradient step for one model and one kind of data, whatever the framework."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from lowtide import backends, structure
from lowtide.backends import is_out_of_memory
from lowtide.backends.protocol import InputGradients
from lowtide.backends.protocol.input_gradients import GradientProgram, RunBatch, Shape
from lowtide.models.keras.detect import shape_of
from lowtide.notices import say
from lowtide.sensitivity import inputs, outputs
from lowtide.sensitivity.readers.rows import Source
from lowtide.sensitivity.subjects import Subject

# Backward passes for each forward pass. More would save little, and cost memory and tracing.
_MOST_PASSES = 10


@dataclass(frozen=True)
class Result:
    """The gradient of one output with respect to one input.

    Its `repr` goes into the digest of a job. With another name or other fields, no run that was
    interrupted before could be resumed.
    """

    output: int
    input: int
    output_shape: Shape
    """Empty if the output has one value a row."""
    input_shape: Shape
    dtype: np.dtype[Any]

    @property
    def shape(self) -> Shape:
        return (*self.output_shape, *self.input_shape)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class ResultLayout:
    """How a program's arrays turn into results."""

    dtypes: list[np.dtype[Any]]
    """The dtypes in which the inputs are fed."""
    sizes: list[int]
    """The values that each output has in a row."""
    results: list[Result]


def gradients_on(name: str) -> InputGradients:
    """Return the part of the named backend that takes input gradients."""
    backend = backends.load(name)
    return backend.needs(backend.input_gradients, "lowtide.input_gradients")


class _Forward:
    """Gives the chosen outputs, and remembers their shapes. It holds none of the data."""

    def __init__(
        self, predict: Callable[..., Any], feed: inputs.Feed, pick: Callable[[Any], Any]
    ) -> None:
        self._predict, self._arrange, self._pick = predict, feed.arrange, pick
        self.shapes: list[Shape] = []
        self.outline: structure.Outline = None

    def __call__(
        self, is_sized: bool, state: Sequence[Any], tensors: Sequence[Any]
    ) -> tuple[list[Any], int]:
        picked = self._pick(self._predict(state, self._arrange(tensors)))
        leaves, self.outline = structure.flatten(picked)
        if is_sized:
            self.shapes = outputs.row_shapes(picked, shape_of(tensors[0])[0])
        values = sum(map(math.prod, self.shapes))
        return leaves, math.ceil(values / math.ceil(values / _MOST_PASSES))


class GradientStep:
    """Traces a program for each batch size, and knows how the results are laid out."""

    def __init__(
        self, subject: Subject, source: Source, choice: outputs.Choice, sessions: Any
    ) -> None:
        self.subject, self.source, self._sessions = subject, source, sessions
        self.framework = gradients_on(subject.backend)
        self._feed = inputs.match(subject, source)
        pick = partial(outputs.pick, choice=choice, names=subject.output_names)
        self._forward = _Forward(self.framework.traceable(subject.predict), self._feed, pick)
        self._programs: dict[int | None, GradientProgram] = {}

    @property
    def input_bytes(self) -> int:
        """The bytes of one row of data."""
        pairs = zip(self.source.parts, self._feed.dtypes, strict=True)
        return sum(math.prod(p.shape) * max(p.dtype.itemsize, d.itemsize) for p, d in pairs)

    def program(self, rows: int | None) -> GradientProgram:
        """Return the program for a batch of `rows`, or with None for one of any size.

        The first call must be for a fixed number of rows, which shows the outputs' shapes.
        """
        if rows not in self._programs:
            pairs = zip(self.source.parts, self._feed.dtypes, strict=True)
            specs = [((rows, *part.shape), dtype) for part, dtype in pairs]
            forward = partial(self._forward, rows is not None)
            self._programs[rows] = self.framework.GradientProgram(
                forward, self.subject.state, specs, self._sessions
            )
        return self._programs[rows]

    @property
    def connected(self) -> list[bool]:
        return next(iter(self._programs.values())).connected

    @property
    def layout(self) -> ResultLayout:
        """The results. Whole numbers get one only where the model takes them for real ones."""
        parts, dtypes = self.source.parts, self._feed.dtypes
        floats = [place for place, dtype in enumerate(dtypes) if dtype.kind == "f"]
        shapes = [shape if math.prod(shape) > 1 else () for shape in self._forward.shapes]
        results = [
            Result(output, place, shape, parts[place].shape, dtypes[place])
            for output, shape in enumerate(shapes)
            for place, is_connected in zip(floats, self.connected, strict=True)
            if is_connected or parts[place].dtype.kind == "f"
        ]
        return ResultLayout(dtypes, list(map(math.prod, self._forward.shapes)), results)

    def nested(self, values: Sequence[Any]) -> Any:
        """Nest one value for each result as the data is, and those as the outputs are."""
        found = {(r.output, r.input): v for r, v in zip(self.layout.results, values, strict=True)}
        places = range(len(self.source.parts))
        by_output = [
            structure.unflatten(self.source.outline, (found.get((output, p)) for p in places))
            for output in range(len(self._forward.shapes))
        ]
        if len(by_output) == 1:
            return by_output[0]
        return structure.unflatten(self._forward.outline, by_output)


class Runner:
    """Takes any number of rows through programs of a fixed size, halved if memory runs out."""

    def __init__(self, layout: ResultLayout, run_for: Callable[[int], RunBatch], rows: int) -> None:
        self.rows, self._layout, self._run_for = rows, layout, run_for

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        pieces: list[list[np.ndarray]] = []
        done = 0
        while done < len(arrays[0]):
            try:
                pieces.append(self._piece([array[done : done + self.rows] for array in arrays]))
                done += self.rows
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self.rows == 1:
                    raise MemoryError(
                        "Memory ran out with one row at a time. Free some of the device's, or "
                        "pick fewer values with output=."
                    ) from error
                self.rows //= 2
                say(f"memory ran out; going on with {self.rows:,} rows at a time")
        return [_joined(blocks, axis=0) for blocks in zip(*pieces, strict=True)]

    def _piece(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        count, layout, run = len(arrays[0]), self._layout, self._run_for(self.rows)
        if count < self.rows:  # filling up with a real row spares a second program
            arrays = [array.take(range(self.rows), axis=0, mode="clip") for array in arrays]
        starts = [0, *accumulate(layout.sizes)]
        groups = [run(arrays, 0)]
        passes = groups[0][0].shape[1]
        groups += [run(arrays, first) for first in range(passes, starts[-1], passes)]
        floats = [place for place, dtype in enumerate(layout.dtypes) if dtype.kind == "f"]
        jacobians = {
            place: _joined(blocks, axis=1) for place, *blocks in zip(floats, *groups, strict=True)
        }
        return [
            jacobians[result.input][:count, starts[result.output] : starts[result.output + 1]]
            .reshape(count, *result.shape)
            .astype(result.dtype, copy=False)
            for result in layout.results
        ]


def _joined(blocks: Sequence[np.ndarray], axis: int) -> np.ndarray:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis)
