"""`lowtide.limit` and `lowtide.unlimit`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from lowtide import backends
from lowtide.backends.protocol import Backend, Call
from lowtide.budget import Budget, BudgetLike
from lowtide.errors import TraceError, UnsupportedError
from lowtide.models import cuts as cut_points
from lowtide.models import kinds, module_limit, remedies
from lowtide.models.accumulation.parts import slices_itself
from lowtide.models.keras import detect, hooks
from lowtide.models.keras.frozen_layers import FirstTrainability
from lowtide.models.keras.recurrent import loops_planned
from lowtide.models.kinds import is_module
from lowtide.models.loops import in_slices_of
from lowtide.models.taped.call import PlannedCall
from lowtide.models.trainers import trainer_for
from lowtide.notices import Warner
from lowtide.planning.search.stages import Recompute
from lowtide.reports.floor import Remedy
from lowtide.runtime.user_code import users_line
from lowtide.transforms.context import cap_enclosing_loop, is_planning
from lowtide.transforms.function import PlannedFunction
from lowtide.transforms.options import Options, SwapLike, check_count, check_options

Model = TypeVar("Model")

_HOOK = "make_train_function"


def limit(
    model: Model,
    budget: BudgetLike = "auto",
    *,
    swap: SwapLike = None,
    recompute: Recompute = True,
    split: bool = True,
    cuts: Sequence[str] | None = None,
    microbatch: int | str | None = None,
    optimizer: Any = None,
) -> Model:
    """Make a model's training keep within a budget, with the same results.

    That covers Keras's `fit`, `train_on_batch` and calls under a tape, and a PyTorch module's calls
    with their backward passes. Call it before or after `compile`; a second call replaces the first.

    Example:
        >>> import keras, lowtide, numpy as np
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> lowtide.limit(model, "2GB") is model
        True
        >>> history = model.fit(np.ones((8, 4)), np.ones((8, 1)), verbose=0)

    Args:
        model: A model of Keras 3 or tf_keras, or a `torch.nn.Module`.
        budget: The most that weights, optimizer state, batch, activations and gradients may take:
            bytes, a size such as "1.5GB", a share of the plain peak such as "25%", "min" for the
            smallest plan, "auto" for what is free, or None for no limit.
        swap: Where activations may wait off the device: "host", "disk" or a folder.
        recompute: Whether operations may run again. "cheap" excludes convolutions and products.
        split: Whether large operations may run slice by slice, where that makes the budget
            reachable or the step quicker.
        cuts: The names of layers whose outputs are cut points; see `cut`.
        microbatch: Add up the gradients of slices of this many rows. "auto" slices only where
            that is exact and estimated to be quicker.
        optimizer: For a PyTorch module, the optimizer whose state the budget counts, or a list.

    Returns:
        The same model. If the budget cannot be met, its first step raises BudgetError before any
        weight changes.
    """
    options = check_options(budget, recompute, swap, split)
    microbatch = check_microbatch(microbatch)
    if not is_module(model):
        _check_keras_model(model, optimizer)
    cut_layers = cut_points.check_names(model, cuts)
    if cut_layers and recompute is False and swap is None:
        raise ValueError("cuts= asks for blocks to be recomputed, which recompute=False forbids.")
    if is_module(model):
        module_limit.install(model, options, cut_layers, microbatch, optimizer)
        return model
    hook = _Limit(unlimit(model), options, cut_layers, microbatch)
    vars(model).update({_HOOK: hook, "train_function": None})
    hooks.wrap_call(model, hook.around_call)
    return model


def unlimit(model: Model) -> Model:
    """Undo `limit`. A model that has no limit is left as it is.

    Example:
        >>> import keras, lowtide
        >>> model = lowtide.limit(keras.Sequential([keras.layers.Dense(1)]), "2GB")
        >>> lowtide.unlimit(model) is model
        True

    Args:
        model: A model of Keras 3 or tf_keras, or a `torch.nn.Module`.

    Returns:
        The same model.
    """
    if is_module(model):
        module_limit.remove(model)
        return model
    if not detect.is_model(model):
        raise TypeError(f"Expected a Keras model or a PyTorch module, not {type(model).__name__}.")
    if isinstance(vars(model).get(_HOOK), _Limit):
        hooks.set_own_call(model, vars(model).pop(_HOOK).earlier_call)
        vars(model)["train_function"] = None
    return model


def _check_keras_model(model: Any, optimizer: Any) -> None:
    trainer_for(model)  # or the error that says why there is none
    if not detect.is_stock(model, _HOOK):
        raise UnsupportedError(
            f"{type(model).__name__} overrides {_HOOK}, which lowtide.limit would bypass. Move "
            "that logic into train_step, or wrap your own step in lowtide.function."
        )
    if optimizer is not None:
        raise TypeError("A Keras model's budget counts its own optimizer. Leave optimizer= out.")


def check_microbatch(microbatch: Any) -> int | str | None:
    """Return `microbatch` if it is a number of rows, "auto" or None, and raise if not."""
    if isinstance(microbatch, str) and microbatch != "auto":
        raise ValueError(f'microbatch must be a number of rows or "auto", not {microbatch!r}.')
    return microbatch if microbatch in (None, "auto") else check_count("microbatch", microbatch)


def training_step(model: Any) -> PlannedFunction:
    """Make the step that `fit` would run under the model's limit, or under "auto" without one."""
    hook = vars(model).get(_HOOK)
    if not isinstance(hook, _Limit):
        hook = _Limit(model, Options(Budget("auto")))
    return hook.planned_step()


