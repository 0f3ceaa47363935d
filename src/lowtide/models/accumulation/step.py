"""`limit(model, microbatch=...)`: one training step as several slices and a single update."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lowtide import backends
from lowtide.backends.protocol import Backend, Call, Trace
from lowtide.budget import Budget
from lowtide.models.accumulation.independence import (
    adds_joint_losses,
    changed_variables,
    exact_slices,
)
from lowtide.models.accumulation.loss_terms import Term, weighed
from lowtide.models.accumulation.parts import Parts, rows_in, slices_itself
from lowtide.models.accumulation.sliced import SlicedDecision, Slicer
from lowtide.models.keras import detect
from lowtide.models.keras.hooks import calls_wrapped
from lowtide.models.keras.private import compiled_loss_count
from lowtide.models.keras.tensorflow_step import single_step
from lowtide.models.loops import layers_with_state, warn_of_state
from lowtide.notices import Warner
from lowtide.planning.planner import Planner
from lowtide.runtime.loops.choices import Choice, traced_with
from lowtide.runtime.scopes import setting
from lowtide.transforms.candidates import Candidate, Search, whole_batch
from lowtide.transforms.decision import Decision
from lowtide.transforms.function import PlannedFunction
from lowtide.transforms.options import Options
from lowtide.transforms.plans import Entry

_INSTEAD = {
    True: "The model's call is sliced instead, which is exact too but runs the forward pass twice.",
    False: "Nothing is sliced, since the step never calls the model itself. Wrap the parts that it "
    "calls in lowtide.microbatch.",
}
_SLACK = 0.85  # of the room for a slice, since memory is only roughly linear in its rows


@dataclass
class _Survey:
    """What a trace of the whole step shows."""

    terms: list[Term] = field(default_factory=list)
    stateful: list[str] = field(default_factory=list)
    calls_model: bool = False
    adds_losses: bool = False
    """Other than those that are known to be means over rows."""


class AccumulatingStep(PlannedFunction):
    """`size` is a number of rows, or None for the planner to choose."""

    def __init__(
        self, model: Any, options: Options, size: int | None, around: Callable[[], Any]
    ) -> None:
        parts = Parts(model, around)
        step = single_step(model, parts.around_whole_step)
        super().__init__(step, options, backends.load("tensorflow"))
        self._model, self._size, self._parts = model, size, parts
        self._may_slice = self._has_sliced = False

    def decide(
        self,
        backend: Backend,
        call: Call,
        options: Options,
        warn: Warner,
        granted: int = 0,
        repeatable: bool = False,
    ) -> Decision:
        decision = super().decide(backend, call, options, warn, granted, repeatable)
        self._has_sliced |= isinstance(decision, SlicedDecision)
        if self._may_slice and not self._has_sliced:
            self._parts.forget()
            gc.collect()  # the traces that were tried hold them too
        return decision

    def candidates(
        self, search: Search, call: Call, retrace: Callable[[], Trace]
    ) -> Iterator[Candidate]:
        """Yield the size that was asked for, or else the whole batch and ever smaller slices."""
        (data,), _ = call.rebuild(call.tensors)
        rows, self._may_slice = rows_in(data), False
        if rows <= (self._size or 1):
            yield from whole_batch(search, retrace)
            return
        with self._surveyed() as survey:
            whole, loops = traced_with(Choice(), search.options.recompute, retrace)
        obstacle = self._obstacle(survey.terms, rows)
        if self._size and obstacle:
            problem = f"gradients cannot be added up slice by slice, because {obstacle}."
            search.warn("joined", f"{problem} {_INSTEAD[survey.calls_model]}")
            yield from whole_batch(search, retrace)
            return
        self._may_slice = bool(self._size) or not (
            obstacle or survey.stateful or survey.adds_losses
        )
        if not self._size:
            yield from whole_batch(search, retrace if loops.exist else lambda: whole)
        if not self._may_slice or _cannot_be_bettered(search):
            return
        warn_of_state(search.warn, survey.stateful)
        plain_peak = Planner(whole.graph).plain_peak
        limit, options = search.limit(whole.graph.resident, lambda: plain_peak), search.options
        if limit is not None:  # a share is one of the whole step's peak, not of a part's
            options = replace(options, budget=Budget("bytes", limit + options.reserve))
        counted = sum(term.kind == "counted" for term in survey.terms)
        within = replace(search, options=options)
        slicer = Slicer(within, self._parts, data, counted, whole, plain_peak)
        if self._size:
            yield partial(slicer.plan, self._size)
            return
        sizes = self._sizes_to_try(whole, rows, plain_peak, limit)
        for size in exact_slices(self._model, data, sizes):
            yield partial(slicer.plan, size)
            if any(isinstance(decision, SlicedDecision) for decision in search.found):
                return

    def _open_sizes(self, backend: Backend, call: Call) -> None:
        """Leave none open, since the survey and the slices take traces of their own."""

    def _shared_entry(self, backend: Backend, call: Call) -> Entry | None:
        return None if self._size else super()._shared_entry(backend, call)

    def _sizes_to_try(
        self, whole: Trace, rows: int, plain_peak: int, limit: int | None
    ) -> list[int]:
        """List the largest even slices that should fit without recomputing, then smaller ones."""
        fixed = whole.graph.resident + detect.weight_bytes(self._model.weights)
        share = _SLACK * ((limit or 0) - fixed) / max(1, plain_peak - fixed)
        sizes = [max(1, min(int(rows * share), math.ceil(rows / 2)))]
        while sizes[-1] > 1:
            sizes.append(max(1, sizes[-1] // 4))
        return [math.ceil(rows / math.ceil(rows / size)) for size in sizes]

    @contextmanager
    def _surveyed(self) -> Iterator[_Survey]:
        model, survey = self._model, _Survey()

        def note(_: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            survey.terms.clear()  # a trace that creates variables is made twice
            survey.calls_model = True
            survey.stateful = layers_with_state(changed_variables())
            survey.adds_losses = adds_joint_losses(model)
            return result

        def collect(term: Term) -> int:
            survey.terms.append(term)
            return 1

        with (
            setting(slices_itself, True),
            weighed(model, collect),
            calls_wrapped([model], note),
            self._parts.noting_gradients(),
        ):
            yield survey

    def _obstacle(self, terms: list[Term], rows: int) -> str | None:
        for method in ("train_step", "compute_loss", "compute_metrics"):
            if not detect.is_stock(self._model, method):
                return f"the model has its own {method}"
        is_unseen = len(terms) < compiled_loss_count(self._model)
        if is_unseen or any(term.kind == "other" or term.rows != rows for term in terms):
            return "a loss is not a sum or a mean of values for each row"
        return None


def _cannot_be_bettered(search: Search) -> bool:
    """Whether the whole batch fits without repeating or swapping anything."""
    if search.seeks_least:
        return False
    return any(found.limit is None or not found.repeats_or_swaps for found in search.found)
