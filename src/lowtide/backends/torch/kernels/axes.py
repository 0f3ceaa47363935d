"""Along which axes each operator can run in slices. One that is not here stays whole."""

from collections.abc import Callable, Iterable

import torch

from lowtide.backends.torch.kernels.table import Called
from lowtide.graph import axes
from lowtide.graph.axes import WHOLE, Axes, Combine, Shape

_Rule = Callable[[Called], Axes | None]
_COMBINE: dict[str, Combine] = {
    "sum": "sum",
    "mean": "mean",
    "amax": "max",
    "any": "max",
    "amin": "min",
    "all": "min",
}
_MEAN = 1
_ROWS = "abcdefgh"


def axes_of(call: Called) -> Axes | None:
    rule = _RULES.get(call.name) or (_by_element if call.is_by_element else None)
    found = rule(call) if rule and call.results else None
    if found is None:
        return None
    # Another overload may take other tensors, such as `out`.
    ranks = [tensor.dim() for tensor in (*call.operands, *call.results)]
    fits = len(found.inputs) == len(call.operands)
    return found if fits and list(map(len, (*found.inputs, *found.outputs))) == ranks else None


def view_axes(given: Shape, made: Shape, name: str, args: tuple[int, ...]) -> Axes | None:
    """Label a view, as the recorder has rewritten it."""
    rank = len(given)
    if name == "reshape":
        return axes.reshaped(given, made)
    if name == "expand":
        return axes.placed(given, made, tuple(range(len(made) - rank, len(made))))
    if name == "permute":
        return axes.placed(given, made, tuple(map(args.index, range(rank))))
    if name == "select":
        return axes.reduction(rank, args[:1], False, None)
    if name != "narrow":
        return None
    axis, start, _ = args
    before = [-start if each == axis else 0 for each in range(rank)]
    return axes.along((rank,), (axis,)).with_border(0, given, made, before)


def _shape(tensor: torch.Tensor) -> Shape:
    return tuple(tensor.shape)


