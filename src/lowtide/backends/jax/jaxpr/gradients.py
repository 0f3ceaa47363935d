"""Gives a traced function a gradient of our own, and traces the one that JAX would take."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from lowtide.backends.jax import arrays
from lowtide.backends.jax.arguments import as_array
from lowtide.backends.jax.jaxpr.equations import Equation, Flat, evaluate, flatten
from lowtide.errors import UnsupportedError
from lowtide.graph.cotangents import Bits, as_bits, is_unused, reach_of

Pure = Callable[..., Sequence[Any]]
Backward = Callable[[Any, dict[int, Any]], dict[int, Any]]
"""From the residuals, and cotangents by the result's position, to gradients by the argument's."""
Forward = Callable[[list[Any], list[int]], tuple[Sequence[Any], Any, Backward]]
"""Takes the arguments, and the positions of those that need a gradient. Returns the results,
a pytree of residuals, and the backward pass, which must not close over any traced array."""


def is_real(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def without_closure(closed: Any) -> Pure:
    """Return the jaxpr as a function that takes its constants before its arguments."""
    jaxpr, count = closed.jaxpr, len(closed.consts)
    return lambda *given: jax.core.eval_jaxpr(jaxpr, given[:count], *given[count:])


def with_gradient(pure: Pure, forward: Forward, arguments: Sequence[Any]) -> list[Any]:
    """Return `pure(*arguments)`. Where a gradient is taken, `forward` runs in its place.

    A call that has been staged into a jaxpr, as under jax.jit, may be differentiated several times
    and by other arguments each time. JAX remembers only the latest form of its residuals. So there
    all those times share one trace, which takes the gradient by every argument that could need it.
    """
    traced = {place for place, each in enumerate(arguments) if isinstance(each, jax.core.Tracer)}
    is_staged = False

    def run(values: list[Any], wanted: tuple[int, ...]) -> Any:
        results, residuals, backward = forward(values, list(wanted))
        return list(results), jax.tree_util.Partial(backward, residuals)

    shared = jax.jit(run, static_argnums=1, inline=True)

    def start(*primals: Any) -> Any:
        values = [as_array(each.value) for each in primals]
        places = {place for place, each in enumerate(primals) if each.perturbed}
        if is_staged:
            places |= traced
        wanted = tuple(place for place in sorted(places) if is_real(values[place]))
        return shared(values, wanted) if is_staged else run(values, wanted)

    def finish(backward: Any, upstream: Sequence[Any]) -> Any:
        # JAX passes on whatever its caller gave, which may be a number or a NumPy array.
        given = {i: g for i, g in enumerate(upstream) if type(g) is not SymbolicZero}
        live = {i: as_array(g) for i, g in given.items() if is_real(jax.typeof(g))}
        found = backward(live) if live else {}
        return tuple(found.get(place) for place in range(count))

    count = len(arguments)
    call = jax.custom_vjp(lambda *given: list(pure(*given)))
    call.defvjp(start, finish, symbolic_zeros=True)
    results = call(*arguments)
    is_staged = True  # if `start` runs from now on
    return results


def with_derivatives_of(other: Callable[..., Any], fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return `fn`, but with the derivatives of `other`, which gives the same results."""
    either = jax.custom_jvp(fn)
    either.defjvp(lambda primals, tangents: jax.jvp(other, primals, tangents))
    return either


@jax.custom_jvp
def first_order(tree: Any) -> Any:
    """Return the tree, and refuse to differentiate through it.

    Equations that have been taken apart no longer know their own gradient rules.
    """
    return tree


@first_order.defjvp
def _refuse(*_: Any) -> Any:
    raise UnsupportedError(
        "lowtide.scan, lowtide.microbatch and lowtide.checkpoint with a budget have no "
        "second-order gradient. Take the inner gradient inside them, use lowtide.checkpoint "
        "without a budget, or give the whole step to lowtide.function."
    )


