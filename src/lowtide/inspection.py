"""`lowtide.explain` and `lowtide.verify`, for models and for functions."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from lowtide.backends.protocol import Backend, Call
from lowtide.budget import BudgetLike, parse_budget
from lowtide.devices import cards
from lowtide.devices.cards import Card
from lowtide.models.example_step import example_step
from lowtide.models.function import function
from lowtide.models.kinds import is_model, is_module, unwrapped
from lowtide.models.layer_tree import anatomy_of
from lowtide.models.limit import running_step
from lowtide.models.module_limit import example_function, optimizer_state
from lowtide.notices import Warner
from lowtide.reports.details import with_curve, with_usage
from lowtide.reports.owners import Anatomy
from lowtide.reports.parts import Measured
from lowtide.reports.report import Report
from lowtide.transforms.comparison import Verification, compare
from lowtide.transforms.decision import Decision
from lowtide.transforms.function import PlannedFunction

_OWN: Any = object()  # the default budget, since None is one


def explain(target: Any, /, *example: Any, budget: BudgetLike = _OWN, **keywords: Any) -> Report:
    """Report what a step would take, plain and planned. It runs no step and changes no state.

    Example:
        >>> import keras, lowtide, numpy as np
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> report = lowtide.explain(model, np.ones((8, 4)), np.ones((8, 1)), budget="2GB")
        >>> report.budget, report.fits, report.planned
        (2000000000, True, False)

    Args:
        target: A built and compiled Keras model, a PyTorch module, or a whole step's function.
        *example: `x, y[, sample_weight]` for a Keras model, and otherwise the call's arguments.
        budget: Replaces the target's own, which is "auto" if it has none.
        **keywords: `device="H100"` asks about a card that need not be here. With the CUDA compiler
            installed, the step is compiled for it. Other keywords go to a function, as does a
            `device` that it takes.

    Returns:
        A `Report`, which prints as a table.
    """
    card = _take_card(target, example, keywords)
    with inspected(target, example, keywords, budget, card=card) as found:
        return found.report()


def verify(
    target: Any, /, *example: Any, budget: BudgetLike = _OWN, **keywords: Any
) -> Verification:
    """Run one plain and one planned step, and raise MismatchError if they differ.

    The plain step must fit, so use a small example. Where that needs no plan, the smallest plan is
    checked instead. All variables are restored.

    Example:
        >>> import keras, lowtide, numpy as np
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> checked = lowtide.verify(model, np.ones((8, 4)), np.ones((8, 1)))
        >>> checked.largest_difference < 1e-5
        True

    Args:
        target: A built and compiled Keras model, a PyTorch module, or a whole step's function.
        *example: `x, y[, sample_weight]` for a Keras model, and otherwise the call's arguments.
        budget: Replaces the target's own, which is "auto" if it has none.
        **keywords: Go to a function. A card cannot be named, since both steps run here.

    Returns:
        How many outputs and variables were compared, and the largest relative difference.
    """
    if _take_card(target, example, keywords):
        raise TypeError(
            "verify runs both steps on this machine, so it takes no device=. Leave that out, or "
            "use lowtide.explain to plan for the card."
        )
    with inspected(target, example, keywords, budget, repeatable=True) as found:
        return compare(found.backend, found.decision.forced(), found.call)


@dataclass(frozen=True)
class Inspection:
    """The decision for one example, with what a report needs beside it."""

    backend: Backend
    decision: Decision
    call: Call
    batch: int
    """How many of the call's first tensors are data, and no state."""
    anatomy: Anatomy | None
    card: Card | None
    measured: Measured | None

    def report(self) -> Report:
        return self.with_other_budgets(self.answer())

    def answer(self) -> Report:
        """Make the report for the decision's own budget. It has no minimum and no curve yet."""
        decision, device = self.decision, self.card.name if self.card else ""
        with cards.assuming(self.card):
            report = replace(decision.report(), device=device, measured=self.measured)
        whole, planned = decision.whole.graph, decision.planner.graph
        return with_usage(report, whole, planned, decision.plan, self.batch, self.anatomy)

    def with_other_budgets(self, answer: Report) -> Report:
        """Add the minimum and the curve, which take a search down to the smallest plan."""
        decision, floor = self.decision, self.decision.floor
        with cards.assuming(self.card):  # a step with loops is traced again
            report = decision.with_floor(answer)
        planners = [floor.whole.planner, decision.planner, floor.lowest.planner]
        return with_curve(report, planners, decision.plain_cost)


