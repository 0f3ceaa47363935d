"""Tells which equations must run exactly once."""

from collections.abc import Iterator

from jax.extend import core

# rng_uniform draws from XLA's hidden state without declaring it, and callbacks may swap. A Pallas
# kernel does not declare what it prints.
_UNDECLARED = ("debug_callback", "debug_print", "io_callback", "pure_callback", "rng_uniform")


def has_effect(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` does more than compute its results from its operands.

    An effect that is declared only inside it does not count, because JAX passes on all that can be
    seen from outside. The others are a kernel's writes to its own blocks and a collective's use
    of its shard_map's axis.
    """
    return bool(eqn.effects) or any(map(_hides_effect, nested(eqn)))


def counts_its_runs(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` holds a kernel that draws random numbers from a counter of its own.

    cuDNN's attention does so for dropout. Its backward kernel finds the forward kernel's mask only
    because both have run equally often.
    """
    return any(map(_is_fused_dropout, nested(eqn)))


def is_unrepeatable(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` would give other results in a second run."""
    return eqn.primitive.name in ("io_callback", "rng_uniform") or counts_its_runs(eqn)


def nested(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """Yield `eqn` and every equation inside it."""
    yield eqn
    for body in core.jaxprs_in_params(eqn.params):
        for inner in body.eqns:
            yield from nested(inner)


def _hides_effect(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in _UNDECLARED or _is_fused_dropout(eqn) or _is_marked_kernel(eqn)


def _is_fused_dropout(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name.startswith("dot_product_attention"):
        return bool(eqn.params.get("dropout_rate"))
    return eqn.primitive.name in ("rnn_fwd", "rnn_bwd") and bool(eqn.params["dropout"])


def _is_marked_kernel(eqn: core.JaxprEqn) -> bool:
    """Say whether a Pallas kernel is marked as having effects.

    A Pallas kernel's author can tell its compiler of effects, by a bool or an enumeration.
    """
    mark = getattr(eqn.params.get("compiler_params"), "has_side_effects", False)
    return getattr(mark, "value", mark) not in (False, "pure")
