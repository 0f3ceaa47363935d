"""`limit`, `explain` and `verify` on a PyTorch module, whose user runs the training loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lowtide import backends
from lowtide.backends.protocol import Backend, Call, Trace
from lowtide.budget import Budget
from lowtide.errors import UnsupportedError
from lowtide.models import cuts, kinds
from lowtide.models.guarded_function import GuardedFunction, counting
from lowtide.models.loops import in_slices_of
from lowtide.models.protocol import OptimizerState
from lowtide.models.taped.call import PlannedCall
from lowtide.models.torch import hooks
from lowtide.notices import Warner
from lowtide.reports.parts import Measured
from lowtide.transforms.function import PlannedFunction
from lowtide.transforms.options import Options


@dataclass(frozen=True)
class _Settings:
    options: Options
    cut_layers: Sequence[Any] = ()
    optimizers: Sequence[Any] = ()
    measured: Callable[[Call], Measured | None] = lambda call: None


def install(
    model: Any, options: Options, cut_layers: Sequence[Any], microbatch: Any, optimizer: Any
) -> None:
    """Have a module's calls follow a plan whenever their gradient can be asked for."""
    module, backend, warn = kinds.unwrapped(model), backends.load("torch"), Warner()
    hooks.check_plannable(module)
    if microbatch == "auto":
        raise UnsupportedError(
            'microbatch="auto" needs the whole step, which a module does not have. Give a number '
            "of rows, or leave it out."
        )
    optimizers = hooks.checked_optimizers(optimizer)
    planned = PlannedCall(backend, options, counts_resident=True, cut_layers=cut_layers)
    eager = backend.needs(backend.eager, "lowtide.limit")

    def around(module: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not planned.tapes.will_differentiate():
            return call(*args, **kwargs)
        if microbatch:
            call = in_slices_of(call, microbatch, warn)
        return planned(counting(eager, optimizers, call), module, args, kwargs)

    hooks.wrap_forward(
        module, around, _Settings(options, cut_layers, optimizers, planned.calls.measured)
    )


def remove(model: Any) -> None:
    hooks.unwrap_forward(kinds.unwrapped(model))


def example_function(model: Any) -> PlannedFunction:
    """Return a module's call and its backward pass as one step, under its limit or "auto"."""
    module, backend = kinds.unwrapped(model), backends.load("torch")
    settings = hooks.settings_of(module) or _Settings(Options(Budget("auto")))
    forward = hooks.plain_forward(module)
    eager = backend.needs(backend.eager, "lowtide.explain")

    def scope() -> Any:
        return cuts.marked(kinds.descendants(module), settings.cut_layers)

    counted = counting(eager, list(settings.optimizers), forward)
    example = _WithGradient(counted, settings.options, backend, scope=scope)
    example.settings = settings
    return example


def optimizer_state(model: Any) -> OptimizerState:
    """Describe the state that a module's limit counts."""
    settings, backend = hooks.settings_of(kinds.unwrapped(model)), backends.load("torch")
    eager = backend.needs(backend.eager, "lowtide.explain")
    # A module's step has no update, so there are no operations to give a name to.
    return OptimizerState("", sum(map(eager.state_bytes, settings.optimizers if settings else ())))


class _WithGradient(GuardedFunction):
    settings: _Settings

    def measured(self, call: Call) -> Measured | None:
        return self.settings.measured(call)

    def trace(self, backend: Backend, call: Call, repeatable: bool = False) -> Trace:
        assert backend.eager is not None
        with self._scope():
            return backend.eager.trace_with_gradient(self.traceable(backend), call)
