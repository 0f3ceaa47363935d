"""What tests need of a framework, from the adapter of the backend that this run is for.

To test another backend, add `adapters/NAME.py` with the names that the other adapters have.
"""

import dataclasses
import importlib
import os

from lowtide import backends

BACKEND = os.environ["KERAS_BACKEND"]
_adapter = importlib.import_module(f"adapters.{BACKEND}")

# What a framework can do, or lowtide on it, beyond the parts of `backends.load(NAME)`.
TRAITS = {
    "accumulation": "limit(microbatch=...) adds up the gradients of slices, and has 'auto'",
    "allocator_meter": "on a CPU, `measure` reads the allocator and not the process",
    "float64": "Keras computes in float64 when it is asked to",
    "host_memory": "a compiled program can keep arrays in the host's memory",
    "nested_metrics": "Keras updates a metric that belongs to an inner layer",
    "open_shapes": "one trace of a Keras step serves several batch sizes",
    "sliced_draws": "a part of a random draw can be made without the rest",
    "stateful_random": "there are random draws that take no key",
    "strings": "tensors can hold text, which XLA cannot compile",
    "tf_keras": "Keras 2 runs on it",
    "unbounded_loops": "a loop is differentiated under XLA without being told a bound",
    "while_loops": "a trace can hold a loop whose length depends on the data",
    "xla": "jit_compile=True means XLA, which compiles a plan too",
    "own_remat": "its own checkpointing shows in a trace, and the plain step keeps it",
}


def has(ability):
    """Tell whether the backend has this part, or its adapter declares this trait."""
    if ability in TRAITS:
        return ability in _adapter.TRAITS
    backend = backends.load(BACKEND)
    if ability not in {field.name for field in dataclasses.fields(backend)}:
        raise ValueError(f"{ability!r} is neither a part of a backend nor a trait.")
    return getattr(backend, ability) is not None


def __getattr__(name):
    return getattr(_adapter, name)
