"""The protocol for blocks: checkpoints inside the user's own jax.grad."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from lowtide.backends.jax import devices, private
from lowtide.backends.jax.capture.compiler import Compiler
from lowtide.backends.jax.capture.lowering import equation_for, rewritten, with_types
from lowtide.backends.jax.capture.scans import with_planned_scans
from lowtide.backends.jax.checkpoint import gates
from lowtide.backends.jax.jaxpr.equations import Flat
from lowtide.backends.jax.jaxpr.gradients import (
    Backward,
    Differentiated,
    Forward,
    Pure,
    differentiate,
    first_order,
    with_derivatives_of,
    with_gradient,
    without_closure,
)
from lowtide.backends.jax.swapping import pinning
from lowtide.backends.jax.swapping.parking import Parker
from lowtide.backends.jax.tracing import jaxpr_of
from lowtide.backends.protocol import Planning
from lowtide.backends.protocol.blocks import Block
from lowtide.devices.links import HOST
from lowtide.devices.pinned import check_host_room
from lowtide.errors import UnsupportedError
from lowtide.graph import Graph
from lowtide.graph.passes.fusion import fused
from lowtide.graph.passes.partition import split
from lowtide.planning.schedule import Step
from lowtide.planning.segments import Segment, Segmenter
from lowtide.planning.slicing.pricing import Sliceable

may_differentiate = private.is_tracing


def checkpoint(
    fn: Callable[[], Any], planning: Planning | None, swap: str | None, strict: bool
) -> Any:
    leaves: list[Any] = []
    structure: list[Any] = []

    def traced() -> list[Any]:
        leaves[:], *structure[:] = jax.tree.flatten(fn())
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    closed, like = jaxpr_of(traced)
    pure = without_closure(closed)
    if axes := private.mapped_axes(closed):
        # JAX runs a custom gradient outside the map, where the axis has no name any more.
        if strict:
            raise UnsupportedError(
                f"This block works across the axis {axes[0]!r} of a jax.vmap, as BatchNorm does, "
                "and a plan inside the map sees only one row. Put the checkpoint around the "
                "jax.vmap, leave out its budget and swap, or give the step to lowtide.function."
            )
        results = iter(jax.checkpoint(pure)(*closed.consts))
    else:
        forward: Forward = partial(_whole, pure)
        if planning:
            planned = partial(_planned, pure, like, planning, swap)
            forward = planned if strict else partial(_of_any_order, planned, forward)
        results = iter(with_gradient(pure, forward, closed.consts))
    return structure[0].unflatten(next(results) if isinstance(x, jax.Array) else x for x in leaves)


def _whole(pure: Pure, arguments: list[Any], wanted: list[int]) -> tuple[Any, Any, Backward]:
    def gradients(given: list[Any], upstream: dict[int, Any]) -> dict[int, Any]:
        def of_wanted(chosen: dict[int, Any]) -> dict[int, Any]:
            results = pure(*(dict(enumerate(given)) | chosen).values())
            return {place: results[place] for place in upstream}

        found: dict[int, Any] = jax.vjp(of_wanted, {i: given[i] for i in wanted})[1](upstream)[0]
        return found

    def backward(given: list[Any], upstream: dict[int, Any]) -> Any:
        return gates.gated(gates.token_after(upstream.values()), gradients, (given, upstream))[1]

    return pure(*arguments), arguments, backward


def _planned(
    pure: Pure,
    like: Sequence[Any],
    planning: Planning,
    swap: str | None,
    arguments: list[Any],
    wanted: list[int],
) -> tuple[Any, Any, Backward]:
    joint = _JointPlan(differentiate(pure, arguments, wanted, like), swap)
    joint.plan(planning)
    return *joint.forward(first_order(arguments)), joint.backward


def _of_any_order(
    planned: Forward, whole: Forward, arguments: list[Any], wanted: list[int]
) -> tuple[Any, Any, Backward]:
    """Follow a plan for a first-order gradient, and `whole` where that is differentiated again."""
    results, saved, backward = planned(jax.lax.stop_gradient(arguments), wanted)

    def whole_results(_: Any, given: list[Any]) -> Any:
        return list(whole(given, wanted)[0])

    def whole_backward(_: Any, given: list[Any], upstream: dict[int, Any]) -> Any:
        _, residuals, pull = whole(given, wanted)
        return pull(residuals, upstream)

    def either_backward(residuals: Any, upstream: dict[int, Any]) -> Any:
        follow = with_derivatives_of(whole_backward, lambda kept, _, given: backward(kept, given))
        return follow(*residuals, upstream)

    results = with_derivatives_of(whole_results, lambda made, _: made)(list(results), arguments)
    return results, (saved, arguments), either_backward


class _JointPlan:
    """A plan for both passes, as gated segments inside the caller's program."""

    def __init__(self, both: Differentiated, swap: str | None) -> None:
        self._both, self._swap = both, swap
        self._parking: dict[int, Parker] = {}
        self._forms: dict[Segmenter, tuple[Differentiated, Flat]] = {}

    def plan(self, planning: Planning) -> None:
        segmenter, plan = planning.form(self._capture)
        self._graph, (self._both, self._flat) = segmenter.unfused, self._forms[segmenter]
        self._forms.clear()
        segmenter.refine(None, 0)
        while segmenter.refine(*(chosen := plan(segmenter.graph))):
            pass
        if self._swap == HOST:
            check_host_room(chosen[0].simulation.written)
        steps = segmenter.steps(*chosen)
        turn = next(i for i, step in enumerate(steps) if isinstance(step, Segment) and step.apart)
        self._forward, self._backward = steps[:turn], steps[turn + 1 :]
        self._last_reads = {s.target: s for s in steps if isinstance(s, Step) and s[0] == "swap_in"}

    def _capture(self) -> Block:
        both = self._both.on(with_planned_scans(self._both.flat))
        compiler = Compiler(both.flat.avals, devices.current())
        graph, rates = rewritten(both.flat, compiler), compiler.rates
        whole = self._segmenter(both, compiler, graph)
        whole.refine(None, 0)
        fuse = partial(fused, rates=rates)
        step = Sliceable(graph, rates, fuse, [*both.cotangents.values()])
        return Block(whole, step, partial(self._segmenter, both, compiler))

    def _segmenter(self, both: Differentiated, shared: Compiler, joint: Graph) -> Segmenter:
        """Partition a joint graph. The first one is the block as it would be without a budget."""
        plain = next((first.graph for first in self._forms), None)
        graph = split(joint, both.results, [*both.cotangents.values()], lambda _: False).graph
        flat = with_types(both.flat, joint)
        compiler = shared.for_types(flat.avals)

        def allocated(segment: Segment) -> int:
            equations = _equations(segment, graph, flat)
            return compiler.compile(equations, segment.inputs, segment.outputs).allocated

        segmenter = Segmenter(graph, compiler.rates, allocated, partial(replace, original=plain))
        self._forms[segmenter] = both, flat
        return segmenter

    def forward(self, arguments: list[Any]) -> tuple[list[Any], Any]:
        both, away = self._both, dict[int, Any]()
        values = both.given(arguments)
        token = self._follow(self._forward, gates.token_after(()), values, away, ())
        needed = {v for step in self._backward if isinstance(step, Segment) for v in step.inputs}
        needed.update(both.gradients.values(), (s[1] for s in self._backward if type(s) is Step))
        saved = {value: array for value, array in values.items() if value in needed}
        return [values[value] for value in both.results], (token, saved, away)

    def backward(self, saved: Any, upstream: dict[int, Any]) -> dict[int, Any]:
        token, values, away = saved
        values = values | self._both.arriving(first_order(upstream))
        token = gates.token_after(upstream.values(), token)
        token = self._follow(self._backward, token, values, dict(away), upstream)
        gradients = {place: values[value] for place, value in self._both.gradients.items()}
        return gates.closing(token, gradients)

    def _follow(
        self,
        steps: Sequence[Segment | Step],
        token: Any,
        values: dict[int, Any],
        away: dict[int, Any],
        live: Collection[int],
    ) -> Any:
        """Trace the steps, and return the next token.

        Under jax.jit, XLA frees each array after its last use. Elsewhere Python does. `away` holds,
        for each value that was swapped out, its copy on the host or its ticket.
        """
        arriving: set[int] = set()
        for step in steps:
            if isinstance(step, Segment):
                operands = [values[value] for value in step.inputs]
                token, made = gates.gated(token, partial(self._run, step, live), operands)
                values.update(zip(step.outputs, made, strict=True))
                del operands, made
                for value in step.dropped:
                    values.pop(value, None)
            elif step.action == "free":
                values.pop(step.target, None)
            elif self._swap == HOST:
                token = _through_host(step, token, values, away, arriving)
            else:
                token = self._through_disk(step, token, values, away)
        return token

    def _through_disk(
        self, step: Step, token: Any, values: dict[int, Any], tickets: dict[int, Any]
    ) -> Any:
        """Carry out a transfer and return the next token. It is over when its call returns."""
        action, value = step
        if action == "swap_out":
            self._parking[value] = Parker(str(self._swap), [values[value]])
            (tickets[value],) = self._parking[value].put([values[value]])
            token &= tickets[value] >= 0
        elif action == "swap_in":
            record = [jax.lax.select(token, tickets[value], -tickets[value] - 1)]
            (values[value],) = self._parking[value].get(record, step is self._last_reads[value])
        return token

    def _run(self, segment: Segment, live: Collection[int], *operands: Any) -> list[Any]:
        values = dict(zip(segment.inputs, operands, strict=True))
        self._both.evaluate(_equations(segment, self._graph, self._flat), values, live)
        return [values[value] for value in segment.outputs]


def _equations(segment: Segment, graph: Graph, flat: Flat) -> list[Any]:
    return [equation_for(graph.ops[member], flat) for member in segment.members]


def _through_host(
    step: Step, token: Any, values: dict[int, Any], away: dict[int, Any], arriving: set[int]
) -> Any:
    """Start a copy or wait for one, and return the next token. Segments in between overlap it."""
    action, value = step
    if action == "swap_out":
        away[value] = pinning.to_host(values[value])
    elif action == "swap_in":
        token, away[value] = gates.tied(token, away[value])
        values[value] = pinning.to_device(away[value])
        arriving.add(value)
    elif value in arriving:
        arriving.remove(value)  # the segment that reads it waits for it
    else:
        token, away[value] = gates.tied(token, away[value])
    return token
