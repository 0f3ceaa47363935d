"""What each operator computes, and how much work that is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from lowtide.backends.torch import private
from lowtide.backends.torch.private import Operator
from lowtide.graph import Work
from lowtide.graph.kinds import Kind, by_name

_KINDS = by_name(
    {
        "elementwise": "_to_copy copy elu_backward fill floor_divide hardswish hardswish_backward "
        "hardsigmoid_backward hardtanh_backward leaky_relu_backward masked_fill rsub triu tril "
        "zero",
        "division": "div reciprocal rsqrt sqrt",
        "transcendental": "cos elu erf erfc exp exp2 expm1 gelu gelu_backward log log1p log2 mish "
        "mish_backward sigmoid silu silu_backward sin softplus softplus_backward tanh",
        "reindex": "constant_pad_nd flip select_backward slice_backward",
        "reduce": "all amax amin any mean sum",
        "softmax": "_log_softmax _log_softmax_backward_data _safe_softmax _softmax",
        "concat": "cat",
        "gather": "embedding gather index index_select nll_loss2d_forward nll_loss_forward",
        "product": "_cudnn_rnn mkldnn_rnn_layer mkldnn_rnn_layer_backward",
    }
)
_BY_ELEMENT = ("elementwise", "division", "transcendental")
_SMOOTH = (
    "_to_copy abs add addcmul clamp clamp_max clamp_min clone copy cos erf erfc exp exp2 expm1 "
    "gelu gelu_backward masked_fill maximum minimum mul neg relu rsub sigmoid sigmoid_backward "
    "silu silu_backward sin softplus sub tanh tanh_backward where"
)
SMOOTH = frozenset(_SMOOTH.split())
"""See `Op.smooth`."""

# Their schemas do not say that they update the running statistics.
_BATCH_NORMS = (
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "batch_norm_update_stats",
)
_STATISTICS = ("running_mean", "running_var")
_ATTENTION_FLOPS = {"forward": 4, "backward": 10}  # for each query, key and channel


@dataclass(frozen=True)
class Called:
    """A call of an operator on fake tensors."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[torch.Tensor]
    results: list[torch.Tensor]

    @cached_property
    def name(self) -> str:
        """It is the same for an operator that works in place as for one that does not."""
        return private.name_of(self.operator).removesuffix("_")

    @cached_property
    def named(self) -> dict[str, Any]:
        return by_parameter(self.operator, self.args, self.kwargs)

    @property
    def is_by_element(self) -> bool:
        return torch.Tag.pointwise in self.operator.tags or _KINDS.get(self.name) in _BY_ELEMENT


def by_parameter(operator: Operator, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all of a call's arguments by name, with the defaults."""
    named = {each.name: each.default_value for each in private.parameters_of(operator)}
    return named | dict(zip(named, args, strict=False)) | kwargs


def written_by(operator: Operator, named: dict[str, Any]) -> list[str]:
    """Name the arguments that a call changes in place."""
    if private.name_of(operator) in _BATCH_NORMS and named.get("training", True):
        return [name for name in _STATISTICS if named[name] is not None]
    return [each.name for each in private.parameters_of(operator) if each.is_write]


def may_draw(operator: Operator, named: dict[str, Any]) -> bool:
    """Whether a call may move its device's generator. Another library's operator need not say."""
    if operator.namespace != "aten":
        return True
    return torch.Tag.nondeterministic_seeded in operator.tags and named.get("dropout_p") != 0


def kind_of(call: Called) -> Kind:
    if call.name in _KINDS:
        return _KINDS[call.name]
    if call.name == "add" and [x.shape for x in call.operands] == [call.results[0].shape] * 2:
        return "sum"
    if call.is_by_element:
        return "elementwise"
    is_heavy = flops_of(call) or call.operator.namespace != "aten"
    return "product" if is_heavy else "opaque"


def work_of(call: Called, scratch: int) -> Work:
    flops = flops_of(call)
    is_draw = torch.Tag.nondeterministic_seeded in call.operator.tags and not flops
    draws = sum(result.numel() for result in call.results[:1]) if is_draw else 0
    dtype = dtype_name(call.operands[0].dtype) if flops else ""
    return Work(flops, dtype, draws=draws, traffic=2 * scratch)


@cache
def into_given_memory(operator: Operator) -> Callable[..., torch.Tensor] | None:
    """Return the operator's form with `out=`, which takes that first. None if it would copy."""
    if operator is torch.ops.aten.clone.default:
        return lambda out, *_, **__: out
    own = [(each.name, str(each.type)) for each in private.parameters_of(operator)]
    packet = operator.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        *given, last = private.parameters_of(overload)
        is_same = [(each.name, str(each.type)) for each in given] == own
        if is_same and last.is_write and torch.Tag.generated not in overload.tags:
            return _with_out(overload, last.name)
    return None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _with_out(overload: Operator, name: str) -> Callable[..., torch.Tensor]:
    return lambda out, *args, **kwargs: overload(*args, **kwargs, **{name: out})


def flops_of(call: Called) -> float:
    if "scaled_dot_product" in call.name:
        query, key = call.named["query"], call.named["key"]
        each = _ATTENTION_FLOPS["backward" if "backward" in call.name else "forward"]
        return float(each * query.numel() * key.shape[-2])
    if "mkldnn_rnn_layer" in call.name:
        weights = sum(x.numel() for x in call.operands[1:3])
        return 2.0 * math.prod(call.operands[0].shape[:-1]) * weights
    count = flop_registry.get(call.operator.overloadpacket)
    if count is None or not call.results:
        return 0.0
    if call.name == "convolution_backward":  # its formula wants the results that are left out too
        grad, given, weight = call.operands
        spread = given if call.named["transposed"] else grad
        passes = sum(call.named["output_mask"][:2])
        return 2.0 * passes * weight.numel() * spread.numel() / spread.shape[1]
    return float(count(*call.args, **call.kwargs, out_val=call.results[0]))
