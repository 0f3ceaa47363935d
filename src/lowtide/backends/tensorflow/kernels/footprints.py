"""The arithmetic and the memory of TensorFlow's kernels."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lowtide.backends.tensorflow.devices import Device, onednn_dtypes
from lowtide.backends.tensorflow.graphdef.nodes import Node
from lowtide.backends.tensorflow.graphdef.shapes import Spec, dtype_name, item_size
from lowtide.backends.tensorflow.kernels import arithmetic, gpu_scratch, recurrent
from lowtide.backends.tensorflow.kernels.gpu_scratch import Execution, Scratch
from lowtide.backends.tensorflow.kernels.table import ALIASES, kind_of
from lowtide.graph import Work
from lowtide.graph.kinds import Kind

_IN_PLACE_KINDS = ("elementwise", "division", "transcendental", "softmax")
_NEVER_IN_PLACE = ("Cast", "Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual")

SLOW_WHEN_FUSED = ("Tanh", "Sigmoid")
"""Inside oneDNN's product these can take as long as the product. Apart, they work in place."""

_BATCH_NORM_RESERVE = 5
_ONEDNN_LANES = 16
_IM2COL_BYTES = 30 * 2**20
_PACKED_BYTES = 2**20


@dataclass(frozen=True)
class Kernel:
    kind: Kind
    work: Work = Work()  # noqa: RUF009 (it is immutable)
    scratch: Scratch = Scratch()  # noqa: RUF009 (it is immutable)
    reuses: tuple[int, ...] = ()
    """Positions of the inputs that it can overwrite."""


def has_slow_activation(node: Node) -> bool:
    fused = node.proto.attr["fused_ops"].list.s if "fused_ops" in node.proto.attr else []
    return len(fused) > 1 and fused[-1].decode() in SLOW_WHEN_FUSED


