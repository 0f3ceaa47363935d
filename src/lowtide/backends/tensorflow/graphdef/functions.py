"""Assembles nodes into a function that the runtime can call."""

import itertools
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.graphdef import directives, nodes
from lowtide.backends.tensorflow.graphdef.nodes import Library, Node, Port
from lowtide.graph.dependencies import depth_first

_STREAM_STRIDE = 2**32  # op seeds are below 2**31, so streams never meet
_serial = itertools.count()

ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""A variable with this name is new on every run, and is freed with its handle."""


class Assembler:
    """Builds one FunctionDef. Tensors are strings in a function's own notation."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.definition = private.FunctionDef()
        self._suffix = f"_lowtide_{next(_serial)}"
        self._names: Counter[str] = Counter()

    def argument(self, dtype: int) -> str:
        name = f"lowtide_in_{len(self.definition.signature.input_arg)}"
        self.definition.signature.input_arg.add(name=name, type=dtype)
        return name

    def result(self, tensor: str, dtype: int) -> None:
        name = f"lowtide_out_{len(self.definition.signature.output_arg)}"
        self.definition.signature.output_arg.add(name=name, type=dtype)
        self.definition.ret[name] = tensor

    def require(self, name: str) -> None:
        """Make a node run even if no result depends on it."""
        if name not in self.definition.control_ret:
            self.definition.signature.control_output.append(name)
        self.definition.control_ret[name] = name

    def add(self, template: Any, inputs: Iterable[str], after: Iterable[str] = ()) -> Any:
        """Return a copy of the NodeDef `template` with new edges and a name of its own."""
        proto = self.definition.node_def.add()
        proto.CopyFrom(template)
        proto.attr.pop("_class", None)
        while self._names[proto.name]:
            proto.name = f"{template.name}/again_{self._names[template.name]}"
            self._names[template.name] += 1
        self._names[proto.name] = 1
        proto.input[:] = [*inputs, *(f"^{name}" for name in dict.fromkeys(after))]
        return proto

    def constant(self, value: Any, dtype: Any, device: str = "") -> str:
        tensor = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(value, tf.as_dtype(dtype)))
        node = nodes.new_node("constant", "Const", dtype=nodes.attribute_type(dtype), value=tensor)
        node.device = device
        return f"{self.add(node, []).name}:output:0"

    def tensors(self, proto: Any) -> list[str]:
        return [f"{proto.name}:{label}" for label, _ in nodes.outputs(proto, self.library)]

    def finish(self, stream: int, optimize: bool, inline: bool = False) -> private.Function:
        """Register the function, with private copies of the functions that it calls.

        One that is not optimised follows a plan, and one that is inlined is a piece of a step.
        Either has to compute just what its nodes say, since other functions repeat or continue it.
        """
        self.definition.signature.name = f"step{self._suffix}"
        self.definition.signature.is_stateful = True
        self.definition.attr["_noinline"].b = not inline
        bodies = {}
        for name in nodes.called_functions(self.definition.node_def, self.library):
            bodies[name] = private.FunctionDef()
            bodies[name].CopyFrom(self.library[name])
            bodies[name].signature.name += self._suffix
        interpreted = directives.outside_xla(self.definition, bodies)
        if not private.is_compiling():
            directives.lower_control_flow(interpreted)
        if inline or not optimize:
            directives.forbid_clustering(interpreted)
            for body in bodies.values():
                directives.keep_implementation(body, self._suffix)
        for function in (self.definition, *bodies.values()):
            for proto in function.node_def:
                self._localize(proto, stream)
        return private.Function(self.definition, list(bodies.values()), optimize)

    def finish_compiled(self) -> tuple[private.Function, Any]:
        """Register the function for XLA. Also return a FunctionDef by which others can call it."""
        self.definition.attr[private.MUST_COMPILE].b = True
        # Finishing renames the functions that it calls, which a caller's assembler does once more.
        definition = private.FunctionDef()
        definition.CopyFrom(self.definition)
        function = self.finish(0, optimize=False)
        definition.signature.name, definition.signature.is_stateful = function.name, True
        definition.attr["_noinline"].b = True
        return function, definition

    def _localize(self, proto: Any, stream: int) -> None:
        # A seeded kernel starts its stream afresh in every new function.
        if stream and is_seeded(proto):
            proto.attr["seed2"].i += stream * _STREAM_STRIDE
        if self.library:
            for reference in nodes.function_references(proto, self.library):
                reference.name += self._suffix if reference.name in self.library else ""
            if proto.op in self.library:
                proto.op += self._suffix


