"""Traces a function, and turns the trace into programs."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
from jax.extend import core

from lowtide.backends import protocol
from lowtide.backends.jax import devices
from lowtide.backends.jax.arguments import as_array
from lowtide.backends.jax.compiler import Compiler, Executable, compile_function
from lowtide.backends.jax.emit import emit
from lowtide.backends.jax.equations import flatten
from lowtide.backends.jax.lowering import lower
from lowtide.backends.protocol import Call, Program, Variable
from lowtide.backends.tracing import trace_error
from lowtide.errors import LowtideWarning
from lowtide.graph import Graph
from lowtide.planning.schedule import Schedule

# Traced shapes and slice bounds raise plain TypeErrors and IndexErrors.
_NEEDS_A_VALUE = ("concrete values", "must have static", "must be static")


def trace(fn: Callable[..., Any], call: Call, repeatable: bool = False) -> protocol.Trace:
    """JAX's random numbers follow from their keys, so every trace is repeatable."""
    if call.symbolic:
        warnings.warn(
            "lowtide: the budget is not kept inside jax.jit, grad, vmap, disable_jit or "
            "another lowtide.function, which decide the order themselves. Give "
            "lowtide.function the whole step, gradients included, and call it directly.",
            LowtideWarning,
            stacklevel=2,
        )
        return Inlined(fn, call)

    try:
        closed, results = jax.make_jaxpr(Inlined(fn, call).run, return_shape=True)(call.tensors)
    except (TypeError, IndexError) as error:
        reason = str(error).partition("\n")[0]
        if not isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError) and not any(
            phrase in reason for phrase in _NEEDS_A_VALUE
        ):
            raise
        hint = "Python numbers are traced too; fix one with functools.partial."
        raise trace_error(error, f"{reason}\n{hint}") from error
    return Trace(closed, jax.tree.structure(results), call.tensors)


class Trace:
    def __init__(self, closed: core.ClosedJaxpr, structure: Any, tensors: Sequence[Any]) -> None:
        self._closed, self._structure = closed, structure
        self._flat = flatten(closed)
        device = devices.current([*tensors, *self._flat.constants.values()])
        self._compiler = Compiler(self._flat.avals, device)

    @cached_property
    def graph(self) -> Graph:
        return lower(self._flat, self._compiler)

    def plain_peak(self) -> int | None:
        return self.graph.resident + self._plain.output + self._plain.scratch

    def dtypes(self) -> set[str]:
        return {aval.dtype.name for aval in self._flat.avals if hasattr(aval, "dtype")}

    def variables(self) -> list[Variable]:
        return []

    def plain(self, stream: int) -> Program:
        run, structure = self._plain.run, self._structure
        constants = [as_array(constant) for constant in self._closed.consts]
        return lambda tensors: structure.unflatten(run(*constants, *tensors))

    def emit(self, schedule: Schedule, limit: int, stream: int, swap: str | None) -> Program:
        run = emit(self._flat, self.graph, self._compiler, schedule, limit)
        structure = self._structure
        return lambda tensors: structure.unflatten(run(tensors))

    @cached_property
    def _plain(self) -> Executable:
        jaxpr = self._closed.jaxpr
        count = len(jaxpr.constvars)

        # Constants are passed in, as compiling them in would copy them.
        def step(*arrays: Any) -> Any:
            return jax.core.eval_jaxpr(jaxpr, arrays[:count], *arrays[count:])

        avals = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
        return compile_function(step, avals, jaxpr.eqns, self._compiler.device)


class Inlined:
    """A call inside another trace. Its Python runs each time, as it may close over tracers."""

    graph = Graph(values=(), ops=(), inputs=(), outputs=())

    def __init__(self, fn: Callable[..., Any], call: Call) -> None:
        self._fn, self._rebuild = fn, call.rebuild

    def run(self, tensors: Sequence[Any]) -> Any:
        args, kwargs = self._rebuild(tensors)
        return self._fn(*args, **kwargs)

    def plain_peak(self) -> int | None:
        return None

    def dtypes(self) -> set[str]:
        return set()

    def variables(self) -> list[Variable]:
        return []

    def plain(self, stream: int) -> Program:
        return self.run

    def emit(self, schedule: Schedule, limit: int, stream: int, swap: str | None) -> Program:
        return self.run
