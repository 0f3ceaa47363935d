"""Runs a loop and its gradient by a plan, as two functions of tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from lowtide.devices.trimming import Trimmer, is_needed
from lowtide.graph.costs import Rates
from lowtide.graph.cotangents import Bits, as_bits
from lowtide.graph.ir import Trips, Work
from lowtide.graph.loop_body import Sources
from lowtide.planning.loops import Footprint, LoopPlan, plan_with_snapshots
from lowtide.runtime.loops.arrays import Tensor, Tensors
from lowtide.runtime.loops.calls import Loop
from lowtide.runtime.loops.eager.arrays import EagerArrays
from lowtide.runtime.loops.eager.body import Body, Part
from lowtide.runtime.loops.interpreter import Gradient, Interpreter, Kept, Stepped, fixed_moves
from lowtide.runtime.loops.stores import ArrayStore, HeldStore, MovedStore, Mover

Program = Callable[[dict[int, Tensor]], None]
"""Takes the inputs of a `Part` by value, and leaves its outputs among them."""


class Machine(NamedTuple):
    """What a backend supplies to run the parts of one `Body`."""

    arrays: EagerArrays
    device: Any
    """That of the values which name none."""
    draws_on: Sequence[Any]
    """The device of each of the body's generators."""
    random_state: Callable[[Any], Tensor]
    set_random_state: Callable[[Any, Tensor], None]
    program: Callable[[Part], Program]
    mover: Callable[[str], Mover]
    rates: Rates
    """Those that the body was priced with."""
    on_host: bool


class Pass(NamedTuple):
    """One pass of a loop, which a backend runs or makes an operation of an enclosing trace.

    It changes no operand, and its results have memory of their own.
    """

    run: Callable[..., list[Any]]
    """Takes the operands, and then `held`. It returns the results, and then what it `holds`."""
    operands: Sequence[Tensor]
    likes: Callable[[], Tensors]
    """Makes tensors whose `empty_like` is laid out as each result is."""
    facts: Mapping[str, Any]
    """The fields of its `Op`."""
    trimmer: Trimmer
    """Holds the loop's own budget on a CPU, if the pass is not part of a planned step."""
    held: Sequence[Any] = ()
    """What the forward pass has left for this one, which is no tensor."""
    holds: Sequence[int] = ()
    """The bytes of what it leaves for the backward pass."""
    draws_on: Sequence[Any] = ()


@dataclass
class _Held:
    """What waits between a loop's passes."""

    start: Tensors
    kept: Kept | None
    """The first backward pass uses this up. A later one begins at `start`."""


