"""Along which axes each primitive can run in slices."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp

from lowtide.backends.jax.jaxpr.equations import is_in_host_memory
from lowtide.backends.jax.kernels.table import is_element_by_element
from lowtide.graph import axes
from lowtide.graph.axes import Axes, Combine, Shape

Rule = Callable[[Any, tuple[Shape, ...], Shape], Axes | None]
"""Labels an equation, given the shapes of its operands and of its first result."""

_ALSO_ELEMENT_BY_ELEMENT = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bessel_i0e", "bessel_i1e"),
    *("cbrt", "ceil", "clz", "complex", "conj", "copy", "cosh", "digamma", "imag", "lgamma"),
    *("name", "nextafter", "population_count", "real", "reduce_precision", "rem"),
    *("shift_right_arithmetic", "sinh", "stop_gradient", "tan"),
)
_REDUCTIONS: dict[str, Combine | None] = {
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_sum": "sum",
    "reduce_and": "min",
    "reduce_or": "max",
    **dict.fromkeys(("argmax", "argmin", "reduce_prod", "reduce_xor")),
}
# For each primitive, the parameter that names the axes which it works along.
_ALONG = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    **dict.fromkeys(("split", "top_k"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    "rev": "dimensions",
}
_WINDOWED = (
    *("reduce_window_max", "reduce_window_min", "reduce_window_sum"),
    *("select_and_gather_add", "select_and_scatter_add"),
)
_WINDOW = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
# The parameter that is the shape of the result.
_SHAPES = {
    **dict.fromkeys(("broadcast_in_dim", "iota", "random_bits"), "shape"),
    "dynamic_slice": "slice_sizes",
    "reshape": "new_sizes",
}


def axes_of(eqn: Any) -> Axes | None:
    """Label the axes of all operands, literals too. None if the equation has to run whole."""
    name, atoms = eqn.primitive.name, (*eqn.invars, *eqn.outvars)
    rule = _RULES.get(name) or (_of_elementwise if is_element_by_element(name) else None)
    if not (rule and eqn.outvars) or any(is_in_host_memory(atom.aval) for atom in atoms):
        return None
    given = tuple(getattr(atom.aval, "shape", ()) for atom in eqn.invars)
    return rule(eqn, given, getattr(eqn.outvars[0].aval, "shape", ()))


def resized(eqn: Any, shape: Shape) -> dict[str, Any]:
    """Return the parameters with which `eqn` makes a slice of its result, of this shape."""
    name, params = eqn.primitive.name, eqn.params
    if name in _SHAPES:
        return {**params, _SHAPES[name]: shape}
    if name == "slice":
        ends = zip(params["limit_indices"], eqn.outvars[0].aval.shape, shape, strict=True)
        return {**params, "limit_indices": tuple(end - old + new for end, old, new in ends)}
    if name == "tile":
        sizes = zip(params["reps"], eqn.invars[0].aval.shape, shape, strict=True)
        return {**params, "reps": tuple(new if old == 1 else reps for reps, old, new in sizes)}
    return dict(params)


def _needing(eqn: Any, whole: Iterable[int]) -> Axes:
    """Label a primitive that works along the axes `whole`, and treats all its others alike.

    Its results have one rank, which its operands share unless they are scalars.
    """
    (letters,) = axes.filled(eqn.outvars[0].aval.ndim, tuple(whole)).outputs
    inputs = tuple(letters if atom.aval.ndim else "" for atom in eqn.invars)
    return Axes(inputs, (letters,) * len(eqn.outvars))


def _where(flags: Iterable[Any]) -> Shape:
    return tuple(axis for axis, flag in enumerate(flags) if flag)


def _ranks(given: tuple[Shape, ...], made: Shape) -> Shape:
    return (*map(len, given), len(made))


def _of_elementwise(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    return axes.elementwise(given, made)


def _of_bitcast(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    """Label all axes but the last one that a type of another width adds or removes."""
    ranks = _ranks(given, made)
    return axes.shared(ranks, [(axis, axis) for axis in range(min(ranks))])


def _of_reduction(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    name, dtype = eqn.primitive.name, eqn.invars[0].aval.dtype
    combine = _REDUCTIONS[name]
    is_bitwise = name in ("reduce_and", "reduce_or") and dtype != jnp.bool_
    if is_bitwise or (combine != "sum" and jnp.issubdtype(dtype, jnp.complexfloating)):
        combine = None
    return axes.reduction(len(given[0]), tuple(eqn.params["axes"]), False, combine)


def _along_named_axes(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    named = eqn.params.get(_ALONG[eqn.primitive.name], len(made) - 1)  # an older top_k has none
    return _needing(eqn, named if isinstance(named, Iterable) else [named])


def _of_pad(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    padding = eqn.params["padding_config"]
    found = _needing(eqn, _where(map(any, padding)))
    if any(between for _, _, between in padding):
        return found
    return found.with_border(0, given[0], made, [before for before, _, _ in padding])


def _of_slice(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    """Label the axes that are taken in full. A dynamic start is clamped to 0 along those."""
    found = _needing(eqn, _where(old != new for old, new in zip(given[0], made, strict=True)))
    if eqn.primitive.name != "slice" or max(eqn.params["strides"] or (), default=1) > 1:
        return found
    return found.with_border(0, given[0], made, [-start for start in eqn.params["start_indices"]])


def _of_update(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    """Label the axes that are overwritten in full."""
    return _needing(eqn, _where(old != new for old, new in zip(given[1], made, strict=True)))


def _of_window(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    steps = [eqn.params[key] for key in _WINDOW if key in eqn.params]
    each = zip(map(any, eqn.params["padding"]), *steps, strict=True)
    return _needing(eqn, _where(is_padded or max(sizes) > 1 for is_padded, *sizes in each))


def _of_product(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    contracted, batch = (tuple(map(tuple, pair)) for pair in eqn.params["dimension_numbers"])
    return axes.product((len(given[0]), len(given[1])), batch, contracted)


def _of_broadcast(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    return axes.placed(given[0], made, tuple(eqn.params["broadcast_dimensions"]))


def _of_tile(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    """Label the axes that are left alone, and those along which one element is repeated."""
    sizes = enumerate(zip(given[0], made, strict=True))
    letters = [(a if old == new else None, a) for a, (old, new) in sizes if old in (1, new)]
    return axes.shared(_ranks(given, made), letters)


def _of_transpose(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    order = tuple(eqn.params["permutation"])
    return axes.placed(given[0], made, tuple(map(order.index, range(len(order)))))


def _of_reshape(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes | None:
    is_transposed = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    return None if is_transposed else axes.reshaped(given[0], made)


def _of_stack(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    (stacked,) = axes.filled(len(made), (eqn.params["axis"],)).outputs
    return Axes((stacked.replace(axes.WHOLE, ""),) * len(given), (stacked,))


def _of_unstack(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    (stacked,) = axes.filled(len(given[0]), (eqn.params["axis"],)).outputs
    return Axes((stacked,), (stacked.replace(axes.WHOLE, ""),) * len(eqn.outvars))


def _of_iota(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    return axes.filled(len(made), (eqn.params["dimension"],))


def _of_draw(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes | None:
    """Label a draw in which each number depends only on one key and on its own position.

    An equation is compiled with the setting that it was traced with, whatever that is by now.
    """
    is_by_position = str(eqn.invars[0].aval.dtype) == "key<fry>" and eqn.ctx.threefry_partitionable
    return axes.filled(len(made)).with_settings(given) if is_by_position and not given[0] else None


def _of_convolution(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes | None:
    """Label the batch, the features, and the axes along which the kernel has one pixel or all.

    A kernel's gradient sums over the batch as its features.
    """
    if eqn.params["batch_group_count"] > 1:
        return None
    image, kernel, result = eqn.params["dimension_numbers"]
    letters = [(image[0], None, result[0])]
    if eqn.params["feature_group_count"] == 1:
        letters += [(image[1], kernel[1], None), (None, kernel[0], result[1])]
    steps = (eqn.params[key] for key in ("window_strides", "lhs_dilation", "rhs_dilation"))
    spatial = zip(image[2:], kernel[2:], result[2:], eqn.params["padding"], *steps, strict=True)
    for of_image, of_kernel, of_result, padding, *sizes in spatial:
        if any(padding) or max(sizes) > 1:
            continue
        if given[1][of_kernel] == 1:
            letters.append((of_image, None, of_result))
        elif given[1][of_kernel] == given[0][of_image]:
            letters.append((of_image, of_kernel, None))
    return axes.shared(_ranks(given, made), letters)


def _of_gather(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    """Label the axes of the indices, some of which the operand shares, and the indexed ones."""
    numbers = eqn.params["dimension_numbers"]
    batching = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    places = [axis for axis in range(len(made)) if axis not in numbers.offset_dims]
    letters = [(batching.get(axis), axis, place) for axis, place in enumerate(places)]
    sizes = eqn.params["slice_sizes"]
    indexed = _of_single_elements(eqn, [a for a in numbers.start_index_map if sizes[a] == 1])
    found = axes.shared(_ranks(given, made), [*letters, *((a, None, None) for a in indexed)])
    return found._replace(by_position="".join(found.inputs[0][axis] for axis in indexed))


def _of_scatter(eqn: Any, given: tuple[Shape, ...], made: Shape) -> Axes:
    """Label the axes that the operand shares with the indices, and the indexed ones."""
    numbers = eqn.params["dimension_numbers"]
    places = [axis for axis in range(len(given[2])) if axis not in numbers.update_window_dims]
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    letters: list[tuple[int | None, ...]] = [(own, axis, places[axis], own) for own, axis in pairs]
    named = [a for a in numbers.scatter_dims_to_operand_dims if a in numbers.inserted_window_dims]
    indexed = _of_single_elements(eqn, named)
    found = axes.shared(_ranks(given, made), [*letters, *((a, None, None, a) for a in indexed)])
    return found._replace(by_position="".join(found.inputs[0][axis] for axis in indexed))


def _of_single_elements(eqn: Any, indexed: list[int]) -> list[int]:
    """Return the indexed axes of a gather or a scatter, if a slice can find its own elements.

    Every slice goes through all indices, which would be too slow for whole rows of a table.
    """
    operand, indices = (atom.aval for atom in eqn.invars[:2])
    is_plain = jnp.issubdtype(operand.dtype, jnp.floating) and indices.dtype in ("int32", "int64")
    return indexed if is_plain and operand.ndim - 1 in indexed else []


def _each(names: Iterable[str], rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names, rule)


_RULES: dict[str, Rule] = {
    **_each(_ALSO_ELEMENT_BY_ELEMENT, _of_elementwise),
    **_each(_REDUCTIONS, _of_reduction),
    **_each(_ALONG, _along_named_axes),
    **_each(_WINDOWED, _of_window),
    **_each(("dynamic_slice", "slice"), _of_slice),
    **_each(("reshape", "squeeze"), _of_reshape),
    "bitcast_convert_type": _of_bitcast,
    "broadcast_in_dim": _of_broadcast,
    "conv_general_dilated": _of_convolution,
    "dot_general": _of_product,
    "dynamic_update_slice": _of_update,
    "gather": _of_gather,
    "iota": _of_iota,
    "pad": _of_pad,
    "random_bits": _of_draw,
    "scatter-add": _of_scatter,
    "stack": _of_stack,
    "tile": _of_tile,
    "transpose": _of_transpose,
    "unstack": _of_unstack,
}
