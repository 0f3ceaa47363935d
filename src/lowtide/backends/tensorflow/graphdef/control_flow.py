"""Memory and time of a cond, a while_loop or a call, each planned as one operation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.graphdef import nodes
from lowtide.backends.tensorflow.graphdef.nodes import Body, Node, Port
from lowtide.backends.tensorflow.graphdef.shapes import RESOURCE, VARIANT, Spec
from lowtide.graph.ir import Trips

_DECLARED = "_lowtide_figures"
REPEATABLE = "_lowtide_repeatable"
"""Marks a call whose only effects are on variables of its own."""

ASSUMED_TRIPS = 32
TRIPS_AT_ONCE = 2
"""In a planned step. By default TensorFlow starts on up to ten, and Keras on 32."""


@dataclass(frozen=True)
class Outcome:
    """One run of a function."""

    cost: float
    peak: int
    """Bytes above its arguments."""
    sizes: list[int]
    """New bytes in each result."""
    forwarded: list[int | None]
    """For each result, the argument that it merely passes on."""
    constants: list[Any]
    """Each result's value, if it is known."""
    stored_twice: list[bool]
    """In a loop: each argument that never changes, or that the last trip stored as its result."""
    specs: list[Spec | None]
    """Each result's type and shape, unless that is an estimate."""


@dataclass(frozen=True)
class Summary:
    cost: float
    scratch: int
    sizes: list[int]
    forwarded: list[int | None]
    constants: list[Any]
    trips: int = 1
    specs: Sequence[Spec | None] = ()
    """For a call, each result's type and shape where the function knows them."""
    piece: int = 0
    """If it is not 0, the largest allocation in its scratch and behind a handle that it returns."""
    loop: Trips | None = None

    def pieces(self, size: int) -> int:
        return max(1, size // self.piece) if self.piece else 1


Runner = Callable[[str, Sequence[Any]], Outcome]


class Effort(NamedTuple):
    """What takes a call's time, in terms that hold at any rates."""

    flops: float
    traffic: float
    """Bytes whose moving takes as long as all its other work."""
    waiting: float = 0.0
    """Seconds."""


def declare(
    call: tf.Operation, effort: Effort, scratch: int, held: int, piece: int, loop: Trips
) -> None:
    """Give a call figures of its own. `held` bytes live as long as the handle that it returns.

    No allocation in those or in its scratch exceeds `piece` bytes. With 0, each is one allocation.
    """
    numbers = [scratch, held, piece, *(int(each or 0) for each in loop)]
    figures = tf.compat.v1.AttrValue(list={"f": list(effort), "i": numbers})
    private.set_attribute(call, _DECLARED, figures)


def is_declared(node: Node) -> bool:
    """Whether a call has figures of its own."""
    return _DECLARED in node.proto.attr


def summarize(
    node: Node, arguments: Sequence[Any], wanted: list[bool], run: Runner, context: Any
) -> Summary | None:
    """Work out the time and memory of a call, a cond or a loop.

    None for an operation that only holds a function, such as a dataset's map.
    """
    attributes = node.proto.attr
    if is_declared(node):
        flops, traffic, waiting = attributes[_DECLARED].list.f
        seconds = context.rates.seconds(flops, traffic) + waiting
        scratch, held, piece, length, repeated, number, is_backward = attributes[_DECLARED].list.i
        sizes = [held if dtype == RESOURCE else 0 for dtype in attributes["Tout"].list.type]
        unknown: list[Any] = [None] * len(sizes)
        loop = Trips(length, repeated, number, bool(is_backward))
        return Summary(seconds, scratch, sizes, unknown, unknown, piece=piece, loop=loop)
    if node.op in ("While", "StatelessWhile"):
        trips, guess = _length(node, [argument.constant for argument in arguments], context)
        if guess:
            context.guesses.append(f"the length of the loop {node.name} ({guess})")
        body = attributes["body"].func.name
        flags = run(body, arguments).stored_twice
        arguments = [replace(a, counted=flag) for a, flag in zip(arguments, flags, strict=True)]
        summary = _loop(run(body, arguments), arguments, wanted, trips)
        return replace(summary, loop=Trips(None if guess else trips))
    names = [reference.name for reference in nodes.function_references(node.proto, context.library)]
    if node.op in ("If", "StatelessIf", "Case", "StatelessCase"):
        return _choice([run(name, arguments[1:]) for name in names])
    if node.op.endswith("PartitionedCall") or node.op in context.library:
        return _choice([run(names[0] if names else node.op, arguments)])
    return None


def _choice(branches: list[Outcome]) -> Summary:
    sizes = [max(options) for options in zip(*(branch.sizes for branch in branches), strict=True)]
    scratch = max(0, max(branch.peak for branch in branches) - sum(sizes))
    constants = [
        max((value for value in options if np.ndim(value) == 0 and value), default=None)
        for options in zip(*(branch.constants for branch in branches), strict=True)
    ]
    cost = max(branch.cost for branch in branches)
    specs = branches[0].specs if len(branches) == 1 else ()
    return Summary(cost, scratch, sizes, [None] * len(sizes), constants, specs=specs)


def _loop(body: Outcome, arguments: Sequence[Any], wanted: list[bool], trips: int) -> Summary:
    """Summarise a loop from its body.

    A list grows by what the body pushes, unless nothing reads it and the runtime prunes it.
    """
    sizes = [
        size * trips * used if argument.spec.dtype == VARIANT else size
        for size, argument, used in zip(body.sizes, arguments, wanted, strict=True)
    ]
    forwarded = [source if source == i else None for i, source in enumerate(body.forwarded)]
    # The first output counts the trips, and the gradient's loop runs as often.
    constants = [np.array(trips), *[None] * len(sizes[1:])]
    return Summary(body.cost * trips, body.peak * TRIPS_AT_ONCE, sizes, forwarded, constants, trips)


def _length(loop: Node, constants: Sequence[Any], context: Any) -> tuple[int, str]:
    """Return a loop's number of trips and, unless its constants give that, where it comes from."""
    library = context.library
    condition = nodes.function_body(library[loop.proto.attr["cond"].func.name], library)
    if (trips := _trip_count(condition, constants)) is not None:
        return trips, ""
    seen = [context.seen.counts.get((loop.name, at), value) for at, value in enumerate(constants)]
    if (trips := _trip_count(condition, seen)) is not None:
        return trips, f"{trips} steps, as it was in one batch"
    return ASSUMED_TRIPS, f"{ASSUMED_TRIPS} steps assumed"


def _trip_count(condition: Body, constants: Sequence[Any]) -> int | None:
    """Return the tightest `counter < bound` with constant ends, taking counters to step by one."""
    known: dict[Port, Any] = {
        (name, 0): value for name, value in zip(condition.arguments, constants, strict=True)
    }
    bounds = []
    for node in condition.nodes:
        given: list[Any] = [known.get(port) for port in node.inputs]
        if node.op == "Const":
            known[node.name, 0] = tf.make_ndarray(node.proto.attr["value"].tensor)
        elif node.op in ("Identity", "Cast", "Squeeze"):
            known[node.name, 0] = given[0]
        elif node.op in ("Less", "LessEqual", "Greater", "GreaterEqual") and all(
            value is not None and value.size == 1 and value.dtype.kind == "i" for value in given
        ):
            low, high = given if node.op.startswith("Less") else given[::-1]
            bounds.append(int(high.item() - low.item()) + node.op.endswith("Equal"))
    return min((bound for bound in bounds if bound >= 0), default=None)
