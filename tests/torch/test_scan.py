"""`scan` and `microbatch` on plain modules, against the Python loop."""

import sys
from functools import partial

import pytest
import torch
from processes import run_python
from torch import nn

import lowtide

STEPS, ROWS, WIDTH = 9, 6, 4


def python_loop(f, init, xs=None, length=None, reverse=False, truncate=None, **_):
    carry, ys, count = init, {}, length or len(xs)
    for done, at in enumerate(reversed(range(count)) if reverse else range(count)):
        if truncate and done and not done % truncate:
            carry = carry.detach()
        carry, ys[at] = f(carry, None if xs is None else xs[at])
    return carry, None if ys[0] is None else torch.stack([ys[at] for at in range(count)])


def in_slices(fn, size):
    return lambda x: torch.cat([fn(part) for part in x.split(size)])


def network():
    layers = nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, WIDTH)
    return nn.Sequential(*layers)


class Double(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: 2 * x)


class Rollout(nn.Module):
    """Its step closes over a parameter, and over a tensor that is computed from that one."""

    def __init__(self, loop):
        super().__init__()
        self.loop, self.cell, self.gain = loop, network(), nn.Parameter(torch.rand(WIDTH))

    def forward(self, xs):
        context = xs.mean(0) * self.gain

        def step(h, x):
            h = torch.tanh(self.cell(h + x * self.gain).float() + Double.apply(context) * context)
            return h, h.square().mean(1)

        last, ys = self.loop(step, xs[0], xs)
        return last.sum() + ys.square().sum()


def trained(build, shape=(STEPS, ROWS, WIDTH), prepare=lambda model, step: step):
    """Return all that two steps leave behind, with the draw that follows them."""
    torch.manual_seed(0)
    model, x = build(), torch.randn(shape, requires_grad=True)

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        return loss.detach()

    step = prepare(model, step)
    losses = [step(x) for _ in range(2)]
    gradients = [each.grad for each in (x, *model.parameters())]
    return losses, gradients, list(model.buffers()), torch.rand(3)


def assert_same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def limited(model, step):
    lowtide.limit(model, "min")
    return step


each_form = pytest.mark.parametrize(
    "prepare",
    [lambda _, step: step, lambda _, step: lowtide.function(step, "min"), limited],
    ids=["eager", "function", "limit"],
)


@each_form
@pytest.mark.parametrize(
    "options",
    [{}, {"snapshots": 2, "reverse": True, "truncate": 4}, {"snapshots": 3, "swap": "disk"}],
    ids=str,
)
def test_gradients_buffers_and_draws_equal_the_loops(options, prepare):
    actual = trained(lambda: Rollout(partial(lowtide.scan, **options)), prepare=prepare)
    assert_same(actual, trained(lambda: Rollout(partial(python_loop, **options))))


def test_autocast():
    def under_autocast(loop):
        model = Rollout(loop)
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        return model

    actual = trained(lambda: under_autocast(partial(lowtide.scan, snapshots=2)))
    expected = trained(lambda: under_autocast(python_loop))
    assert_same(actual[0], expected[0], 0)
    # The plain loop adds up a weight's gradients in bfloat16.
    for found, wanted in zip(actual[1], expected[1], strict=True):
        assert (found - wanted).norm() <= 0.03 * max(each.norm() for each in expected[1][1:])


def test_a_second_backward_pass_and_a_hook():
    def gradients(loop):
        torch.manual_seed(0)
        model, seen = Rollout(loop), []
        model.gain.register_hook(seen.append)
        loss = model(torch.randn(STEPS, ROWS, WIDTH))
        loss.backward(retain_graph=True)
        loss.backward()
        return seen, [each.grad for each in model.parameters()], list(model.buffers())

    assert_same(gradients(partial(lowtide.scan, snapshots=2)), gradients(python_loop))


def test_only_what_depends_on_a_gradient_asks_for_one():
    rate, unused = (torch.tensor(2.0, requires_grad=True) for _ in range(2))

    def step(carry, _):
        return (carry[0] * rate, carry[1] + 0.5), unused * carry[1]

    (power, time), ys = lowtide.scan(step, (1.0, 0.0), length=4)
    assert [each.requires_grad for each in (power, time, ys)] == [True, False, True]
    power.backward()
    assert (rate.grad, unused.grad) == (32, None)


