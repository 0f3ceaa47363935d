"""What each primitive computes: its kind, and its axes."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.extend import core

from lowtide.backends.jax.jaxpr.equations import is_in_host_memory
from lowtide.backends.jax.kernels.arithmetic import flops
from lowtide.graph import axes
from lowtide.graph.axes import Axes, Combine, Shape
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
# The names of the collectives start with one of these.
_COLLECTIVES = (
    *("all_gather", "all_to_all", "pbroadcast", "pmax", "pmin", "ppermute", "psum"),
    *("pxor", "ragged_all_to_all", "reduce_scatter", "unreduced_"),
)
# The body of each of these is part of one kernel, and no sequence of kernels.
_SINGLE_KERNELS = ("core_map", "mpmd_map", "pallas_call")
_COMBINED: dict[str, Combine] = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min"}
_SAME_SHAPE = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "copy", "cosh"),
    *("digamma", "lgamma", "name", "reduce_precision", "rem", "shift_right_arithmetic", "sinh"),
    *("stop_gradient", "tan"),
)
_ALONG_ONE_AXIS = ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split")
_WINDOWED = (
    "reduce_window_max",
    "reduce_window_min",
    "reduce_window_sum",
    "select_and_scatter_add",
)
_WINDOW = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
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


def axes_of(eqn: Any) -> Axes | None:
    """Label the axes of all operands, literals too. None if the primitive is not in the table."""
    name, params = eqn.primitive.name, eqn.params
    given = tuple(getattr(atom.aval, "shape", ()) for atom in eqn.invars)
    if not eqn.outvars or any(is_in_host_memory(atom.aval) for atom in (*eqn.invars, *eqn.outvars)):
        return None
    made = getattr(eqn.outvars[0].aval, "shape", ())
    ranks, kind = tuple(map(len, given)), _KINDS.get(name)
    if name in _SAME_SHAPE or kind in _ELEMENT_BY_ELEMENT:
        is_reinterpreted = name == "bitcast_convert_type" and given[0] != made
        return None if is_reinterpreted else axes.elementwise(given, made)
    if kind == "reduce" or name in ("argmax", "argmin", "reduce_prod"):
        is_logical = eqn.invars[0].aval.dtype == bool
        combine = None if is_logical else _COMBINED.get(name)
        return axes.reduction(ranks[0], tuple(params["axes"]), False, combine)
    match name:
        case "dot_general":
            contracted, batch = (tuple(map(tuple, pair)) for pair in params["dimension_numbers"])
            return axes.product(ranks, batch, contracted)
        case "broadcast_in_dim":
            return axes.placed(given[0], made, tuple(params["broadcast_dimensions"]))
        case "transpose":
            order = tuple(params["permutation"])
            return axes.placed(given[0], made, tuple(map(order.index, range(len(order)))))
        case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
            return axes.reshaped(given[0], made)
        case "iota":
            return axes.filled(len(made), (params["dimension"],))
        case "random_bits" if _is_drawn_by_position(eqn):
            return axes.filled(len(made)).with_settings(given)
        case "conv_general_dilated" if params["batch_group_count"] == 1:
            return _of_convolution(params, (*ranks, len(made)))
        case "gather":
            return _of_gather(params["dimension_numbers"], (*ranks, len(made)))
        case "scatter-add":
            return _of_scatter(params["dimension_numbers"], (*ranks, len(made)))
    whole = _needed_whole(name, params, given, made)
    if whole is None:
        return None
    found = axes.along((len(made),), whole)
    inputs = tuple(found.outputs[0] if rank else "" for rank in ranks)
    return Axes(inputs, found.outputs * len(eqn.outvars))


def resized(eqn: Any, shape: Shape) -> dict[str, Any]:
    """Return the parameters with which `eqn` makes a slice of its result, of this shape."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("broadcast_in_dim", "iota", "random_bits"):
        return {**params, "shape": shape}
    if name == "reshape":
        return {**params, "new_sizes": shape}
    if name == "slice":
        ends = zip(params["limit_indices"], eqn.outvars[0].aval.shape, shape, strict=True)
        return {**params, "limit_indices": tuple(end - old + new for end, old, new in ends)}
    return dict(params)


def _needed_whole(name: str, params: Any, given: tuple[Shape, ...], made: Shape) -> Shape | None:
    """Return the axes that a primitive works along, if it treats all its other axes alike."""

    def where(flags: Iterable[Any]) -> Shape:
        return tuple(axis for axis, flag in enumerate(flags) if flag)

    if name == "concatenate":
        return (params["dimension"],)
    if name in _ALONG_ONE_AXIS:
        return (params["axis"],)
    if name == "rev":
        return tuple(params["dimensions"])
    if name == "pad":
        return where(map(any, params["padding_config"]))
    if name == "slice":
        return where(old != new for old, new in zip(given[0], made, strict=True))
    if name in _WINDOWED:
        steps = [params[key] for key in _WINDOW if key in params]
        padded = map(any, params["padding"])
        return where(pads or max(sizes) > 1 for pads, *sizes in zip(padded, *steps, strict=True))
    return None


def _is_drawn_by_position(eqn: Any) -> bool:
    """Whether each number depends only on one key and on its own position in the array."""
    (key,) = eqn.invars
    is_threefry = str(key.aval.dtype) == "key<fry>" and jax.threefry_partitionable.value
    return bool(is_threefry and not key.aval.shape)


def _of_convolution(params: Any, ranks: Shape) -> Axes:
    """Label the batch and the features. A kernel's gradient sums over the batch as its features."""
    image, kernel, result = params["dimension_numbers"]
    letters = [(image[0], None, result[0])]
    if params["feature_group_count"] == 1:
        letters += [(image[1], kernel[1], None), (None, kernel[0], result[1])]
    return axes.shared(ranks, letters)


def _of_gather(numbers: Any, ranks: Shape) -> Axes:
    """Label the axes of the indices, some of which the operand shares."""
    batching = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    places = [axis for axis in range(ranks[-1]) if axis not in numbers.offset_dims]
    return axes.shared(
        ranks, [(batching.get(axis), axis, made) for axis, made in enumerate(places)]
    )


def _of_scatter(numbers: Any, ranks: Shape) -> Axes:
    """Label the axes that the operand shares with the indices."""
    places = [axis for axis in range(ranks[2]) if axis not in numbers.update_window_dims]
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    return axes.shared(ranks, [(own, axis, places[axis], own) for own, axis in pairs])
