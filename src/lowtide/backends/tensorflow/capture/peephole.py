"""Rewrites of TensorFlow's nodes that spare large temporaries, or make a repeat cheaper."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from lowtide.backends.tensorflow.graphdef.nodes import Body, Node, Port, attribute_type, needed
from lowtide.backends.tensorflow.graphdef.shapes import Dims, is_known
from lowtide.backends.tensorflow.kernels.footprints import has_slow_activation

_BROADCASTING = {"Mul", "RealDiv", "AddV2", "Sub"}
_SIGN_ONLY = {"ReluGrad", "LeakyReluGrad"}
_HIGHEST_RANK = 5  # of a broadcast that the kernels implement
_WORTHWHILE_ELEMENTS = 8192


def polish(
    body: Body,
    shapes: dict[str, list[Dims]],
    keep: Collection[str],
    onednn: bool,
    is_open: bool = False,
) -> Body:
    """Apply TensorFlow's own small rewrites, each of which saves a copy or keeps accuracy.

    `shapes` gains the new nodes. Nodes in `keep` stay even if nothing uses them. `onednn` says
    whether the plain step runs oneDNN's kernels. If the body `is_open`, `shapes` are only those of
    one call, and the result holds for others too.
    """
    body = _without_bundles(body, shapes)
    editor = _Editor(body, shapes, onednn, is_open)
    for node in body.nodes:
        editor.nodes[node.name] = editor.rewrite(node)
    live = needed(editor.nodes, (*keep, *(name for name, _ in body.results)))
    order = sorted((node.name for node in live), key=editor.position.__getitem__)
    return replace(body, nodes=needed(editor.nodes, order))


def _without_bundles(body: Body, shapes: dict[str, list[Dims]]) -> Body:
    """Connect the readers of each IdentityN to its inputs.

    An inlined call or a custom gradient leaves an IdentityN, which ties tensors together.
    """
    nodes: list[Node] = []
    moved: dict[Port, Port] = {}
    for node in body.nodes:
        if any(port in moved for port in node.inputs):
            node = replace(node, inputs=tuple(moved.get(port, port) for port in node.inputs))
        if node.op == "IdentityN":
            for index, dtype in enumerate(node.proto.attr["T"].list.type):
                name, source = f"{node.name}/part_{index}", node.inputs[index : index + 1]
                part = _node(node, name, "Identity", source, T=attribute_type(dtype))
                nodes.append(replace(part, after=node.after))
                moved[node.name, index], shapes[name] = (name, 0), [shapes[node.name][index]]
            node = replace(_node(node, node.name, "NoOp", (), T=None), after=node.after)
        nodes.append(node)
    return replace(body, nodes=nodes, results=[moved.get(port, port) for port in body.results])


class _Editor:
    def __init__(
        self, body: Body, shapes: dict[str, list[Dims]], onednn: bool, is_open: bool
    ) -> None:
        self.shapes, self.is_open = shapes, is_open
        self.fused_gradients = {
            node.inputs[2] for node in body.nodes if onednn and node.op == "Conv2DBackpropFilter"
        }
        """Those from which the plain step makes a filter's and a bias's gradient in one kernel."""
        self.nodes: dict[str, Node] = {}
        self.position = {node.name: index for index, node in enumerate(body.nodes)}
        self.users: dict[Port, list[int]] = defaultdict(list)
        for index, node in enumerate(body.nodes):
            for port in node.inputs:
                self.users[port].append(index)
        self.narrow: dict[Port, Port] = {}
        """For a tensor that only repeats a smaller one, that smaller one."""

    def rewrite(self, node: Node) -> Node:
        if node.op == "_FusedMatMul":
            return self._activation_apart(node)
        if node.op == "Transpose":
            return self._transposed_product(node)
        if node.op == "BiasAddGrad" and node.inputs[0] in self.fused_gradients:
            return self._accurate_sum(node)
        if node.op not in (*_BROADCASTING, *_SIGN_ONLY, "Tile", "BroadcastTo", "AddN"):
            return node
        shape = self._shape((node.name, 0))
        if (
            node.after
            or not all(is_known(self.shapes[name][i]) for name, i in (*node.inputs, (node.name, 0)))
            or np.prod(shape) < _WORTHWHILE_ELEMENTS
            or not tf.as_dtype(node.proto.attr["T"].type).is_floating
        ):
            return node
        if node.op in _SIGN_ONLY:
            return self._with_mask(node)
        if self.is_open or len(shape) > _HIGHEST_RANK:
            return node
        if node.op in ("Tile", "BroadcastTo"):
            source = self._shape(node.inputs[0])
            if all(
                size in (1, full) for size, full in zip(source[::-1], shape[::-1], strict=False)
            ):
                self.narrow[node.name, 0] = self.narrow.get(node.inputs[0], node.inputs[0])
            return node
        if not any(port in self.narrow for port in node.inputs):
            return node
        if node.op != "AddN":
            return self._broadcast_late(node, node.op, [self.narrow.get(p, p) for p in node.inputs])
        wide = [port for port in node.inputs if port not in self.narrow]
        total, *terms = [self.narrow[port] for port in node.inputs if port in self.narrow]
        for term in terms:
            total = self._add(node, "AddV2", [total, term])
        if len(wide) > 1:
            wide = [self._add(node, "AddN", wide, N=tf.compat.v1.AttrValue(i=len(wide)))]
        return self._broadcast_late(node, "AddV2" if wide else "Identity", [*wide, total])

    def _broadcast_late(self, node: Node, op: str, inputs: list[Port]) -> Node:
        """Run an element-wise operation on its operands as they were before broadcasting.

        The gradient of a mean tiles a vector to full size and only then scales and adds it.
        """
        shape = self._shape((node.name, 0))
        if np.broadcast_shapes(*map(self._shape, inputs)) == shape:
            return _node(node, node.name, op, inputs)
        small = self.narrow[node.name, 0] = self._add(node, op, inputs)
        target = self._constant(node, np.array(shape, np.int32))
        return _node(node, node.name, "BroadcastTo", [small, target], Tidx=attribute_type(tf.int32))

    def _activation_apart(self, node: Node) -> Node:
        if not has_slow_activation(node):
            return node
        *fused, activation = node.proto.attr["fused_ops"].list.s
        product = _node(node, f"{node.name}/product", node.op, node.inputs, **node.proto.attr)
        product.proto.attr["fused_ops"].list.s[:] = fused
        self.nodes[product.name] = replace(product, after=node.after)
        self.shapes[product.name] = self.shapes[node.name]
        self.position[product.name] = self.position[node.name]
        return _node(node, node.name, activation.decode(), [(product.name, 0)])

    def _accurate_sum(self, node: Node) -> Node:
        """Replace a bias's gradient in bfloat16 with a Sum.

        oneDNN's fused kernel and Sum add bfloat16 in float32. BiasAddGrad alone does not.
        """
        if node.proto.attr["T"].type != tf.bfloat16.as_datatype_enum:
            return node
        is_first = node.proto.attr["data_format"].s == b"NCHW"
        axes = self._constant(node, np.array([0, 2, 3] if is_first else [0, 1, 2], np.int32))
        total = _node(node, node.name, "Sum", [*node.inputs, axes], Tidx=attribute_type(tf.int32))
        return replace(total, after=node.after)

    def _transposed_product(self, node: Node) -> Node:
        """Fold a transpose into the product that it follows.

        The transpose of a product is the product of the transposes, which takes no copy.
        """
        product, order = (self.nodes.get(name) for name, _ in node.inputs)
        if not (product and order) or (product.op, order.op) != ("BatchMatMulV2", "Const"):
            return node
        axes, attributes = tf.make_ndarray(order.proto.attr["value"].tensor), product.proto.attr
        if (
            node.after
            or product.after
            or len(self.users[product.name, 0]) > 1
            or not tf.as_dtype(attributes["T"].type).is_floating
            or list(axes) != [*range(len(axes) - 2), len(axes) - 1, len(axes) - 2]
        ):
            return node
        swapped = _node(product, node.name, product.op, product.inputs[::-1], **attributes)
        swapped.proto.attr["adj_x"].b = not attributes["adj_y"].b
        swapped.proto.attr["adj_y"].b = not attributes["adj_x"].b
        return swapped

    def _with_mask(self, node: Node) -> Node:
        """Keep a byte an element where the backward pass needs only an activation's sign."""
        gradient, features = node.inputs
        made, here = self.position.get(features[0]), self.position[node.name]
        others = [user for user in self.users[features] if user != here]
        if made is None or max(others, default=made) > (made + here) / 2:
            return node
        dtype = tf.as_dtype(node.proto.attr["T"].type)
        zero = self._constant(node, np.zeros((), dtype.as_numpy_dtype))
        mask = self._add(node, "Greater", [features, zero])
        self.position[mask[0]] = made
        types = {"SrcT": attribute_type(tf.bool), "DstT": attribute_type(dtype), "T": None}
        signs = self._add(node, "Cast", [mask], Truncate=tf.compat.v1.AttrValue(b=False), **types)
        return replace(node, inputs=(gradient, signs))

    def _shape(self, port: Port) -> tuple[int, ...]:
        return self.shapes[port[0]][port[1]] or ()

    def _constant(self, like: Node, value: np.ndarray) -> Port:
        tensor = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(value))
        port = self._add(like, "Const", [], T=None, dtype=attribute_type(value.dtype), value=tensor)
        self.shapes[port[0]] = [value.shape]
        return port

    def _add(self, like: Node, op: str, inputs: Sequence[Port], **attributes: Any) -> Port:
        name = f"{like.name}/{op}_{len(self.nodes)}"
        self.nodes[name] = _node(like, name, op, inputs, **attributes)
        self.shapes[name] = [np.broadcast_shapes(*map(self._shape, inputs))]
        self.position[name] = self.position[like.name]
        return name, 0


def _node(like: Node, name: str, op: str, inputs: Sequence[Port], **attributes: Any) -> Node:
    """Return a node with the device and, unless `T=None`, the dtype of `like`."""
    attributes = {"T": like.proto.attr["T"], **attributes}
    given = {key: value for key, value in attributes.items() if value is not None}
    proto = tf.compat.v1.NodeDef(name=name, op=op, device=like.proto.device, attr=given)
    return Node(proto, name, op, tuple(inputs), ())
