"""From a traced function to the graph that is planned."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import devices, nodes, rates, shapes
from lowtide.backends.tensorflow.inference import Shapes
from lowtide.backends.tensorflow.lowering import Argument, Context, Lowered, lower
from lowtide.backends.tensorflow.optimize import argument_type, optimize
from lowtide.backends.tensorflow.peephole import polish
from lowtide.backends.tensorflow.shapes import Spec
from lowtide.graph.costs import Rates
from lowtide.graph.rewrites import simplify


def prepare(
    concrete: Any, inputs: Sequence[tf.Tensor], traced: Any = None
) -> tuple[Lowered, nodes.Library]:
    """The lowered graph with `inputs` as its arguments, and the functions that it calls.

    `traced` stands in for the function's own GraphDef.
    """
    traced = traced or concrete.graph.as_graph_def(add_shapes=True)
    device = devices.current()
    results = [nodes.parse_port(tensor.name) for tensor in concrete.outputs]
    keep = [*(name for name, _ in results), *(op.name for op in concrete.graph.control_outputs)]
    graph_def, inferred = optimize(traced, inputs, keep, device)
    order = [proto.name for proto in traced.node]
    body = nodes.graph_body(graph_def, [tensor.op.name for tensor in inputs], results, order)
    library = nodes.library_of(graph_def)
    # Bodies as traced still carry their shapes, so sizes are read from those.
    context = Context(device, _rates(device, inferred), library | nodes.library_of(traced))
    arguments = [_describe(tensor, context) for tensor in inputs]
    original = lower(body, arguments, inferred, context).graph
    lowered = lower(polish(body, inferred, keep), arguments, inferred, context)
    graph = replace(simplify(lowered.graph), original=original, guesses=original.guesses)
    return replace(lowered, graph=graph), library


def _rates(device: devices.Device, inferred: Shapes) -> Rates:
    """Measuring takes time and memory, which only a large step can spare."""
    counts = [
        math.prod(d or ()) for found in inferred.values() for d in found if shapes.is_known(d)
    ]
    return rates.for_step(device, max(counts, default=0), sum(counts))


def _describe(tensor: tf.Tensor, context: Context) -> Argument:
    dtype, shape, resource = argument_type(tensor)
    dims = shapes.dims_of(shape)
    if not shapes.is_known(dims):
        context.guesses.append(f"the size of {tensor.op.name} (its unknown axes count as 1)")
    return Argument(Spec(dtype, shapes.estimate("", dims, (), {})), resource)
