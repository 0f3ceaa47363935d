"""A mixin that keeps each trial of a Keras Tuner search within a budget.

A user's `run_trial` comes before this class in the method order, so the hooks are the private
methods of Keras Tuner that surround it.
"""

import gc
import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from lowtide import backends, structure
from lowtide.budget import BudgetLike
from lowtide.errors import BudgetError, UnsupportedError
from lowtide.models.callback import PEAK
from lowtide.models.keras.hooks import replaced
from lowtide.models.kinds import is_model
from lowtide.models.limit import Model, check_microbatch, limit
from lowtide.notices import Warner, say
from lowtide.planning.search.stages import Recompute
from lowtide.transforms.measure import measure
from lowtide.transforms.options import SwapLike, check_options

__all__ = ["PEAK", "TOO_LARGE", "Budgeted"]

TOO_LARGE = "Too large: "
"""The start of the message of a trial that did not fit."""

# Errors that reach us only as text: from inside a graph, and from `max_model_size`.
_SIGNS = ("BudgetError: ", "Oversized model")


class Budgeted:
    """Keep each trial of a Keras Tuner class within a budget. List it first among the bases.

    In a trial, every model from `self.hypermodel.build` is limited with these options. One that
    cannot fit fails its trial with the reason, which does not count towards ending the search.

    Example:
        >>> import keras, keras_tuner, lowtide, numpy as np
        >>> class Search(lowtide.tuner.Budgeted, keras_tuner.RandomSearch):
        ...     pass
        >>> def build(hp):
        ...     model = keras.Sequential([keras.layers.Dense(hp.Choice("units", [1, 2]))])
        ...     model.compile("sgd", "mse")
        ...     return model
        >>> search = Search(build, objective="loss", max_trials=1, budget="2GB")
        >>> search.search(np.ones((8, 4)), np.ones((8, 1)), verbose=0)
        >>> trial = search.oracle.get_best_trials()[0]
        >>> trial.status, trial.metrics.exists(lowtide.tuner.PEAK)
        ('COMPLETED', True)

    Args:
        *args: Go to the Keras Tuner class.
        budget: The budget of each trial's model, as for `lowtide.limit`.
        swap: As for `lowtide.limit`.
        recompute: As for `lowtide.limit`.
        microbatch: As for `lowtide.limit`.
        split: As for `lowtide.limit`.
        **kwargs: Go to the Keras Tuner class.
    """

    oracle: Any
    hypermodel: Any

    def __init__(
        self,
        *args: Any,
        budget: BudgetLike = "auto",
        swap: SwapLike = None,
        recompute: Recompute = True,
        microbatch: int | str | None = None,
        split: bool = True,
        **kwargs: Any,
    ) -> None:
        if not hasattr(super(), "run_trial"):
            raise TypeError(
                "Budgeted goes before a Keras Tuner class, as in "
                "class Search(lowtide.tuner.Budgeted, keras_tuner.RandomSearch)."
            )
        check_options(budget, recompute, swap, split)
        check_microbatch(microbatch)
        self.budget = budget
        self._options: dict[str, Any] = {
            "swap": swap,
            "recompute": recompute,
            "microbatch": microbatch,
            "split": split,
        }
        self._limited, self._warn = False, Warner()
        super().__init__(*args, **kwargs)
        _overlook_large_trials(self.oracle)

    def limit(self, model: Model) -> Model:
        """Limit a model that is made without the hypermodel, or after the search.

        Args:
            model: A model of Keras 3 or tf_keras.

        Returns:
            The same model.
        """
        self._limited = True
        return limit(model, self.budget, **self._options)

    def save_model(self, trial_id: str, model: Any, step: int = 0) -> None:
        """Store a custom loop's weights where `get_best_models` looks for them.

        Args:
            trial_id: The running trial's.
            model: The model that the trial has trained.
            step: Ignored. Keras Tuner's method of this name takes it.
        """
        tuner: Any = self
        model.save_weights(tuner._get_checkpoint_fname(trial_id))
        with open(tuner._get_build_config_fname(trial_id), "w", encoding="utf-8") as file:
            json.dump(model.get_build_config(), file)

    def get_best_models(self, num_models: int = 1) -> Any:
        """Load the best models of the trials that completed, where Keras Tuner would try all.

        Args:
            num_models: The most models to load.

        Returns:
            A list of models, the best first.
        """
        best = self.oracle.get_best_trials(num_models)
        count = sum(trial.status == "COMPLETED" for trial in best)
        if best and not count:
            raise RuntimeError(f"No trial has completed. One of them says:\n{best[0].message}")
        return super().get_best_models(count)  # type: ignore[misc]

    def _build_limited(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        built = build(*args, **kwargs)
        for model in filter(is_model, structure.flatten(built)[0]):
            self.limit(model)
        return built

    def _try_run_and_update_trial(self, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Run a trial with its models limited, and record its peak or why it did not fit."""
        self._limited, self._reason, measured = False, "", None
        gc.collect()  # the last trial's model refers to itself
        with ExitStack() as stack:
            if self.hypermodel is not None:
                stack.enter_context(replaced(self.hypermodel, "build", self._build_limited))
            with suppress(UnsupportedError):
                measured = stack.enter_context(measure())
            super()._try_run_and_update_trial(trial, *args, **kwargs)  # type: ignore[misc]
        if measured:
            trial.metrics.update(PEAK, measured.peak)
        if self._reason:
            trial.status, trial.message = "FAILED", TOO_LARGE + self._reason
            say(f"trial {trial.trial_id} is skipped: {self._reason.splitlines()[0]}")
        elif trial.status == "COMPLETED" and not self._limited:
            self._warn(
                "unlimited",
                "this trial built no Keras model through self.hypermodel.build, so the budget "
                "did not apply. Pass your own model through self.limit(model).",
            )

    def _run_and_update_trial(self, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Catch a lack of memory, before Keras Tuner would take it for a mistake."""
        try:
            super()._run_and_update_trial(trial, *args, **kwargs)  # type: ignore[misc]
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
            is_refused = isinstance(error, BudgetError) or any(sign in text for sign in _SIGNS)
            if not (is_refused or backends.is_out_of_memory(error)):
                raise
            self._reason = text


def _overlook_large_trials(oracle: Any) -> None:
    """Keep trials that did not fit out of the failures in a row that end a search."""
    check = getattr(oracle, "_check_consecutive_failures", None)
    if check is None:  # a worker's oracle is only a client of the chief's
        return

    def check_the_others() -> None:
        ended = oracle.end_order
        messages = {name: oracle.trials[name].message or "" for name in ended}
        oracle.end_order = [name for name in ended if not messages[name].startswith(TOO_LARGE)]
        try:
            check()
        finally:
            oracle.end_order = ended

    oracle._check_consecutive_failures = check_the_others
