"""Batches of many shapes, which one trace with open sizes serves."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch_models import Lambda, assert_same, mlp, weight_bytes

import lowtide
from lowtide.transforms import joint_traces, plans

LENGTHS = [(6, length, 32) for length in (21, 27, 18, 40, 32, 25, 64)]
NOISE = 2 * 2**20  # what Python adds to the process meanwhile
WAYS = {
    "limit": lambda model, step: lowtide.limit(model, "min", split=False) and step,
    "function": lambda model, step: lowtide.function(step, "min", split=False),
}
ways = pytest.mark.parametrize("way", WAYS)


def trained(build, way, shapes, cut=lambda x: x):
    """Return all that training leaves behind, and for each batch whether the model was traced."""
    torch.manual_seed(0)
    model, runs = build(), []
    note = runs.append  # guards do not look into it, so the list is no state of the step
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    first = next(each for each in model.modules() if isinstance(each, nn.Linear))
    first.register_forward_hook(lambda *_: note(None))

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step, losses, traced = WAYS[way](model, step) if way else step, [], []
    for shape in shapes:
        losses.append(step(cut(torch.randn(shape))))
        traced.append(bool(runs))
        runs.clear()
    return (losses, model.state_dict(), torch.rand(2)), traced


def traced_in_exact_training(build, way, shapes=LENGTHS, **options):
    actual, traced = trained(build, way, shapes, **options)
    assert_same(actual, trained(build, None, shapes, **options)[0], tolerance=0)
    return traced


def around_a_net(fn):
    return lambda: Lambda(lambda self, x: fn(self.net(x)), net=mlp(2))


def with_batch_norm():
    return Lambda(
        lambda self, x: self.norm(self.net(x).flatten(0, 1)), net=mlp(2), norm=nn.BatchNorm1d(32)
    )


@ways
@pytest.mark.parametrize(
    "build", [with_batch_norm, lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)]
)
def test_later_lengths_are_not_traced(way, build):
    assert not any(traced_in_exact_training(build, way)[3:])


@ways
def test_a_short_last_batch_is_exact_even_with_one_row(way):
    shapes = [*LENGTHS[:4], (4, 30, 32), (1, 23, 32), (6, 1, 32), (6, 35, 32)]
    assert not traced_in_exact_training(with_batch_norm, way, shapes)[-1]


@ways
def test_a_slice_of_a_batch_has_open_strides(way):
    assert not any(traced_in_exact_training(mlp, way, cut=lambda x: x[:, :-1])[4:])


OPEN = {
    "a quotient": lambda h: h.sum(1) / h.shape[1],
    "a power": lambda h: h * h.shape[1] ** -0.5,
    "a tensor of sizes": lambda h: h / torch.tensor(h.shape).prod(),
    "a constant": lambda h: h + torch.full((32,), h.shape[1]),
    "a shift": lambda h: h[:, 1:] * h[:, :-1] + h[:, -1:],
}
FIXED = {
    "a square root": lambda h: h / math.sqrt(h.shape[1]),
    "rounded products": lambda h: h.double() * (h.shape[1] * 0.1 * 3),
    "a loop": lambda h: sum(h[:, i] for i in range(0, h.shape[1], 8)),
    "a tensor's value": lambda h: h / torch.tensor(h.shape[1]).item(),
    "a key": lambda h: h * {18: 2, 40: 3}.get(h.shape[1], 1),
    "a type": lambda h: h * (2 if type(h.shape[1]) is int else 3),
    "a name": lambda h: h * {"40": 2}.get(str(h.shape[1]), 1),
    "a tuple's text": lambda h: h * (2 if "40" in str(h.shape[1:2]) else 1),
    "a text": lambda h: h * int(f"{h.shape[1]}".isdigit()),
    "a scan": lambda h: lowtide.scan(lambda s, _: (s.tanh(), None), h, length=3, budget="1MB")[0],
}


@pytest.mark.parametrize("use", OPEN)
def test_a_model_may_compute_with_its_length(use):
    assert not any(traced_in_exact_training(around_a_net(OPEN[use]), "limit")[3:])


@ways
def test_a_size_passes_for_an_int(way):
    def cropped(h):
        return h[:, :30] if isinstance(h.shape[1], int) and h.shape[1] > 30 else h

    traced_in_exact_training(around_a_net(cropped), way)


@pytest.mark.sample(every=3)
@ways
@pytest.mark.parametrize("use", FIXED)
def test_a_model_that_needs_its_length_is_traced_for_it(way, use):
    traced_in_exact_training(around_a_net(FIXED[use]), way, LENGTHS[:5])


@ways
def test_each_side_of_a_branch_on_the_length_is_exact(way):
    traced = traced_in_exact_training(
        around_a_net(lambda h: h * (2 if h.shape[1] > 30 else 3)), way
    )
    assert traced[3:] == [True, True, False, True]


def test_both_sides_of_a_branch_get_a_trace_with_open_sizes():
    build = around_a_net(lambda h: h * (2 if h.shape[1] % 2 else 3))
    shapes = [(6, length, 32) for length in (11, 13, 15, 10, 12, 14, 16, 17, 18, 19)]
    assert not any(traced_in_exact_training(build, "limit", shapes)[7:])


def test_a_failed_attempt_is_seldom_repeated():
    kinds = []
    note = kinds.append
    model = around_a_net(lambda h: note(type(h.shape[1])) or h / float(h.shape[1]))()
    lowtide.limit(model, "1GB")
    for length in range(10, 21):
        model(torch.ones(6, length, 32)).sum().backward()
    assert kinds.count(torch.SymInt) == 2


@pytest.mark.filterwarnings("ignore:lowtide. no plan needs less")
@ways
def test_no_symbol_is_left_in_attributes_or_results(way):
    def forward(self, x):
        self.seen.setdefault("lengths", []).append(x.shape[1])
        return self.net(x).sum(), x.shape[1], f"{x.shape[1]}"

    def step(x):
        loss, *facts = model(x)
        loss.backward()
        model.zero_grad()
        return facts

    model = Lambda(forward, net=mlp(1), seen={})
    step = WAYS[way](model, step)
    for _, length, _ in LENGTHS[:5]:
        facts = [*step(torch.ones(6, length, 32)), *model.seen.pop("lengths")]
        assert list(map(repr, facts)) == [repr(length), repr(str(length)), repr(length)]


def test_a_gradient_may_start_from_other_results_later():
    def gradients(prepare):
        torch.manual_seed(0)
        heads = {"a": nn.Linear(32, 4), "b": nn.Linear(32, 4), "net": mlp(2)}
        model = prepare(Lambda(lambda m, x: (m.a(h := m.net(x)).sum(), m.b(h), h), **heads))
        for shape, used in zip(LENGTHS, [[0], [0], [0], [0], [1], [0, 2], [0]], strict=True):
            results = model(torch.randn(shape))
            sum(results[place].square().sum() for place in used).backward()
            yield [each.grad for each in model.parameters()]
            model.zero_grad()

    limited = gradients(lambda model: lowtide.limit(model, "min", split=False))
    assert_same(list(limited), list(gradients(lambda model: model)), tolerance=0)


def test_a_later_gradient_that_needs_the_length_is_refused_once():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            ctx.shape = x.shape
            return x.sum(), x.clone()

        @staticmethod
        def backward(ctx, total, each):
            return total.expand(ctx.shape) if each is None else each / float(ctx.shape[1])

    plain = around_a_net(lambda h: Pair.apply(h))().eval()
    model, x = lowtide.limit(copy.deepcopy(plain), "1GB"), torch.ones(LENGTHS[3])
    for shape in LENGTHS[:3]:
        model(torch.ones(shape))[0].backward()
        model.zero_grad()
    with pytest.raises(lowtide.UnsupportedError, match="Run the step again"):
        model(x)[1].sum().backward()
    actual, expected = (torch.autograd.grad(m(x)[1].sum(), m.net[0].bias) for m in (model, plain))
    assert_same(actual, expected, tolerance=1e-6)


def test_many_shapes_that_each_need_a_trace_get_a_warning(monkeypatch):
    for module in plans, joint_traces:
        monkeypatch.setattr(module, "CAPACITY", 3)
    model = lowtide.limit(around_a_net(FIXED["a square root"])(), "1GB")
    for shape in LENGTHS[:3]:
        model(torch.ones(shape))
    with pytest.warns(lowtide.LowtideWarning, match="traced anew for each shape"):
        model(torch.ones(LENGTHS[3]))


@ways
def test_each_length_keeps_the_budget(way):
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(8)]
    model, budget = nn.Sequential(*blocks), 24 * 2**20
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    if way == "limit":
        lowtide.limit(model, budget)
    else:
        step = lowtide.function(step, budget)
    batches = [torch.ones(4, length, 256) for length in (300, 320, 280, 512, 400)]
    for x in batches:
        step(x)
    for x in batches:
        with lowtide.measure("torch") as measured:
            step(x)
        assert measured.added <= budget - weight_bytes(model) - x.nbytes + NOISE


def test_a_model_is_freed_with_its_open_trace():
    model = lowtide.limit(mlp(2), "1GB")
    for shape in LENGTHS[:4]:
        model(torch.ones(shape)).sum().backward()
    weight = weakref.ref(model[0].weight)
    del model
    for _ in range(2):
        gc.collect()
    assert weight() is None
