"""From a traced function to the graph that is planned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from lowtide.backends.tensorflow import devices
from lowtide.backends.tensorflow.capture.calls import purified
from lowtide.backends.tensorflow.capture.lowering import Argument, Context, Lowered, Seen, lower
from lowtide.backends.tensorflow.capture.optimize import argument_type, optimize
from lowtide.backends.tensorflow.capture.peephole import polish
from lowtide.backends.tensorflow.capture.replicas import DevicePart, by_device
from lowtide.backends.tensorflow.graphdef import nodes, shapes
from lowtide.backends.tensorflow.graphdef.shape_inference import Shapes
from lowtide.backends.tensorflow.graphdef.shapes import Spec
from lowtide.backends.tensorflow.graphdef.sizing import Sizes, as_if_sized
from lowtide.backends.tensorflow.kernels import rates
from lowtide.graph.costs import Rates
from lowtide.graph.passes.rewrites import simplify


@dataclass(frozen=True)
class Prepared:
    parts: list[Lowered]
    """One for each device. The first one's graph has the others' as its peers."""
    makers: list[int]
    """For each result, the part that makes it."""
    library: dict[str, Any]
    """The functions that they call."""
    rates: Rates
    device: devices.Device
    is_open: bool = False
    """Whether its nodes take inputs of other sizes than the graph has."""


@dataclass(frozen=True)
class Optimized:
    """A traced function after Grappler."""

    concrete: Any
    inputs: Sequence[tf.Tensor]
    traced: Any
    """The GraphDef before Grappler."""
    graph_def: Any
    inferred: Shapes
    keep: list[str]
    device: devices.Device
    xla: bool


def prepare(
    concrete: Any,
    inputs: Sequence[tf.Tensor],
    traced: Any = None,
    xla: bool = False,
    replicas: Sequence[str] = (),
    seen: Seen | None = None,
) -> Prepared:
    """Optimise a traced function, and lower it to a graph for each device.

    `inputs` become the arguments. `traced` stands in for the function's own GraphDef. `replicas`
    names the devices of a distribution strategy that the function runs.
    """
    return lowered_at(optimized(concrete, inputs, traced, xla), {}, replicas=replicas, seen=seen)


def optimized(
    concrete: Any,
    inputs: Sequence[tf.Tensor],
    traced: Any = None,
    xla: bool = False,
    sizes: Sizes | None = None,
) -> Optimized:
    traced = traced or concrete.graph.as_graph_def(add_shapes=True)
    device = devices.current()
    keep = [tensor.op.name for tensor in concrete.outputs]
    keep += [op.name for op in concrete.graph.control_outputs]
    fuse = not (xla or device.gpu)
    graph_def, inferred = optimize(traced, inputs, keep, device, fuse, xla, sizes)
    return Optimized(concrete, inputs, traced, graph_def, inferred, keep, device, xla)


def lowered_at(
    step: Optimized,
    sizes: Sizes,
    stays_open: bool = False,
    replicas: Sequence[str] = (),
    seen: Seen | None = None,
    speed: Rates | None = None,
) -> Prepared:
    """Lower an optimised function, some of whose inputs have `sizes` in place of open ones.

    If it `stays_open`, it was optimised without them, and no node comes to depend on them.
    """
    concrete, inputs, traced = step.concrete, step.inputs, step.traced
    device, xla, keep, inferred = step.device, step.xla, step.keep, step.inferred
    axes: dict[str, Any] = {}
    if stays_open:
        inferred, axes = as_if_sized(step.graph_def, sizes)
    results = [nodes.parse_port(tensor.name) for tensor in concrete.outputs]
    order = [proto.name for proto in traced.node]
    body = nodes.graph_body(step.graph_def, [tensor.op.name for tensor in inputs], results, order)
    library = nodes.library_of(step.graph_def)
    # Bodies as traced still carry their shapes, so sizes are read from those.
    context = Context(
        device,
        speed or _rates(device, inferred),
        library | nodes.library_of(traced),
        execution="compiled" if xla else "planned",
        seen=seen or Seen(axes=axes),
    )
    arguments = {tensor.op.name: _describe(tensor, sizes, context) for tensor in inputs}
    sized = {tensor.op.name for tensor in inputs if _is_variable_of_known_shape(tensor)}
    places = list(map(devices.named, replicas)) or [device]
    parts, makers = [DevicePart(body, {})], [0] * len(results)
    captures = zip(concrete.inputs[::-1], concrete.captured_inputs[::-1], strict=False)
    homes = {inner.op.name: t.device for inner, t in captures if t.dtype == tf.resource}
    if replicas:
        parts, makers = by_device(body, places, homes, inferred, library)

    def lowered(part: DevicePart, context: Context) -> Lowered:
        received = {name: _argument(*kind) for name, kind in part.received.items()}
        given = []
        for name in part.body.arguments:
            argument = arguments.get(name) or received[name]
            if _is_off_the_gpu(homes.get(name, ""), context.device):
                argument = replace(argument, device=homes[name])
            elif name in part.foreign:
                argument = _argument(argument.spec.dtype, (0,), True)
            given.append(argument)
        plain = context if xla else replace(context, execution="plain")
        original = lower(part.body, given, inferred, plain).graph
        links = [node.name for node in part.body.nodes if node.name.startswith(nodes.LINK)]
        named = zip(part.body.arguments, given, strict=True)
        variables = {
            name: a.spec for name, a in named if name in sized and name not in part.foreign
        }
        pure, functions = purified(part.body, variables, inferred, library)
        library.update(functions)
        context = replace(context, library={**context.library, **functions})
        onednn = context.device.onednn and not xla
        polished = polish(pure, inferred, [*keep, *links], onednn, stays_open)
        better = lower(polished, given, inferred, context)
        graph = replace(simplify(better.graph), original=original, guesses=original.guesses)
        return replace(better, graph=graph)

    first, *peers = map(lowered, parts, (replace(context, device=place) for place in places))
    first = replace(first, graph=replace(first.graph, peers=tuple(peer.graph for peer in peers)))
    return Prepared([first, *peers], makers, library, context.rates, device, stays_open)


def _is_off_the_gpu(home: str, device: devices.Device) -> bool:
    """Whether a variable on the device `home` leaves the memory of the planned GPU alone.

    With a card that is not here every variable is on the host, and stands for one on that card.
    """
    if not device.gpu or device.card:
        return False
    is_single = tf.DeviceSpec.from_string(home).device_type != "COMPOSITE"
    return is_single and not device.holds(home)


def _is_variable_of_known_shape(tensor: tf.Tensor) -> bool:
    dtype, shape, resource = argument_type(tensor)
    return resource and Spec(dtype, ()).is_dense and shapes.is_known(shapes.dims_of(shape))


def _rates(device: devices.Device, inferred: Shapes) -> Rates:
    """Measuring takes time and memory, which only a large step can spare."""
    counts = [
        math.prod(d or ()) for found in inferred.values() for d in found if shapes.is_known(d)
    ]
    return rates.for_step(device, max(counts, default=0), sum(counts))


def _describe(tensor: tf.Tensor, sizes: Sizes, context: Context) -> Argument:
    dtype, shape, resource = argument_type(tensor, sizes)
    dims = context.seen.shapes.get((tensor.op.name, 0), shapes.dims_of(shape))
    if not shapes.is_known(dims):
        context.guesses.append(f"the size of {tensor.op.name} (its unknown axes count as 1)")
    return _argument(dtype, dims, resource)


def _argument(dtype: int, dims: shapes.Dims, resource: bool = False) -> Argument:
    spec = Spec(dtype, shapes.estimate("", dims, (), {}))
    return Argument(spec, resource, is_exact=shapes.is_known(dims))
