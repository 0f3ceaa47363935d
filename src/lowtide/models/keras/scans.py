"""A planned loop that also carries what Keras keeps beside tensors: masks, variables and losses."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lowtide import structure
from lowtide.backends.protocol import Backend
from lowtide.models.keras import private, torch_tracing
from lowtide.models.keras.added_losses import AddedLosses
from lowtide.models.keras.call_state import set_masks
from lowtide.models.keras.stateless import CarriedVariables, carrying
from lowtide.transforms import scan as loops
from lowtide.transforms.options import Options
from lowtide.transforms.scan import Named

_MASK = "the Keras mask of "


def scan(
    backend: Backend,
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    options: Options,
    **settings: Any,
) -> tuple[Any, Any]:
    """Do what `lowtide.scan` does, with arguments that have been checked."""
    framework, losses = backend.needs(backend.loops, "lowtide.scan"), AddedLosses()
    arrays = framework.arrays

    def loop(variables: CarriedVariables) -> tuple[Named, Named]:
        def step(carry: Named, x: Any) -> tuple[Named, Named]:
            with (
                traceable_step(backend),
                variables.holding(carry["variables"]) as state,
                losses.taken() as added,
            ):
                result = f(masked(carry, "carry"), x)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(
                    f"f must return a pair (carry, y), not a {type(result).__name__}. "
                    "If there is nothing to collect, return (carry, None)."
                )
            carry = with_masks("carry", result[0]) | {"variables": state}
            return carry, {"y": result[1], "losses": added}

        start = with_masks("carry", init) | {"variables": variables.read()}
        carry, ys = loops.scan(backend, step, start, xs, options, **settings)
        variables.write(carry["variables"])
        return carry, ys

    carry, ys = carrying(backend, loop)
    # A call of a model clears the losses of the one before.
    losses.restore(ys["losses"], lambda y, cleared: arrays.sum(y[-1:] if cleared else y, 0))
    return masked(carry, "carry"), ys["y"]


def traceable_step(backend: Backend) -> AbstractContextManager[None]:
    """Make Keras traceable inside a loop's step, which an eager framework traces by itself."""
    tracer = backend.eager.tracer() if backend.eager else None
    return torch_tracing.traceable(tracer, nullcontext) if tracer else nullcontext()


def with_masks(name: str, tree: Any) -> Named:
    """Name a tree and its masks, which a loop carries as tensors of their own."""
    return {name: tree, _MASK + name: structure.map_leaves(private.mask_of, tree)}


def masked(named: Named, name: str) -> Any:
    """Return the tree that `with_masks` named, with its masks attached again."""
    set_masks(structure.flatten(named[name])[0], structure.flatten(named[_MASK + name])[0])
    return named[name]
