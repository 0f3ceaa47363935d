"""`lowtide.explain` and `lowtide.verify`, for models and for functions."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from lowtide.backends.protocol import Backend, Call
from lowtide.budget import BudgetLike, parse_budget
from lowtide.models.anatomy import anatomy_of
from lowtide.models.limit import example_step
from lowtide.models.training import is_model
from lowtide.notices import Warner
from lowtide.reports.details import with_curve, with_usage
from lowtide.reports.report import Report
from lowtide.transforms.comparison import Verification, compare
from lowtide.transforms.decision import Decision
from lowtide.transforms.function import PlannedFunction, function

_OWN: Any = object()


def explain(target: Any, /, *example: Any, budget: BudgetLike = _OWN, **keywords: Any) -> Report:
    """What a step of `target` would take, plain and planned. Runs no step and changes no state.

    `example` is `x, y[, sample_weight]` for a compiled model, and the call's arguments for a
    function. `budget` replaces the target's own, which is "auto" if it has none.
    """
    with decided(target, example, keywords, budget) as (_, decision, call):
        return full_report(target, decision, call)


def verify(
    target: Any, /, *example: Any, budget: BudgetLike = _OWN, **keywords: Any
) -> Verification:
    """Run one plain and one planned step, and raise MismatchError if they differ.

    Arguments are as for `explain`. The plain step must fit, so use a small example: where it
    needs no plan, the smallest plan is checked instead. All variables are restored.
    """
    with decided(target, example, keywords, budget, repeatable=True) as (backend, decision, call):
        if decision.is_plain:
            decision = replace(decision, plan=decision.planner.smallest(), limit=None)
        return compare(backend, decision, call)


def full_report(target: Any, decision: Decision, call: Call) -> Report:
    """Only inside `decided`, where the model has the optimizer that was traced."""
    anatomy = anatomy_of(target) if is_model(target) else None
    report = with_curve(decision.report(), decision.planner, decision.plain_cost)
    planned = decision.planner.graph, decision.plan
    return with_usage(report, decision.trace.graph, planned, len(call.tensors), anatomy)


@contextmanager
def decided(
    target: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    budget: BudgetLike,
    *,
    repeatable: bool = False,
    rows: int | None = None,
) -> Iterator[tuple[Backend, Decision, Call]]:
    """With `rows`, it is for a batch like the example but that long, which is never made."""
    override = None if budget is _OWN else parse_budget(budget)
    with _as_function(target, args, kwargs) as (planned, args, kwargs):
        backend = planned.backend(args, kwargs)
        call = backend.bind(args, kwargs)
        call = call if rows is None else _with_rows(call, rows)
        options = replace(planned.options, budget=override or planned.options.budget)
        yield backend, planned.decide(backend, call, options, Warner(), 0, repeatable), call


def _with_rows(call: Call, rows: int) -> Call:
    """Tracing reads only a tensor's shape and dtype."""
    shapes = tuple((rows, *shape[1:]) for shape in call.shapes)
    specs = [
        SimpleNamespace(shape=type(tensor.shape)(shape), dtype=tensor.dtype)
        for tensor, shape in zip(call.tensors, shapes, strict=True)
    ]
    return replace(call, shapes=shapes, tensors=specs)


@contextmanager
def _as_function(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[PlannedFunction, tuple[Any, ...], dict[str, Any]]]:
    if is_model(target):
        with example_step(target, *args, **kwargs) as (step, data):
            yield step, (data,), {}
    elif inspect.ismethod(target) and isinstance(target.__func__, PlannedFunction):
        yield target.__func__, (target.__self__, *args), kwargs
    elif callable(target):
        yield (target if isinstance(target, PlannedFunction) else function(target)), args, kwargs
    else:
        raise TypeError(f"Expected a Keras model or a function, not {type(target).__name__}.")
