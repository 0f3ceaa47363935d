"""Gives the user's own scans a plan, after JAX has differentiated them.

The scan that writes a tape keeps snapshots instead. The one that reads it has those steps run
again, a stretch at a time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from lowtide.backends.jax import arrays, devices
from lowtide.backends.jax.capture.compiler import Compiler
from lowtide.backends.jax.jaxpr.equations import Equation, Flat, evaluate, flatten, size_of
from lowtide.backends.jax.jaxpr.loop_passes import Passes
from lowtide.backends.jax.jaxpr.scan_pairs import Operands, Pair, Scan, pairs_in
from lowtide.backends.jax.kernels.pricing import seconds
from lowtide.graph.costs import Rates
from lowtide.graph.loop_body import Sources
from lowtide.planning.loops import Footprint
from lowtide.runtime.loops import choices
from lowtide.runtime.loops.interpreter import (
    Gradient,
    Interpreter,
    Stepped,
    fixed_interpreter,
    snapshot_slots,
)
from lowtide.runtime.loops.stores import ArrayStore

_LARGEST_AT_ONCE = 3  # tensors of a step's largest size: an operation's two inputs and its result

Values = dict[int, Any]


def with_planned_scans(flat: Flat) -> Flat:
    """Return the step with its scans as the budget that it is traced for has chosen them.

    Arguments and results keep their positions.
    """
    loops = choices.current()
    if not (loops and (pairs := pairs_in(flat)) and loops.may_replace("scans")):
        return flat
    rates = Compiler(flat.avals, devices.current()).rates
    replacements: dict[int, Callable[[Values], None]] = {}
    for pair in pairs:
        share = loops.join()
        loop = _Unrolled(pair) if share.is_unrolled else _Planned(pair, share, rates)
        replacements[id(pair.writer.equation)] = loop.write
        replacements |= {id(each.equation): partial(loop.read, each) for each in pair.readers}

    def step(*arguments: Any) -> list[Any]:
        values = flat.constants | dict(zip(flat.arguments, arguments, strict=True))
        for equation in flat.equations:
            with jax.named_scope(equation.scope):
                replacements.get(id(equation), partial(evaluate, [equation]))(values)
        return [values[value] for value in flat.results]

    closed = jax.make_jaxpr(step)(*(flat.avals[value] for value in flat.arguments))
    return flatten(closed, [flat.arguments.index(value) for value in flat.donated])


class _Planned:
    """A pair that follows a loop's plan."""

    def __init__(self, pair: Pair, share: choices.Share, rates: Rates) -> None:
        self._pair, self._rates, self._number = pair, rates, share.number
        self._plan = share(pair.writer.length, _footprint(pair))

    def write(self, values: Values) -> None:
        writer, _, ys, _ = self._pair

        def forward(given: Operands) -> Any:
            collector = ArrayStore(arrays, writer.length, writer.like(ys))
            return self._interpreter(given).forward(given.carry, collector)

        given = _operands(writer, values)
        carry, stacks, self._kept = self._passes(writer).forward(forward)(given)
        self._given = given._replace(carry=[])
        _store(writer.equation, [*range(writer.carried), *ys], [*carry, *stacks], values)

    def read(self, reader: Scan, values: Values) -> None:
        carried, results = range(reader.carried), range(len(reader.equation.outputs))
        stacked = results[reader.carried :]

        def backward(written: Operands, kept: Any, given: Operands) -> list[Any]:
            def reverse(at: Any, taped: list[Any], carry: Values) -> Values:
                item = _item(self._pair, reader, given, taped, partial(arrays.item, at=at))
                arguments = [*given.consts, *carry.values(), *item]
                return dict(enumerate(reader.step(arguments, results, effects=True)))

            gradient = Gradient(
                reverse=reverse,
                sources=Sources(carried=[*carried], summed=[], stacked=[*stacked], live=0),
                arguments=given.carry,
                cotangents=dict(enumerate(given.carry)),
                items=ArrayStore(arrays, reader.length, reader.like(stacked)),
                truncate=None,
            )
            interpreter = self._interpreter(written)
            found = interpreter.backward(interpreter.resumed(kept), gradient)
            return [found[place] for place in results]

        run = self._passes(reader).backward(backward)
        made = run(self._given, self._kept, _operands(reader, values))
        _store(reader.equation, results, made, values)

    def _interpreter(self, given: Operands) -> Interpreter:
        writer, tape, ys, _ = self._pair

        def run(at: Any, carry: list[Any], first: bool, taped: bool) -> Stepped:
            groups = range(writer.carried), ys if first else [], tape if taped else []
            arguments = [*given.consts, *carry, *(arrays.item(x, at) for x in given.xs)]
            made = iter(writer.step(arguments, [p for group in groups for p in group], first))
            return Stepped(*([next(made) for _ in group] for group in groups))

        carry = writer.like(range(writer.carried))
        snapshots = ArrayStore(arrays, snapshot_slots(self._plan), carry)
        return fixed_interpreter(
            arrays, self._plan, run, snapshots, writer.like(tape), writer.reverse
        )

    def _passes(self, reader: Scan) -> Passes:
        writer = self._pair.writer
        each = (seconds(s.equation.source, self._rates) / s.length for s in (writer, reader))
        return Passes(writer.length, self._plan, self._number, *map(self._rates.flops_in, each))


