"""Keeps each pass of a planned loop in one equation, which says what its while loops do not show.

A pass is a jax.jit whose name holds the figures, since a name survives every transformation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from lowtide.graph.ir import Trips
from lowtide.planning.loops import LoopPlan

_PREFIX = "lowtide_loop_"


class Figures(NamedTuple):
    trips: Trips
    flops: int
    """The time of the pass; see `Rates.flops_in`."""


class Passes(NamedTuple):
    """The two passes of a loop. The arithmetic is for one step, and is as in `Figures`."""

    length: int
    plan: LoopPlan
    number: int
    forward_flops: float
    backward_flops: float

    def forward(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return self._declared(fn, False, self.length * self.forward_flops)

    def backward(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        again = (self.plan.runs - self.length) * self.forward_flops
        return self._declared(fn, True, again + self.length * self.backward_flops)

    def _declared(
        self, fn: Callable[..., Any], is_backward: bool, flops: float
    ) -> Callable[..., Any]:
        def one_pass(*arguments: Any) -> Any:
            return fn(*arguments)

        repeated = self.plan.runs - self.length
        figures = self.length, repeated, self.number, is_backward, flops
        one_pass.__name__ = _PREFIX + "_".join(str(int(figure)) for figure in figures)
        return jax.jit(one_pass)


def figures_of(eqn: core.JaxprEqn) -> Figures | None:
    """Return what an equation declares, if it is a pass of a planned loop."""
    if eqn.primitive.name != "jit" or not eqn.params["name"].startswith(_PREFIX):
        return None
    length, repeated, number, is_backward, flops = map(int, eqn.params["name"].split("_")[2:])
    return Figures(Trips(length, repeated, number, bool(is_backward)), flops)
