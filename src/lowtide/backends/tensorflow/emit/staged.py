"""A planned step under jit_compile as one XLA program, with barriers between its stages."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from lowtide.backends.protocol import Program
from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.capture.lowering import Lowered
from lowtide.backends.tensorflow.emit.emitter import add_operation, compiled_call
from lowtide.backends.tensorflow.emit.segmented import SCRAMBLE, CompiledTrace, add_barrier
from lowtide.backends.tensorflow.graphdef import nodes
from lowtide.backends.tensorflow.graphdef.functions import Assembler, assign
from lowtide.graph import Graph, Op
from lowtide.graph.compilation import Compilation
from lowtide.graph.passes.priority_fusion import fused_by_priority
from lowtide.notices import caution
from lowtide.planning.barriers import Barrier
from lowtide.planning.ladder import Plan
from lowtide.runtime.one_program import Instructions, Stager

_INT64 = tf.int64.as_datatype_enum
_RELUS = ("Relu", "Relu6", "LeakyRelu", "Maximum")
_SHAPE_TYPES = (tf.int32.as_datatype_enum, _INT64)


class _Staged(NamedTuple):
    definition: Any
    function: private.Function


class StagedTrace(CompiledTrace):
    """A step whose plan runs as one program, as it does on a GPU.

    If XLA cannot take the whole of it, it becomes a CompiledTrace in all but name.
    """

    _is_staged = True

    @property
    def graph(self) -> Graph:
        return self._stager.graph if self._is_staged else super().graph

    def plain_peak(self) -> int | None:
        return super().plain_peak() or (self._stager.plain_peak if self._is_staged else None)

    def refine(self, plan: Plan | None, limit: int) -> bool:
        if not self._is_staged:
            return super().refine(plan, limit)
        obstacle = plan and self._compiler.obstacle(self._staged(plan).function.name)
        if obstacle:
            caution(
                "XLA cannot compile this step as one program, so its plan runs as several, "
                f"which is slower. The reason: {obstacle}"
            )
            self._is_staged = False
        return bool(obstacle)

    def compiled(self, plan: Plan | None) -> Compilation | None:
        if plan is None or not self._is_staged:
            return super().compiled(plan)
        return self._compiler.report(self._staged(plan).function.name)

    def for_swapping(self, swap: str) -> CompiledTrace:
        """Return the trace in segments.

        TensorFlow gives a program's buffers no other place than the device's memory.
        """
        return self._in_segments

    def emit(self, plan: Plan, limit: int, stream: int, swap: str | None) -> Program:
        if not self._is_staged:
            return super().emit(plan, limit, stream, swap)
        definition = self._staged(plan).definition
        signature = definition.signature
        given = [argument.type for argument in signature.input_arg]
        made = [result.type for result in signature.output_arg]
        assembler = Assembler({**self._prepared.library, signature.name: definition})
        arguments = [assembler.argument(dtype) for dtype in given]
        call = assembler.add(compiled_call("step", signature.name, given, made), arguments)
        assembler.require(call.name)
        for tensor, dtype in zip(assembler.tensors(call), made, strict=True):
            assembler.result(tensor, dtype)
        return self._program(assembler.finish(stream, optimize=False))

    @cached_property
    def _in_segments(self) -> CompiledTrace:
        return self._as(CompiledTrace)

    def _fused(self, graph: Graph) -> Graph:
        return fused_by_priority(graph, self._prepared.rates)

    @cached_property
    def _stager(self) -> Stager:
        return Stager(_as_xla_sees_it(self._prepared.parts[0]), self._prepared.rates)

    @cached_property
    def _functions(self) -> dict[Instructions, _Staged]:
        return {}

    def _staged(self, plan: Plan) -> _Staged:
        instructions = self._stager.instructions(plan)
        if instructions not in self._functions:
            assembler = Assembler(self._prepared.library)
            given = {
                tensor.op.name: assembler.argument(tensor.dtype.as_datatype_enum)
                for tensor in self.concrete.inputs
            }
            _Writer(assembler, self._prepared.parts[0], given).write(instructions)
            function, definition = assembler.finish_compiled()
            self._functions[instructions] = _Staged(definition, function)
        return self._functions[instructions]


def _as_xla_sees_it(lowered: Lowered) -> Graph:
    """Return the graph as XLA runs it. A slice is no alias there, and a scramble is not fused."""
    graph = lowered.graph
    values = list(graph.values)

    def marked(op: Op) -> Op:
        for value in op.outputs:
            base = values[value].base
            if base is not None and not op.effect and values[base].size != values[value].size:
                values[value] = replace(values[value], base=None)
        return replace(op, kind="opaque") if lowered.type_of(op) == SCRAMBLE else op

    ops = tuple(map(marked, graph.ops))
    return replace(graph, values=tuple(values), ops=ops)


class _Writer:
    """Adds a node for each instruction. `given` names the function's arguments."""

    def __init__(self, assembler: Assembler, lowered: Lowered, given: dict[str, str]) -> None:
        self._assembler, self._lowered, self._free = assembler, lowered, _free_to_tie(lowered)
        pairs = zip(lowered.arguments, lowered.body.arguments, strict=True)
        self._tensors = {value: given[name] for value, name in pairs}
        self._handles = {lowered.storage[v]: v for v in lowered.arguments if v in lowered.storage}
        self._flat_shape = assembler.constant([-1], tf.int64)
        relus = (op for op in lowered.graph.ops if lowered.type_of(op) in _RELUS)
        self._rectified = {lowered.spec(op.outputs[0]) for op in relus}
        self._first_runs: dict[int, str] = {}
        self._last_writes: dict[int, str] = {}

    def write(self, instructions: Instructions) -> None:
        for instruction in instructions:
            if isinstance(instruction, Barrier):
                values = [value for value in instruction.values if value in self._free]
                self._tie(values, [each for each in instruction.written if each in self._handles])
            else:
                self._run(instruction.target)
        for value in self._lowered.graph.outputs:
            self._assembler.result(self._tensors[value], self._lowered.spec(value).dtype)

    def _run(self, index: int) -> None:
        op = self._lowered.graph.ops[index]
        node = self._lowered.node(op)
        after = [self._first_runs[other] for other in op.after]
        after += [self._last_writes[r] for r in (*op.reads, *op.writes) if r in self._last_writes]
        inputs = [self._tensors[value] for value in op.inputs]
        if _is_pooling_gradient(node) and self._lowered.spec(op.outputs[0]) in self._rectified:
            added = self._with_own_zeros(node, inputs, after)
        else:
            added = add_operation(self._assembler, op, node.proto, inputs, after)
        added.device = ""
        self._first_runs.setdefault(index, added.name)
        self._last_writes.update(dict.fromkeys(op.writes, added.name))
        self._tensors.update(zip(op.outputs, self._assembler.tensors(added), strict=True))
        if op.effect:
            self._assembler.require(added.name)
        if node.op == SCRAMBLE:
            self._tie(list(op.outputs), [])

    def _with_own_zeros(self, node: nodes.Node, inputs: list[str], after: list[str]) -> Any:
        """Add a pooling's gradient with one more axis, so that it starts from zeros of its own.

        XLA would merge them with those of a ReLU of the same shape, and then hold two such arrays
        from the start of the step to its end.
        """
        assembler, dtype = self._assembler, node.proto.attr["T"].type
        layout = node.text("data_format") or "NHWC"
        axis = layout.index("H")
        place = assembler.constant(axis, tf.int64)
        volumes = [self._add("ExpandDims", [x, place], T=dtype, Tdim=_INT64) for x in inputs]
        types = dict.fromkeys(("T", "TInput"), nodes.attribute_type(dtype))
        scatter = nodes.new_node(node.name, "MaxPool3DGrad", **types)
        scatter.attr["padding"].s = node.text("padding").encode()
        scatter.attr["data_format"].s = layout.replace("H", "DH").encode()
        for name in ("ksize", "strides"):
            sizes = node.integers(name)
            scatter.attr[name].list.i[:] = [*sizes[:axis], 1, *sizes[axis:]]
        squeeze = nodes.new_node("squeeze", "Squeeze", T=nodes.attribute_type(dtype))
        squeeze.attr["squeeze_dims"].list.i.append(axis)
        return assembler.add(squeeze, assembler.tensors(assembler.add(scatter, volumes, after)))

    def _tie(self, values: list[int], variables: list[int]) -> None:
        """Pass values and variables through a barrier.

        A variable is read and assigned again, which in XLA only renames its contents. It passes as
        a vector. Otherwise the barrier would keep it in the layout of its gradient, and XLA would
        transpose the optimizer's state on the way in and again on the way out.
        """
        assembler, spec = self._assembler, self._lowered.spec
        handles = {v: self._tensors[self._handles[v]] for v in variables if spec(v).is_dense}
        tensors, shapes = [self._tensors[value] for value in values], []
        for variable, handle in handles.items():
            dtype = spec(variable).dtype
            contents = self._add(
                "ReadVariableOp", [handle], self._last_writes[variable], dtype=dtype
            )
            shapes.append(self._add("Shape", [contents], T=dtype, out_type=_INT64))
            tensors.append(
                self._add("Reshape", [contents, self._flat_shape], T=dtype, Tshape=_INT64)
            )
        if not tensors:
            return
        tied = add_barrier(assembler, tensors, [spec(v).dtype for v in (*values, *handles)])
        self._tensors.update(zip(values, tied, strict=False))
        for variable, vector, shape in zip(handles, tied[len(values) :], shapes, strict=True):
            dtype = spec(variable).dtype
            contents = self._add("Reshape", [vector, shape], T=dtype, Tshape=_INT64)
            self._last_writes[variable] = assign(assembler, handles[variable], contents, dtype, ())

    def _add(self, op: str, inputs: list[str], *after: str, **dtypes: int) -> str:
        attributes = {name: nodes.attribute_type(dtype) for name, dtype in dtypes.items()}
        added = self._assembler.add(nodes.new_node(op, op, **attributes), inputs, after)
        return self._assembler.tensors(added)[0]


def _is_pooling_gradient(node: nodes.Node) -> bool:
    """Whether it is a max pooling's, of a kind that also exists for volumes."""
    if node.op != "MaxPoolGrad" or node.text("padding") == "EXPLICIT":
        return False
    return tf.as_dtype(node.proto.attr["T"].type) in (tf.float32, tf.float16, tf.bfloat16)


def _free_to_tie(lowered: Lowered) -> set[int]:
    """Return the values that may pass through a barrier, which hides them from constant folding.

    Shapes and axes have to be known when the program is built. So small integers and small
    constants stay outside.
    """
    graph = lowered.graph
    varying = set(lowered.arguments)
    for op in graph.ops:
        if op.effect or not varying.isdisjoint(op.inputs):
            varying.update(() if op.kind == "shape" else op.outputs)
    return {
        value
        for value, large in enumerate(graph.large)
        if lowered.spec(value).is_dense
        and value not in lowered.inexact
        and (large or (value in varying and lowered.spec(value).dtype not in _SHAPE_TYPES))
    }
