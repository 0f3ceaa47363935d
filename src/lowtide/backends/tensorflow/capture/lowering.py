"""Turns TensorFlow nodes into the framework-free graph."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow.devices import HOST_DEVICE, Device
from lowtide.backends.tensorflow.graphdef import nodes, shapes
from lowtide.backends.tensorflow.graphdef.control_flow import Outcome, Summary, summarize
from lowtide.backends.tensorflow.graphdef.effects import has_effect
from lowtide.backends.tensorflow.graphdef.nodes import Body, Library, Node, Port
from lowtide.backends.tensorflow.graphdef.shape_inference import body_shapes
from lowtide.backends.tensorflow.graphdef.shapes import RESOURCE, VARIANT, Dims, Spec
from lowtide.backends.tensorflow.kernels import footprints, pricing, rates, table
from lowtide.backends.tensorflow.kernels.axes import axes_of
from lowtide.backends.tensorflow.kernels.gpu_scratch import Execution, Scratch
from lowtide.backends.tensorflow.kernels.table import SMOOTH
from lowtide.graph import MADE, Graph, Op, Value
from lowtide.graph.costs import HOST_LINK, Rates
from lowtide.graph.kinds import Kind
from lowtide.planning.ordering import simulate_plain

_SPARSE = ("ResourceGather", "ResourceScatter", "ResourceSparse")
_METADATA = ("Shape", "ShapeN", "Size", "Rank")
_SAME_SHAPE = ("Identity", "IdentityN", "_UnaryOpsComposition")
_INTEGERS = (tf.int32.as_datatype_enum, tf.int64.as_datatype_enum)
_GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")
_CONSTANT_ELEMENTS = 16
_NOTABLE_BYTES = 32 * 1024
_MADE_AS = {"sum": "AddV2", "concat": "ConcatV2"}


@dataclass(frozen=True)
class Argument:
    spec: Spec
    """For a resource handle, the variable behind it."""
    resource: bool = False
    constant: Any = None
    counted: bool = False
    """Whether pushing it onto a tensor list keeps nothing new alive."""
    device: str = ""
    """Where it is, if that is not the device that the budget is about."""
    is_exact: bool = False
    """Whether its shape is certain, and no estimate."""


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    body: Body
    """`Op.source` indexes its nodes."""
    arguments: list[int]
    """The value for each of the body's arguments."""
    storage: dict[int, int]
    """For each resource handle, the value that it refers to."""
    constants: dict[int, Any]
    stored: set[int]
    """The values that tensor lists and optionals keep alive."""
    device: str
    inexact: set[int]
    """The values whose shapes are estimates."""
    counts: dict[tuple[str, int], int]
    """For loops of unknown length, the inputs that may give it. The keys are as in `Seen`."""
    loop_call: Callable[[Op], Any] | None = None
    """If the graph is sliced: returns the NodeDef that runs a loop, which is traced only then."""

    def spec(self, value: int) -> Spec:
        """Return a value's type in TensorFlow's terms."""
        found = self.graph.values[value]
        return Spec(shapes.dtype_number(found.dtype), found.shape)

    def node(self, op: Op) -> Node:
        """Return the node that `op` was traced from, or a new one if a pass has made it.

        A new concatenation lacks its axis, which `emitter.add_operation` gives it.
        """
        if op.source != MADE:
            return self.body.nodes[op.source]
        result = self.graph.values[op.outputs[0]]
        if op.loop and self.loop_call:
            proto = self.loop_call(op)
        else:
            proto = nodes.new_node(op.name, _MADE_AS[op.kind], T=nodes.attribute_type(result.dtype))
        proto.device = self._placements.get(op.name, result.device or self._usual_placement)
        if op.kind == "concat":
            proto.attr["N"].i = len(op.inputs)
            proto.attr["Tidx"].type = tf.int32.as_datatype_enum
        return Node(proto, op.name, proto.op, (), ())

    def type_of(self, op: Op) -> str:
        """Return the type of the node that `op` was traced from, or "" if a pass has made it."""
        return "" if op.source == MADE else self.body.nodes[op.source].op

    @cached_property
    def _placements(self) -> dict[str, str]:
        """By name. An operation that a pass puts in another's place keeps its name and device."""
        return {node.name: node.proto.device for node in self.body.nodes}

    @cached_property
    def _usual_placement(self) -> str:
        """How the traced nodes name the planned device. Usually they leave it to the runtime."""
        graph = self.graph
        own = (op for op in graph.ops if op.outputs and not graph.values[op.outputs[0]].device)
        large = (
            op for op in own if op.source != MADE and not op.effect and graph.large[op.outputs[0]]
        )
        return next((str(self.body.nodes[op.source].proto.device) for op in large), "")


