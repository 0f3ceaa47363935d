"""Along which axes each of TensorFlow's operations can run in slices."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow.graphdef.nodes import Node
from lowtide.backends.tensorflow.graphdef.shapes import Spec
from lowtide.backends.tensorflow.kernels.table import (
    RESHAPES,
    SAME_SHAPE,
    is_element_by_element,
    kind_of,
)
from lowtide.graph import axes
from lowtide.graph.axes import WHOLE, Axes, Combine, Shape

RESHAPING = (*RESHAPES, "EnsureShape")
"""A slice of these is a reshape of their input's slice."""

SHAPE_INPUTS = {
    **dict.fromkeys(("AvgPoolGrad", "Conv2DBackpropInput", "Fill", "StatelessRandomUniformV2"), 0),
    **dict.fromkeys(("BroadcastTo", "Conv2DBackpropFilter", "Tile"), 1),
    "Slice": 2,
}
"""The input that gives an operation the shape of its result."""

_MOST_AXES = 6  # slicing a factor adds two, and the kernels for slices take eight
_PHILOX = (1, 3)  # by name, and as every device's own choice
_COMBINED: dict[str, Combine] = {"Sum": "sum", "Mean": "mean", "Max": "max", "Min": "min"}
_ALSO_ELEMENT_BY_ELEMENT = (
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "ClipByValue", "IsFinite", "IsNan", "OnesLike"),
    *("Xdivy", "Xlog1py", "Xlogy", "ZerosLike"),
)
# These leave an axis alone if it keeps its size. The number is the place of their data.
_CROPPING = {"Pad": 0, "PadV2": 0, "Slice": 0, "Split": 1, "SplitV": 0, "StridedSlice": 0}
# For each operation on images: which inputs, and whether the output, start with the batch.
_BATCHED = {
    **dict.fromkeys(("AvgPool", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool"), (0, -1)),
    "AvgPoolGrad": (1, -1),
    "Conv2DBackpropFilter": (0, 2),
    "Conv2DBackpropInput": (2, -1),
    "MaxPoolGrad": (0, 1, 2, -1),
    "_FusedConv2D": (0, -1),
}


def axes_of(node: Node, inputs: Sequence[Spec], outputs: Sequence[Spec], last: Any) -> Axes | None:
    """Label a node's axes, or return None if it is not in the table.

    `last` is the value of its last input, if that is a constant.
    """
    given, made = (tuple(spec.shape for spec in specs) for specs in (inputs, outputs))
    if not (given and made) or max(map(len, (*given, *made))) > _MOST_AXES:
        return None
    if node.op == "SparseSoftmaxCrossEntropyWithLogits":
        return Axes(("a_", "a"), ("a", "a_"))
    if node.op == "SoftmaxCrossEntropyWithLogits" and given[0] == given[1]:
        return Axes(("a_", "a_"), ("a", "a_"))
    if node.op in _CROPPING:
        return _of_cropping(node, given, made, last)
    if len(made) > 1 or (node.op == "Mean" and not tf.as_dtype(outputs[0].dtype).is_floating):
        return None
    found = _of_data(node, given, made[0], last)
    return found and found.with_settings(given[len(found.inputs) :])


def settings_of(op: str, count: int) -> range:
    """Return the places of the inputs that may configure an operation with that many inputs."""
    if is_element_by_element(op) or op in ("Fill", *_ALSO_ELEMENT_BY_ELEMENT):
        return range(0)
    return range(1) if op == "Split" else range(1, count)


def shape_input(op: str, given: Shape, made: Shape) -> Shape:
    """Return what an operation of SHAPE_INPUTS is told, to make this shape from its first input."""
    if op == "Tile":
        return tuple(new // old for old, new in zip(given, made, strict=True))
    return made


def _of_data(node: Node, given: tuple[Shape, ...], made: Shape, last: Any) -> Axes | None:
    """Label the leading inputs, which hold data. Any others configure the operation."""
    op, rank = node.op, len(given[0])
    if op.startswith("BiasAdd") and node.text("data_format").startswith("NC"):
        return None
    if is_element_by_element(op) or op in (*SAME_SHAPE, *_ALSO_ELEMENT_BY_ELEMENT):
        return axes.elementwise(given, made)
    if op in RESHAPES:
        return axes.reshaped(given[0], made)
    if op in _BATCHED:
        return _of_images(node, given, made)
    match op:
        case "Bitcast" if given[0] == made:
            return axes.elementwise(given, made)
        case "Softmax" | "LogSoftmax":
            return axes.along((rank,), (rank - 1,))
        case "MatMul" | "BatchMatMul" | "BatchMatMulV2" | "BatchMatMulV3":
            left = "km" if node.flag("transpose_a") or node.flag("adj_x") else "mk"
            right = "nk" if node.flag("transpose_b") or node.flag("adj_y") else "kn"
            return axes.einsum(f"...{left},...{right}->...mn", given, made)
        case "_FusedMatMul" if list(map(len, given)) == [2, 2, 1]:  # its bias is added once
            left = "_m" if node.flag("transpose_a") else "m_"
            return Axes((left, "n_" if node.flag("transpose_b") else "_n", "n"), ("mn",))
        case "Einsum":
            return axes.einsum(node.text("equation"), given, made)
        case "BiasAddGrad":
            return axes.reduction(rank, tuple(range(rank - 1)), False, "sum")
        case "BroadcastTo":
            return axes.placed(given[0], made, tuple(range(len(made) - rank, len(made))))
        case "Tile" if all(old in (1, new) for old, new in zip(given[0], made, strict=True)):
            return axes.placed(given[0], made, tuple(range(rank)))
        case "Fill":
            return axes.filled(len(made))
        case "StatelessRandomUniformV2" if given[2] == (2,) and last in _PHILOX:
            return axes.filled(len(made))
        case "OneHot" if node.proto.attr["axis"].i in (-1, rank):
            return axes.shared((rank, rank + 1), [(axis, axis) for axis in range(rank)])
    if last is None or len(given) < 2 or not rank:
        return None
    return _with_named_axes(node, given, made, tuple(int(a) % rank for a in last.reshape(-1)))


def _with_named_axes(
    node: Node, given: tuple[Shape, ...], made: Shape, named: Shape
) -> Axes | None:
    """Label an operation whose last input lists axes."""
    op, rank = node.op, len(given[0])
    if kind_of(op) == "reduce" or op in ("ArgMax", "ArgMin"):
        return axes.reduction(rank, named, node.flag("keep_dims"), _COMBINED.get(op))
    if op == "Transpose":
        return axes.placed(given[0], made, tuple(map(named.index, range(rank))))
    if op in ("ConcatV2", "Cumprod", "Cumsum", "ReverseV2"):
        return axes.along((rank,) * (len(given) - 1), named)
    if op == "GatherV2":
        (axis,), indices = named, len(given[1])
        batch = node.proto.attr["batch_dims"].i if "batch_dims" in node.proto.attr else 0
        batch += indices if batch < 0 else 0
        letters: list[tuple[int | None, ...]] = [(place,) * 3 for place in range(batch)]
        letters += [(None, place, axis + place - batch) for place in range(batch, indices)]
        return axes.shared((rank, indices, len(made)), letters)
    return None


def _of_cropping(
    node: Node, given: tuple[Shape, ...], made: tuple[Shape, ...], last: Any
) -> Axes | None:
    data = given[_CROPPING[node.op]]
    if node.op == "StridedSlice":
        masks = (node.proto.attr[key].i for key in ("new_axis_mask", "shrink_axis_mask"))
        if any(masks) or last is None or last.min() < 0:
            return None
    changed = tuple(a for a, size in enumerate(data) if any(shape[a] != size for shape in made))
    (letters,) = axes.along((len(data),), changed).outputs
    inputs = [WHOLE * len(shape) for shape in given]
    inputs[_CROPPING[node.op]] = letters
    return Axes(tuple(inputs), (letters,) * len(made)) if changed else None


def _of_images(node: Node, given: tuple[Shape, ...], made: Shape) -> Axes | None:
    window = node.integers("ksize")[:1] + node.integers("strides")[:1]
    has_second_image = node.op == "_FusedConv2D" and any(len(shape) > 1 for shape in given[2:])
    if max(window, default=1) > 1 or has_second_image:
        return None
    places = (0 if place in _BATCHED[node.op] else None for place in (*range(len(given)), -1))
    return axes.shared([*map(len, given), len(made)], [tuple(places)])
