"""JAX as a backend."""

from lowtide.backends.jax import input_gradients, memory, steps
from lowtide.backends.jax.checkpoint import blocks
from lowtide.backends.jax.libraries import objects
from lowtide.backends.jax.loops import scans
from lowtide.backends.protocol import Backend

BACKEND = Backend(
    "jax",
    steps,
    memory,
    loops=scans,
    blocks=blocks,
    input_gradients=input_gradients,
    objects=objects,
)
