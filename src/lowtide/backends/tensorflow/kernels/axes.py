"""Along which axes each of TensorFlow's operations can run in slices."""

import re
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from lowtide.backends.tensorflow.graphdef.nodes import Node, has_declared_types
from lowtide.backends.tensorflow.graphdef.shapes import Spec
from lowtide.backends.tensorflow.kernels.table import RESHAPES, SAME_SHAPE, is_element_by_element
from lowtide.graph import axes
from lowtide.graph.axes import WHOLE, Axes, Combine, Shape

RESHAPING = (*RESHAPES, "EnsureShape")
"""A slice of these is a reshape of their input's slice."""

SHAPE_INPUTS = {
    **dict.fromkeys(("AvgPool3DGrad", "AvgPoolGrad", "Fill", "StridedSliceGrad"), 0),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), 0),
    "DepthwiseConv2dNativeBackpropInput": 0,
    **dict.fromkeys(("BroadcastTo", "Tile"), 1),
    "Slice": 2,
}
"""The input that gives an operation the shape of its result, where a slice has another."""

_MOST_AXES = 6  # slicing a factor adds two, and the kernels for slices take eight
_PHILOX = (1, 3)  # by name, and as every device's own choice
_ALSO_ELEMENT_BY_ELEMENT = (
    *("Atan2", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "ClipByValue", "Complex", "ComplexAbs"),
    *("Conj", "Digamma", "Erfinv", "Imag", "Invert", "IsFinite", "IsInf", "IsNan", "LeftShift"),
    *("Lgamma", "OnesLike", "Real", "RightShift", "Rint", "SoftsignGrad", "Xdivy", "Xlog1py"),
    *("Xlogy", "ZerosLike", "_MklFusedMish", "_MklSwish"),
)
_REDUCTIONS: dict[str, Combine | None] = {
    "All": "min",
    "Any": "max",
    "Max": "max",
    "Mean": "mean",
    "Min": "min",
    "Sum": "sum",
    **dict.fromkeys(("ArgMax", "ArgMin", "EuclideanNorm", "Prod")),
}
# For each operation on images, the inputs that start with the batch.
_BATCHED: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("AvgPool", "AvgPool3D", "LRN", "MaxPool", "MaxPool3D"), (0,)),
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative", "_FusedConv2D"), (0,)),
    **dict.fromkeys(("DepthToSpace", "ExtractImagePatches", "SpaceToDepth"), (0,)),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor", "ResizeNearestNeighborGrad"), (0,)),
    **dict.fromkeys(("AvgPool3DGrad", "AvgPoolGrad"), (1,)),
    **dict.fromkeys(("MaxPool3DGrad", "MaxPoolGrad"), (0, 1, 2)),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), (2,)),
    "DepthwiseConv2dNativeBackpropInput": (2,),
    "ResizeBilinearGrad": (0, 1),
}
_FILTER_GRADIENTS = (
    "Conv2DBackpropFilter",
    "Conv3DBackpropFilterV2",
    "DepthwiseConv2dNativeBackpropFilter",
)


class Facts(NamedTuple):
    """What the table needs to know of a node."""

    node: Node
    given: tuple[Shape, ...]
    made: tuple[Shape, ...]
    dtype: int
    """Of its first result."""
    constant: Callable[[int], Any]
    """Returns the value of the input at a place, or None if that is known only at run time."""

    @property
    def rank(self) -> int:
        """Of its first input."""
        return len(self.given[0])

    @property
    def is_floating(self) -> bool:
        return bool(tf.as_dtype(self.dtype).is_floating)

    def integer(self, attribute: str, default: int = 0) -> int:
        """Return an integer attribute, or `default` if the node leaves it out."""
        attributes = self.node.proto.attr
        return int(attributes[attribute].i) if attribute in attributes else default

    def named_axes(self) -> Shape | None:
        """Return the axes of its first input that its last input lists, if that is a constant."""
        listed = self.constant(len(self.given) - 1) if self.rank else None
        return None if listed is None else tuple(int(a) % self.rank for a in np.ravel(listed))


Rule = Callable[[Facts], Axes | None]
"""Labels the leading inputs, which hold data. Any others configure the operation."""