class Passes:
    """A planned loop. Its arguments and results are the body's, with whole xs and ys."""

    def __init__(
        self,
        loop: Loop,
        length: int,
        body: Body,
        machine: Machine,
        live: Bits,
        choose: Callable[[int, Footprint], LoopPlan],
    ) -> None:
        """Plan a loop of which the `live` results have a gradient."""
        self._body, self._machine, self._length, self._live = body, machine, length, live
        # The loop itself would keep its tensors and its step's model alive.
        self._truncate, self._from_end, self._swap = loop.truncate, loop.reverse, loop.swap
        self._number = loop.number if live else 0
        self._footprint = footprint = body.footprint(length)
        self._plan = choose(length, footprint) if live else plan_with_snapshots(1, footprint, 1)
        self._programs: dict[tuple[bool, bool], Program] = {}
        self._trimmer, limit = Trimmer(), self._plan.limit
        if limit and machine.on_host and is_needed(self._plan.peak, limit):
            self._trimmer.allow(limit)
        self.carried = len(body.carry)

    def constant(self, results: Sequence[Tensor]) -> Tensors:
        """Return those of the loop's results that have no gradient."""
        return [each for place, each in enumerate(results) if not self._live >> place & 1]

    def forward(self, arguments: Sequence[Tensor]) -> Pass:
        def likes() -> Tensors:
            ys = (self._like(value, self._length) for value in self._body.ys)
            return [*arguments[: self.carried], *ys]

        held = self._plan.held + self._footprint.snapshot if self._live else 0
        facts, draws_on = self._facts(is_backward=False), self._machine.draws_on
        return Pass(self._forward, arguments, likes, facts, self._trimmer, (), [held], draws_on)

    def backward(
        self,
        held: Any,
        fixed: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        carry_out: Callable[[Pass], Sequence[Tensor]],
    ) -> list[Tensor | None]:
        """Return each argument's gradient, or None. `fixed` is the arguments after the carry."""
        body = self._body
        upstream = {place: each for place, each in enumerate(cotangents) if each is not None}
        sources = body.sources(as_bits(upstream))
        places = sorted(sources.places)

        def likes() -> Tensors:
            items = (self._like(value, self._length) for value in body.items)
            every = [*map(self._like, body.carry), *items, *fixed[len(body.items) :]]
            return [every[place] for place in places]

        run, operands = partial(self._backward, sources, [*upstream]), [*fixed, *upstream.values()]
        facts = self._facts(is_backward=True)
        found = carry_out(Pass(run, operands, likes, facts, self._trimmer, [held]))
        by_place = dict(zip(places, found, strict=True))
        return [by_place.get(place) for place in range(self.carried + len(fixed))]

    def _facts(self, is_backward: bool) -> dict[str, Any]:
        plan, footprint, length = self._plan, self._footprint, self._length
        repeated = plan.runs - length if self._live else 0
        forward, backward = self._body.seconds()
        later = plan.peak - footprint.fixed - plan.held if is_backward else 0
        seconds = repeated * forward + length * backward if is_backward else length * forward
        return {
            "kind": "call",
            "work": Work(flops=self._machine.rates.flops_in(seconds)),
            "scratch": footprint.working + later,
            "effect": self._body.has_effects and not is_backward,
            "trips": Trips(length, repeated, self._number, is_backward),
        }

    def _forward(self, *arguments: Tensor) -> list[Any]:
        machine, count, copy = self._machine, self.carried, self._machine.arrays.copy
        start = [*map(copy, arguments[:count]), *map(machine.random_state, machine.draws_on)]
        interpreter, collector = self._interpreter(arguments[count:]), self._slots(self._body.ys)
        if self._live:
            state, ys, kept = interpreter.forward(start, collector)
        else:
            (state, ys), kept = interpreter.forward_only(start, collector), None
        for device, last in zip(machine.draws_on, state[count:], strict=True):
            machine.set_random_state(device, last)
        pairs = zip(arguments[:count], state, strict=False)
        carry = (machine.arrays.put(copy(first), ..., last) for first, last in pairs)
        return [*carry, *ys, _Held(start if kept else [], kept)]

    def _backward(self, sources: Sources, live: list[int], *operands: Any) -> Tensors:
        body, arrays, count = self._body, self._machine.arrays, self.carried
        *tensors, held = operands
        split = len(body.items) + len(body.closed)
        fixed, upstream = tensors[:split], dict(zip(live, tensors[split:], strict=True))
        part, arriving = body.backward(sources), body.cotangents
        program = self._machine.program(part)
        gradients = {i: body.gradients[i] for i in sources.places if i in body.gradients}

        def reverse(at: int, residuals: Tensors, carried: dict[int, Tensor]) -> dict[int, Tensor]:
            values = self._given(at, fixed) | dict(zip(body.residuals, residuals, strict=True))
            cotangents = {i: whole[at] for i, whole in upstream.items() if i >= count} | carried
            values.update((arriving[i], each) for i, each in cotangents.items() if i in arriving)
            for value in part.graph.inputs:
                if value not in values:
                    values[value] = arrays.zeros_like(self._like(value))
            program(values)
            return {place: values[value] for place, value in gradients.items()}

        arguments = [*map(self._like, body.carry), *fixed]
        items = self._slots(body.items[place - count] for place in sources.stacked)
        gradient = Gradient(reverse, sources, arguments, upstream, items, self._truncate)
        interpreter, kept, held.kept = self._interpreter(fixed), held.kept, None
        progress = interpreter.resumed(kept) if kept else interpreter.afresh(held.start)
        found = interpreter.backward(progress, gradient)
        for place in sources.carried:  # it may be a view, or the very cotangent that came in
            found[place] = arrays.put(arrays.zeros_like(arguments[place]), ..., found[place])
        return [found[place] for place in sorted(found)]

    def _interpreter(self, fixed: Sequence[Tensor]) -> Interpreter:
        body, machine, swap = self._body, self._machine, self._swap

        def run(at: int, state: Tensors, first: bool, taped: bool) -> Stepped:
            if (first, taped) not in self._programs:
                self._programs[first, taped] = machine.program(body.forward(first, taped))
            values = self._given(at, fixed) | dict(zip(body.state, state, strict=True))
            values.update({value: machine.arrays.copy(values[value]) for value in body.variables})
            self._programs[first, taped](values)
            wanted = body.next_state, body.ys if first else (), body.residuals if taped else ()
            return Stepped._make([values[value] for value in each] for each in wanted)

        moves = fixed_moves(machine.arrays, self._plan)._replace(length=self._length)
        snapshots = MovedStore(partial(machine.mover, swap)) if swap else HeldStore()
        return Interpreter(machine.arrays, moves, run, snapshots, HeldStore(), self._from_end)

    def _given(self, at: int, fixed: Sequence[Tensor]) -> dict[int, Tensor]:
        body, count = self._body, len(self._body.items)
        tensors = *(x[at] for x in fixed[:count]), *fixed[count:]
        return dict(zip((*body.items, *body.closed), tensors, strict=True))

    def _like(self, value: int, *leading: int) -> Tensor:
        machine = self._machine
        return machine.arrays.like(self._body.graph.values[value], machine.device, *leading)

    def _slots(self, values: Iterable[int]) -> ArrayStore:
        return ArrayStore(self._machine.arrays, self._length, list(map(self._like, values)))
