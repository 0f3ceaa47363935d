"""The programs that `devices.probes` times, on JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp

from lowtide.backends.jax.devices import Device
from lowtide.backends.jax.swapping.movers import PINNED
from lowtide.devices.probes import EXPONENTIALS, Probe, ProbeKernel

Form = Literal["dense", "kernel gradient", "depthwise"]
"""The convolutions for which XLA has different code on a CPU."""

_IMAGES, _LAYOUT = (8, 28, 28, 128), ("NHWC", "HWIO", "NHWC")


def chain(device: Device, kernel: ProbeKernel, count: int, side: int, dtype: str) -> Probe:
    """Compile `count` runs of a kernel as one program."""

    def repeated(first: jax.Array) -> jax.Array:
        x = first
        for _ in range(count):
            x = jax.lax.optimization_barrier(_KERNELS[kernel](x, first))
        return x

    with jax.enable_x64(dtype == "float64"):
        first = jnp.full((side, side), 1 / side, dtype, device=device)
        program = jax.jit(repeated).lower(first).compile()

    def run() -> Any:
        with jax.enable_x64(dtype == "float64"):  # or the argument would be cut to float32
            return program(first).block_until_ready()

    return run


def calls(device: Device, kernel: ProbeKernel, count: int, side: int, dtype: str) -> Probe:
    """Call a kernel `count` times. In one program for a CPU, XLA would merge the runs."""

    def overwrite(x: jax.Array, spare: jax.Array) -> Any:
        return _KERNELS[kernel](x, x)

    # The result takes the place of the one before, so that no new pages are timed.
    first, result = (jnp.full((side, side), 1 / side, dtype, device=device) for _ in range(2))
    program = jax.jit(overwrite, donate_argnums=1, keep_unused=True).lower(first, result).compile()

    def run() -> Any:
        nonlocal result
        for _ in range(count):
            result = program(first, result)
        return result.block_until_ready()

    return run


def convolution(device: Device, form: Form) -> tuple[Probe, float]:
    """Return a program that runs one form of convolution, and its arithmetic."""
    channels = _IMAGES[-1]
    groups = channels if form == "depthwise" else 1
    shapes = _IMAGES, (3, 3, channels // groups, channels)
    images, kernel = (jnp.ones(shape, "float32", device=device) for shape in shapes)

    def convolved(x: jax.Array, w: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x, w, (1, 1), "SAME", dimension_numbers=_LAYOUT, feature_group_count=groups
        )

    def gradient(x: jax.Array, w: jax.Array) -> Any:
        return jax.linear_transpose(partial(convolved, x), w)(x)

    program = jax.jit(gradient if form == "kernel gradient" else convolved)
    flops = 2 * images.size * kernel.size / channels
    return lambda: jax.block_until_ready(program(images, kernel)), flops


def copies(device: Device, elements: int) -> tuple[Probe, Probe]:
    """Copy an array to pinned host memory, and one from it."""
    here = jnp.ones(elements, "float32", device=device)
    home, pinned = here.sharding, here.sharding.with_memory_kind(PINNED)
    away = jax.device_put(here, pinned)
    return (
        lambda: jax.device_put(here, pinned).block_until_ready(),
        lambda: jax.device_put(away, home).block_until_ready(),
    )


def _exponentials(x: jax.Array, _: jax.Array) -> jax.Array:
    for _count in range(EXPONENTIALS):
        x = jnp.exp(-x)
    return x


def _draw(x: jax.Array, _: jax.Array) -> jax.Array:
    # A seed that comes from the data keeps the compiler from merging the draws.
    seed = jax.lax.optimization_barrier(jax.lax.bitcast_convert_type(x[0, 0], "uint32"))
    return x + jax.random.uniform(jax.random.key(seed), x.shape, x.dtype)


_KERNELS: dict[ProbeKernel, Callable[[Any, Any], Any]] = {
    "product": jnp.matmul,
    "scale": lambda x, _: x * 0.99,
    "exponentials": _exponentials,
    "draw": _draw,
}