def _dims(dims: int | Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(dim % max(1, rank) for dim in ([dims] if isinstance(dims, int) else dims))


def _by_element(call: Called) -> Axes | None:
    return axes.elementwise(tuple(map(_shape, call.operands)), _shape(call.results[0]))


def _triangle(call: Called) -> Axes | None:
    found = _by_element(call)
    return found and found._replace(by_position=found.outputs[0][-2:])


def _along_dim(call: Called) -> Axes | None:
    ranks = tuple(tensor.dim() for tensor in call.operands)
    found = axes.along(ranks, _dims(call.named["dim"], ranks[0]))
    return found._replace(outputs=found.outputs * len(call.results))


def _reduction(call: Called) -> Axes | None:
    rank, dims = call.operands[0].dim(), call.named.get("dim")
    reduced = tuple(range(rank)) if dims in (None, []) else _dims(dims, rank)
    return axes.reduction(rank, reduced, bool(call.named.get("keepdim")), _COMBINE.get(call.name))


def _gather(call: Called) -> Axes | None:
    """Label a gather or a scatter. An axis of the indices may be shorter than the data's."""
    shapes = list(map(_shape, call.operands))
    uneven = (axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1)
    whole = (*_dims(call.named["dim"], len(shapes[0])), *uneven)
    return axes.along(tuple(map(len, shapes)), whole)


def _product(call: Called) -> Axes | None:
    batch = "b" * (call.results[0].dim() - 2)
    result = f"{batch}mn"
    if len(call.operands) == 2:
        return Axes((f"{batch}mk", f"{batch}kn"), (result,))
    # Slices of the contracted axis would each add the first operand.
    bias, made = _shape(call.operands[0]), _shape(call.results[0])
    letters = result[len(made) - len(bias) :]
    added = "".join(each if size > 1 else WHOLE for each, size in zip(letters, bias, strict=True))
    return Axes((added, f"{batch}m{WHOLE}", f"{batch}{WHOLE}n"), (result,))


def _by_rows(call: Called, count: int, given: Iterable[str], made: int) -> Axes:
    """Label an operator that works on each row of the first `count` axes by itself.

    The arguments named in `given` have those axes, and so have the first `made` results. Any other
    result is a sum over the rows.
    """
    with_rows = {id(call.named[name]) for name in given}

    def labels(tensor: torch.Tensor, has_rows: bool) -> str:
        return (_ROWS[:count] if has_rows else "").ljust(tensor.dim(), WHOLE)

    inputs = (labels(tensor, id(tensor) in with_rows) for tensor in call.operands)
    outputs = (labels(tensor, place < made) for place, tensor in enumerate(call.results))
    return Axes(tuple(inputs), tuple(outputs))


def _layer_norm(call: Called) -> Axes | None:
    count = call.named["input"].dim() - len(call.named["normalized_shape"])
    if call.name == "native_layer_norm":
        return _by_rows(call, count, ["input"], made=3)
    given = ["grad_out", "input", "mean", "rstd"]
    return _by_rows(call, count, given, made=int(call.named["output_mask"][0]))


def _convolution(call: Called) -> Axes | None:
    if call.named["input"] is call.named["weight"]:
        return None
    if call.name == "convolution":
        return _by_rows(call, 1, ["input"], made=1)
    return _by_rows(call, 1, ["grad_output", "input"], made=int(call.named["output_mask"][0]))


def _by_planes(call: Called) -> Axes | None:
    labels = _ROWS[: call.results[0].dim() - 2] + 2 * WHOLE
    return Axes((labels,) * len(call.operands), (labels,) * len(call.results))


def _likelihood(call: Called) -> Axes | None:
    """Label the negative log-likelihood, whose mean the recorder has turned into a sum."""
    scores, is_forward = call.named["self"], call.name.endswith("forward")
    if scores.dim() < 2 or (is_forward and call.named["reduction"] == _MEAN):
        return None
    rows = _ROWS[: scores.dim() - 1]
    by_rank = {0: "", len(rows): rows, len(rows) + 1: rows[0] + WHOLE + rows[1:]}
    inputs = (WHOLE if x is call.named["weight"] else by_rank[x.dim()] for x in call.operands)
    return Axes(tuple(inputs), tuple(by_rank[x.dim()] for x in call.results))


def _embedding(call: Called) -> Axes | None:
    return _by_rows(call, call.named["indices"].dim(), ["indices"], made=1)


def _padding(call: Called) -> Axes | None:
    given, made = _shape(call.operands[0]), _shape(call.results[0])
    before = [0] * len(given)
    if call.name == "slice_backward":
        if call.named["step"] != 1:
            return None
        (axis,) = _dims(call.named["dim"], len(given))
        before[axis] = slice(call.named["start"], None).indices(made[axis])[0]
        return axes.along((len(given),), (axis,)).with_border(0, given, made, before)
    padded = range(len(given) - len(call.named["pad"]) // 2, len(given))
    return axes.along((len(given),), tuple(padded))


def _each(names: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, _Rule] = {
    **_each("tril triu", _triangle),
    **_each("_log_softmax _log_softmax_backward_data cat cumsum sort topk", _along_dim),
    **_each("_safe_softmax _softmax _softmax_backward_data", _along_dim),
    **_each(" ".join([*_COMBINE, "argmax argmin logsumexp"]), _reduction),
    **_each("max_pool2d_with_indices max_pool2d_with_indices_backward", _by_planes),
    **_each("gather scatter scatter_add", _gather),
    **_each("addmm baddbmm bmm mm", _product),
    **_each("native_layer_norm native_layer_norm_backward", _layer_norm),
    **_each("convolution convolution_backward", _convolution),
    **_each("nll_loss_forward nll_loss_backward", _likelihood),
    **_each("nll_loss2d_forward nll_loss2d_backward", _likelihood),
    **_each("constant_pad_nd slice_backward", _padding),
    "embedding": _embedding,
}
