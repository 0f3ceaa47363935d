"""Estimates the memory that a kernel holds only while it runs.

That is copies of operands in the layout or the precision that it wants, and its own temporaries.
"""

import math

import torch

from lowtide.backends.torch import devices, private
from lowtide.backends.torch.kernels.table import Called, flops_of, kind_of

_FOR_IMAGES = "pool", "upsample_nearest", "upsample_bilinear", "_pad2d", "_pad3d", "group_norm"
_WIDENING = "mean", "gather", "scatter", "scatter_add", "native_batch_norm"
# How many tensors as large as its first operand a kernel makes on the way.
_LOSSES = dict.fromkeys(["binary_cross_entropy", "huber_loss", "mse_loss", "smooth_l1_loss"], 1)
_LOSSES["binary_cross_entropy_with_logits"] = 2
_TEMPORARIES = _LOSSES | {"im2col": 1, "logsumexp": 1, "roll": 1}
_CONVOLUTION_SETTINGS = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
_VOLUME = 5  # axes
_VECTOR = 16  # channels
_RNN_WORKSPACE = 16  # times the results; oneDNN's LSTM keeps all its gates and states


def scratch_of(call: Called) -> int:
    on_host = all(devices.is_host(tensor.device) for tensor in (*call.operands, *call.results))
    if call.name in ("convolution", "convolution_backward"):
        return _convolution(call, on_host)
    return _in_its_layout(call, on_host) + _in_its_dtype(call, on_host) + _own(call, on_host)


def unseen_bytes(call: Called, result: torch.Tensor) -> int:
    """Estimate the size of a result that is empty when it is fake, and not when it is real."""
    is_workspace = call.name == "mkldnn_rnn_layer" and result is call.results[-1]
    return _RNN_WORKSPACE * _bytes(call.results[:1]) if is_workspace else 0


def _in_its_layout(call: Called, on_host: bool) -> int:
    name, operands = call.name, call.operands
    scattered = [x for x in operands if not x.is_contiguous()]
    if name == "gelu_backward" and on_host and len(scattered) == 1:  # oneDNN's, with its result
        return _bytes(operands)
    if call.is_by_element and name not in ("tril", "triu"):
        return 0
    if flops_of(call):
        return _bytes([x for x in operands if x.dim() > 1 and 1 not in x.stride()[-2:]])
    if "batch_norm" in name:
        is_mixed = "backward" in name and on_host and operands[0].stride() != operands[1].stride()
        return _bytes(operands[:1]) if is_mixed else 0
    if any(part in name for part in _FOR_IMAGES):  # they take either layout, but not a mixture
        is_alike = not scattered or all(_is_channels_last(x) for x in operands if x.dim() > 2)
        return 0 if is_alike else _bytes(operands)
    return 0 if kind_of(call) in ("reduce", "concat", "reindex") else _bytes(scattered)


def _in_its_dtype(call: Called, on_host: bool) -> int:
    """Return the bytes of converted operands. Most of a GPU's kernels convert as they go."""
    name, operands = call.name, call.operands
    if call.is_by_element:
        floats = [x for x in (*call.results, *operands) if x.dim() and x.is_floating_point()]
        if not (on_host and floats) or name in ("_to_copy", "copy"):
            return 0
        masks = 1 if name in ("where", "masked_fill") else 0
        mixed = [x for x in operands if x.dtype != floats[0].dtype]
        return sum(x.numel() * floats[0].element_size() for x in mixed[masks:])
    if not (operands and call.results):
        return 0
    given, made = operands[0], call.results[0]
    if name == "sum" and given.dtype != made.dtype and (on_host or not given.is_floating_point()):
        return given.numel() * made.element_size()
    is_nested_sum = name == "sum" and len(call.named.get("dim") or ()) > 1
    widens = name in _WIDENING or name in _LOSSES or is_nested_sum
    is_narrow = given.is_floating_point() and given.element_size() < torch.float32.itemsize
    return given.numel() * torch.float32.itemsize if on_host and widens and is_narrow else 0


def _own(call: Called, on_host: bool) -> int:
    name = call.name
    if name == "mkldnn_rnn_layer_backward":
        return _RNN_WORKSPACE * _bytes([call.named["output"]])
    if name == "_safe_softmax":
        return call.results[0].numel()
    if "scaled_dot_product" in name and "backward" in name:  # a cotangent or a sum like the query
        return int(call.named["query"].numel()) * torch.float32.itemsize
    if name.startswith("upsample") and "backward" not in name and on_host:  # it goes channels-last
        return 0 if _is_channels_last(call.operands[0]) else _bytes(call.operands + call.results)
    return _TEMPORARIES.get(name, 0) * _bytes(call.operands[:1])


def _convolution(call: Called, on_host: bool) -> int:
    """Estimate the copies that oneDNN or cuDNN makes, to have the operands in its own layout."""
    named, is_backward = call.named, "grad_output" in call.named
    given, weight = named["input"], named["weight"]
    made = named["grad_output"] if is_backward else call.results[0]
    is_last = _is_channels_last(given) or _is_channels_last(weight)
    is_ready = _is_channels_last if is_last else torch.Tensor.is_contiguous
    copies = weight.nbytes * (1 + is_backward)
    copies += _bytes([x for x in (given, made)[: 1 + is_backward] if not is_ready(x)])
    if not on_host:
        return copies + given.nbytes + made.nbytes
    positions = (given if named["transposed"] else made).nbytes // weight.shape[0]
    unfolded = positions * math.prod(weight.shape[1:]) * named["groups"]
    if private.unfolds(given, weight, None, *(named[name] for name in _CONVOLUTION_SETTINGS)):
        return copies + given.nbytes + unfolded
    if named["transposed"] and not is_backward:
        copies += made.nbytes
    if named["transposed"] or max(named["dilation"]) > 1:  # each thread may unfold one image
        copies += min(unfolded, unfolded * torch.get_num_threads() // max(1, len(given)))
    if is_last and given.dim() < _VOLUME:
        return copies
    # Blocks of channels are padded to a full vector, unless there are very few.
    given, made = (x.nbytes * _blocked(x.shape[1]) // max(1, x.shape[1]) for x in (given, made))
    if not is_backward:
        return copies + max(given, made)
    is_strided = max(named["stride"]) > 1 and named["output_mask"][0]
    return copies + given + (max(given, made) if is_strided else made)


def _blocked(channels: int) -> int:
    return -(-channels // _VECTOR) * _VECTOR if channels > 3 else channels


def _is_channels_last(tensor: torch.Tensor) -> bool:
    layout = torch.channels_last_3d if tensor.dim() == _VOLUME else torch.channels_last
    return tensor.is_contiguous(memory_format=layout) and not tensor.is_contiguous()


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
