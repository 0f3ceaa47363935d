"""Runs the plain and the planned step from the same state, and compares all that they change."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowtide.backends.protocol import Backend, Call, Program, Tensor
from lowtide.budget import format_bytes
from lowtide.errors import MismatchError
from lowtide.transforms.decision import Decision

_EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_TF32_EPSILON = 2.0**-10
_ROUNDINGS = 4  # differences within this many roundings need no further look
_LONG_SUM = {"float64": 1e-13, "float32": 3e-5}  # what adding up in another order may change
# How many roundings in float32 or float64 each run with noise is off by. A long sum inside the step
# gathers dozens, and a normalisation's gradient magnifies them.
_NOISE_ROUNDINGS = (1, 8, 64)
_NOISE_FACTOR = 8
_NOISE_CEILING = 0.1  # of the largest result; more is no rounding error


@dataclass(frozen=True)
class Verification:
    """The answer of a `verify` that found no mismatch."""

    compared: int
    """Outputs and variables."""
    largest_difference: float
    """Relative to the size of the largest result."""
    peak: int
    """The estimated peak of the plan that was checked."""
    recomputed: int

    def __str__(self) -> str:
        return (
            f"{self.compared:,} outputs and variables agree (largest relative difference "
            f"{self.largest_difference:.1e}) under a plan for {format_bytes(self.peak)} "
            f"with {self.recomputed:,} repeated operations"
        )


@dataclass(frozen=True)
class _Result:
    name: str
    value: np.ndarray
    start: np.ndarray | float = 0.0
    """A variable's value before the step."""


def compare(backend: Backend, decision: Decision, call: Call) -> Verification:
    """Run the plain and the planned step, and restore all state.

    Raises MismatchError if the two differ by more than rounding explains. That is measured: the
    plain step runs again on inputs and weights that are off by rounding errors, and shows how
    far each result moves.
    """
    trace = decision.trace
    variables = trace.variables()
    initial = [variable.read() for variable in variables]
    epsilon = max((_EPSILON.get(value.dtype, 0.0) for value in trace.graph.values), default=0.0)
    nudges = dict.fromkeys(_EPSILON, epsilon)
    rounding = min(epsilon, _EPSILON["float32"])  # half precision is added up in float32
    if not backend.device.is_on_host():
        # Some of a GPU's kernels round float32 operands to TF32 and others do not, and the two
        # programs need not pick the same ones.
        nudges["float32"] = max(epsilon, _TF32_EPSILON)

    def run(program: Program, tensors: Sequence[Tensor], state: list[Any]) -> list[_Result]:
        for variable, value in zip(variables, state, strict=True):
            variable.write(value)
        results = [
            _Result(f"output{path}", x) for path, x in backend.steps.leaves(program(tensors))
        ]
        return results + [
            _Result(f"variable {variable.name}", variable.read(), start)
            for variable, start in zip(variables, state, strict=True)
        ]

    try:
        plain = run(trace.plain(0), call.tensors, initial)
        planned = run(decision.program(0), call.tensors, initial)
        errors = np.array([_distance(a, b) for a, b in zip(plain, planned, strict=True)])
        sizes = np.array([_size(result.value) for result in plain])
        allowed = _ROUNDINGS * sizes * [_EPSILON.get(r.value.dtype.name, 0.0) for r in plain]
        allowed += [_LONG_SUM.get(r.value.dtype.name, 0.0) * _change(r) for r in plain]
        random = np.random.default_rng(0)
        given = [
            x if hasattr(x.dtype, "name") else backend.steps.leaves(x)[0][1] for x in call.tensors
        ]
        for count in _NOISE_ROUNDINGS:
            if (errors <= allowed).all():
                break
            nudges = {dtype: max(share, count * rounding) for dtype, share in nudges.items()}
            tensors = [_nudged(tensor, nudges, random) for tensor in given]
            noisy = run(trace.plain(0), tensors, [_nudged(x, nudges, random) for x in initial])
            noise = np.array([_distance(a, b) for a, b in zip(plain, noisy, strict=True)])
            allowed = np.fmax(allowed, np.fmin(_NOISE_FACTOR * noise, _NOISE_CEILING * sizes.max()))
    finally:
        for variable, value in zip(variables, initial, strict=True):
            variable.write(value)
    relative = errors / np.where(sizes > 0, sizes, 1)
    wrong = sorted(np.flatnonzero(errors > allowed), key=lambda index: -relative[index])
    if wrong:
        lines = [f"  {plain[i].name}: relative difference {relative[i]:.1e}" for i in wrong[:5]]
        raise MismatchError(
            f"{len(wrong)} of {len(plain)} results differ between the plain and the planned step "
            "by more than rounding explains:\n" + "\n".join(lines) + "\nIf the step has state "
            "outside its variables (an iterator, a Python callback), that is the likely cause. "
            "Micro-batches draw other dropout masks, and change what BatchNormalization sees."
        )
    return Verification(
        len(plain),
        float(errors.max(initial=0) / (sizes.max(initial=0) or 1)),
        decision.peak,
        decision.recomputed,
    )


def _is_inexact(array: Any) -> bool:
    return array.dtype.name in _EPSILON or array.dtype.name.startswith("complex")


def _widened(array: Any) -> np.ndarray:
    return np.asarray(array).astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _size(array: np.ndarray) -> float:
    if not _is_inexact(array):
        return 0.0
    wide = _widened(array)
    return float(np.linalg.norm(wide[np.isfinite(wide)]))


def _change(result: _Result) -> float:
    comparable = _is_inexact(result.value) and np.shape(result.start) in ((), result.value.shape)
    with np.errstate(invalid="ignore"):
        return _size(_widened(result.value) - _widened(result.start)) if comparable else 0.0


def _distance(first: _Result, second: _Result) -> float:
    """Return how far apart two results are; for variables, how far apart their changes are."""
    if first.value.shape != second.value.shape or not _is_inexact(first.value):
        return 0.0 if np.array_equal(first.value, second.value) else np.inf
    a, b = _widened(first.value), _widened(second.value)
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    with np.errstate(invalid="ignore"):
        if np.shape(first.start) == a.shape:
            a, b = a - _widened(first.start), b - _widened(second.start)
        return _size(a - b)


def _nudged(tensor: Any, nudges: dict[str, float], random: np.random.Generator) -> Any:
    """Return a tensor with each element off by the share that `nudges` has for its dtype."""
    if tensor.dtype.name not in nudges:
        return tensor
    array = np.asarray(tensor)
    factors = 1 + nudges[tensor.dtype.name] * random.choice([-1.0, 1.0], array.shape)
    return np.asarray(array * factors).astype(array.dtype)