@dataclass(frozen=True)
class Seen:
    """What depends on the data, as it was for one batch."""

    shapes: Mapping[Port, tuple[int, ...]] = field(default_factory=dict)
    counts: Mapping[tuple[str, int], Any] = field(default_factory=dict)
    """The whole numbers that a loop was given, by its name and the input's position."""
    axes: Mapping[str, Any] = field(default_factory=dict)
    """Those of sums, by name, where they follow from sizes that are open."""


@dataclass(frozen=True)
class Context:
    device: Device
    rates: Rates
    library: Library
    guesses: list[str] = field(default_factory=list)
    execution: Execution = "planned"
    seen: Seen = field(default_factory=Seen)


def lower(
    body: Body, arguments: Sequence[Argument], inferred: Mapping[str, list[Dims]], context: Context
) -> Lowered:
    """Describe a function's body to the planner.

    `inferred` holds output shapes by node; the traced shapes fill its gaps.
    """
    builder = _Builder(inferred, context)
    handles = [builder.add_argument(*pair) for pair in zip(body.arguments, arguments, strict=True)]
    builder.survey(body)
    for node in body.nodes:
        builder.add_node(node)
    graph = Graph(
        values=tuple(builder.values),
        ops=tuple(builder.ops),
        inputs=tuple(builder.resident),
        outputs=tuple(builder.ports[port] for port in body.results),
        allocator=context.device.allocator,
        guesses=tuple(dict.fromkeys(context.guesses)),
        small_guesses=tuple(builder.small_guesses),
    )
    return Lowered(
        graph,
        replace(body, nodes=builder.nodes),
        handles,
        builder.storage,
        builder.constants,
        builder.stored,
        context.device.name,
        builder.inexact,
        builder.counts,
    )