@contextmanager
def inspected(
    target: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    budget: BudgetLike,
    *,
    repeatable: bool = False,
    rows: int | None = None,
    card: Card | None = None,
    capped: bool = True,
) -> Iterator[Inspection]:
    """Plan a step of `target`, and yield the decision while the target is set up for it.

    With `rows`, the plan is for a batch like the example but that long, which is never made.
    Unless `capped`, a budget may be more than the GPU has.
    """
    override = None if budget is _OWN else parse_budget(budget)
    with cards.assuming(card), _as_function(target, args, kwargs) as (planned, args, kwargs):
        backend = planned.backend(args, kwargs)
        call = planned.bind(backend, args, kwargs)
        # State comes last. A module's is found by its guards, and a Keras model's is handed in.
        data = (args[:1], {}) if is_model(target) and not is_module(target) else (args, kwargs)
        has_state = is_model(target) or backend.eager is not None
        batch = len((backend.steps.bind(*data) if has_state else call).tensors)
        call = call if rows is None else _with_rows(backend, call, batch, rows)
        options = replace(planned.options, budget=override or planned.options.budget, capped=capped)
        with planned.advising(backend, call, options):
            decision = planned.decide(backend, call, options, Warner(), 0, repeatable)
        with backend.device.placed(call):
            anatomy = _anatomy(target)
        running = running_step(target) or planned
        is_as_run = override in (None, planned.options.budget) and card is None
        measured = running.measured(call) if is_as_run else None
        yield Inspection(backend, decision, call, batch, anatomy, card, measured)


def _take_card(target: Any, example: tuple[Any, ...], keywords: dict[str, Any]) -> Card | None:
    """Remove `device` from `keywords` and look it up, unless it is meant for `target`."""
    if "device" not in keywords or _takes_device(target, example, keywords["device"]):
        return None
    name = keywords.pop("device")
    return None if name is None else cards.named(name)


def _takes_device(target: Any, example: tuple[Any, ...], device: Any) -> bool:
    """Return whether `device=` is an argument of `target`.

    A function that takes any keyword gets every `device` but the name of a card.
    """
    if is_model(target):
        return is_module(target) and not cards.is_known(device)
    try:
        signature = inspect.signature(target)
        signature.bind_partial(*example, device=device)
    except (TypeError, ValueError):
        return False
    return "device" in signature.parameters or not cards.is_known(device)


def _anatomy(target: Any) -> Anatomy | None:
    if is_module(target):
        return anatomy_of(unwrapped(target), optimizer_state(target))
    return anatomy_of(target) if is_model(target) else None


def _with_rows(backend: Backend, call: Call, batch: int, rows: int) -> Call:
    """Return the call with shapes and dtypes, of that many rows, for its `batch` first tensors."""

    def resized(tensor: Any) -> Any:
        shape = type(tensor.shape)([rows, *tensor.shape[1:]])
        if backend.eager:
            return backend.eager.stand_in(tensor, shape)
        return SimpleNamespace(shape=shape, dtype=tensor.dtype)

    specs = list(map(resized, call.tensors[:batch]))
    shapes = (*(tuple(spec.shape) for spec in specs), *call.shapes[batch:])
    return replace(call, shapes=shapes, tensors=[*specs, *call.tensors[batch:]], has_data=False)


@contextmanager
def _as_function(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[PlannedFunction, tuple[Any, ...], dict[str, Any]]]:
    """Yield any target as a planned function, with its args and kwargs."""
    if is_module(target):
        yield example_function(target), args, kwargs
    elif is_model(target):
        if unknown := sorted(set(kwargs) - {"x", "y", "sample_weight"}):
            raise TypeError(
                f"A model's example is x, y[, sample_weight], and has no {unknown[0]}=. Options "
                "such as split= go to lowtide.limit(model, ...), before this call."
            )
        with example_step(target, *args, **kwargs) as (step, given):
            yield step, given, {}
    elif isinstance(getattr(target, "__func__", None), PlannedFunction):  # any bound method
        yield target.__func__, (target.__self__, *args), kwargs
    elif callable(target):
        yield (target if isinstance(target, PlannedFunction) else function(target)), args, kwargs
    else:
        raise TypeError(f"Expected a model or a function, not {type(target).__name__}.")
