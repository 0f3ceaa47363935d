"""Finds the scans that stack up values only for later scans to read from the other end.

That is what JAX makes of the gradient of `lax.scan`, `lax.map` and a `fori_loop` of fixed length.
The stacks are the loop's tape. Nothing here depends on what the scans compute.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lowtide.backends.jax.jaxpr.effects import is_unrepeatable, nested
from lowtide.backends.jax.jaxpr.equations import Equation, Flat, evaluate, flatten, needed, size_of
from lowtide.errors import UnsupportedError


class Operands(NamedTuple):
    consts: list[Any]
    carry: list[Any]
    xs: list[Any]


@dataclass(frozen=True, eq=False)
class Scan:
    """A scan, with its step as flat equations."""

    equation: Equation
    body: Flat

    @property
    def length(self) -> int:
        return int(self.equation.source.params["length"])

    @property
    def reverse(self) -> bool:
        return bool(self.equation.source.params["reverse"])

    @cached_property
    def carried(self) -> int:
        """How many of its results are the carry. The others have an axis more than the step's."""
        return self._unstacked(self.equation.source.outvars, self.body.results)

    def grouped(self, operands: Sequence[Any]) -> Operands:
        end = self._unstacked(self.equation.source.invars, self.body.arguments)
        start = end - self.carried
        return Operands([*operands[:start]], [*operands[start:end]], [*operands[end:]])

    def like(self, places: Sequence[int]) -> list[Any]:
        """Return the types of the step's results at these positions."""
        return [self.body.avals[self.body.results[place]] for place in places]

    def step(self, arguments: Sequence[Any], places: Sequence[int], effects: bool) -> list[Any]:
        """Run one step, and return its results at these positions."""
        body = self.body
        goals = [body.results[place] for place in places]
        given = body.constants | dict(zip(body.arguments, arguments, strict=True))
        values = evaluate(needed(body.equations, goals, effects), given)
        return [values[value] for value in goals]

    def _unstacked(self, outer: Sequence[Any], inner: Sequence[int]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(atom.aval.ndim == self.body.avals[value].ndim for atom, value in pairs)


class Pair(NamedTuple):
    writer: Scan
    tape: list[int]
    """The positions of the writer's results that only the readers need."""
    ys: list[int]
    """The positions of its other stacked results that anything needs."""
    readers: list[Scan]
    """There are several if the loop is differentiated more than once."""

    @property
    def taped_bytes(self) -> int:
        """What one step puts on the tape."""
        return sum(map(size_of, self.writer.like(self.tape)))


def pairs_in(flat: Flat) -> list[Pair]:
    """Return the pairs, in the order of their writers. No scan is part of two."""
    free = {id(equation): scan for equation, scan in _scans(flat)}
    users: dict[int, list[Equation | None]] = defaultdict(list)
    for equation in flat.equations if free else ():
        for value in equation.inputs:
            users[value].append(equation)
    for value in flat.results:
        users[value].append(None)
    # A scan may both read a tape and write one, so the largest tapes have the first choice.
    found = filter(None, (_pair_of(writer, users, free) for writer in free.values()))
    pairs = {}
    for largest in sorted(found, key=lambda pair: -pair.writer.length * pair.taped_bytes):
        writer = largest.writer
        if id(writer.equation) in free and (pair := _pair_of(writer, users, free)):
            pairs[writer.equation.outputs[0]] = pair
            for scan in (writer, *pair.readers):
                del free[id(scan.equation)]
    return [pairs[first] for first in sorted(pairs)]


def _scans(flat: Flat) -> Iterator[tuple[Equation, Scan]]:
    for equation in flat.equations:
        eqn = equation.source
        if eqn.primitive.name == "scan" and eqn.params["length"] > 1:
            try:
                body = flatten(eqn.params["jaxpr"])
            except UnsupportedError:  # it works on a jax.Ref
                continue
            yield equation, Scan(equation, body)


def _pair_of(
    writer: Scan, users: Mapping[int, list[Equation | None]], free: Mapping[int, Scan]
) -> Pair | None:
    def reads_back(user: Equation | None, value: int) -> bool:
        scan = free.get(id(user))
        if scan is None or scan.length != writer.length or scan.reverse == writer.reverse:
            return False
        consts, carry, _ = scan.grouped(scan.equation.operands)
        return not any(isinstance(each, int) and each == value for each in (*consts, *carry))

    outputs = writer.equation.outputs
    used = [place for place in range(writer.carried, len(outputs)) if users[outputs[place]]]
    tape = [p for p in used if all(reads_back(user, outputs[p]) for user in users[outputs[p]])]
    goals = [writer.body.results[place] for place in (*range(writer.carried), *tape)]
    again = needed(writer.body.equations, goals, effects=False)
    if not tape or any(is_unrepeatable(eqn) for each in again for eqn in nested(each.source)):
        return None
    readers = {id(user): free[id(user)] for place in tape for user in users[outputs[place]]}
    return Pair(writer, tape, [place for place in used if place not in tape], [*readers.values()])
