"""What a loop's step takes, for arguments of given shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowtide.backends.tensorflow.capture.lowering import Argument, Context, lower
from lowtide.backends.tensorflow.devices import Device
from lowtide.backends.tensorflow.graphdef.control_flow import Effort
from lowtide.backends.tensorflow.graphdef.nodes import Body
from lowtide.backends.tensorflow.graphdef.shape_inference import inferred_shapes
from lowtide.backends.tensorflow.graphdef.shapes import Spec
from lowtide.backends.tensorflow.kernels import rates
from lowtide.backends.tensorflow.loops.body import Slot
from lowtide.backends.tensorflow.loops.programs import LoopPrograms
from lowtide.backends.tensorflow.loops.stores import is_filled_in_place
from lowtide.graph import Op
from lowtide.graph.costs import Rates
from lowtide.planning.loops import Footprint
from lowtide.planning.ordering import simulate_plain

# A pool charges a few large tensors up to twice their size, and many equal ones little more.
_FEW, _MANY = 1.5, 1.05
_BOOKKEEPING = 256  # bytes for each tensor in a list


@dataclass(frozen=True)
class LoopCosts:
    """A loop's memory, and the effort of one step."""

    footprint: Footprint
    listed: int
    """Bytes in the ys that are collected first, and then copied."""
    rounding: int
    """What the footprint allows for a pool's rounding of the loop's results and gradients."""
    largest: int
    """Bytes in the largest tensor or scratch of a step."""
    forward: Effort
    backward: Effort


def figures(
    programs: LoopPrograms, device: Device, length: int, shapes: Sequence[tuple[int, ...]]
) -> LoopCosts:
    """Estimate a loop's memory and time. `shapes` are those of the step's whole arguments."""
    step, residuals = programs.step, [slot.port for slot in programs.functions.residuals]
    specs = {
        slot.port: Spec(slot.spec.dtype.as_datatype_enum, shape)
        for slot, shape in zip(step.arguments, shapes, strict=True)
    }
    whole, rows = dict(specs), programs.layout.rows
    for slot in step.xs:
        rest = list(specs[slot.port].shape)
        first = rest.pop(programs.layout.axis)
        item = (min(first, rows), *rest) if rows else tuple(rest)
        specs[slot.port] = Spec(specs[slot.port].dtype, item)
    variables = {slot.port for slot in (*step.written, *step.read)}
    arguments = [Argument(spec, resource=port in variables) for port, spec in specs.items()]
    results = [*residuals, *(slot.port for slot in step.results), *step.gradient_ports]
    body = Body(step.live, [name for name, _ in specs], results)
    context = Context(device, rates.typical_rates(device), step.library)
    lowered = lower(body, arguments, inferred_shapes(body, arguments, step.library), context)
    graph = lowered.graph
    values = dict(zip(results, graph.outputs, strict=True))

    # A carry that is saved as a result of one step is the same tensor as the next one's input.
    kept = {graph.root[values[port]] for port in residuals}
    for before, after in zip(lowered.arguments, step.next_carry, strict=False):
        if graph.root[values[after.port]] in kept - {before}:
            kept.discard(before)
    taped = sum(graph.footprint[root] + _BOOKKEEPING for root in kept)
    state = sum(whole[slot.port].size + _BOOKKEEPING for slot in step.state)
    ys = [(y, length * lowered.spec(values[y.port]).size) for y in step.ys]
    items = [(x, whole[x.port].size) for x in step.xs if x.port in step.gradients]
    stacked = sum(size for _, size in ys)
    returned = sum(whole[source].size for source in step.gradients)

    def in_lists(stacks: list[tuple[Slot, int]]) -> int:
        is_compiled = programs.layout.is_compiled
        return sum(n for s, n in stacks if is_compiled or not is_filled_in_place(s.spec, rows))

    rounding = int((_FEW - 1) * (2 * stacked + returned))
    # TensorFlow copies a variable that shares its memory before it gathers from it.
    gathered = {node.inputs[0] for node in step.live if node.op.startswith("ResourceGather")}
    copied = sum(whole[port].size for port in gathered if port in whole)
    one_step = max(0, simulate_plain(graph).peak - graph.resident - taped)
    footprint = Footprint(
        visible=2 * stacked + returned,
        working=int(
            _FEW * (one_step + 2 * (state + copied))
            + (_FEW - 1) * taped
            + rounding
            + _MANY * in_lists(items)
        ),
        snapshot=int(_MANY * state) + _BOOKKEEPING,
        taped=int(_MANY * taped) + _BOOKKEEPING,
        guesses=graph.guesses,
        stacked=2 * stacked,
        one_step=one_step + taped,
        operations=len(graph.ops),
    )
    largest = max([copied, *(max(op.scratch, graph.bytes_made(op.outputs)) for op in graph.ops)])
    return LoopCosts(
        footprint,
        listed=in_lists(ys),
        rounding=0 if programs.layout.is_compiled else rounding,
        largest=largest,
        forward=_effort([op for op in graph.ops if op.name in step.forward], context.rates),
        backward=_effort([op for op in graph.ops if op.name not in step.forward], context.rates),
    )


def _effort(ops: Sequence[Op], speed: Rates) -> Effort:
    """Undo the rates that priced operations, since the enclosing step may have measured others."""
    products = sum(op.work.flops / speed.by_dtype.get(op.work.dtype, speed.flops) for op in ops)
    others = sum(op.cost for op in ops) - products
    return Effort(speed.flops_in(products), others * speed.bandwidth)
