"""Estimates how long a TensorFlow kernel takes."""

from collections.abc import Sequence
from functools import lru_cache

from lowtide.backends.tensorflow.graphdef.nodes import Node
from lowtide.backends.tensorflow.graphdef.shapes import Spec
from lowtide.backends.tensorflow.kernels.footprints import Kernel, has_slow_activation
from lowtide.graph import Value, costs

# A loop keeps its residuals with these, which pass a reference on and leave the elements alone.
_BY_REFERENCE = (
    *("OptionalFromValue", "OptionalGetValue"),
    *("TensorListPopBack", "TensorListPushBack", "TensorListSetItem"),
)


def seconds(
    node: Node, kernel: Kernel, given: Sequence[Spec], made: Sequence[Spec], rates: costs.Rates
) -> float:
    """Estimate the time of a node's kernel on tensors of these types."""
    if node.op in _BY_REFERENCE:
        return rates.launch
    inputs, outputs = list(map(_value_of, given)), list(map(_value_of, made))
    total = costs.seconds(kernel.kind, kernel.work, inputs, outputs, rates)
    if rates.fused_functions and has_slow_activation(node):
        total += made[0].elements / rates.fused_functions
    return total


@lru_cache(maxsize=4096)
def _value_of(spec: Spec) -> Value:
    return Value(spec.size, spec.shape)
