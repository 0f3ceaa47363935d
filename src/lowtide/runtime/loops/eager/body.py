"""A loop's step that was traced with its gradient as one graph, cut into what a plan runs.

A step's arguments are the carry, an item of `xs`, and what it closes over. Its results are the next
carry and y. Here the carry also has the variables that the step changes, so a step is a pure
function of its state and can run again.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lowtide.errors import TraceError
from lowtide.graph import Graph, Op
from lowtide.graph.cotangents import Bits, as_bits, is_unused, reach_of
from lowtide.graph.loop_body import Operation, Sources, partition, sources_of
from lowtide.graph.passes.editing import renumbered
from lowtide.planning.loops import Footprint
from lowtide.planning.schedule import Schedule, with_frees
from lowtide.planning.simulator import simulate

_STATES_IN_FLIGHT = 6  # the first state, the result, and what the interpreter's loops start from
_BOOKKEEPING = 1024  # bytes for each tensor that waits
_GENERATOR = 6 * 1024  # a CPU's, which is the largest
_ALL: Bits = -1


class Part(NamedTuple):
    """Some of a step's operations, in the order in which they were traced."""

    graph: Graph
    schedule: Schedule

    @property
    def added(self) -> int:
        """The most bytes that it holds beside its inputs."""
        return simulate(self.graph, self.schedule).peak - self.graph.resident


