"""A traced call, and programs that compute all of it at once."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax

from lowtide.backends.jax import devices
from lowtide.backends.jax.capture.compiler import Compiler, Executable
from lowtide.backends.jax.capture.lowering import with_types
from lowtide.backends.jax.jaxpr import shard_maps
from lowtide.backends.jax.jaxpr.equations import Equation, Flat, is_in_host_memory
from lowtide.backends.protocol import Program
from lowtide.graph import Graph
from lowtide.graph.compilation import Compilation


class Whole:
    """Compiles any equations that lead from the inputs of `flat` to its results.

    `structure` is that of the results as a `Packed`.
    """

    def __init__(self, flat: Flat, structure: Any, tensors: Sequence[Any]) -> None:
        self.flat, self.structure = flat, structure
        self.inputs = [*flat.arguments, *flat.constants]
        self.successors = _successors(flat)
        arrays = [*tensors, *flat.constants.values()]
        self.compiler = compiler = Compiler(flat.avals, devices.current(arrays))
        shardings = devices.shardings(arrays) or shard_maps.shardings(flat)
        compiler.shardings.update(zip(self.inputs, shardings, strict=False))
        if shardings:
            for old, new in self.successors.items():
                compiler.shardings.setdefault(new, compiler.shardings[old])
        places = {value: place for place, value in enumerate(flat.arguments)}
        self._donated = [places[value] for value in self.successors]

    def for_graph(self, graph: Graph) -> "Whole":
        """Return this call for a graph of it that has further values."""
        other = copy.copy(self)
        other.flat = with_types(self.flat, graph)
        other.compiler = self.compiler.for_types(other.flat.avals)
        return other

    def compile(self, equations: Sequence[Equation]) -> Executable:
        return self.compiler.compile(equations, self.inputs, self.flat.results, self._donated)

    def report(self, equations: Sequence[Equation]) -> Compilation | None:
        return self.compiler.report(equations, self.inputs, self.flat.results, self._donated)

    def program(self, equations: Sequence[Equation]) -> Program:
        run = self.compile(equations).run
        constants = list(self.flat.constants.values())  # compiling them in would copy them
        return self.as_program(lambda arrays: run(*arrays, *constants))

    def as_program(self, run: Program) -> Program:
        """Make a function from flat arguments to flat results return what the user's does.

        On several devices, an array that is on one is copied to all, as jax.jit does.
        """
        structure = self.structure
        shardings = [self.compiler.shardings.get(value) for value in self.flat.arguments]
        if not any(shardings):
            return lambda arrays: structure.unflatten(run(arrays)).unpacked()

        def program(arrays: Sequence[Any]) -> Any:
            placed = [
                x if getattr(x, "committed", False) else jax.device_put(x, sharding)
                for x, sharding in zip(arrays, shardings, strict=True)
            ]
            return structure.unflatten(run(placed)).unpacked()

        return program


def _successors(flat: Flat) -> dict[int, int]:
    """Pair each donated argument with the first free result of its type, as jax.jit does."""

    def kind(value: int) -> Any:
        aval = flat.avals[value]
        return aval.shape, aval.dtype, is_in_host_memory(aval)

    free: dict[Any, list[int]] = defaultdict(list)
    for value in reversed(dict.fromkeys(flat.results)):
        if value not in flat.donated:
            free[kind(value)].append(value)
    unchanged = set(flat.results)
    return {
        old: old if old in unchanged else free[kind(old)].pop()
        for old in flat.donated
        if old in unchanged or free[kind(old)]
    }
