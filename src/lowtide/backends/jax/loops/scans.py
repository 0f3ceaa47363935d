"""The protocol for loops, on JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import is_tree_node, keystr

from lowtide.backends.jax import arrays as arrays
from lowtide.backends.jax.checkpoint import blocks
from lowtide.backends.jax.jaxpr.gradients import (
    Backward,
    Pure,
    differentiate,
    first_order,
    is_real,
    spec_of,
    with_gradient,
    without_closure,
)
from lowtide.backends.jax.jaxpr.loop_passes import Passes
from lowtide.backends.jax.loops.body import LoopBody
from lowtide.backends.jax.memory import is_on_host
from lowtide.backends.jax.swapping.parking import ParkedStore
from lowtide.backends.jax.swapping.pinning import PinnedStore
from lowtide.backends.jax.tracing import jaxpr_of
from lowtide.backends.protocol import Chooser
from lowtide.devices.links import HOST
from lowtide.graph.cotangents import as_bits
from lowtide.runtime.loops.calls import Loop, Scanned, in_rows, steps_first
from lowtide.runtime.loops.interpreter import (
    Gradient,
    Interpreter,
    Stepped,
    fixed_interpreter,
    snapshot_slots,
)
from lowtide.runtime.loops.stores import ArrayStore, Stack
from lowtide.structure import Opened


@dataclass(frozen=True)
class _Form:
    """A loop without its arrays, which its backward pass must not close over."""

    carry: Sequence[Any]
    items: Sequence[Any]
    ys: Sequence[Any]
    """These three have the shapes and dtypes of one step's."""
    length: int
    truncate: int | None
    reverse: bool
    swap: str | None
    number: int | None
    """See `Trips.number`. None if no plan encloses the loop."""


def opened(value: Any) -> Opened | None:
    if value is None or type(value) in (dict, list, tuple) or not is_tree_node(type(value)):
        return None
    children, node = jax.tree.flatten_with_path(value, is_leaf=lambda each: each is not value)
    named = {keystr(path): child for path, child in children}
    return Opened(named, partial(jax.tree.unflatten, node))


def as_tensor(leaf: Any, path: str) -> jax.Array:
    try:
        array = jnp.asarray(leaf)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{path} is a {type(leaf).__name__}. A loop takes arrays, numbers and None, in lists, "
            "tuples, dicts, dataclasses and registered pytrees. Close over anything else."
        ) from error
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def is_open(length: Any) -> bool:
    if isinstance(length, jax.core.Tracer):
        raise TypeError("On JAX a loop's length is fixed. Give it as a Python number.")
    return False


def is_batch(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array) or hasattr(leaf, "__array__")
    return is_array and not hasattr(leaf, "assign") and len(getattr(leaf, "shape", ())) > 0


def converted(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn


def eager_scan() -> None:
    return None


def scan(loop: Loop, choose: Chooser) -> Scanned:
    if loop.rows:
        last = partial(blocks.checkpoint, planning=None, swap=None, strict=False)
        return in_rows(arrays, loop, partial(scan, choose=choose), last)
    loop = steps_first(arrays, loop)
    length = len(loop.xs[0]) if loop.xs else int(loop.length or 0)
    count, items = len(loop.init), [spec_of(x, first_axis=1) for x in loop.xs]
    closed, (carry_like, ys_like) = jaxpr_of(loop.step, list(loop.init), items)
    evaluate, own = without_closure(closed), count + len(items)

    def step(*given: Any) -> Any:
        return evaluate(*given[own:], *given[:own])

    def whole(*given: Any) -> list[Any]:
        def body(carry: Any, item: Any) -> Any:
            results = step(*carry, *item, *given[own:])
            return list(results[:count]), results[count:]

        carry, ys = jax.lax.scan(body, list(given[:count]), given[count:own], length, loop.reverse)
        return [*carry, *ys]

    arguments = [*loop.init, *loop.xs, *closed.consts]
    if not length or loop.is_deferred:
        results = whole(*arguments)
    else:
        number = loop.number if loop.expects_gradient else None
        form = _Form(
            carry_like, items, ys_like, length, loop.truncate, loop.reverse, loop.swap, number
        )
        results = with_gradient(whole, partial(_forward, step, form, choose), arguments)
    return Scanned(results[:count], results[count:])


def _snapshot_store(swap: str | None, count: int, carry: Sequence[Any]) -> Stack:
    if swap is None or (swap == HOST and is_on_host()):
        return ArrayStore(arrays, count, carry)
    return PinnedStore(count, carry) if swap == HOST else ParkedStore(swap, count, carry)


def _forward(
    pure: Pure, form: _Form, choose: Chooser, arguments: list[Any], wanted: list[int]
) -> tuple[Any, Any, Backward]:
    """Plan a loop whose gradient is taken, and run it as a `Forward`."""
    count, items = len(form.carry), len(form.items)
    examples = [*arguments[:count], *form.items, *arguments[count + items :]]
    # A cotangent may pass through any part of the carry, even one whose start needs none.
    places = [i for i, part in enumerate(form.carry) if is_real(part)]
    places += [i for i in wanted if i >= count]
    step = LoopBody(differentiate(pure, examples, places, [*form.carry, *form.ys]), count, items)
    plan = choose(form.length, step.footprint(form.length))
    snapshots = _snapshot_store(form.swap, snapshot_slots(plan), form.carry)

    # `fixed` is xs and what the step closes over.
    def given_at(at: Any, fixed: list[Any]) -> list[Any]:
        return [*(arrays.item(x, at) for x in fixed[:items]), *fixed[items:]]

    def interpreter_for(fixed: list[Any]) -> Interpreter:
        def run(at: Any, state: list[Any], first: bool, taped: bool) -> Stepped:
            return step.run([*state, *given_at(at, fixed)], first, taped)

        return fixed_interpreter(arrays, plan, run, snapshots, step.residuals_like, form.reverse)

    def forward(given: list[Any]) -> Any:
        ys = ArrayStore(arrays, form.length, form.ys)
        return interpreter_for(given[count:]).forward(given[:count], ys)

    def backward(saved: Any, upstream: dict[int, Any]) -> dict[int, Any]:
        fixed, kept = saved

        def reverse(at: Any, residuals: list[Any], carried: dict[int, Any]) -> dict[int, Any]:
            of_y = {i: arrays.item(whole, at) for i, whole in upstream.items() if i >= count}
            return step.reverse(given_at(at, fixed), residuals, carried | of_y)

        sources, interpreter = step.sources(as_bits(upstream)), interpreter_for(fixed)
        items_like = [form.items[place - count] for place in sources.stacked]
        gradient = Gradient(
            reverse=reverse,
            sources=sources,
            arguments=[*form.carry, *fixed],
            cotangents=upstream,
            items=ArrayStore(arrays, form.length, items_like),
            truncate=form.truncate,
        )
        return interpreter.backward(interpreter.resumed(kept), gradient)

    run_forward, run_backward = forward, backward
    if form.number is not None:
        passes = Passes(form.length, plan, form.number, *step.flops())
        run_forward, run_backward = passes.forward(forward), passes.backward(backward)
    elif isinstance(snapshots, PinnedStore):
        # Only inside a program with the loop can the stack be allocated on the host alone.
        run_forward = jax.jit(forward)

    def pull(saved: Any, upstream: dict[int, Any]) -> dict[int, Any]:
        return run_backward(saved, first_order(upstream))

    arguments = first_order(arguments)
    state, ys, kept = run_forward(arguments)
    return [*state, *ys], (arguments[count:], kept), pull