@dataclass(frozen=True)
class Differentiated:
    """The joint graph of a function and its gradient, as one list of equations."""

    flat: Flat
    arguments: list[int]
    results: list[int]
    cotangents: dict[int, int]
    """The value at which a result's cotangent arrives, by the result's position."""
    gradients: dict[int, int]
    """By the argument's position."""

    def on(self, flat: Flat) -> "Differentiated":
        """Return this for another form of the same function, with its own numbers for values."""
        arguments = dict(zip(self.flat.arguments, flat.arguments, strict=True))
        made = len(self.results)
        return Differentiated(
            flat=flat,
            arguments=[arguments[value] for value in self.arguments],
            results=flat.results[:made],
            cotangents={place: arguments[value] for place, value in self.cotangents.items()},
            gradients=dict(zip(self.gradients, flat.results[made:], strict=True)),
        )

    def given(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """Return the arrays of the constants and the arguments, by value."""
        return self.flat.constants | dict(zip(self.arguments, arguments, strict=False))

    @cached_property
    def reach(self) -> dict[int, Bits]:
        """For each value of the backward pass, the results whose cotangents it depends on."""
        return reach_of(self.flat.equations, self.cotangents)

    def arriving(self, upstream: dict[int, Any]) -> dict[int, Any]:
        """Return all cotangents by value, with zeros for the positions that `upstream` lacks."""
        return {
            value: upstream[place] if place in upstream else self.zeros(value)
            for place, value in self.cotangents.items()
        }

    def evaluate(
        self, equations: Iterable[Equation], values: dict[int, Any], live: Collection[int]
    ) -> dict[int, Any]:
        """Add the equations' results to `values`, as zeros where no `live` result leads to them."""
        bits = as_bits(live)
        for equation in equations:
            if any(is_unused(self.reach.get(value, 0), bits) for value in equation.outputs):
                values.update((value, self.zeros(value)) for value in equation.outputs)
            else:
                evaluate([equation], values)
        return values

    def zeros(self, value: int) -> Any:
        return arrays.zeros(self.flat.avals[value].shape, self.flat.avals[value].dtype)


def differentiate(
    pure: Pure, like: Sequence[Any], wanted: Sequence[int], results_like: Sequence[Any]
) -> Differentiated:
    """Trace `pure` with the gradients of the `wanted` arguments."""
    real = [place for place, result in enumerate(results_like) if is_real(result)]

    def joint(given: list[Any], cotangents: list[Any]) -> Any:
        def of_wanted(*chosen: Any) -> Any:
            others = dict(enumerate(given)) | dict(zip(wanted, chosen, strict=True))
            results = list(pure(*others.values()))
            _refuse_varying([results[place] for place in real])
            return [results[place] for place in real], results

        _, pull, results = jax.vjp(of_wanted, *(given[place] for place in wanted), has_aux=True)
        return results, pull(cotangents)

    cotangents = [spec_of(results_like[place]) for place in real]
    flat = flatten(jax.make_jaxpr(joint)(list(like), cotangents))
    count, made = len(like), len(results_like)
    return Differentiated(
        flat=flat,
        arguments=flat.arguments[:count],
        results=flat.results[:made],
        cotangents=dict(zip(real, flat.arguments[count:], strict=True)),
        gradients=dict(zip(wanted, flat.results[made:], strict=True)),
    )


def _refuse_varying(results: Sequence[Any]) -> None:
    """Refuse results that differ by device, since a plan's own arrays are not typed that way."""
    if any(jax.typeof(result).mat.varying for result in results):
        raise UnsupportedError(
            "lowtide.scan, lowtide.microbatch and lowtide.checkpoint with a budget have no "
            "gradient inside a jax.shard_map that checks what varies by device. Give the whole "
            "mapped step to lowtide.function, or use lowtide.checkpoint without a budget."
        )


def spec_of(array: Any, first_axis: int = 0) -> Any:
    """Return the array's dtype and its shape and sharding from `first_axis` on."""
    sharding = arrays.explicit_sharding(array, first_axis)
    return jax.ShapeDtypeStruct(array.shape[first_axis:], array.dtype, sharding=sharding)
