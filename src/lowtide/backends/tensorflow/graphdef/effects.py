"""The one place that says what a node does besides computing its results.

Whoever wants to run a node again, or to take it back, lists the classes of effect that it can
cope with. A stateful operation that is not named here is OTHER, which nobody copes with.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import private
from lowtide.backends.tensorflow.graphdef import cudnn, nodes
from lowtide.backends.tensorflow.graphdef.control_flow import is_declared
from lowtide.backends.tensorflow.graphdef.nodes import Library, Node
from lowtide.backends.tensorflow.graphdef.shapes import RESOURCE, VARIANT
from lowtide.runtime.variables import is_state

_CALLS = (
    *("PartitionedCall", "StatefulPartitionedCall"),
    *("Case", "If", "StatelessCase", "StatelessIf"),
)


class Effect(Enum):
    NONE = auto()
    BODY = auto()
    """Whatever the nodes in its functions do."""
    READ = auto()
    """Of a variable's value."""
    LOOKUP = auto()
    """A question to a table or another resource, whose earlier state cannot be put back."""
    WRITE = auto()
    """To a variable."""
    KEYED_DRAW = auto()
    """Random numbers from a generator whose state is a variable."""
    DRAW = auto()
    """Random numbers from a state inside the kernel."""
    CUDNN = auto()
    """A recurrent layer that draws dropout masks, or its gradient, which uses up a reserve."""
    CHECK = auto()
    PRINT = auto()
    PYTHON = auto()
    OTHER = auto()


_NAMES = {
    Effect.BODY: (*_CALLS, "StatelessWhile", "While"),
    Effect.READ: tuple(nodes.READS),
    Effect.LOOKUP: (
        *("LookupTableFind", "LookupTableFindV2", "LookupTableSize", "LookupTableSizeV2"),
        *("VarHandleOp", "VarIsInitializedOp"),
    ),
    Effect.WRITE: (
        *("AssignAddVariableOp", "AssignSubVariableOp", "AssignVariableOp"),
        *("ResourceCountUpTo", "ResourceStridedSliceAssign"),
    ),
    Effect.KEYED_DRAW: (
        *("RngReadAndSkip", "RngSkip", "StatefulRandomBinomial", "StatefulStandardNormal"),
        *("StatefulStandardNormalV2", "StatefulTruncatedNormal", "StatefulUniform"),
        *("StatefulUniformFullInt", "StatefulUniformInt"),
    ),
    Effect.DRAW: (
        *("Multinomial", "ParameterizedTruncatedNormal", "RandomCrop", "RandomGamma"),
        *("RandomPoisson", "RandomPoissonV2", "RandomShuffle", "RandomStandardNormal"),
        *("RandomUniform", "RandomUniformInt", "TruncatedNormal"),
    ),
    Effect.CHECK: ("Assert", "CheckNumerics", "CheckNumericsV2"),
    Effect.PRINT: ("Print", "PrintV2"),
    Effect.PYTHON: ("EagerPyFunc", "PyFunc", "PyFuncStateless"),
    Effect.OTHER: ("InplaceAdd", "InplaceSub", "InplaceUpdate"),  # they do not declare it
}
_EFFECTS = {name: effect for effect, names in _NAMES.items() for name in names}
_FAMILIES_OF_UPDATES = ("ResourceApply", "ResourceScatter", "ResourceSparseApply")

OWN_ARRAY = "lowtide_own_array"
"""Names the nodes that make and fill an array which nothing else sees until it is full."""
_FILLING = "Empty", "InplaceUpdate"

_TRACELESS = frozenset(
    [Effect.NONE, Effect.BODY, Effect.READ, Effect.LOOKUP, Effect.DRAW, Effect.CUDNN, Effect.CHECK]
)


def effect_of(proto: Any, library: Library) -> Effect:
    """Classify a NodeDef."""
    if proto.op in library:
        return Effect.BODY
    if cudnn.is_repeatable(proto) or (proto.op in _FILLING and OWN_ARRAY in proto.name):
        return Effect.NONE
    return effect_of_type(proto.op)


def effect_of_type(op: str) -> Effect:
    """Classify an operation by its type alone. One that is not registered is a function."""
    if op in _EFFECTS:
        return _EFFECTS[op]
    definition = private.op_definition(op)
    if definition is None:
        return Effect.BODY
    if not definition.is_stateful:
        return Effect.NONE
    if op.startswith(_FAMILIES_OF_UPDATES):
        return Effect.WRITE
    return Effect.CUDNN if op.startswith("CudnnRNN") else Effect.OTHER


def effects_in(proto: Any, library: Library) -> set[Effect]:
    """Collect the effects of a NodeDef and of the nodes in all the functions that it calls."""
    called = nodes.called_functions([proto], library)
    inner = (each for name in called for each in library[name].node_def)
    return {effect_of(each, library) for each in (proto, *inner)}


def changes_nothing(node: Node, library: Library) -> bool:
    """Whether running a node in a function of its own leaves no trace. Its draws are its own."""
    return effects_in(node.proto, library) <= _TRACELESS


def changes_only_variables(node: Node, library: Library) -> bool:
    """Whether putting the variables back undoes a node."""
    return effects_in(node.proto, library) <= _TRACELESS | {Effect.WRITE, Effect.KEYED_DRAW}


def has_effect(node: Node, library: Library) -> bool:
    """Whether a node has to run exactly once, whatever its inputs are.

    A call or a cond is as pure as the nodes inside it. A loop counts as an effect, since the price
    of repeating it may be a guess.
    """
    if node.name.startswith(nodes.LINK) or is_declared(node):
        return True
    if node.op in _CALLS or node.op in library:
        references = nodes.function_references(node.proto, library)
        names = [reference.name for reference in references] or [node.op]
        return not all(n in library and is_pure_function(library[n], library) for n in names)
    return effect_of(node.proto, library) is not Effect.NONE or nodes.has_functions(
        node.proto, library
    )


def is_pure_function(function: Any, library: Library) -> bool:
    """Whether a FunctionDef only computes tensors from tensors."""
    edges = (*function.signature.input_arg, *function.signature.output_arg)
    if any(edge.type in (RESOURCE, VARIANT) for edge in edges):
        return False
    inner = nodes.function_body(function, library).nodes
    return not any(has_effect(node, library) for node in inner)


def writers_of(handle: tf.Tensor) -> Iterator[tf.Operation]:
    for op in handle.consumers():
        for position in (p for p, tensor in enumerate(op.inputs) if tensor is handle):
            if op.type in ("Identity", "IdentityN"):
                yield from writers_of(op.outputs[position])
            elif not nodes.only_reads(op.node_def, position):
                yield op


def state_names(variables: Sequence[tf.Variable], handles: Sequence[tf.Tensor]) -> list[str]:
    """Return the names of the variables behind `handles`, other than seeds and sums."""
    chosen = set(map(id, handles))
    return [v.name for v in variables if id(v.handle) in chosen and is_state(v)]
