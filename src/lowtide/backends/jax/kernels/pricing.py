"""Works out what an equation does, and from that how long it takes with the equations inside it."""

import math
from typing import Any

from jax.extend import core

from lowtide.backends.jax.jaxpr.equations import value_of
from lowtide.backends.jax.jaxpr.loop_passes import figures_of
from lowtide.backends.jax.kernels.arithmetic import flops, operand_dtype, trips
from lowtide.backends.jax.kernels.table import bodies, kind_of
from lowtide.graph import Work, costs

_TILE = 16  # the output channels that a matrix unit computes at once


def work_of(eqn: core.JaxprEqn, rates: costs.Rates) -> Work:
    """Count the arithmetic of `eqn`, without that of its bodies."""
    arithmetic = flops(eqn) * _padding(eqn, rates) * _slowness(eqn, rates)
    if not arithmetic:
        return Work()
    return Work(arithmetic, operand_dtype(eqn), launches=_further_launches(eqn))


def seconds(eqn: core.JaxprEqn, rates: costs.Rates, devices: int = 1) -> float:
    """Estimate the time of `eqn`, with the equations inside it.

    Work that is spread over devices is added up, because that is what the shapes of any other
    sharded equation give. `devices` is the number that run `eqn`, each on its own shard.
    """
    if eqn.primitive.name == "shard_map":
        devices *= _mapped_devices(eqn)
        return sum(seconds(inner, rates, devices) for inner in eqn.params["jaxpr"].eqns)
    if declared := figures_of(eqn):
        return devices * declared.flops / rates.flops
    given = [value_of(atom.aval) for atom in eqn.invars]
    made = [value_of(var.aval) for var in eqn.outvars]
    own = costs.seconds(kind_of(eqn), work_of(eqn, rates), given, made, rates)
    own += (devices - 1) * (own - rates.launch)
    inside = [sum(seconds(inner, rates, devices) for inner in body.eqns) for body in bodies(eqn)]
    return own + trips(eqn) * max(inside, default=0.0)


def _mapped_devices(eqn: core.JaxprEqn) -> int:
    return math.prod(eqn.params["mesh"].shape[axis] for axis in eqn.params["newly_manual_axes"])


def _padding(eqn: Any, rates: costs.Rates) -> float:
    """Return how many times its arithmetic a grouped convolution costs on matrix units.

    Groups share no operand, so a narrow one leaves most of a tile idle. A depthwise convolution
    comes out at a sixteenth of the peak, which is about the rate of a card's ordinary units.
    Only a device with matrix units has rates by dtype.
    """
    if eqn.primitive.name != "conv_general_dilated" or not rates.by_dtype:
        return 1
    groups, channels = _groups(eqn), _output_channels(eqn)
    return max(1, _TILE * groups / channels) if groups > 1 and channels else 1


def _slowness(eqn: Any, rates: costs.Rates) -> float:
    """Return how many times its arithmetic a convolution costs where its forms have been timed.

    A grouped one spends its time on unfolding its input, zeros of a dilation included, and the
    output channels of a group share that.
    """
    if eqn.primitive.name != "conv_general_dilated" or not rates.convolutions:
        return 1
    layout = eqn.params["dimension_numbers"]
    sums_over_batch = layout.lhs_spec[0] > layout.lhs_spec[1]
    rate = rates.convolutions["kernel gradient" if sums_over_batch else "dense"]
    if (groups := _groups(eqn)) > 1:
        shared = max(1, _output_channels(eqn) / groups) / math.prod(eqn.params["lhs_dilation"])
        rate = min(rate, shared * rates.convolutions["depthwise"])
    return rates.flops / rate


def _groups(eqn: Any) -> int:
    return eqn.params["feature_group_count"] * eqn.params["batch_group_count"]


def _output_channels(eqn: Any) -> int:
    return eqn.invars[1].aval.shape[eqn.params["dimension_numbers"].rhs_spec[0]]


def _further_launches(eqn: Any) -> int:
    """Count the kernels that an equation starts after its first.

    A recurrent layer cannot start on a position before it has finished the one before.
    """
    if eqn.primitive.name not in ("rnn_fwd", "rnn_bwd"):
        return 0
    return eqn.invars[0].aval.shape[1] * eqn.params["num_layers"]
