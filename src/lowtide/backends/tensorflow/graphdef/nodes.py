"""Reading NodeDefs, which name their inputs differently in a graph and in a function."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from lowtide.backends.protocol import CUT
from lowtide.backends.tensorflow import private
from lowtide.graph.dependencies import depth_first

Port = tuple[str, int]
"""A node's name and the index of one of its outputs."""

Library = Mapping[str, Any]
"""FunctionDefs by name."""

LINK = "lowtide_link"
"""Starts the names of the nodes through which devices pass each other tensors."""

KEEP = "_grappler_do_not_remove"

READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}


@dataclass(frozen=True, slots=True)
class Node:
    """A NodeDef with its edges parsed."""

    proto: Any
    name: str
    op: str
    inputs: tuple[Port, ...]
    after: tuple[str, ...]

    @property
    def sources(self) -> list[str]:
        """The nodes that it follows."""
        return [*(name for name, _ in self.inputs), *self.after]

    # Indexing a proto's attributes would add a missing one, so each of these looks first.

    def text(self, attribute: str) -> str:
        """Return a string attribute, or "" if the node leaves it out."""
        return self.proto.attr[attribute].s.decode() if attribute in self.proto.attr else ""

    def integers(self, attribute: str) -> list[int]:
        """Return a list attribute, which is empty if the node leaves it out."""
        return list(self.proto.attr[attribute].list.i) if attribute in self.proto.attr else []

    def flag(self, attribute: str, default: bool = False) -> bool:
        """Return a boolean attribute, or `default` if the node leaves it out."""
        return self.proto.attr[attribute].b if attribute in self.proto.attr else default


@dataclass(frozen=True)
class Body:
    """A graph or a function: nodes in an order that runs, with arguments and results."""

    nodes: list[Node]
    arguments: list[str]
    results: list[Port]


def new_node(name: str, op: str, **attributes: Any) -> Any:
    return tf.compat.v1.NodeDef(name=name, op=op, attr=attributes)


def call_node(name: str, function: str, given: Sequence[int], made: Sequence[int]) -> Any:
    """Make a node that calls a function with these types."""
    node = new_node(name, "StatefulPartitionedCall")
    node.attr["f"].func.name = function
    for key, dtypes in (("Tin", given), ("Tout", made)):
        node.attr[key].list.type[:] = dtypes
        node.attr[key].list.SetInParent()
    return node


def attribute_type(dtype: Any) -> Any:
    return tf.compat.v1.AttrValue(type=tf.as_dtype(dtype).as_datatype_enum)


def is_cut(proto: Any) -> bool:
    return bool(proto.op == "Identity" and proto.name.rpartition("/")[2].startswith(CUT))


def fence(name: str, dtype: Any, device: str = "") -> Any:
    """Return an Identity that Grappler neither removes nor fuses across."""
    node = new_node(name, "Identity", T=attribute_type(dtype))
    node.device, node.attr[KEEP].b = device, True
    return node


def only_reads(proto: Any, position: int) -> bool:
    """Whether a node leaves alone the resource that it takes at this position."""
    marked = "_read_only_resource_inputs"
    return proto.op in READS or (marked in proto.attr and position in proto.attr[marked].list.i)


def parse_port(text: str) -> Port:
    name, _, index = text.partition(":")
    return name, int(index or 0)


def library_of(graph_def: Any) -> dict[str, Any]:
    return {function.signature.name: function for function in graph_def.library.function}


def signature(op: str, library: Library) -> Any:
    return library[op].signature if op in library else private.op_definition(op)


def outputs(proto: Any, library: Library) -> list[tuple[str, int]]:
    """Return, for each output, its label inside a function (such as "z:0") and its dtype."""
    labelled = []
    for argument in signature(proto.op, library).output_arg:
        if argument.type_list_attr:
            types = list(proto.attr[argument.type_list_attr].list.type)
        else:
            count = proto.attr[argument.number_attr].i if argument.number_attr else 1
            types = [argument.type or proto.attr[argument.type_attr].type] * count
        labelled += [(f"{argument.name}:{index}", dtype) for index, dtype in enumerate(types)]
    return labelled


def has_declared_types(proto: Any) -> bool:
    """Whether an operation's definition allows a node's types, so that Python can make one like it.

    Grappler also makes nodes that only oneDNN's later pass accepts, as for bfloat16 convolutions.
    """
    return all(
        proto.attr[each.name].type in each.allowed_values.list.type
        for each in private.op_definition(proto.op).attr
        if each.type == "type" and each.HasField("allowed_values") and each.name in proto.attr
    )


def has_functions(proto: Any, library: Library) -> bool:
    """Whether a node is a call, or runs functions as a cond and a loop do."""
    return proto.op in library or any(function_references(proto, library))


def function_references(proto: Any, library: Library) -> Iterator[Any]:
    """Yield the attribute values, each with a `name`, through which a node calls functions."""
    for attribute in signature(proto.op, library).attr:
        if attribute.type == "func":
            yield proto.attr[attribute.name].func
        elif attribute.type == "list(func)":
            yield from proto.attr[attribute.name].list.func


def called_functions(protos: Iterable[Any], library: Library) -> list[str]:
    """Return the library functions that these nodes call, directly or not."""

    def callees(protos: Iterable[Any]) -> list[str]:
        names = []
        if library:
            for proto in protos:
                names += [proto.op, *(found.name for found in function_references(proto, library))]
        return [name for name in names if name in library]

    return list(depth_first(callees(protos), lambda name: callees(library[name].node_def), set()))


def graph_body(
    graph_def: Any, arguments: list[str], results: list[Port], order: Sequence[str] = ()
) -> Body:
    """Return a GraphDef's nodes, following the names in `order` where they exist."""
    nodes = {
        proto.name: _parse(proto, parse_port) for proto in graph_def.node if proto.op != "_Arg"
    }
    for name in arguments:
        nodes.pop(name, None)
    return Body(needed(nodes, [*order, *nodes]), arguments, results)


def function_body(function: Any, library: Library) -> Body:
    protos = {proto.name: proto for proto in function.node_def}

    def port(text: str) -> Port:
        name, _, label = text.partition(":")
        if name not in protos:
            return name, 0
        return name, [known for known, _ in outputs(protos[name], library)].index(label)

    nodes = {name: _parse(proto, port) for name, proto in protos.items()}
    arguments = [argument.name for argument in function.signature.input_arg]
    results = [port(function.ret[result.name]) for result in function.signature.output_arg]
    return Body(needed(nodes, nodes), arguments, results)


def _parse(proto: Any, port: Any) -> Node:
    edges = list(proto.input)
    inputs = tuple(port(edge) for edge in edges if edge[0] != "^")
    return Node(proto, proto.name, proto.op, inputs, tuple(e[1:] for e in edges if e[0] == "^"))


def needed(
    nodes: Mapping[str, Node], goals: Iterable[str], known: Iterable[str] = ()
) -> list[Node]:
    """Return the goals that exist and all that they follow, in an order that runs."""

    def needs(name: str) -> list[str]:
        return [other for other in nodes[name].sources if other in nodes]

    wanted = (name for name in goals if name in nodes)
    return [nodes[name] for name in depth_first(wanted, needs, set(known))]
