"""Compiles runs of equations with XLA, and reads what they allocate."""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from lowtide.backends import is_out_of_memory
from lowtide.backends.jax.devices import Device, Sharding, is_host
from lowtide.backends.jax.jaxpr.equations import Equation, evaluate, is_in_host_memory, outline
from lowtide.backends.jax.kernels.column_sums import evaluate_on_a_cpu
from lowtide.backends.jax.kernels.rates import for_step
from lowtide.backends.jax.kernels.workspace import cpu_workspace
from lowtide.backends.jax.private import visible_temporaries
from lowtide.devices import cards, deviceless
from lowtide.graph.compilation import Compilation, read_compilation
from lowtide.runtime import one_program
from lowtide.runtime.loops import choices
from lowtide.threads import in_parallel

Source = tuple[Sequence[Equation], Sequence[int], Sequence[int]]
"""A program's equations, inputs and outputs."""


@dataclass(frozen=True)
class Executable:
    compiled: Any
    allocated: int
    """The most bytes that it adds to a device, its results included."""
    on_cpu: bool

    def run(self, *arrays: Any) -> Any:
        """Run the program, and on a CPU wait for it.

        On a CPU dispatch allocates, so it must not get ahead of what frees memory.
        """
        if not self.on_cpu:
            return self.compiled(*arrays)[0]
        jax.block_until_ready(arrays)
        return jax.block_until_ready(self.compiled(*arrays))[0]


class Compiler:
    """Runs that differ only in their values' numbers, as a model's blocks do, compile once."""

    def __init__(self, avals: Sequence[Any], device: Device) -> None:
        self.device, self.card = device, cards.assumed()
        self.on_cpu = is_host(device)
        self.rates = choices.given_rates() or for_step(device, self.card, avals)
        self.shardings: dict[int, Sharding] = {}
        """For a step on several devices: how each value that is passed around lies on them."""
        self._avals = avals
        self._compiled: dict[Hashable, Executable] = {}
        self._reports: dict[Hashable, Compilation | None] = {}

    def for_types(self, avals: Sequence[Any]) -> "Compiler":
        """Return a compiler for values of these types, which shares this one's programs."""
        other = copy.copy(self)
        other._avals = avals
        return other

    def compile(
        self,
        equations: Sequence[Equation],
        inputs: Sequence[int],
        outputs: Sequence[int],
        donated: Sequence[int] = (),
        is_segment: bool = False,
    ) -> Executable:
        """Return a function from `inputs` to `outputs`. `donated` indexes the former."""
        key = self._key(equations, inputs, outputs, donated), is_segment
        if key not in self._compiled:
            self._compiled[key] = self._job(equations, inputs, outputs, donated, is_segment)()
        return self._compiled[key]

    def compile_segments(self, segments: Iterable[Source]) -> None:
        """Compile segments for a CPU on several threads, so that `compile` finds them ready."""
        keyed = (((self._key(*source, ()), True), source) for source in segments)
        new = {key: source for key, source in keyed if key not in self._compiled}
        jobs = (self._job(*source, (), is_segment=True) for source in new.values())
        self._compiled.update(zip(new, in_parallel(jobs), strict=True))

    def _job(
        self,
        equations: Sequence[Equation],
        inputs: Sequence[int],
        outputs: Sequence[int],
        donated: Sequence[int],
        is_segment: bool,
    ) -> Callable[[], Executable]:
        """Lower a program on this thread, whose settings count. Any thread may then compile it."""
        is_cpu_segment = is_segment and self.on_cpu
        run = evaluate_on_a_cpu if is_cpu_segment and not self.shardings else evaluate
        lowered = self._lower(equations, inputs, outputs, donated, run=run)
        options = visible_temporaries() if is_cpu_segment else None
        workspace = cpu_workspace(equation.source for equation in equations) if self.on_cpu else 0

        def compiled() -> Executable:
            program = lowered.compile(options)
            allocated = allocated_by(program.memory_analysis()) + workspace
            return Executable(program, allocated, self.on_cpu)

        return compiled

    def report(
        self,
        equations: Sequence[Equation],
        inputs: Sequence[int],
        outputs: Sequence[int],
        donated: Sequence[int],
    ) -> Compilation | None:
        """Compile such a function for the GPU, and describe it. None if there is no compiler."""
        if self.on_cpu or not one_program.may_compile():
            return None
        key = self._key(equations, inputs, outputs, donated)
        if key in self._reports:
            return self._reports[key]
        if self.card is None:
            return self._reports.setdefault(key, self._report(equations, inputs, outputs, donated))
        if self.shardings or not deviceless.is_installed():
            return None
        module = self._lower(equations, inputs, outputs, donated, "cuda").as_text()
        return self._reports.setdefault(key, deviceless.compile_for(self.card, module))

    def _report(self, *program: Any) -> Compilation | None:
        try:
            executable = self.compile(*program)
        except jax.errors.JaxRuntimeError as error:
            if is_out_of_memory(error):  # trying out kernels takes memory too
                return None
            raise
        return read_compilation(executable.allocated, executable.compiled.as_text())

    def spread(
        self, equations: Sequence[Equation], inputs: Sequence[int], values: Sequence[int]
    ) -> None:
        """Fill in `shardings` for `values`, as XLA would choose them for the whole step."""
        lowered = self._lower(equations, inputs, values, ())
        compiled = lowered.compile({"xla_backend_optimization_level": 0})
        self.shardings.update(zip(values, compiled.output_shardings[0], strict=True))

    def _key(
        self,
        equations: Sequence[Equation],
        inputs: Sequence[int],
        outputs: Sequence[int],
        donated: Sequence[int],
    ) -> Hashable:
        layout = tuple(self.shardings.get(value) for value in (*inputs, *outputs))
        avals = tuple(self._avals[value] for value in inputs)
        return avals, layout, tuple(donated), outline(equations, inputs, outputs)

    def _lower(
        self,
        equations: Sequence[Equation],
        inputs: Sequence[int],
        outputs: Sequence[int],
        donated: Sequence[int],
        platform: str | None = None,
        run: Callable[[Sequence[Equation], dict[int, Any]], dict[int, Any]] = evaluate,
    ) -> Any:
        alone = self.on_cpu and not self.shardings

        def segment(*arrays: Any) -> Any:
            values = run(equations, dict(zip(inputs, arrays, strict=True)))
            return [values[value] for value in outputs], _run_on_callers_thread() if alone else None

        options: dict[str, Any] = {"donate_argnums": tuple(donated)}
        if self.shardings:
            options["out_shardings"] = [self.shardings.get(value) for value in outputs], None
        with jax.default_device(self.device), jax.core.eval_context():
            traced = jax.jit(segment, **options).trace(*map(self._example, inputs))
            return traced.lower(lowering_platforms=(platform,) if platform else None)

    def _example(self, value: int) -> Any:
        aval = self._avals[value]
        if not isinstance(aval, jax.core.ShapedArray):
            return jax.lax.create_token()
        sharding = self.shardings.get(value)
        if sharding is None and is_in_host_memory(aval):
            sharding = jax.device_put(0, self.device).sharding.with_memory_kind("pinned_host")
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding
        )


def allocated_by(memory: Any) -> int:
    """Return the most bytes that a program adds to its arguments, by XLA's analysis."""
    return memory.output_size_in_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes


def _run_on_callers_thread() -> Any:
    """Add a host callback that is never reached, and that XLA folds away.

    A worker thread frees a program's buffers some time after its results are ready, when the next
    program may have allocated its own. A program with a callback runs on no worker.
    """
    return jax.lax.cond(False, lambda: jax.pure_callback(bool, np.False_), bool)