def axes_of(
    node: Node, inputs: Sequence[Spec], outputs: Sequence[Spec], constants: Sequence[Any]
) -> Axes | None:
    """Label a node's axes, or return None if it has to run whole.

    `constants` has the value of each input that is a constant, and None for the others.
    """
    given, made = (tuple(spec.shape for spec in specs) for specs in (inputs, outputs))
    if not (given and made) or max(map(len, (*given, *made))) > _MOST_AXES:
        return None
    return labels(Facts(node, given, made, outputs[0].dtype, constants.__getitem__))


def labels(facts: Facts) -> Axes | None:
    """Look a node up. None if it has no entry, or if that lacks a constant or declines."""
    rule = _rule_for(facts.node.op)
    found = rule(facts) if rule and has_declared_types(facts.node.proto) else None
    return found and found.with_settings(facts.given[len(found.inputs) :])


def has_entry(op: str) -> bool:
    """Whether the table knows operations of this type."""
    return _rule_for(op) is not None


def settings_of(op: str, count: int) -> range:
    """Return the places of the inputs that may configure an operation with that many inputs."""
    if _rule_for(op) is _of_elementwise or op in ("Fill", "Pack", "Select"):
        return range(0)
    return range(1) if op == "Split" else range(1, count)


def shape_input(op: str, given: Shape, made: Shape) -> Shape:
    """Return what an operation of SHAPE_INPUTS is told, to make this shape from its first input."""
    if op == "Tile":
        return tuple(new // old for old, new in zip(given, made, strict=True))
    return made


def _rule_for(op: str) -> Rule | None:
    return _RULES.get(op) or (_of_elementwise if is_element_by_element(op) else None)


def _keeping(facts: Facts, pairs: Iterable[tuple[int, int]], data: Sequence[int] = (0,)) -> Axes:
    """Label pairs of an axis of the inputs at the places `data`, and its place in each output."""
    places = range(len(facts.given))
    letters = [(*(axis if p in data else None for p in places), made) for axis, made in pairs]
    found = axes.shared([*map(len, facts.given), len(facts.made[0])], letters)
    return found._replace(outputs=found.outputs * len(facts.made))


def _in_place(kept: Iterable[int]) -> list[tuple[int, int]]:
    return [(axis, axis) for axis in kept]


def _around_new_axis(rank: int, new: int) -> list[tuple[int, int]]:
    """Pair each of `rank` axes with its place once another has been inserted at `new`."""
    return [(axis, axis + (axis >= new % (rank + 1))) for axis in range(rank)]


def _of_elementwise(facts: Facts) -> Axes:
    return axes.elementwise(facts.given, facts.made[0])


def _of_reshape(facts: Facts) -> Axes:
    return axes.reshaped(facts.given[0], facts.made[0])


def _of_bitcast(facts: Facts) -> Axes:
    """Label all axes but the last one that a type of another width adds or removes."""
    return _keeping(facts, _in_place(range(min(facts.rank, len(facts.made[0])))))


def _of_select(facts: Facts) -> Axes:
    """Label the older Select, whose condition has the first axes of its operands."""
    (letters,) = axes.filled(len(facts.made[0])).outputs
    return Axes((letters[: facts.rank], letters, letters), (letters,))


def _channel_axis(facts: Facts) -> int:
    return 1 if facts.node.text("data_format").startswith("NC") else facts.rank - 1


def _of_bias(facts: Facts) -> Axes:
    (letters,) = axes.filled(facts.rank).outputs
    return Axes((letters, letters[_channel_axis(facts)]), (letters,))


def _of_bias_gradient(facts: Facts) -> Axes:
    others = tuple(axis for axis in range(facts.rank) if axis != _channel_axis(facts))
    return axes.reduction(facts.rank, others, False, "sum")


def _of_reduction(facts: Facts) -> Axes | None:
    named, combine = facts.named_axes(), _REDUCTIONS[facts.node.op]
    if named is None:
        return None
    if combine == "mean" and not facts.is_floating:
        combine = None  # each slice's mean of integers would be rounded
    return axes.reduction(facts.rank, named, facts.node.flag("keep_dims"), combine)


def _along_last_axis(facts: Facts) -> Axes:
    return _keeping(facts, _in_place(range(facts.rank - 1)))


def _of_band(facts: Facts) -> Axes:
    (letters,) = axes.filled(facts.rank).outputs
    return Axes((letters,), (letters,), by_position=letters[-2:])


def _of_diagonal(facts: Facts) -> Axes | None:
    """Label the making of square matrices from their main diagonals, or the reverse."""
    vector, matrix = sorted((facts.given[0], facts.made[0]), key=len)
    if matrix != (*vector, *vector[-1:]) or np.ravel(facts.constant(1)).tolist() != [0]:
        return None
    (letters,) = axes.filled(len(matrix)).outputs
    given, made = letters[: facts.rank], letters[: len(facts.made[0])]
    return Axes((given,), (made,), by_position=letters[-2:]) if facts.is_floating else None


def _of_picking(facts: Facts) -> Axes | None:
    """Label a GatherNd of single elements. Each slice gives those that it has, and zeros."""
    if facts.given[1][-1:] != (facts.rank,) or not facts.is_floating:
        return None
    (letters,) = axes.filled(facts.rank).outputs
    return Axes((letters,), (WHOLE * len(facts.made[0]),), by_position=letters)


def _of_scattering(facts: Facts) -> Axes | None:
    """Label a sum of single elements into zeros, which is the gradient of picking them."""
    (made,) = facts.made
    depth = facts.given[0][-1] if facts.node.op == "ScatterNd" else 1
    found = axes.filled(len(made))
    is_known = depth == len(made) and facts.is_floating
    return found._replace(by_position=found.outputs[0]) if is_known else None


def _along_named_axes(facts: Facts) -> Axes | None:
    named = facts.named_axes()
    count = len(facts.given) - 1 if facts.node.op == "ConcatV2" else 1
    return None if named is None else axes.along((facts.rank,) * count, named)


def _of_cross_entropy(facts: Facts) -> Axes:
    """Label the rows of logits and labels, which are broadcast against each other."""
    given = axes.elementwise(facts.given, facts.made[1]).inputs
    return Axes(tuple(letters.replace("b", WHOLE) for letters in given), ("a", "a_"))


def _of_sparse_cross_entropy(facts: Facts) -> Axes:
    return Axes(("a_", "a"), ("a", "a_"))


def _of_product(facts: Facts) -> Axes | None:
    node = facts.node
    left = "km" if node.flag("transpose_a") or node.flag("adj_x") else "mk"
    right = "nk" if node.flag("transpose_b") or node.flag("adj_y") else "kn"
    return axes.einsum(f"...{left},...{right}->...mn", facts.given, facts.made[0])


def _of_fused_product(facts: Facts) -> Axes | None:
    """Label a product with a bias, whose sum stays whole so that the bias is added once."""
    if list(map(len, facts.given)) != [2, 2, 1]:
        return None
    left = "_m" if facts.node.flag("transpose_a") else "m_"
    return Axes((left, "n_" if facts.node.flag("transpose_b") else "_n", "n"), ("mn",))


def _of_einsum(facts: Facts) -> Axes | None:
    """Label an einsum. A letter that takes a diagonal stays whole, wherever it appears."""
    equation = facts.node.text("equation")
    terms = re.split(",|->", equation)
    diagonals = {c for term in terms for c in term if c.isalpha() and term.count(c) > 1}
    spare = (letter for letter in string.ascii_letters if letter not in equation)
    distinct = "".join(next(spare) if c in diagonals else c for c in equation)
    found = axes.einsum(distinct, facts.given, facts.made[0])
    if found is None:
        return None
    hidden = dict.fromkeys(map(ord, set(distinct) - set(equation)), WHOLE)
    given, made = (tuple(t.translate(hidden) for t in ts) for ts in (found.inputs, found.outputs))
    return Axes(given, made)


def _of_transpose(facts: Facts) -> Axes | None:
    order = facts.named_axes()
    if order is None:
        return None
    return axes.placed(facts.given[0], facts.made[0], tuple(map(order.index, range(facts.rank))))


def _of_broadcast(facts: Facts) -> Axes:
    (made,) = facts.made
    return axes.placed(facts.given[0], made, tuple(range(len(made) - facts.rank, len(made))))


def _of_tile(facts: Facts) -> Axes:
    """Label the axes that are left alone, and those along which one element is repeated."""
    sizes = enumerate(zip(facts.given[0], facts.made[0], strict=True))
    letters = [(a if old == new else None, a) for a, (old, new) in sizes if old in (1, new)]
    return axes.shared((facts.rank, facts.rank), letters)


def _of_fill(facts: Facts) -> Axes:
    return axes.filled(len(facts.made[0]))


def _of_draw(facts: Facts) -> Axes | None:
    """Label a draw by Philox, whose counter can be moved on to any position."""
    is_philox = facts.given[2] == (2,) and facts.constant(3) in _PHILOX
    return axes.filled(len(facts.made[0])) if is_philox else None


def _of_one_hot(facts: Facts) -> Axes:
    return _keeping(facts, _around_new_axis(facts.rank, facts.integer("axis", -1)))


def _of_pack(facts: Facts) -> Axes:
    pairs = _around_new_axis(facts.rank, facts.integer("axis"))
    return _keeping(facts, pairs, range(len(facts.given)))


def _of_unpack(facts: Facts) -> Axes:
    pairs = _around_new_axis(facts.rank - 1, facts.integer("axis"))
    return _keeping(facts, [(given, made) for made, given in pairs])


def _of_gather(facts: Facts) -> Axes | None:
    """Label every axis but the one that is gathered from."""
    named = facts.named_axes()
    if named is None:
        return None
    (axis,), indices, batch = named, len(facts.given[1]), facts.integer("batch_dims")
    batch += indices if batch < 0 else 0
    added = indices - batch - 1
    letters: list[tuple[int | None, ...]] = [(place,) * 3 for place in range(batch)]
    letters += [(place, None, place) for place in range(batch, axis)]
    letters += [(None, place, axis + place - batch) for place in range(batch, indices)]
    letters += [(place, None, place + added) for place in range(axis + 1, facts.rank)]
    return axes.shared((facts.rank, indices, len(facts.made[0])), letters)


def _of_cropping(facts: Facts) -> Axes:
    """Label the axes that keep their size, which padding, slicing and splitting leave alone."""
    place = 1 if facts.node.op == "Split" else 0
    sizes = enumerate(zip(facts.given[place], *facts.made, strict=True))
    return _keeping(facts, _in_place(a for a, each in sizes if len(set(each)) == 1), (place,))


def _of_pad(facts: Facts) -> Axes:
    found, paddings = _of_cropping(facts), facts.constant(1)
    if paddings is None:
        return found
    return found.with_border(0, facts.given[0], facts.made[0], np.ravel(paddings)[::2].tolist())


def _of_slice(facts: Facts) -> Axes:
    found, begin = _of_cropping(facts), facts.constant(1)
    if begin is None:
        return found
    return found.with_border(0, facts.given[0], facts.made[0], (-np.ravel(begin)).tolist())


def _of_uneven_split(facts: Facts) -> Axes | None:
    """Label a SplitV. With a single part its axis keeps its size, which it is told all the same."""
    if len(facts.made) > 1:
        return _of_cropping(facts)
    return _along_named_axes(facts)


def _of_strided_slice(facts: Facts) -> Axes | None:
    whole, part = facts.given[0], facts.made[0]
    if (pairs := _taken_as_they_are(facts, whole, part)) is None:
        return None
    found, skipped = _keeping(facts, pairs), _skipped(facts, whole)
    return found.with_border(0, whole, part, [-rows for rows in skipped]) if skipped else found


def _of_strided_slice_gradient(facts: Facts) -> Axes | None:
    whole, part = facts.made[0], facts.given[4]
    if (pairs := _taken_as_they_are(facts, whole, part)) is None:
        return None
    found, skipped = _keeping(facts, [pair[::-1] for pair in pairs], (4,)), _skipped(facts, whole)
    return found.with_border(4, part, whole, skipped) if skipped else found


def _skipped(facts: Facts, whole: Shape) -> list[int] | None:
    """Return where a strided slice starts along each axis, if all that it does is to crop."""
    begin, steps = facts.constant(1), np.ravel(facts.constant(3))
    changes_rank = facts.integer("new_axis_mask") or facts.integer("shrink_axis_mask")
    if begin is None or changes_rank or (steps != 1).any():
        return None
    starts: list[int] = []
    for place, start in enumerate(np.ravel(begin).tolist()):
        if facts.integer("ellipsis_mask") >> place & 1:
            starts += [0] * (len(whole) - len(steps) + 1)
        else:
            starts.append(0 if facts.integer("begin_mask") >> place & 1 else start)
    starts += [0] * (len(whole) - len(starts))
    return [slice(start, None).indices(size)[0] for start, size in zip(starts, whole, strict=True)]


def _taken_as_they_are(facts: Facts, whole: Shape, part: Shape) -> list[tuple[int, int]] | None:
    """Pair the axes that a strided slice takes in full and in order with their places in `part`.

    Their bounds lie at or beyond the ends, and so they also take all of a shorter axis.
    """
    strides = facts.constant(3)
    if strides is None:
        return None
    masks = [facts.integer(f"{name}_mask") for name in ("ellipsis", "new_axis", "shrink_axis")]
    entries = [
        (stride, *(mask >> place & 1 for mask in masks))
        for place, stride in enumerate(np.ravel(strides))
    ]
    unnamed = len(whole) - sum(not (is_ellipsis or is_new) for _, is_ellipsis, is_new, _ in entries)
    given, made, pairs = iter(range(len(whole))), iter(range(len(part))), []
    for stride, is_ellipsis, is_new, is_dropped in entries:
        if is_ellipsis:
            pairs += [(next(given), next(made)) for _ in range(unnamed)]
        elif is_new:
            next(made)
        elif is_dropped:
            next(given)
        else:
            axis, place = next(given), next(made)
            if stride > 0 and whole[axis] == part[place]:
                pairs.append((axis, place))
    return [*pairs, *zip(given, made, strict=True)]


def _of_images(facts: Facts) -> Axes | None:
    """Label the batch, unless a window spans it or a fused kernel adds a second image."""
    node = facts.node
    window = [size for key in ("ksize", "ksizes", "strides") for size in node.integers(key)[:1]]
    has_second_image = node.op == "_FusedConv2D" and any(len(s) > 1 for s in facts.given[2:])
    if max(window, default=1) > 1 or has_second_image:
        return None
    return _keeping(facts, _in_place([0, *_pointwise_axes(facts)]), _BATCHED[node.op])


def _of_filter_gradient(facts: Facts) -> Axes:
    """Label the axes that the convolution has labels for. They are summed over."""
    letters = [(axis, None, axis, None) for axis in (0, *_pointwise_axes(facts))]
    return axes.shared([*map(len, facts.given), len(facts.made[0])], letters)


def _pointwise_axes(facts: Facts) -> list[int]:
    """Return the axes of a convolution's images along which it reads one pixel for each pixel."""
    node = facts.node
    if "Conv" not in node.op or any(node.integers("explicit_paddings")):
        return []
    kernel = facts.made[0] if node.op in _FILTER_GRADIENTS else facts.given[1]
    first, strides = 2 if node.text("data_format").startswith("NC") else 1, node.integers("strides")
    return [axis for axis, size in enumerate(kernel[:-2], first) if size == strides[axis] == 1]


def _each(ops: Iterable[str], rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(ops, rule)


_RULES: dict[str, Rule] = {
    **_each((*SAME_SHAPE, *_ALSO_ELEMENT_BY_ELEMENT), _of_elementwise),
    **_each(RESHAPES, _of_reshape),
    **_each(_REDUCTIONS, _of_reduction),
    **_each(("LogSoftmax", "Softmax", "TopKV2"), _along_last_axis),
    **_each(("MatrixDiagPartV3", "MatrixDiagV3"), _of_diagonal),
    **_each(("ScatterNd", "UnsortedSegmentSum"), _of_scattering),
    **_each(("ConcatV2", "Cumprod", "Cumsum", "ReverseV2", "Roll"), _along_named_axes),
    **_each(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "MatMul"), _of_product),
    **_each(("MirrorPad", "PadV2", "Split"), _of_cropping),
    # XLA pairs up normal numbers along an axis that depends on the shape, so they stay whole.
    "StatelessRandomUniformV2": _of_draw,
    **_each(_BATCHED, _of_images),
    **_each(_FILTER_GRADIENTS, _of_filter_gradient),
    "BiasAdd": _of_bias,
    "BiasAddGrad": _of_bias_gradient,
    "Bitcast": _of_bitcast,
    "BroadcastTo": _of_broadcast,
    "Einsum": _of_einsum,
    "Fill": _of_fill,
    "GatherNd": _of_picking,
    "GatherV2": _of_gather,
    "InTopKV2": lambda facts: Axes(("a_", "a"), ("a",)),
    "MatrixBandPart": _of_band,
    "OneHot": _of_one_hot,
    "Pack": _of_pack,
    "Pad": _of_pad,
    "Select": _of_select,
    "Slice": _of_slice,
    "SoftmaxCrossEntropyWithLogits": _of_cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _of_sparse_cross_entropy,
    "SplitV": _of_uneven_split,
    "StridedSlice": _of_strided_slice,
    "StridedSliceGrad": _of_strided_slice_gradient,
    "Tile": _of_tile,
    "Transpose": _of_transpose,
    "Unpack": _of_unpack,
    "_FusedMatMul": _of_fused_product,
}
