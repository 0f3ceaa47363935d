"""What each primitive computes."""

from jax.extend import core

from lowtide.backends.jax.kernels.arithmetic import flops
from lowtide.graph.kinds import Kind, by_name

_KINDS = by_name(
    {
        "view": "broadcast_in_dim copy expand_dims iota pvary random_unwrap random_wrap reshape "
        "squeeze stop_gradient transpose",
        "slice": "slice split",
        "elementwise": "abs add add_any and bitcast_convert_type clamp convert_element_type eq "
        "floor fma fmuladd ge gt integer_pow is_finite le lt max min mul ne neg not "
        "one_minus_square or polynomial round select_n shift_left shift_right_logical sign square "
        "sub xor",
        "division": "div rsqrt sqrt",
        "transcendental": "cos cospi erf erf_inv erfc exp exp2 exp2m1 expm1 log log1p log2 log2p1 "
        "logistic pow sin sinpi tanh",
        "random": "random_bits",
        "reindex": "pad rev",
        "reduce": "reduce_and reduce_max reduce_min reduce_or reduce_sum",
        "concat": "concatenate",
        "copy": "name",
        "gather": "dynamic_slice gather",
    }
)
_SMOOTH = (
    "abs add add_any clamp convert_element_type cos erf erfc exp exp2 expm1 fma logistic max min "
    "mul neg one_minus_square select_n sin square sub tanh"
)
SMOOTH = frozenset(_SMOOTH.split())
"""See `Op.smooth`."""
# The names of the collectives start with one of these.
_COLLECTIVES = (
    *("all_gather", "all_to_all", "pbroadcast", "pmax", "pmin", "ppermute", "psum"),
    *("pxor", "ragged_all_to_all", "reduce_scatter", "unreduced_"),
)
# The body of each of these is part of one kernel, and no sequence of kernels.
_SINGLE_KERNELS = ("core_map", "mpmd_map", "pallas_call")
_ELEMENT_BY_ELEMENT = ("elementwise", "division", "transcendental")


def kind_of(eqn: core.JaxprEqn) -> Kind:
    """Say what `eqn` computes. One with a body is a "call" only if that holds something heavy."""
    name = eqn.primitive.name
    if name in _KINDS:
        return _KINDS[name]
    if name.startswith(_COLLECTIVES):
        return "collective"
    if flops(eqn) > 0:
        return "product"
    inner = {kind_of(each) for body in bodies(eqn) for each in body.eqns}
    return "call" if inner & {"product", "collective", "call"} else "opaque"


def bodies(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    """List the jaxprs that `eqn` runs as sequences of kernels."""
    return [] if eqn.primitive.name in _SINGLE_KERNELS else [*core.jaxprs_in_params(eqn.params)]


def is_element_by_element(name: str) -> bool:
    """Whether the result of such a primitive has the shape that its operands broadcast to."""
    return _KINDS.get(name) in _ELEMENT_BY_ELEMENT
