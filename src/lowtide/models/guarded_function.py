"""`function` where a step's Python is expected to run every time, so that its trace is guarded."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial, wraps
from typing import Any

from lowtide.backends.protocol import Backend, Call, Eager
from lowtide.errors import TraceError
from lowtide.models import kinds
from lowtide.models.taped.binding import Failures, guarded_call, recorded
from lowtide.models.taped.call import PlannedCall
from lowtide.models.taped.guards import Guards, guards_for
from lowtide.models.taped.side_effects import Recording, replay
from lowtide.models.torch import hooks
from lowtide.transforms.context import is_planning, planning
from lowtide.transforms.function import PlannedFunction


class GuardedFunction(PlannedFunction):
    """A planned function. In an eager framework it follows the Python values that `fn` uses.

    There a step that cannot be traced runs as it is, and the calls of its models are planned.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._uncompiled = hooks.outside_compiler(type(self).run_uncompiled)
        hooks.skip_frames(GuardedFunction.__call__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._uncompiled(self, args, kwargs)

    def run_uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        backend = self.backend(args, kwargs)
        if backend.eager is None:
            return super().__call__(*args, **kwargs)
        if is_planning():
            return backend.eager.resumed(self.fn, *args, **kwargs)
        if self.options.xla:
            return self._compiled(self, backend, args, kwargs)
        return self.run_guarded(backend, args, kwargs)

    def run_guarded(self, backend: Backend, args: Any, kwargs: Any) -> Any:
        assert backend.eager is not None
        guards = self._guards(backend, args, kwargs)
        call = guarded_call(backend.steps, guards, args, kwargs, converts_arrays=True)
        entry = self.plans.get(call)
        if (
            entry
            and entry.is_plain
            and not (entry.watch and (entry.watch.is_open or entry.watch.seen))
        ):
            (args, kwargs, _), _ = call.rebuild(call.tensors)
            with planning():
                return backend.eager.resumed(self.fn, *args, **kwargs)
        cause = None
        if entry or not (self._failures.are_final or call in self._failures):
            try:
                return replay(self.run(backend, call), guards)
            except TraceError as error:
                cause = str(error)
        # A plain mistake in the user's code shows here, before anything is blamed on tracing.
        result = self._with_models_planned(backend.eager, guards, args, kwargs)
        if cause:
            self._failures.add(call)
            means = "only its models' calls are planned" if guards.layers else "saves no memory"
            self._warn(
                "untraceable",
                f"this step cannot be planned as a whole: {cause}\nIt runs eagerly, and {means}.",
            )
        return result

    def bind(self, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if backend.eager is None:
            return super().bind(backend, args, kwargs)
        guards = self._guards(backend, args, kwargs)
        return guarded_call(backend.steps, guards, args, kwargs, converts_arrays=True)

    def traceable(self, backend: Backend) -> Callable[..., Any]:
        if backend.eager is None:
            return self.fn
        fn = partial(backend.eager.resumed, self.fn)

        def step(args: Any, kwargs: Any, held: list[Any]) -> Recording:
            # The guards are found anew, since a plan that kept them would keep a model alive.
            with planning():
                return recorded(fn, self._guards(backend, args, kwargs), args, kwargs, held)

        return step

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return hooks.outside_compiler(GuardedFunction.run_guarded, is_asked=True)

    @cached_property
    def _failures(self) -> Failures:
        return Failures(self.backend((), {}))

    @cached_property
    def _calls(self) -> PlannedCall:
        return PlannedCall(self.backend((), {}), self.options, counts_resident=True)

    def _guards(self, backend: Backend, args: Any, kwargs: Any) -> Guards:
        is_tensor = backend.needs(backend.tapes, "lowtide.function").is_tensor
        return guards_for(self.fn, (args, kwargs), is_tensor, backend.eager)

    def _with_models_planned(self, eager: Eager, guards: Guards, args: Any, kwargs: Any) -> Any:
        def around(model: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            return self._calls(counting(eager, guards.objects, call), model, args, kwargs)

        with eager.compiler_paused(), kinds.calls_wrapped(_outermost(guards.layers), around):
            return self.fn(*args, **kwargs)


def counting(eager: Eager, objects: list[Any], fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return `fn`, made to count the state of the optimizers among `objects` as it is traced."""

    @wraps(fn)
    def counted(*args: Any, **kwargs: Any) -> Any:
        for each in objects:
            eager.count_state(each)
        return fn(*args, **kwargs)

    return counted


def _outermost(layers: list[Any]) -> Iterator[Any]:
    """Yield the layers with weights that belong to no other. A wrapper stands for its model."""
    inner = {id(each) for layer in layers for each in kinds.kind_of(layer).children(layer)}
    for layer in layers:
        kind = kinds.kind_of(layer)
        if id(layer) not in inner and kind.parameter_sizes(layer):
            yield kinds.unwrapped(layer)
