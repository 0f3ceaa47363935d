"""`lowtide.limit` and `lowtide.unlimit`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from lowtide import backends
from lowtide.budget import Budget, BudgetLike
from lowtide.errors import UnsupportedError
from lowtide.models import training
from lowtide.notices import Warner
from lowtide.planning.stages import Recompute
from lowtide.transforms.function import PlannedFunction
from lowtide.transforms.options import Options, check_options

Model = TypeVar("Model")

_HOOK = "make_train_function"


class _Limit:
    """Stands in for `make_train_function` on one model; its class is never touched."""

    def __init__(self, model: Any, options: Options) -> None:
        self.model, self.options = model, options
        self._warn = Warner()

    def __call__(self, force: bool = False) -> Any:
        model = self.model
        if model.train_function is None or force:
            training.check_supported(model)
            if model.run_eagerly:
                self._warn("eager", "a plan needs a graph, so training runs without run_eagerly.")
            if model.jit_compile:
                self._warn("xla", "XLA would undo the plan, so training runs without jit_compile.")
            model.train_function = training.train_function(model, _planned(model, self.options))
        return model.train_function


def limit(
    model: Model,
    budget: BudgetLike = "auto",
    *,
    swap: str | None = None,
    recompute: Recompute = True,
    cuts: Sequence[str] | None = None,
    microbatch: int | str | None = None,
) -> Model:
    """Make `fit` and `train_on_batch` keep within `budget`, with the same results.

    Call it before or after `compile`; a second call replaces the first. Returns the same model.
    A budget that cannot be met raises BudgetError at the first step, before any weight changes.
    """
    options = check_options(budget, recompute, swap=swap, cuts=cuts, microbatch=microbatch)
    training.check_supported(model)
    if not getattr(type(model), _HOOK).__module__.startswith(("keras.", "tf_keras.")):
        raise UnsupportedError(
            f"{type(model).__name__} overrides {_HOOK}, which lowtide.limit would bypass. Move "
            "that logic into train_step, or wrap your own step in lowtide.function."
        )
    vars(model).update({_HOOK: _Limit(model, options), "train_function": None})
    return model


def unlimit(model: Model) -> Model:
    """Undo `limit`. Returns the same model, and does nothing to one that has no limit."""
    if not training.is_model(model):
        raise TypeError(f"Expected a Keras model, not {type(model).__name__}.")
    if isinstance(vars(model).get(_HOOK), _Limit):
        del vars(model)[_HOOK]
        vars(model)["train_function"] = None
    return model


@contextmanager
def example_step(
    model: Any, x: Any = None, y: Any = None, sample_weight: Any = None
) -> Iterator[tuple[PlannedFunction, Any]]:
    """The model's training step and one batch for it, to be looked at and then discarded."""
    training.check_supported(model)
    if x is None:
        raise TypeError("Give an example batch after the model: x, y[, sample_weight].")
    if not (model._is_compiled if training.is_legacy(model) else model.compiled):
        raise ValueError(
            "The model has no training step yet, since that includes the loss and the "
            "optimizer. Call model.compile(...) first."
        )
    if not model.built:
        raise ValueError(
            "The model has no weights yet, and tracing it would create them. "
            "Build it first, for example by calling it once: model(x[:1])."
        )
    hook = vars(model).get(_HOOK)
    options = hook.options if isinstance(hook, _Limit) else Options(Budget("auto"))
    data = training.example_batch(model, x, y, sample_weight)
    with training.spare_optimizer(model), training.seeds_restored(model):
        yield _planned(model, options), data


def _planned(model: Any, options: Options) -> PlannedFunction:
    return PlannedFunction(training.single_step(model), options, backends.load("tensorflow"))