def test_results_may_change_in_place_and_what_the_loop_reads_may_not():
    def gradient(change):
        weight = torch.full((WIDTH,), 0.5, requires_grad=True)
        last, _ = lowtide.scan(lambda h, _: ((h * weight).tanh(), None), weight * 2, length=3)
        change(last, weight).sum().backward()
        return weight.grad

    assert_same(gradient(lambda last, _: last.mul_(2)), gradient(lambda last, _: last * 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(lambda last, weight: last + weight.detach().mul_(2))


def remembering(model, h):
    model.last = model.last * 0.5 + h.detach()
    return h + model.last


UNTRACEABLE = {
    "values in Python": lambda model, h: h if h.sum() > 0 else -h,
    "keeps a tensor in Sequential.last": remembering,
    "changes its carry": lambda model, h: h.detach().mul_(0.5),
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_a_step_that_cannot_be_traced_is_checkpointed(reason):
    def build(loop):
        model = network()
        cell, model.last = model.forward, torch.zeros(())

        def forward(xs):
            def step(h, x):
                return cell(UNTRACEABLE[reason](model, h) + x), None

            return loop(step, xs[0] * 1, xs)[0]

        model.forward = forward
        return model

    with pytest.warns(lowtide.LowtideWarning, match=f"scan cannot be planned: .*{reason}"):
        actual = trained(partial(build, lowtide.scan))
    assert_same(actual, trained(partial(build, python_loop)))


@each_form
@pytest.mark.filterwarnings("ignore:lowtide. .*alias of a Function's apply")
def test_an_alias_of_a_custom_function_loses_no_gradient(prepare):
    double = Double.apply

    class Aliased(Rollout):
        def forward(self, xs):
            context = xs.mean(0) * self.gain
            return self.loop(lambda h, x: ((h * x + double(context)).tanh(), None), xs[0], xs)[0]

    actual = trained(partial(Aliased, lowtide.scan), prepare=prepare)
    assert_same(actual, trained(partial(Aliased, python_loop)))


def test_without_gradients_the_python_runs_for_each_step():
    with torch.no_grad():
        last, _ = lowtide.scan(lambda n, _: (n * 3 if n.item() % 2 else n + 1, None), 2, length=3)
    assert last == 27


class Sliced(nn.Module):
    def __init__(self, wrap, branches=False):
        super().__init__()
        self.net = network()
        self.forward = wrap(self.branching if branches else self.net.forward, 4)

    def branching(self, x):
        return self.net(x if x.sum() > 0 else -x)


@each_form
@pytest.mark.filterwarnings("ignore:lowtide. no plan needs less")
@pytest.mark.parametrize("rows", [12, 14])
def test_microbatch_updates_buffers_and_draws_for_each_slice(rows, prepare):
    with pytest.warns(lowtide.LowtideWarning, match="1: a layer that updates itself"):
        actual = trained(lambda: Sliced(lowtide.microbatch), (rows, WIDTH), prepare)
    assert_same(actual, trained(lambda: Sliced(in_slices), (rows, WIDTH)))


def test_microbatch_of_code_that_cannot_be_traced():
    actual = trained(lambda: Sliced(lowtide.microbatch, branches=True), (14, WIDTH))
    assert_same(actual, trained(lambda: Sliced(in_slices, branches=True), (14, WIDTH)))


@pytest.mark.parametrize(
    "wrap", [partial(lowtide.microbatch, size=4), partial(lowtide.limit, microbatch=4)]
)
def test_a_module_in_slices_has_the_whole_batchs_gradients(wrap):
    def build():
        return nn.Sequential(nn.Linear(WIDTH, 8), nn.GELU(), nn.LayerNorm(8))

    assert_same(trained(lambda: wrap(build()), (14, WIDTH)), trained(build, (14, WIDTH)))


def test_a_long_loop_is_two_operations_of_a_plan():
    def operations(length):
        model = Rollout(lowtide.scan)
        report = lowtide.explain(model, torch.randn(length, 512, WIDTH), budget="50%")
        assert [loop.steps for loop in report.loops] == [length]
        return report.operations

    assert operations(30) == operations(1000)


MEASURED = """
    import gc, torch, lowtide
    from torch import nn

    cell = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Dropout(0.1), nn.Linear(256, 64))
    x, batch = torch.ones(1024, 64), torch.ones(16 * 1024, 64)

    def added(step):
        for _ in range(2):
            cell.zero_grad()
            gc.collect()
            with lowtide.measure() as measured:
                step()
        return measured.added

    def rollout(budget="auto"):
        def step(h, _):
            h = cell(h)
            return h, h.square().mean()

        lowtide.scan(step, x, length=40, budget=budget)[1].sum().backward()

    plain = added(rollout)
    try:
        rollout("1MB")
    except lowtide.BudgetError as error:
        least = error.minimum
    assert least < plain / 6, (least, plain)
    for budget in (plain // 3, least):
        assert budget / 2 < (found := added(lambda: rollout(budget))) <= budget, (found, budget)
        assert (found := added(lowtide.function(rollout, budget + 2**22))) <= budget + 2**22, found

    whole = added(lambda: cell(batch).sum().backward())
    lowtide.limit(cell, microbatch=1024)
    assert (found := added(lambda: cell(batch).sum().backward())) < whole / 3, (found, whole)
"""


@pytest.mark.costly
@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's high-water mark")
def test_budgets_hold_on_the_process_meter():
    run_python(MEASURED, MALLOC_MMAP_THRESHOLD_="65536")
