"""Operators that are recorded as others, which give the same bits and leave a plan more freedom."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lowtide.backends.torch import devices, private
from lowtide.backends.torch.kernels.kernel import Kernel
from lowtide.backends.torch.kernels.table import by_parameter
from lowtide.backends.torch.private import Operator
from lowtide.graph.passes.slicing import SMALLEST_BYTES

aten = torch.ops.aten

_EACH, _MEAN, _SUM = 0, 1, 2
_FILLS = {"empty": None, "zeros": 0, "ones": 1}


def rewritten(operator: Operator, args: Any, kwargs: Any, record: Callable[..., Any]) -> Any:
    """Run the operators that stand for a call, and return its result, or else NotImplemented.

    `record` calls the operator itself, without this rewriting.
    """
    name = private.name_of(operator)
    if operator in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
        return _likelihood(record, *args, **kwargs)
    if operator is aten.native_batch_norm.default and _is_worth_splitting(*args):
        return _batch_norm(*args)
    if name.startswith("_foreach_") and isinstance(args[0], list | tuple) and len(args[0]) > 1:
        return _one_by_one(operator, args, kwargs)
    return private.decomposed(operator, args, kwargs) if operator.is_view else NotImplemented


def filler(operator: Operator, args: Any, kwargs: Any, result: Any) -> Kernel | None:
    """Return a kernel without operands, if the call makes a constant.

    `zeros_like(x)` then no longer waits for `x`, nor keeps it.
    """
    name = private.name_of(operator).removeprefix("new_").removesuffix("_like")
    name, named = name.removesuffix("_strided"), by_parameter(operator, args, kwargs)
    if name not in (*_FILLS, "full") or "out" in named or named.get("pin_memory"):
        return None
    number = named["fill_value"] if name == "full" else _FILLS[name]
    return Kernel(_filled, (tuple(result.shape), Layout.of(result), number), size_at=0)


def _filled(shape: tuple[int, ...], layout: "Layout", number: Any) -> torch.Tensor:
    tensor = layout.empty(shape)
    return tensor if number is None else tensor.fill_(number)


def is_dropout_draw(operator: Operator, args: Any) -> bool:
    """Whether a call fills floats with zeros and ones, and would put the same ones in a mask."""
    return operator is aten.bernoulli_.float and args[0].dtype not in (torch.bool, torch.float64)


def drawn_mask(shape: tuple[int, ...], layout: "Layout", chance: Any) -> torch.Tensor:
    return layout.empty(shape, torch.bool).bernoulli_(chance)


@dataclass(frozen=True)
class Layout:
    """All of a tensor but its contents. Where a draw puts its numbers depends on the strides."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, like: torch.Tensor) -> "Layout":
        return cls(tuple(like.shape), like.stride(), like.dtype, like.device)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> torch.Tensor:
        options: dict[str, Any] = {"dtype": dtype or self.dtype, "device": self.device}
        if shape == self.shape:
            return torch.empty_strided(shape, self.strides, **options)
        return torch.empty(shape, **options)


def _likelihood(
    record: Callable[..., Any], scores: Any, labels: Any, weights: Any, reduction: int, ignored: int
) -> Any:
    """Count the labels apart from the loss, so that its gradient need not wait for all slices."""
    if scores.dim() < 2 or (reduction == _MEAN and scores.element_size() < 4):
        return NotImplemented  # a sum in half precision might overflow
    counted = aten.ne.Scalar(labels, ignored)
    skipped = aten.logical_not.default(counted)
    known = aten.masked_fill.Scalar(labels, skipped, 0)
    if weights is not None:
        counted = aten.mul.Tensor(aten.index.Tensor(weights, [known]), counted)
    total = aten.sum.default(counted, dtype=scores.dtype)
    if reduction == _EACH and weights is None:  # the kernel's count would rule out cropped slices
        picked = aten.squeeze.dim(aten.gather.default(scores, 1, known.unsqueeze(1)), 1)
        return aten.masked_fill.Scalar(aten.neg.default(picked), skipped, 0), total
    if reduction != _MEAN:
        return record(scores, labels, weights, reduction, ignored)[0], total
    return aten.div.Tensor(record(scores, labels, weights, _SUM, ignored)[0], total), total


def _is_worth_splitting(x: Any, weight: Any, bias: Any, *rest: Any) -> bool:
    """Whether a CPU runs this BatchNorm as the two passes that `_batch_norm` has."""
    is_training, dtypes = rest[2], {getattr(each, "dtype", None) for each in (x, weight, bias)}
    is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    is_usual = is_dense and dtypes in ({torch.float32}, {torch.float64})
    size = x.numel() * x.element_size()
    return is_training and is_usual and devices.is_host(x.device) and size >= SMALLEST_BYTES


def _batch_norm(
    x: Any, weight: Any, bias: Any, means: Any, variances: Any, _: bool, momentum: float, eps: float
) -> Any:
    """Find the statistics apart from their use, which then is cheap to repeat, and in place."""
    mean, variance = aten.batch_norm_update_stats.default(x, means, variances, momentum)
    wide = aten.add.Tensor(aten._to_copy.default(variance, dtype=torch.float64), eps)
    inverse = aten._to_copy.default(aten.reciprocal.default(aten.sqrt.default(wide)), dtype=x.dtype)
    scale = aten.mul.Tensor(inverse, weight)
    shift = aten.addcmul.default(bias, mean, scale, value=-1)
    shift, scale = (aten.view.default(each, [-1] + [1] * (x.dim() - 2)) for each in (shift, scale))
    return aten.addcmul.default(shift, x, scale), mean, inverse


def _one_by_one(operator: Operator, args: Any, kwargs: Any) -> list[Any] | None:
    """Give each tensor of a list a call of its own, so that none has to wait for the others."""
    rows = [
        [[x[i]] if isinstance(x, list | tuple) else x for x in args] for i in range(len(args[0]))
    ]
    results = [operator(*row, **kwargs) for row in rows]
    return None if results[0] is None else [result for (result,) in results]
