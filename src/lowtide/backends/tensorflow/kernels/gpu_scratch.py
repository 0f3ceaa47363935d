"""The temporary memory of TensorFlow's convolution, normalization and pooling kernels on a GPU.

These kernels copy their operands into the layout and the padding that cuDNN wants, and give it a
workspace. The copies follow from the shapes. The workspace is that of the algorithm that wins a
race at run time, and only an environment variable bounds it.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

from lowtide.backends.tensorflow.devices import Device
from lowtide.backends.tensorflow.graphdef.nodes import Node
from lowtide.backends.tensorflow.graphdef.shapes import Spec, dtype_name, item_size

Execution = Literal["planned", "plain", "compiled"]
"""What runs the nodes: TensorFlow as they are, TensorFlow after its layout pass, or XLA."""

WORKSPACE_LIMIT = "TF_CUDNN_WORKSPACE_LIMIT_IN_MB"

_UNBOUNDED = (
    f"the workspace of cuDNN's convolutions (to bound it, set {WORKSPACE_LIMIT} before the first "
    "one runs)"
)
_DEFAULT_LIMIT_MIB = 8192
_VOLTA, _AMPERE = (7, 0), (8, 0)
_HALVES = ("float16", "bfloat16")
_POOLINGS_3D = ("AvgPool3D", "AvgPool3DGrad", "MaxPool3D", "MaxPool3DGrad")


@dataclass(frozen=True)
class Scratch:
    held: int = 0
    """Bytes held while the kernel runs."""
    copied: int = 0
    """How many of them it spends time on copying."""
    guess: str = ""
    """Names the part that is only an estimate, if there is one."""
    fixed: int = 0
    """How many of the held bytes do not shrink with the batch."""


def convolution(
    node: Node, images: Spec, weights: Spec, result: Spec, device: Device, execution: Execution
) -> Scratch:
    """Return the scratch of a convolution of `images` with `weights`, or of its gradient."""
    dtype = dtype_name(result.dtype)
    if not len(images.shape) == len(weights.shape) > 2:  # the ranks are estimates too
        return Scratch(images.size + weights.size + result.size)
    channels = images.shape[-1 if _is_channels_last(node) else 1]
    if "Depthwise" in node.op and channels > 1 and dtype not in _HALVES:
        return Scratch()  # TensorFlow has kernels of its own for these
    if _is_matrix_product(node, channels, weights):
        return Scratch()
    # Algorithms that transform their operands need about as much again.
    estimate = images.size + weights.size + result.size
    if execution == "compiled":
        return Scratch(estimate)  # the compiler's own figure replaces this
    padded = _padded_size(node, images, weights)
    copied = weights.size + padded
    # The gradient of the images is always made in a temporary, even if it then needs no copy.
    held = copied + (images.size if "BackpropInput" in node.op else 0)
    if _is_channels_last(node) and not _convolves_channels_last(dtype, device):
        transposed = (padded or images.size) + result.size
        held = copied + transposed
        if not _is_spared_by_layout_pass(dtype, execution):
            copied += transposed
    limit = _workspace_limit()
    if limit is None:
        return Scratch(held + estimate, copied, _UNBOUNDED, fixed=weights.size)
    return Scratch(held + limit, copied, fixed=weights.size + limit)


def other(
    node: Node, inputs: Sequence[Spec], outputs: Sequence[Spec], execution: Execution
) -> Scratch:
    """Return the scratch of a kernel that is no convolution. Most have none."""
    if "FusedBatchNorm" in node.op and _normalizes_channels_first(node, inputs[0]):
        transposed = inputs[0].size * (3 if "Grad" in node.op else 2)
    elif node.op in _POOLINGS_3D:
        pooled = min(inputs[-1].size, outputs[0].size)
        whole = max(inputs[-1].size, outputs[0].size)
        transposed = (whole + pooled) * (2 if "Grad" in node.op else 1)
    else:
        return Scratch()
    if execution == "compiled" or not _is_channels_last(node):
        return Scratch()
    is_spared = _is_spared_by_layout_pass(dtype_name(outputs[0].dtype), execution)
    return Scratch(transposed, 0 if is_spared else transposed)


def _workspace_limit() -> int | None:
    """Return the bytes that the user allows cuDNN, or None if that is no less than the default."""
    text = os.environ.get(WORKSPACE_LIMIT, "").strip()
    if text.isdecimal() and int(text) < _DEFAULT_LIMIT_MIB:
        return int(text) * 2**20
    return None


def _is_spared_by_layout_pass(dtype: str, execution: Execution) -> bool:
    """Whether the whole step runs channels first, as a plain one does in single precision.

    That spares the copies' time. Their memory stays counted, since the pass leaves transposes of
    its own around the operations that it cannot convert.
    """
    return execution == "plain" and dtype not in _HALVES


def _is_channels_last(node: Node) -> bool:
    return not node.text("data_format").startswith(("NC", "CHANNELS_FIRST"))


def _convolves_channels_last(dtype: str, device: Device) -> bool:
    """Whether tensor cores take this dtype, in which case the kernel leaves the layout alone."""
    if dtype == "float16":
        return _capability(device) >= _VOLTA
    is_tf32 = dtype == "float32" and tf.config.experimental.tensor_float_32_execution_enabled()
    return (is_tf32 or dtype == "bfloat16") and _capability(device) >= _AMPERE


def _normalizes_channels_first(node: Node, images: Spec) -> bool:
    if not node.flag("is_training", default=True):
        return False
    persistent = os.environ.get("TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT", "").lower()
    return not (persistent in ("1", "true") and dtype_name(images.dtype) in _HALVES)


def _capability(device: Device) -> tuple[int, int]:
    """Return the oldest visible card's compute capability. Logical devices do not name theirs."""
    if device.card:
        return device.card.capability
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return min((found.get("compute_capability", (0, 0)) for found in details), default=(0, 0))


def _is_matrix_product(node: Node, channels: int, weights: Spec) -> bool:
    """Whether the kernel calls cuBLAS, as it does for a dense window of one pixel."""
    return (
        "Depthwise" not in node.op
        and _is_channels_last(node)
        and node.text("padding") != "EXPLICIT"
        and math.prod(weights.shape[:-1]) == channels == weights.shape[-2]
        and all(step == 1 for step in (*node.integers("strides"), *node.integers("dilations")))
    )


def _padded_size(node: Node, images: Spec, weights: Spec) -> int:
    """Return the bytes of a padded copy, made if an axis has more padding at one end.

    Otherwise 0.
    """
    rank, shape = len(weights.shape), list(images.shape)
    strides = node.integers("strides") or [1] * rank
    dilations = node.integers("dilations") or [1] * rank
    explicit = node.integers("explicit_paddings")
    first = 1 if _is_channels_last(node) else 2
    for axis, window in enumerate(weights.shape[:-2], first):
        if explicit:
            shape[axis] += abs(explicit[2 * axis] - explicit[2 * axis + 1])
        elif node.text("padding") == "SAME":
            last_start = (shape[axis] - 1) // strides[axis] * strides[axis]
            end = last_start + (window - 1) * dilations[axis] + 1
            shape[axis] += max(0, end - shape[axis]) % 2
    return 0 if tuple(shape) == images.shape else math.prod(shape) * item_size(images.dtype)