def opaque(concrete: Any) -> private.Function:
    """Return a traced function that stays one operation, with all its results, in any graph."""
    assembler = Assembler(nodes.library_of(concrete.graph.as_graph_def()))
    assembler.definition.CopyFrom(concrete.function_def)
    assembler.definition.attr["_nospecialize"].b = True
    return assembler.finish(0, optimize=True)


def leading_to(concrete: Any, results: Sequence[tf.Tensor]) -> private.Function:
    """Return the part of a traced function from which values flow into `results`."""
    graph_def, ports = concrete.graph.as_graph_def(), [nodes.parse_port(t.name) for t in results]
    body = nodes.graph_body(graph_def, [tensor.op.name for tensor in concrete.inputs], ports)
    by_name = {node.name: node for node in body.nodes}
    needed = depth_first(
        (name for name, _ in ports),
        lambda name: (other for other, _ in by_name[name].inputs if other in by_name),
        set(),
    )
    assembler = Assembler(nodes.library_of(graph_def))
    tensors = {
        (t.op.name, 0): assembler.argument(t.dtype.as_datatype_enum) for t in concrete.inputs
    }
    copy_nodes(assembler, [by_name[name] for name in needed], tensors)
    for port, result in zip(ports, results, strict=True):
        assembler.result(tensors[port], result.dtype.as_datatype_enum)
    return assembler.finish(0, optimize=True, inline=True)


def box(assembler: Assembler, tensor: str, dtype: int) -> tuple[str, str]:
    """Return a new variable that holds `tensor`: its handle, and the node that fills it."""
    variable = nodes.new_node("box", "VarHandleOp", dtype=nodes.attribute_type(dtype))
    variable.attr["shared_name"].s = ANONYMOUS
    variable.attr["shape"].shape.unknown_rank = True
    handle = f"{assembler.add(variable, []).name}:resource:0"
    return handle, assign(assembler, handle, tensor, dtype, ())


def assign(assembler: Assembler, handle: str, tensor: str, dtype: int, after: Any) -> str:
    assignment = nodes.new_node("fill", "AssignVariableOp", dtype=nodes.attribute_type(dtype))
    name: str = assembler.add(assignment, [handle, tensor], after).name
    assembler.require(name)
    return name


def copy_nodes(assembler: Assembler, body: Sequence[Node], tensors: dict[Port, str]) -> None:
    """Add nodes as they are, recording their outputs in `tensors`."""
    for node in body:
        after = [tensors[name, -1] for name in node.after if (name, -1) in tensors]
        proto = assembler.add(node.proto, [tensors[port] for port in node.inputs], after)
        tensors[node.name, -1] = proto.name
        tensors.update(((node.name, i), text) for i, text in enumerate(assembler.tensors(proto)))


def random_nodes(graph_def: Any) -> Iterator[Any]:
    """Yield the stateful random operations of a graph and of its library."""
    return (proto for proto in _all_nodes(graph_def) if "seed2" in proto.attr)


def is_seeded(proto: Any) -> bool:
    return "seed2" in proto.attr and bool(proto.attr["seed"].i or proto.attr["seed2"].i)


def seed_all(graph_def: Any) -> None:
    """Give unseeded random operations a seed, so that two functions draw the same numbers."""
    for proto in random_nodes(graph_def):
        if not is_seeded(proto):
            proto.attr["seed"].i = 1 + secrets.randbits(30)
    # From the same seed, XLA would draw other numbers in whichever function it clusters.
    directives.forbid_clustering(
        proto for proto in _all_nodes(graph_def) if directives.is_stateless_draw(proto.op)
    )


def _all_nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def
