"""How fast a JAX device computes and copies."""

import math
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, get_args

import jax

from lowtide.backends.jax.devices import Device
from lowtide.backends.jax.kernels.probes import Form, calls, chain, convolution, copies
from lowtide.devices.calibration import measured_or_typical
from lowtide.devices.cards import Card
from lowtide.devices.probes import (
    DTYPES,
    Convolutions,
    cpu_rates,
    is_worth_timing,
    measure_link,
    measure_rates,
)
from lowtide.graph import costs
from lowtide.graph.costs import Link, Rates

_FAILURES = jax.errors.JaxRuntimeError, ValueError  # a full device raises either


def for_step(device: Device, card: Card | None, avals: Sequence[Any]) -> Rates:
    """Return the rates for a step with these values. They are those of `card` if there is one."""
    if card:
        return card.rates()
    on_cpu = device.platform == "cpu"
    if not is_worth_timing(sum(math.prod(getattr(aval, "shape", ())) for aval in avals), on_cpu):
        return costs.CPU if on_cpu else costs.ACCELERATOR
    if on_cpu:
        with _apart_from_the_step():
            return cpu_rates(partial(calls, device), _facts(device), convolutions=_forms(device))
    precision = jax.default_matmul_precision.value
    return measured_or_typical(
        f"{precision} {_facts(device)}",
        lambda: _measure(device),
        costs.ACCELERATOR,
        *_FAILURES,
    )


def host_link(device: Device, card: Card | None) -> Link | None:
    """Return how fast arrays move to the host's memory and back. None if they are there anyway."""
    if card:
        return card.host_link()
    if device.platform == "cpu":
        return costs.HOST_LINK if device.id else None  # further ones stand in for accelerators
    return measured_or_typical(
        f"host {_facts(device)}",
        lambda: _measure_link(device),
        costs.HOST_LINK,
        *_FAILURES,
    )


def _facts(device: Device) -> str:
    return repr((platform.node(), "jax", jax.__version__, device.device_kind, device.id))


def _forms(device: Device) -> Convolutions:
    return {form: partial(convolution, device, form) for form in get_args(Form)}


def _measure(device: Device) -> Rates:
    # Only a GPU has float64 products of its own.
    dtypes = [dtype for dtype in DTYPES if dtype != "float64" or device.platform == "gpu"]
    with _apart_from_the_step():
        return measure_rates(partial(chain, device), dtypes)


def _measure_link(device: Device) -> Link:
    with _apart_from_the_step():
        return measure_link(partial(copies, device), costs.ACCELERATOR)


@contextmanager
def _apart_from_the_step() -> Iterator[None]:
    """Leave the caller's trace, mesh and guards, under which a block may ask for the rates."""
    with (
        jax.core.eval_context(),
        jax.set_mesh(None),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
    ):
        yield
