"""The table of axes, against the real operators run whole and in loops over slices."""

from functools import partial

import pytest
import torch
from axes_checks import arrays_for, assert_loops_agree, loops_around, numbers
from torch.nn import functional

from lowtide.backends.torch import steps
from lowtide.backends.torch.emit.slices import kernel_for, loop_runner
from lowtide.backends.torch.kernels import axes

ROWS, IMAGES = (6, 10), (4, 6, 6, 6)
PICKS, LABELS = numbers((6, 4), "int64", 0, 10), numbers((6,), "int64", 0, 10)

# By the operators that each is there for: a function and its arguments. Its gradient is added.
CASES = {
    "tril triu": (lambda x: x.tril(1) * x.triu(-2), [(2, 6, 10)]),
    "_log_softmax _log_softmax_backward_data": (lambda x: x.log_softmax(1), [(4, 6, 10)]),
    "_softmax _softmax_backward_data": (lambda x: x.softmax(-1), [(4, 6, 10)]),
    "_safe_softmax": (lambda x: torch.ops.aten._safe_softmax(x, -1), [ROWS]),
    "cat": (lambda x, y: torch.cat([x, y], -1), [ROWS, (6, 4)]),
    "cumsum": (lambda x: x.cumsum(0), [ROWS]),
    "sort topk scatter": (lambda x: x.sort(-1)[0].topk(3, 0)[0], [ROWS]),
    "sum mean": (lambda x: x.sum((0, -1)) * x.mean(2, True).mean((0, 2)), [(4, 6, 10)]),
    "amax amin": (lambda x: x.amax(1) * x.amin(-1, True)[:, 0], [ROWS]),
    "any all": (lambda x: x * (x > 1.5).any(0) * (x > -1.9).all(1, True), [ROWS]),
    "argmax argmin": (lambda x: x * x.argmax(0) * x.argmin(1, True), [ROWS]),
    "logsumexp": (lambda x: x.logsumexp((0, 2)), [(4, 6, 10)]),
    "max_pool2d_with_indices max_pool2d_with_indices_backward": (
        partial(functional.max_pool2d, kernel_size=2),
        [IMAGES],
    ),
    "gather scatter_add": (
        lambda x, picks: x.gather(1, picks) * x.gather(1, picks[:1]),
        [ROWS, PICKS],
    ),
    "addmm mm": (functional.linear, [ROWS, (4, 10), (4,)]),
    "baddbmm bmm": (partial(torch.baddbmm, beta=2), [(4, 1, 6), (4, 6, 10), (4, 10, 6)]),
    "native_layer_norm native_layer_norm_backward": (
        lambda x, *given: functional.layer_norm(x, (10,), *given),
        [(4, 6, 10), (10,), (10,)],
    ),
    "convolution convolution_backward": (functional.conv2d, [IMAGES, (4, 6, 3, 3), (4,)]),
    "nll_loss_forward nll_loss_backward": (
        lambda x, labels, weight: (
            functional.nll_loss(x, labels, weight.detach().abs(), ignore_index=int(LABELS[0]))
            * functional.nll_loss(x, labels, reduction="none")
        ),
        [ROWS, LABELS, (10,)],
    ),
    "nll_loss2d_forward nll_loss2d_backward": (
        lambda x, y: functional.nll_loss(x, y) * functional.nll_loss(x, y, reduction="none"),
        [IMAGES, numbers((4, 6, 6), "int64", 0, 6)],
    ),
    "constant_pad_nd slice_backward narrow": (
        lambda x: functional.pad(x[:, 1:-1], (0, 1), value=3),
        [(6, 20)],
    ),
    "embedding": (lambda table, picks: functional.embedding(picks, table), [(10, 6), PICKS]),
    "expand permute reshape select": (
        lambda x: x.expand(4, 6, 10).permute(1, 2, 0).reshape(12, 20)[3],
        [(6, 1)],
    ),
    "mul where masked_fill": (
        lambda x, y: torch.where(x > 0, x * y, y).masked_fill(y > 0, 2),
        [(4, 1, 10), (6, 1)],
    ),
}


def with_gradient(fn, *given):
    given = [x.detach().requires_grad_(x.is_floating_point()) for x in given]
    result, sources = fn(*given), [x for x in given if x.requires_grad]
    return result.detach(), torch.autograd.grad(result.sin().sum(), sources, allow_unused=True)


def test_every_entry_has_a_case():
    assert set(axes._RULES) <= set(" ".join(CASES).split())


@pytest.mark.parametrize("names", CASES)
def test_slices_along_each_labelled_axis_give_the_whole_result(names):
    fn, arguments = CASES[names]
    given = tuple(map(torch.as_tensor, arrays_for(arguments)))
    trace = steps.trace(partial(with_gradient, fn), steps.bind(given, {}))
    graph, recording, checked = trace.graph, trace._builder.recording, set()
    values = dict.fromkeys(graph.inputs) | {v: find(given) for v, find in trace._sources.items()}
    for index, op in enumerate(graph.ops):
        inputs = {value: values[value] for value in op.inputs}
        whole = kernel_for(op, recording).run([inputs[value] for value in op.inputs])
        values.update(zip(op.outputs, whole, strict=True))
        if op.axes and (loops := loops_around(graph, index)):
            sliced = [loop_runner(each, recording, {})([*inputs.values()]) for each in loops]
            assert_loops_agree(loops, [whole, *sliced], exact=False)
            checked.add(op.name.rpartition("/")[2].removesuffix("_"))
    assert set(names.split()) <= checked
