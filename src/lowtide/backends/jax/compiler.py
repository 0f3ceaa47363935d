"""Compiles runs of equations with XLA, and reads what they allocate."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from lowtide.backends.jax.devices import Device
from lowtide.backends.jax.equations import Equation, Operand
from lowtide.backends.jax.workspace import cpu_workspace

_wait: Callable[[Any], Any] = jax.block_until_ready


@dataclass(frozen=True)
class Executable:
    compiled: Callable[..., Any]
    output: int
    """Bytes of its results."""
    scratch: int
    """Bytes that it holds only while it runs."""

    def run(self, *arrays: Any) -> Any:
        """Returns when done: dispatch allocates, so it must not get ahead of what frees memory."""
        _wait(arrays)
        results, _ = _wait(self.compiled(*arrays))
        return results


def compile_function(
    fn: Callable[..., Any], avals: Sequence[Any], eqns: Sequence[core.JaxprEqn], device: Device
) -> Executable:
    """Compile `fn`, which evaluates `eqns`, for arguments of the types `avals`."""
    on_cpu = device.platform == "cpu"

    def segment(*arrays: Any) -> Any:
        return fn(*arrays), _run_on_callers_thread() if on_cpu else None

    with jax.default_device(device):
        compiled = jax.jit(segment).lower(*map(_example, avals)).compile()
    memory: Any = compiled.memory_analysis()
    scratch = memory.temp_size_in_bytes + (cpu_workspace(eqns) if on_cpu else 0)
    return Executable(compiled, memory.output_size_in_bytes, scratch)


def _run_on_callers_thread() -> Any:
    """A host callback that is never reached, and that XLA folds away.

    A worker thread frees a program's buffers some time after its results are ready, when the
    next program may have allocated its own. A program with a callback runs on no worker.
    """
    return jax.lax.cond(False, lambda: jax.pure_callback(bool, np.False_), bool)


def _example(aval: Any) -> Any:
    if isinstance(aval, jax.core.ShapedArray):
        return jax.ShapeDtypeStruct(  # type: ignore[no-untyped-call]
            aval.shape, aval.dtype, weak_type=aval.weak_type
        )
    return jax.lax.create_token()  # type: ignore[no-untyped-call]


def inputs_of(equations: Sequence[Equation]) -> tuple[int, ...]:
    """The values that `equations` read before making them, in order of first use."""
    inputs: dict[int, None] = {}
    made: set[int] = set()
    for equation in equations:
        inputs.update((value, None) for value in equation.inputs if value not in made)
        made.update(equation.outputs)
    return tuple(inputs)


class Compiler:
    """Runs that differ only in their values' numbers, as a model's blocks do, compile once."""

    def __init__(self, avals: Sequence[Any], device: Device) -> None:
        self.device = device
        self._avals = avals
        self._compiled: dict[Hashable, Executable] = {}

    def compile(self, equations: Sequence[Equation], outputs: Sequence[int]) -> Executable:
        """A function from `inputs_of(equations)` to `outputs`."""
        inputs = inputs_of(equations)
        avals = tuple(self._avals[value] for value in inputs)
        key = avals, _outline(equations, inputs, outputs)
        if key not in self._compiled:

            def evaluate(*arrays: Any) -> list[Any]:
                values = dict(zip(inputs, arrays, strict=True))
                for equation in equations:
                    values.update(zip(equation.outputs, _apply(equation, values), strict=True))
                return [values[value] for value in outputs]

            eqns = [equation.source for equation in equations]
            self._compiled[key] = compile_function(evaluate, avals, eqns, self.device)
        return self._compiled[key]


def _apply(equation: Equation, values: dict[int, Any]) -> Sequence[Any]:
    eqn: Any = equation.source
    operands = [values[o] if isinstance(o, int) else o.val for o in equation.operands]
    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _outline(
    equations: Sequence[Equation], inputs: Sequence[int], outputs: Sequence[int]
) -> Hashable:
    names: dict[int, Hashable] = {value: place for place, value in enumerate(inputs)}

    def name(operand: Operand) -> Hashable:
        if isinstance(operand, int):
            return names[operand]
        return operand.aval, np.asarray(operand.val).tobytes()

    lines = []
    for line, equation in enumerate(equations):
        eqn = equation.source
        operands = tuple(map(name, equation.operands))
        lines.append((eqn.primitive, tuple(eqn.params.items()), eqn.ctx, operands))
        names.update((value, (line, place)) for place, value in enumerate(equation.outputs))
    return tuple(lines), tuple(map(name, outputs))
