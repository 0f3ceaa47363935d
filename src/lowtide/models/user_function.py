"""What `lowtide.function` returns: a planned function with static and mutable arguments."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lowtide.backends.protocol import Backend, Call, PureFunction
from lowtide.models.guarded_function import GuardedFunction
from lowtide.models.keras.recurrent import loops_planned
from lowtide.models.static_arguments import StaticArguments, filled, refuse_tensors, with_statics
from lowtide.transforms.options import Options


class UserFunction(GuardedFunction):
    """Keeps static arguments out of the trace, and updates objects such as a Flax NNX model.

    An eager framework needs neither, since there all but tensors is static and guarded already.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        options: Options,
        backend: Backend | None,
        donate: Sequence[int],
        statics: StaticArguments,
    ) -> None:
        super().__init__(fn, options, backend, donate, loops_planned)
        self._statics = statics.completed(fn, donate)
        self._pure: PureFunction | None = None

    def run_uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check_eager(self.backend(args, kwargs), args, kwargs)
        return super().run_uncompiled(args, kwargs)

    def run(self, backend: Backend, call: Call) -> Any:
        result = super().run(backend, call)
        return call.finish(result) if call.finish else result

    def bind(self, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if backend.eager:
            self._check_eager(backend, args, kwargs)
            return super().bind(backend, args, kwargs)
        statics = self._statics.of_call(args, kwargs, self._donate)
        args, kwargs = filled(args, kwargs, dict.fromkeys(statics))
        pure = self._purified(backend)
        if pure is None:
            return with_statics(super().bind(backend, args, kwargs), statics)
        split = pure.split(args, kwargs, self._donate)
        call = with_statics(super().bind(backend, split.args, split.kwargs), statics)
        # Inside another trace the Python runs every time, so nothing can be outdated.
        key = () if call.symbolic else split.key(list(statics.values()))
        return replace(call, kind=(call.kind, key), finish=split.finish)

    def traceable(self, backend: Backend) -> Callable[..., Any]:
        return self._pure.run if self._pure else super().traceable(backend)

    def _purified(self, backend: Backend) -> PureFunction | None:
        if self._pure is None and backend.objects:
            self._pure = backend.objects.purified(self.fn)
        return self._pure

    def _check_eager(self, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if backend.eager and backend.tapes:
            refuse_tensors(self._statics.of_call(args, kwargs), backend.tapes.is_tensor)
