"""Traces a function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from lowtide.backends import protocol
from lowtide.backends.jax.capture.scans import with_planned_scans
from lowtide.backends.jax.capture.whole import Whole
from lowtide.backends.jax.emit.staged import StagedTrace
from lowtide.backends.jax.emit.trace import Trace
from lowtide.backends.jax.jaxpr import shard_maps
from lowtide.backends.jax.jaxpr.equations import Flat, flatten
from lowtide.backends.jax.results import packed
from lowtide.backends.protocol import Call, Program
from lowtide.graph import Graph
from lowtide.notices import caution
from lowtide.planning.ladder import Plan
from lowtide.runtime import one_program
from lowtide.runtime.user_code import trace_error

# Traced shapes and slice bounds raise plain TypeErrors and IndexErrors.
_NEEDS_A_VALUE = ("concrete values", "must have static", "must be static")


def trace(
    fn: Callable[..., Any], call: Call, repeatable: bool = False, xla: bool = True
) -> protocol.Trace:
    """Trace a call, as one program or as a row of them.

    JAX's random numbers follow from their keys, so every trace is repeatable. A `repeatable` one is
    run several times on the same arrays, and so donates none.
    """
    if call.symbolic:
        caution(
            "the budget is not kept inside jax.jit, grad, vmap, disable_jit or "
            "another lowtide.function, which decide the order themselves. Give "
            "lowtide.function the whole step, gradients included, and call it directly."
        )
        return Inlined(fn, call)

    run = Inlined(fn, call).run
    closed, results = jaxpr_of(lambda tensors: packed(run(tensors)), call.tensors)
    if any(map(_names_shardings, closed.eqns)):
        caution(
            "a plan cannot follow the in_shardings and out_shardings of a jax.jit inside it. "
            "Place the arguments with jax.device_put, and use with_sharding_constraint."
        )

    def whole(flat: Flat) -> Whole:
        if repeatable:
            flat.donated = []
        return Whole(flat, jax.tree.structure(results), call.tensors)

    step = whole(shard_maps.opened(with_planned_scans(flatten(closed, call.donated))))
    if not one_program.is_used(on_gpu=not step.compiler.on_cpu):
        return Trace(step, step)
    # Where barriers are respected, the user's own jax.checkpoint is part of the plain step.
    return StagedTrace(step, whole(flatten(closed, call.donated, keep_checkpoints=True)))


def _names_shardings(eqn: Any) -> bool:
    given = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return eqn.primitive.name == "jit" and any(isinstance(s, jax.NamedSharding) for s in given)


def jaxpr_of(fn: Callable[..., Any], *examples: Any) -> tuple[Any, Any]:
    """Return the closed jaxpr, and the results' shapes."""
    try:
        return jax.make_jaxpr(lambda *given: fn(*given), return_shape=True)(*examples)
    except (TypeError, IndexError) as error:
        reason = str(error).partition("\n")[0]
        if not isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError) and not any(
            phrase in str(error) for phrase in _NEEDS_A_VALUE
        ):
            raise
        hint = (
            "Python numbers are traced too. To fix an argument of lowtide.function, name it in "
            "static_argnums or static_argnames."
        )
        raise trace_error(error, f"{reason}\n{hint}") from error


class Inlined(protocol.Trace):
    """A call inside another trace. Its Python runs each time, as it may close over tracers."""

    def __init__(self, fn: Callable[..., Any], call: Call) -> None:
        self._fn, self._rebuild = fn, call.rebuild

    @property
    def graph(self) -> Graph:
        return Graph(values=(), ops=(), inputs=(), outputs=())

    def run(self, tensors: Sequence[Any]) -> Any:
        args, kwargs = self._rebuild(tensors)
        return self._fn(*args, **kwargs)

    def plain(self, stream: int) -> Program:
        return self.run

    def emit(self, plan: Plan, limit: int, stream: int, swap: str | None) -> Program:
        return self.run