def running_step(model: Any) -> PlannedFunction | None:
    """Return the step that a limited Keras model's `fit` runs, once it has one."""
    hook = vars(model).get(_HOOK) if detect.is_model(model) else None
    return hook.running if isinstance(hook, _Limit) and model.train_function else None


class _Limit:
    """Stands in for `make_train_function` on one model; its class is never touched."""

    def __init__(
        self, model: Any, options: Options, cut_layers: Sequence[Any] = (), microbatch: Any = None
    ) -> None:
        self.earlier_call = vars(model).get("call")
        self.running: PlannedFunction | None = None
        self._model, self._options, self._cut_layers = model, options, cut_layers
        self._wants_slices = microbatch is not None
        self._slice_rows: int | None = None if microbatch == "auto" else microbatch
        self._warn = Warner()
        self._taped: PlannedCall | None = None
        backend = backends.load(detect.backend_name(model))
        if backend.tapes is not None:
            self._taped = PlannedCall(backend, options, counts_resident=True, cut_layers=cut_layers)

    def __call__(self, force: bool = False) -> Any:
        model = self._model
        if model.train_function is None or force:
            step = self.running = self.planned_step()
            chosen = self._eager_if_need_be(step) if model.run_eagerly else step
            model.train_function = trainer_for(model).train_function(model, chosen)
        return model.train_function

    def planned_step(self) -> PlannedFunction:
        """Make a training step, which has no plans yet."""
        model, trainer = self._model, trainer_for(self._model)
        accumulation = trainer.accumulation(model)
        trainability = FirstTrainability(model, self._warn)

        @contextmanager
        def scope() -> Iterator[None]:
            with (
                trainability.restored() if trainer.IGNORES_LATE_FREEZING else nullcontext(),
                cut_points.marked(kinds.descendants(model), self._cut_layers),
                loops_planned(),
            ):
                yield

        def advise(backend: Backend, call: Call, options: Options, floor: int) -> Iterator[Remedy]:
            yield remedies.without_optimizer_state(model, floor)
            if accumulation and call.has_data and not self._wants_slices:
                sliced = accumulation(model, options, None, scope)
                yield from remedies.in_slices(sliced, backend, call, options)

        options = replace(self._options, xla=trainer.uses_xla(model))
        if self._wants_slices and accumulation:
            step = accumulation(model, options, self._slice_rows, scope)
        else:
            # Given a number of rows, `around_call` slices the model's call instead.
            if self._wants_slices and self._slice_rows is None:
                self._warn(
                    "auto",
                    'microbatch="auto" makes no slices on JAX or under a distribution strategy. '
                    "Give a number of rows.",
                )
            step = trainer.planned_step(model, options, scope)
        step.remedies = advise
        return step

    def around_call(self, model: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the model's call, which is limited only inside a planned step or under a tape."""
        taped, budget = self._taped, self._options.budget
        if not (is_planning() or (taped and taped.tapes.will_differentiate())):
            return call(*args, **kwargs)
        if budget.kind == "bytes" and is_planning():
            cap_enclosing_loop(int(budget.amount) - detect.weight_bytes(model.weights))
        if self._slice_rows and not slices_itself.get():
            call = in_slices_of(call, self._slice_rows, self._warn)
        return taped(call, model, args, kwargs) if taped else call(*args, **kwargs)

    def _eager_if_need_be(self, planned: PlannedFunction) -> Callable[..., Any]:
        """Return a step that runs the plan, or runs eagerly once tracing has failed.

        `run_eagerly` may be there for debugging, or because the step cannot be traced.
        """
        step: Callable[..., Any] = planned

        def run(*given: Any) -> Any:
            nonlocal step
            try:
                logs = step(*given)
            except TraceError as error:
                self._warn(
                    "eager",
                    f"the training step cannot be traced:{users_line(error)}\nIt runs eagerly, and "
                    "only the model's call is limited, so the budget is not guaranteed.",
                )
                step = planned.fn
                return step(*given)
            self._warn("eager", "a plan needs a graph, so training runs without run_eagerly.")
            return logs

        return run