class _Unrolled:
    """A pair whose steps become equations of the whole step. Its tape is never stacked."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair

    def write(self, values: Values) -> None:
        writer, _, ys, _ = self._pair
        self._steps = self._run(writer, values, ys)

    def read(self, reader: Scan, values: Values) -> None:
        self._run(reader, values, range(reader.carried, len(reader.equation.outputs)))

    def _run(self, scan: Scan, values: Values, ys: Sequence[int]) -> dict[int, list[Any]]:
        """Store the scan's carry and these ys, and return each step's results."""
        given, steps = _operands(scan, values), {}
        carry, results = given.carry, range(len(scan.equation.outputs))
        for at in reversed(range(scan.length)) if scan.reverse else range(scan.length):
            is_reader = scan is not self._pair.writer
            taped = [self._steps[at][place] for place in self._pair.tape] if is_reader else []
            pick = partial(jax.lax.index_in_dim, index=at, keepdims=False)
            item = _item(self._pair, scan, given, taped, pick)
            steps[at] = scan.step([*given.consts, *carry, *item], results, effects=True)
            carry = steps[at][: scan.carried]
        stacks = [arrays.stack([steps[at][place] for at in range(scan.length)]) for place in ys]
        _store(scan.equation, [*range(scan.carried), *ys], [*carry, *stacks], values)
        return steps


def _footprint(pair: Pair) -> Footprint:
    """Describe what a plan can change. The compiler is asked about the passes as a whole."""
    writer, bodies = pair.writer, [scan.body for scan in (pair.writer, *pair.readers)]
    taped = pair.taped_bytes
    made = [body.avals[v] for body in bodies for each in body.equations for v in each.outputs]
    return Footprint(
        visible=0,
        working=0,
        snapshot=sum(map(size_of, writer.like(range(writer.carried)))),
        taped=max(1, taped),
        slots=True,
        one_step=taped + _LARGEST_AT_ONCE * max(map(size_of, made), default=0),
        operations=sum(len(body.equations) for body in bodies),
    )


def _operands(scan: Scan, values: Values) -> Operands:
    """Return a scan's operands, with None for the stacks of a tape, which do not exist."""
    operands = scan.equation.operands
    return scan.grouped([values.get(o) if isinstance(o, int) else o.val for o in operands])


def _item(
    pair: Pair, scan: Scan, given: Operands, taped: list[Any], pick: Callable[[Any], Any]
) -> list[Any]:
    """Return one step's part of each of a scan's xs. `taped` is that step's part of the tape."""
    outputs = pair.writer.equation.outputs
    on_tape = {outputs[place]: part for place, part in zip(pair.tape, taped, strict=False)}
    xs = zip(scan.grouped(scan.equation.operands).xs, given.xs, strict=True)
    return [on_tape[operand] if x is None else pick(x) for operand, x in xs]


def _store(equation: Equation, places: Sequence[int], made: Sequence[Any], values: Values) -> None:
    values.update((equation.outputs[p], array) for p, array in zip(places, made, strict=True))