@dataclass(frozen=True)
class Body:
    """The joint graph, and what its values stand for."""

    graph: Graph
    backward_from: int
    """The `source` of the first operation that was traced for the gradient."""
    carry: Sequence[int]
    items: Sequence[int]
    closed: Sequence[int]
    variables: Sequence[int]
    """What the step closes over and changes in place. Both carries end with these very values."""
    next_carry: Sequence[int]
    ys: Sequence[int]
    generators: Mapping[int, int]
    """The state of each generator that the step draws from, before and after."""
    cotangents: Mapping[int, int]
    """By a result's position."""
    gradients: Mapping[int, int]
    """By an argument's position."""

    @classmethod
    def of(
        cls,
        graph: Graph,
        backward_from: int,
        carry: Sequence[int],
        items: Sequence[int],
        reached: Sequence[int],
        results: Sequence[int],
        generators: Mapping[int, int],
        cotangents: Mapping[int, int],
        gradients: Mapping[int, int],
    ) -> "Body":
        """Move the variables among what a step has `reached` into its carry.

        `cotangents` go by the position in `results`, and `gradients` by the argument's value.
        """
        written = {value for op in graph.ops for value in op.writes}
        if not written.isdisjoint((*carry, *items)):
            raise TraceError("it changes its carry or its item in place.")
        if any(op.writes and op.source >= backward_from for op in graph.ops):
            raise TraceError("its gradient changes a tensor in place that it closes over.")
        if len(generators) > 1:
            raise TraceError("it draws random numbers on two devices.")
        variables = [value for value in reached if value in written]
        closed, count = [value for value in reached if value not in written], len(carry)
        if not gradients.keys().isdisjoint(variables):
            raise TraceError("it changes a tensor in place that has a gradient.")
        arguments = enumerate([*carry, *variables, *items, *closed])
        return cls(
            graph,
            backward_from,
            carry=[*carry, *variables],
            items=items,
            closed=closed,
            variables=variables,
            next_carry=[*results[:count], *variables],
            ys=results[count:],
            generators=generators,
            cotangents={i + len(variables) * (i >= count): v for i, v in cotangents.items()},
            gradients={i: gradients[value] for i, value in arguments if value in gradients},
        )

    @property
    def changed(self) -> list[str]:
        """The names of the operations that update floating-point variables."""
        floats = {value for value in self.variables if "float" in self.graph.values[value].dtype}
        return [op.name for op in self.graph.ops if floats.intersection(op.writes)]

    @property
    def state(self) -> list[int]:
        """What a snapshot holds."""
        return [*self.carry, *self.generators]

    @property
    def next_state(self) -> list[int]:
        return [*self.next_carry, *self.generators.values()]

    @property
    def residuals(self) -> list[int]:
        return self._halves[1]

    @property
    def has_effects(self) -> bool:
        return any(map(_acts_outside, self.graph.ops))

    def differentiable(self, watched: Iterable[int]) -> Bits:
        """Return the loop's results that depend on the arguments at these positions."""
        places, bits = set(watched), 0
        while places:
            known = bits
            for place in places:
                bits |= self._reach_of_gradients.get(place, 0)
            places = {place for place in range(len(self.carry)) if (bits & ~known) >> place & 1}
        return bits & as_bits(self.cotangents)

    def sources(self, live: Bits) -> Sources:
        """Return the arguments that get a gradient from these results of the whole loop."""
        items = range(len(self.carry), len(self.carry) + len(self.items))
        return sources_of(self._reach_of_gradients, len(self.carry), items, live)

    def forward(self, first: bool, taped: bool) -> Part:
        """Return one run of the step. Only the `first` has y, and effects outside the state."""
        ops = {i: op for i, op in enumerate(self.graph.ops) if op.source < self.backward_from}
        effects = [i for i, op in ops.items() if op.writes or (first and _acts_outside(op))]
        goals = [*self.next_state, *(self.ys if first else ()), *(self.residuals if taped else ())]
        return self._part(ops, effects, goals, given=self.state)

    def backward(self, sources: Sources) -> Part:
        """Return what reverses a step. Inputs that only unused results lead to are to be zeros."""
        ops = {index: self.graph.ops[index] for index in self._halves[0]}
        unused = {value for value, bits in self._reach.items() if is_unused(bits, sources.live)}
        effects = [index for index, op in ops.items() if op.effect]
        goals = [self.gradients[place] for place in sources.places if place in self.gradients]
        return self._part(ops, effects, goals, given=[*self.state, *unused])

    def footprint(self, length: int) -> Footprint:
        """Estimate the memory of a loop, by simulating one step."""
        graph, slack = self.graph, 1 + self.graph.allocator.slack
        sizes, root = [value.size for value in graph.values], graph.root

        def held(values: Iterable[int]) -> int:
            return sum(int(slack * sizes[each]) + _BOOKKEEPING for each in values)

        # A carry that is saved as a result of one step is the same tensor as the next one's input.
        pairs = [(a, root[b]) for a, b in zip(self.carry, self.next_carry, strict=True)]
        kept = {root[value] for value in self.residuals}
        kept -= {before for before, after in pairs if after != before and after in kept}
        # A carry may be a view of something larger, all of which it then keeps.
        whole = {before: max(before, after, key=sizes.__getitem__) for before, after in pairs}
        state = held(whole.values()) + _GENERATOR * len(self.generators)
        taped = held(whole.get(value, value) for value in kept)
        stacked = 2 * length * sum(sizes[value] for value in self.ys)
        totals = [*([0] * len(self.carry)), *(length * sizes[value] for value in self.items)]
        totals += [sizes[value] for value in self.closed]
        forward, backward = self._whole_step
        cotangents = held(self.cotangents.values())
        one_step = int(slack * max(forward.added - taped, backward.added + cotangents))
        return Footprint(
            visible=stacked + sum(totals[place] for place in self.gradients),
            working=one_step + _STATES_IN_FLIGHT * state + taped,
            snapshot=state,
            taped=max(1, taped),
            guesses=graph.guesses,
            stacked=stacked,
            one_step=one_step + taped,
            operations=len(graph.ops),
        )

    def seconds(self) -> tuple[float, float]:
        """Estimate the time of one step, and that of its gradient."""
        forward, backward = self._whole_step
        return forward.graph.cost, backward.graph.cost

    @cached_property
    def _whole_step(self) -> tuple[Part, Part]:
        everything = self.sources(as_bits(self.cotangents))
        return self.forward(first=True, taped=True), self.backward(everything)

    @cached_property
    def _reach(self) -> dict[int, Bits]:
        return reach_of(self.graph.ops, self.cotangents)

    @cached_property
    def _reach_of_gradients(self) -> dict[int, Bits]:
        # A gradient that depends on no cotangent, as that of a rounding, could be any result's.
        return {place: self._reach.get(value, _ALL) for place, value in self.gradients.items()}

    @cached_property
    def _halves(self) -> tuple[list[int], list[int]]:
        """Views are taken again, so no residual shares its memory with what the caller holds."""
        state, operations = set(self.state), []
        for op in self.graph.ops:
            is_forward, is_pure = op.source < self.backward_from, not op.effect
            operations.append(
                Operation(
                    inputs=op.inputs,
                    outputs=op.outputs if state.isdisjoint(op.outputs) else (),
                    forward=is_forward,
                    pure=is_pure,
                    cheap=is_pure and self.graph.is_view(op),
                    required=op.effect,
                )
            )
        gradients, cotangents = list(self.gradients.values()), self.cotangents.values()
        return partition(operations, gradients, cotangents, self.closed, self.items)

    def _part(
        self, ops: Mapping[int, Op], effects: Iterable[int], goals: list[int], given: Iterable[int]
    ) -> Part:
        """Return the effects and what leads to the goals, except what makes the `given` values."""
        wanted, known, required = dict.fromkeys(goals), set(given), set(effects)
        chosen = []
        for index, op in reversed(list(ops.items())):
            if index in required or any(v in wanted and v not in known for v in op.outputs):
                wanted.update(dict.fromkeys(op.inputs))
                chosen.append((index, op))
        made = {value for _, op in chosen for value in op.outputs}
        inputs = tuple(value for value in wanted if value not in made)
        values = list(self.graph.values)
        for value in inputs:
            values[value] = replace(values[value], base=None)
        graph = renumbered(self.graph, chosen[::-1])
        graph = replace(graph, values=tuple(values), inputs=inputs, outputs=tuple(goals))
        return Part(graph, with_frees(graph, range(len(chosen))))


def _acts_outside(op: Op) -> bool:
    """Whether it is an effect on something other than the step's variables, as a print is."""
    return op.effect and not (op.writes or op.reads)
