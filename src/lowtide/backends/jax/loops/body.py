"""A loop's step and its gradient, cut into what runs forward and what runs backward."""

from collections.abc import Sequence
from typing import Any

from lowtide.backends.jax import devices
from lowtide.backends.jax.capture.compiler import Compiler
from lowtide.backends.jax.capture.lowering import is_cheap
from lowtide.backends.jax.jaxpr.effects import is_unrepeatable
from lowtide.backends.jax.jaxpr.equations import Equation, evaluate, needed, size_of
from lowtide.backends.jax.jaxpr.gradients import Differentiated
from lowtide.backends.jax.kernels.pricing import seconds
from lowtide.graph.cotangents import Bits
from lowtide.graph.loop_body import Operation, Sources, partition, sources_of
from lowtide.planning.loops import Footprint
from lowtide.runtime.loops.interpreter import Stepped
from lowtide.runtime.user_code import unrepeatable

_STATES_IN_FLIGHT = 4  # XLA's loops copy what they carry, and so do their gradients


class LoopBody:
    """A partitioned step, from the carry, an item and what it closes over to the carry and y."""

    def __init__(self, joint: Differentiated, carried: int, items: int) -> None:
        self._joint, self._carried = joint, carried
        self._items = range(carried, carried + items)
        equations = joint.flat.equations
        operations = [_described(equation, joint) for equation in equations]
        halves = partition(
            operations,
            gradients=list(joint.gradients.values()),
            cotangents=joint.cotangents.values(),
            invariant=[*joint.arguments[self._items.stop :], *joint.flat.constants],
            given=joint.arguments[carried : self._items.stop],
        )
        self._forward = [e for e, each in zip(equations, operations, strict=True) if each.forward]
        self._backward = [equations[index] for index in halves.backward]
        self._residuals = halves.residuals
        self.residuals_like = [joint.flat.avals[value] for value in halves.residuals]
        again = needed(self._forward, [*joint.results[:carried], *halves.residuals], effects=False)
        if found := next(filter(is_unrepeatable, (each.source for each in again)), None):
            raise unrepeatable(found.primitive.name)
        self._compiler = Compiler(joint.flat.avals, devices.current())

    def sources(self, live: Bits) -> Sources:
        """Return the arguments that get a gradient from these results of the whole loop."""
        joint = self._joint
        reach = {place: joint.reach.get(value, 0) for place, value in joint.gradients.items()}
        # A custom rule may give a gradient that depends on no cotangent.
        return sources_of(reach, self._carried, self._items, live, unreached=True)

    def run(self, arguments: Sequence[Any], first: bool, taped: bool) -> Stepped:
        """Run the step. Only its `first` run has effects."""
        results = self._joint.results
        carry, ys = results[: self._carried], results[self._carried :] if first else []
        residuals = self._residuals if taped else []
        equations = needed(self._forward, [*carry, *ys, *residuals], effects=first)
        values = evaluate(equations, self._joint.given(arguments))
        return Stepped(
            state=[values[value] for value in carry],
            y=[values[value] for value in ys],
            residuals=[values[value] for value in residuals],
        )

    def reverse(
        self, given: Sequence[Any], residuals: Sequence[Any], cotangents: dict[int, Any]
    ) -> dict[int, Any]:
        """Return the gradients by argument. `given` is the item and what is closed over."""
        joint = self._joint
        values = joint.flat.constants | joint.arriving(cotangents)
        values.update(zip(joint.arguments[self._carried :], given, strict=True))
        values.update(zip(self._residuals, residuals, strict=True))
        joint.evaluate(self._backward, values, cotangents)
        return {place: values[value] for place, value in joint.gradients.items()}

    def footprint(self, length: int) -> Footprint:
        """Estimate the memory of a loop, from what the compiler gives one step."""
        joint, flat = self._joint, self._joint.flat

        def size(values: Sequence[int]) -> int:
            return sum(size_of(flat.avals[value]) for value in values)

        inputs = [*flat.arguments, *flat.constants]
        one_step = self._compiler.compile(flat.equations, inputs, flat.results).allocated
        state, taped = size(joint.arguments[: self._carried]), size(self._residuals)
        returned = sum(
            size([value]) * (length if place in self._items else 1)
            for place, value in joint.gradients.items()
        )
        stacked = 2 * length * size(joint.results[self._carried :])
        return Footprint(
            visible=stacked + returned,
            working=one_step + taped + _STATES_IN_FLIGHT * state,
            snapshot=state,
            taped=max(1, taped),
            slots=True,
            stacked=stacked,
            one_step=one_step,
            operations=len(flat.equations),
        )

    def flops(self) -> tuple[float, float]:
        """Return arithmetic that takes as long as one step, and as its gradient."""
        rates = self._compiler.rates
        forward, backward = (
            sum(seconds(each.source, rates) for each in half)
            for half in (self._forward, self._backward)
        )
        return rates.flops_in(forward), rates.flops_in(backward)


def _described(equation: Equation, joint: Differentiated) -> Operation[int]:
    """Describe an equation for `partition`. XLA fuses a cheap one, so that is made again."""
    return Operation(
        inputs=equation.inputs,
        outputs=equation.outputs,
        forward=joint.reach.keys().isdisjoint(equation.outputs),
        pure=not equation.effect,
        cheap=is_cheap(equation),
        required=equation.effect,
    )