def shared_inputs(node: Node, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> list[int] | None:
    """Find the input whose memory each output shares. None if no output shares any."""
    if node.op in ALIASES:
        return [0]
    if node.op == "Sum" and inputs[0].elements == outputs[0].elements > 1:
        return [0]  # with open sizes, a gradient sums over the axes that were broadcast, or none
    if node.op == "IdentityN":
        return list(range(len(outputs)))
    if kind_of(node.op) == "slice":
        # Cutting along the first axis copies nothing, and keeps the whole input alive.
        position = int(node.op == "Split")
        rows = inputs[position].shape[1:]
        along_rows = node.op != "Unpack" or node.proto.attr["axis"].i == 0
        if rows and along_rows and all(rows in (out.shape, out.shape[1:]) for out in outputs):
            return [position] * len(outputs)
    return None


def private_shape(node: Node, position: int, inputs: Sequence[Spec]) -> tuple[int, ...] | None:
    """Return the shape of an output that a kernel makes for its gradient, and never declares."""
    if node.op in recurrent.FORWARD and position == recurrent.RESERVE_SPACE:
        return (recurrent.describe(node, inputs).reserve,)
    if node.op in recurrent.FORWARD and position > recurrent.RESERVE_SPACE:
        return (0,)  # a few bytes on the host
    if node.op == "FusedBatchNormV3" and position == _BATCH_NORM_RESERVE:
        return ()  # it holds nothing unless an activation is fused into the kernel
    if node.op == "_FusedBatchNormEx" and position == _BATCH_NORM_RESERVE:
        if not node.flag("is_training", default=True):
            return (0,)
        # oneDNN's mask of the ReLU has a bit an element if the channels fill its vectors, and
        # otherwise a byte. TensorFlow allocates a float for each of those bytes.
        is_packed = inputs[1].elements % _ONEDNN_LANES == 0
        return (inputs[0].elements // 8 if is_packed else inputs[0].elements,)
    return None


def hidden_bytes(node: Node, output: Spec, device: Device) -> int:
    """Count what travels with a result, such as oneDNN's byte for each maximum of a pooling."""
    return output.elements if node.op == "MaxPool" and device.onednn else 0


def describe(
    node: Node,
    inputs: Sequence[Spec],
    outputs: Sequence[Spec],
    axes: Any,
    device: Device,
    execution: Execution,
) -> Kernel:
    """Say what a node's kernel does. `axes` is the value of its last input, if that is constant."""
    op, kind = node.op, kind_of(node.op)
    if op in recurrent.FORWARD or op in recurrent.BACKWARD:
        return _recurrence(node, inputs)
    flops, scratch = _work(node, inputs, outputs, axes, device, execution)
    elements = max((spec.elements for spec in outputs), default=0)
    is_other_draw = kind == "opaque" and ("Random" in op or "TruncatedNormal" in op)
    work = Work(
        flops,
        # A convolution's gradient takes a shape first, so the largest input tells the dtype.
        dtype=dtype_name(max(inputs, key=lambda spec: spec.size).dtype) if flops else "",
        functions=elements if arithmetic.is_opaque(op) else 0,
        draws=elements if is_other_draw else 0,
        traffic=2 * scratch.copied,
    )
    reuses = _overwritten(op, inputs, outputs)
    return Kernel("product" if flops else kind, work, scratch, reuses)


def _overwritten(op: str, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> tuple[int, ...]:
    """Return the positions of the inputs whose memory the largest output can take over."""
    if kind_of(op) not in _IN_PLACE_KINDS or op in _NEVER_IN_PLACE:
        return ()
    largest = max(outputs, key=lambda spec: spec.size)
    candidates = inputs[:1] if "CrossEntropy" in op else inputs
    return tuple(position for position, spec in enumerate(candidates) if spec == largest)


def _work(
    node: Node,
    inputs: Sequence[Spec],
    outputs: Sequence[Spec],
    axes: Any,
    device: Device,
    execution: Execution,
) -> tuple[int, Scratch]:
    """Return a kernel's floating-point operations, and its temporary memory."""
    op = node.op
    if arithmetic.is_opaque(op):  # its name promises nothing about its operands
        return arithmetic.flops(node, inputs, outputs), Scratch()
    if op == "Conv" or "Conv2D" in op or "Conv3D" in op or "DepthwiseConv2d" in op:
        return _convolution(node, inputs, outputs[0], device, execution)
    if "MatMul" in op and inputs[0].shape and not op.startswith("Sparse"):
        flipped = node.flag("transpose_a") or node.flag("adj_x")
        flops = 2 * outputs[0].elements * inputs[0].shape[-2 if flipped else -1]
        return flops, _copies(_widened((*inputs[:2], outputs[0]), device, execution))
    if op == "Einsum":
        flops, transposed = _einsum(node.text("equation"), inputs, outputs[0])
        return flops, _copies(transposed)
    if kind_of(op) == "reduce" and len(inputs) > 1 and axes is not None:
        return 0, _copies(inputs[0].size if _needs_transpose(inputs[0].shape, axes) else 0)
    flops = arithmetic.flops(node, inputs, outputs)
    if device.gpu:
        return flops, gpu_scratch.other(node, inputs, outputs, execution)
    if op in ("MaxPoolGrad", "MaxPoolGradV2"):  # the pooling again, with its argmax
        return flops, _copies(inputs[1].size + 8 * inputs[1].elements)
    if op.startswith("FusedBatchNormGrad") and not device.onednn:  # Eigen's one full temporary
        return flops, _copies(inputs[0].elements * item_size(inputs[2].dtype))
    return flops, Scratch()


def _copies(size: int) -> Scratch:
    return Scratch(held=size, copied=size)


def _widened(operands: Sequence[Spec], device: Device, execution: Execution) -> int:
    """Return the bytes of a product's widened operands.

    Without oneDNN, a CPU multiplies half-precision matrices as copies in float32.
    """
    dtype = dtype_name(operands[0].dtype)
    is_native = device.gpu or execution == "compiled" or _is_onednn(dtype, device)
    if is_native or dtype not in ("float16", "bfloat16"):
        return 0
    return 2 * sum(spec.size for spec in operands)


def _is_onednn(dtype: str, device: Device) -> bool:
    return device.onednn and dtype in onednn_dtypes()


def _recurrence(node: Node, inputs: Sequence[Spec]) -> Kernel:
    found = recurrent.describe(node, inputs)
    work = Work(
        found.flops,
        dtype_name(inputs[0].dtype),
        functions=found.functions,
        traffic=found.traffic,
        launches=found.launches,
    )
    return Kernel("product", work, Scratch(found.workspace, guess=recurrent.GUESS))


def _convolution(
    node: Node, inputs: Sequence[Spec], output: Spec, device: Device, execution: Execution
) -> tuple[int, Scratch]:
    op = node.op
    images = output if "BackpropInput" in op else inputs[0]
    weights = output if "BackpropFilter" in op else inputs[1]
    result = inputs[2] if "Backprop" in op else output
    window = math.prod(weights.shape[:2] if "Depthwise" in op else weights.shape[:-1])
    flops = 2 * result.elements * window
    if device.gpu:
        return flops, gpu_scratch.convolution(node, images, weights, result, device, execution)
    if "Depthwise" in op:
        return flops, Scratch()
    channels = images.shape[1:2] if node.text("data_format").startswith("NC") else images.shape[-1:]
    if weights.shape[-2:-1] != channels:
        # The groups are reordered. XLA does that in float32, where Eigen keeps the type.
        both, widening = images.size + result.size, 2 if item_size(output.dtype) == 2 else 0
        if execution == "compiled":
            return flops, _copies(max(images.size, result.size) + widening * both * 3 // 2)
        if not _is_onednn(dtype_name(output.dtype), device):
            return flops, _copies(both)
    if "Backprop" not in op or _is_onednn(dtype_name(output.dtype), device):
        return flops, Scratch(weights.size, copied=weights.size, fixed=weights.size)
    # Eigen unfolds the windows of as many images as fill its working set.
    count = max(1, result.shape[0])
    unfolded = result.elements // count // max(1, weights.shape[-1]) * window
    unfolded *= item_size(output.dtype)
    per_image = unfolded + result.size // count + weights.size
    shard = math.ceil(_IM2COL_BYTES / max(1, per_image))
    used = unfolded * min(count, shard)
    # It allocates for that many even if the batch has fewer, but only a pool charges for pages that
    # are never touched. Without one, the blocks that Eigen packs for its product count too.
    held = unfolded * shard if device.pooled else used + min(used, _PACKED_BYTES)
    # A slice of the batch still fills the working set, unless the whole batch does not.
    return flops, Scratch(held, copied=used, fixed=held if device.pooled or count > shard else 0)


def _einsum(equation: str, inputs: Sequence[Spec], output: Spec) -> tuple[int, int]:
    """Return an einsum's arithmetic and its temporary memory.

    The kernel transposes its operands into a batched matrix product, and the result back.
    """
    left, _, result = equation.replace("...", "*").partition("->")
    terms = left.split(",")
    sizes: dict[str, int] = {}
    for term, spec in zip(terms, inputs, strict=True):
        head, _, tail = term.partition("*")
        sizes.update(zip(head, spec.shape, strict=False))
        sizes.update(zip(tail[::-1], spec.shape[::-1], strict=False))
        rest = spec.shape[len(head) : len(spec.shape) - len(tail)]
        sizes["*"] = max(sizes.get("*", 1), math.prod(rest))
    labels = sorted(dict.fromkeys("".join(terms)), key=lambda label: label != "*")
    shared = [label for label in labels if label == "*" or all(label in term for term in terms)]
    batch = "".join(label for label in shared if label in result)
    inner = "".join(label for label in labels if label not in result)
    frees = ["".join(c for c in labels if c in term and c not in batch + inner) for term in terms]
    scratch = 0 if batch + "".join(frees) == result else output.size
    for term, free, spec in zip(terms, frees, inputs, strict=True):
        lead = "".join(label for label in batch if label in term)
        if term not in (lead + free + inner, lead + inner + free):
            scratch += spec.size
    return 2 * math.prod(sizes.values()), scratch


def _needs_transpose(shape: tuple[int, ...], axes: Any) -> bool:
    """Say whether a reduction copies its input.

    Reductions handle a few patterns of kept and reduced axes directly, and copy otherwise.
    """
    reduced = {int(axis) % max(1, len(shape)) for axis in axes.reshape(-1)}
    pattern = [axis in reduced for axis, size in enumerate(shape) if size != 1]
    return sum(a != b for a, b in itertools.pairwise(pattern)) >= 3