class _Builder:
    def __init__(self, inferred: Mapping[str, list[Dims]], context: Context) -> None:
        self.inferred, self.context = inferred, context
        self.values: list[Value] = []
        self.specs: list[Spec] = []
        self.ops: list[Op] = []
        self.nodes: list[Node] = []  # one for each operation
        self.resident: list[int] = []
        self.arguments: set[int] = set()
        self.loose_arguments: set[int] = set()
        self.ports: dict[Port, int] = {}
        self.indices: dict[str, int] = {}
        self.storage: dict[int, int] = {}  # resource handle -> what it refers to
        self.stored: set[int] = set()
        self.used: set[Port] = set()
        self.backward: set[int] = set()
        self.sparse: set[int] = set()
        self.constants: dict[int, Any] = {}
        self.estimated: set[int] = set()
        self.inexact: set[int] = set()
        self.symbols: dict[int, int] = {}
        self.counts: dict[tuple[str, int], int] = {}
        self.small_guesses: list[str] = []

    def add_argument(self, name: str, argument: Argument) -> int:
        value = self._add_resident(argument.spec, argument.spec.size, argument.device)
        if argument.resource:
            storage, value = value, self._add_resident(Spec(RESOURCE, ()), 0)
            self.storage[value] = storage
        if argument.counted or argument.resource:
            self.stored.add(self.storage.get(value, value))
        self.constants[value] = argument.constant
        self.ports[name, 0] = value
        self.arguments.add(value)
        if not argument.is_exact:
            self.loose_arguments.add(value)
        return value

    def survey(self, body: Body) -> None:
        self.used.update(body.results, *(node.inputs for node in body.nodes))
        for node in body.nodes:
            # Once a variable has been gathered from or scattered into, every read copies it.
            if node.op.startswith(_SPARSE):
                handles = (self.ports.get(port) for port in node.inputs)
                self.sparse.update(self.storage[h] for h in handles if h in self.storage)

    def add_node(self, node: Node) -> None:
        library = self.context.library
        calls = nodes.has_functions(node.proto, library)
        device = self._placement(node, calls)
        if self.context.device.gpu and not device:
            node = replace(node, inputs=tuple(map(self._fetched, node.inputs)))
        inputs = [self.ports[port] for port in node.inputs]
        given = [self.specs[value] for value in inputs]
        summary = self._summary(node, inputs) if calls else None
        made, estimated = self._output_specs(node, inputs, summary)
        sizes = [
            spec.size + footprints.hidden_bytes(node, spec, self.context.device) for spec in made
        ]
        bases = self._bases(node, inputs, given, made, device)
        constants = [self.constants.get(value) for value in inputs]
        last = self.context.seen.axes.get(node.name, constants[-1] if inputs else None)
        if summary:
            kernel, cost = footprints.Kernel("call", scratch=Scratch(summary.scratch)), summary.cost
            sizes = [max(pair) for pair in zip(sizes, summary.sizes, strict=True)]
            bases = [None if p is None else inputs[p] for p in summary.forwarded]
        elif made and None not in bases:
            kernel, cost = footprints.Kernel(table.kind_of(node.op)), 0.0
        else:
            kernel, cost = self._kernel(node, given, made, last, device)
            if made and made[0].dtype == VARIANT:
                sizes[0] = self._contents(node, inputs)
        outputs = []
        for position, (spec, size, base) in enumerate(zip(made, sizes, bases, strict=True)):
            pieces = summary.trips if summary and spec.dtype == VARIANT else None
            if summary and spec.dtype == RESOURCE:
                pieces = summary.pieces(size)
            value = self._add_value(
                Value(size, base=base, device=device, pieces=pieces or 1, dense=spec.is_dense), spec
            )
            self.ports[node.name, position] = value
            outputs.append(value)
            if base in self.storage:
                self.storage[value] = self.storage[base]
            elif spec.dtype == RESOURCE:
                self.storage[value] = self._add_resident(spec, 0, self._apart_from_gpu(device))
            if base is not None and node.op != "Bitcast":
                self.constants[value] = self.constants.get(base)
            elif summary:
                self.constants[value] = summary.constants[position]
            elif node.op in ("OptionalFromValue", "OptionalGetValue") and len(inputs) == 1:
                self.constants[value] = self.constants.get(inputs[0])
        if estimated:
            self.inexact.update(outputs)
            self._note_estimate(node, inputs, outputs)
        effect = any(s.dtype == VARIANT for s in (*given, *made)) or has_effect(node, library)
        reads, writes = self._resources(node, inputs) if effect else ((), ())
        self.indices[node.name] = len(self.ops)
        backward = bool(_GRADIENT_SCOPE.search(node.name)) or not self.backward.isdisjoint(inputs)
        # Constants and shapes may be shared with the forward pass.
        self.backward.update(
            v for v in outputs if backward and inputs and self.specs[v].dtype not in _INTEGERS
        )
        kind = _kind(node, kernel.kind, given, last)
        is_exact = self.inexact.isdisjoint((*inputs, *outputs))
        is_exact &= self.loose_arguments.isdisjoint(inputs)
        self._add_op(
            node,
            Op(
                name=node.name,
                inputs=tuple(inputs),
                outputs=tuple(outputs),
                cost=cost,
                kind=kind,
                work=kernel.work,
                axes=axes_of(node, given, made, constants) if is_exact else None,
                smooth=node.op in SMOOTH,
                axis=_axis(last, made[0], is_exact) if kind == "concat" else 0,
                scratch=0 if device else kernel.scratch.held,
                fixed_scratch=0 if device else kernel.scratch.fixed,
                scratch_pieces=summary.pieces(summary.scratch) if summary else 1,
                reuses=tuple(inputs[position] for position in kernel.reuses),
                effect=effect,
                reads=reads,
                writes=writes,
                after=tuple(self.indices[name] for name in node.after if name in self.indices),
                backward=backward,
                trips=summary.loop if summary else None,
                apart=calls,  # a compiled segment has no library of functions
            ),
        )

    def _placement(self, node: Node, calls: bool) -> str:
        """Return the device that runs a node, or "" for the one that the budget is about."""
        device = self.context.device
        if device.gpu and not calls:
            inputs = [self.ports[port] for port in node.inputs]
            # The runtime moves an operation to its variable, whatever was asked for.
            for value in inputs:
                if value in self.storage:
                    return self.values[self.storage[value]].device
            if node.op in _METADATA and not node.proto.device:
                return self.values[inputs[0]].device
        return "" if device.holds(node.proto.device) else str(node.proto.device)

    def _apart_from_gpu(self, device: str) -> str:
        """Return `device`, if a GPU is planned for. Logical CPUs all share one memory."""
        return device if self.context.device.gpu else ""

    def _fetched(self, port: Port) -> Port:
        """Return the GPU's copy of a large tensor on another device, or else `port` itself.

        The runtime sends a tensor as soon as it exists. An Identity on its own device gives a plan
        the choice of when that is, and of sending it again.
        """
        source = self.ports[port]
        spec, home = self.specs[source], self.values[source].device
        if not home or not spec.is_dense or spec.size < _NOTABLE_BYTES:
            return port
        name = f"{port[0]}/fetch_{port[1]}"
        if (name, 0) not in self.ports:
            copy = self.ports[name, 0] = self._add_value(Value(spec.size), spec)
            for marked in (self.backward, self.inexact, self.estimated):
                if source in marked:
                    marked.add(copy)
            cost = HOST_LINK.launch + HOST_LINK.reading(spec.size)
            self._add_op(
                Node(nodes.fence(name, spec.dtype, home), name, "Identity", (port,), ()),
                Op(name, (source,), (copy,), cost, backward=source in self.backward),
            )
        return name, 0

    def _summary(self, node: Node, inputs: list[int]) -> Summary | None:
        count = len(nodes.outputs(node.proto, self.context.library))
        wanted = [(node.name, position) in self.used for position in range(count)]
        run = partial(
            self._run,
            execution="compiled" if node.flag("_XlaMustCompile") else self.context.execution,
            exact=node.op.endswith("PartitionedCall") and self.inexact.isdisjoint(inputs),
        )
        summary = summarize(node, self._arguments(inputs), wanted, run, self.context)
        if summary and summary.loop and summary.loop.length is None:
            for position, value in enumerate(inputs):
                spec = self.specs[value]
                if spec.dtype in _INTEGERS and not spec.shape and self.constants.get(value) is None:
                    self.counts[node.name, position] = value
        return summary

    def _kernel(
        self, node: Node, given: list[Spec], made: list[Spec], last: Any, placement: str
    ) -> tuple[footprints.Kernel, float]:
        """Describe a node's kernel, and estimate its seconds."""
        device, speed = self.context.device, self.context.rates
        if device.gpu and tf.DeviceSpec.from_string(placement).device_type == "CPU":
            device = Device(HOST_DEVICE, gpu=False, onednn=False)
            speed = rates.typical_rates(device)
        kernel = footprints.describe(node, given, made, last, device, self.context.execution)
        if kernel.scratch.guess:
            self.context.guesses.append(kernel.scratch.guess)
        return kernel, pricing.seconds(node, kernel, given, made, speed)

    def _output_specs(
        self, node: Node, inputs: list[int], summary: Summary | None
    ) -> tuple[list[Spec], bool]:
        inferred = self.inferred.get(node.name, ())
        attributes = node.proto.attr
        traced = attributes["_output_shapes"].list.shape if "_output_shapes" in attributes else ()
        given = [self.specs[self.storage.get(value, value)] for value in inputs]
        specs, estimated = [], False
        for position, (_, dtype) in enumerate(nodes.outputs(node.proto, self.context.library)):
            options = list(inferred[position : position + 1])
            options += [shapes.dims_of(found) for found in traced[position : position + 1]]
            if summary and summary.specs and (inner := summary.specs[position]):
                options.append(inner.shape)
            options.append(footprints.private_shape(node, position, given))
            if node.op in _SAME_SHAPE and self._has_exact_shape(inputs[position]):
                options.append(given[position].shape)  # such a shape is unknown to TensorFlow
            dims = next(filter(shapes.is_known, options), None)
            if dtype in (RESOURCE, VARIANT):
                dims = ()
            elif dims is None and (node.name, position) in self.context.seen.shapes:
                dims, estimated = self.context.seen.shapes[node.name, position], True
            elif dims is None:
                incomplete = next((option for option in options if option is not None), None)
                like = given[position : position + 1] if node.op.endswith("While") else given
                dims, estimated = shapes.estimate(node.op, incomplete, like, self.symbols), True
                if table.is_element_by_element(node.op):
                    dims = shapes.covering(dims, given)
            specs.append(Spec(dtype, dims))
        return specs, estimated

    def _has_exact_shape(self, value: int) -> bool:
        """Whether an operation made it with a known shape. An argument's may be an estimate."""
        return value not in self.inexact and value not in self.arguments

    def _bases(
        self, node: Node, inputs: list[int], given: list[Spec], made: list[Spec], device: str
    ) -> list[int | None]:
        if node.op == "Const":
            value = self._add_resident(made[0], made[0].size, self._apart_from_gpu(device))
            self.stored.add(value)
            if made[0].dtype in _INTEGERS and made[0].elements <= _CONSTANT_ELEMENTS:
                self.constants[value] = tf.make_ndarray(node.proto.attr["value"].tensor)
            return [value]
        if node.op == "ReadVariableOp" and self.storage[inputs[0]] not in self.sparse:
            return [self.storage[inputs[0]]]
        shared = footprints.shared_inputs(node, given, made)
        return [None] * len(made) if shared is None else [inputs[position] for position in shared]

    def _contents(self, node: Node, inputs: list[int]) -> int:
        """Return the bytes that a tensor list or an optional keeps alive."""
        if node.op == "TensorListPopBack":
            return 0
        total = 0
        for value in inputs:
            while (base := self.values[value].base) is not None:
                value = base
            if self.specs[value].dtype == VARIANT or node.op == "TensorListFromTensor":
                total += self.values[value].size
            elif value not in self.stored:  # a second push only adds a reference
                self.stored.add(value)
                total += self.values[value].size
        return total

    def _resources(self, node: Node, inputs: list[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the variables that a node reads, and those that it changes."""
        reads: list[int] = []
        writes: list[int] = []
        for position, value in enumerate(inputs):
            if value in self.storage:
                touched = reads if nodes.only_reads(node.proto, position) else writes
                touched.append(self.storage[value])
        return tuple(reads), tuple(dict.fromkeys(writes))

    def _note_estimate(self, node: Node, inputs: list[int], outputs: list[int]) -> None:
        """Name the operations where unknown sizes start, not all that inherit them."""
        blind = not any(self.specs[value].size for value in inputs) or "PyFunc" in node.op
        notable = blind or max(self.values[value].size for value in outputs) >= _NOTABLE_BYTES
        is_seen = any((node.name, p) in self.context.seen.shapes for p in range(len(outputs)))
        source = f"{node.op}, as it was in one batch" if is_seen else node.op
        guess = f"the size of {node.name} ({source})"
        if notable and not self.estimated.intersection(inputs):
            self.context.guesses.append(guess)
        elif is_seen and self.inexact.isdisjoint(inputs):
            self.small_guesses.append(guess)
        if notable:
            self.estimated.update(outputs)

    def _arguments(self, inputs: list[int]) -> list[Argument]:
        def described(value: int) -> Argument:
            if value not in self.storage:
                return Argument(self.specs[value], constant=self.constants.get(value))
            variable = self.storage[value]
            return Argument(self.specs[variable], True, device=self.values[variable].device)

        return list(map(described, inputs))

    def _run(
        self, name: str, arguments: Sequence[Any], execution: Execution, exact: bool
    ) -> Outcome:
        """Return what one call of a library function takes. `exact` is as for `body_shapes`."""
        context = replace(self.context, execution=execution, seen=Seen())
        body = nodes.function_body(context.library[name], context.library)
        inferred = body_shapes(body, arguments, context.library, exact)
        lowered = lower(body, arguments, inferred, context)
        graph = lowered.graph
        simulation = simulate_plain(graph)
        roots = [graph.root[value] for value in graph.outputs]
        return Outcome(
            constants=[lowered.constants.get(value) for value in graph.outputs],
            stored_twice=[
                root == argument or {root, argument} <= lowered.stored
                for root, argument in zip(roots, lowered.arguments, strict=False)
            ],
            cost=simulation.cost,
            peak=simulation.peak - graph.resident,
            sizes=[graph.footprint[root] if graph.producer[root] >= 0 else 0 for root in roots],
            forwarded=[
                lowered.arguments.index(r) if r in lowered.arguments else None for r in roots
            ],
            specs=[
                lowered.spec(v) if exact and v not in lowered.inexact else None
                for v in graph.outputs
            ],
        )

    def _add_op(self, node: Node, op: Op) -> None:
        self.ops.append(replace(op, source=len(self.nodes)))
        self.nodes.append(node)

    def _add_resident(self, spec: Spec, size: int, device: str = "") -> int:
        self.resident.append(self._add_value(Value(size, device=device), spec))
        return self.resident[-1]

    def _add_value(self, value: Value, spec: Spec) -> int:
        self.values.append(replace(value, shape=spec.shape, dtype=shapes.dtype_name(spec.dtype)))
        self.specs.append(spec)
        return len(self.values) - 1


def _kind(node: Node, kind: Kind, given: list[Spec], last: Any) -> Kind:
    """Return the table's kind, except for a cut and for what the passes must leave alone."""
    if nodes.is_cut(node.proto):
        return "cut"
    if kind == "sum" and given[0].dtype == VARIANT:
        return "opaque"
    if kind == "concat":
        *pieces, axis = given  # passes tell them apart by their ranks
        if last is None or axis.shape or not all(piece.shape for piece in pieces):
            return "copy"
    return kind


def _axis(given: Any, result: Spec, is_exact: bool) -> int:
    """Return a concatenation's axis, counted from the start if the rank is certain."""
    return int(given) % len(result.shape) if is_exact else int(given)
