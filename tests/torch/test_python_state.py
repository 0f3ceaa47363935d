"""What a call reads from Python and leaves there, in the places where a trace could miss it."""

import collections
import ctypes
import functools
import itertools
import os
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch_models import Lambda, assert_same, mlp

import lowtide

pytestmark = pytest.mark.filterwarnings("ignore::lowtide.LowtideWarning")


def assert_as_eager(make, whole=False):
    """`make()` gives a function of a layer's result, and what to do before each numbered step."""

    def run(is_planned):
        torch.manual_seed(0)
        use, before = make()
        model, x, seen = Lambda(lambda self, x: use(self.net(x)), net=mlp(2)), torch.ones(8, 32), []

        def step():
            loss = model(x).sum()
            loss.backward()
            return loss.detach()

        if is_planned:
            step = lowtide.function(step, "min") if whole else lowtide.limit(model, "min") and step
        for number in range(1, 4):
            seen += [before(number), step()]
        seen.append(lowtide.unlimit(model)(x))
        assert {type(each) for each in seen} <= {torch.Tensor, type(None), int}
        return seen, [each.grad for each in model.parameters()]

    assert_same(run(True), run(False))


def in_a_backward_method():
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: Scaled.scale * gradient)

    return lambda h: Scaled.apply(h), lambda n: setattr(Scaled, "scale", n)


def from_an_iterator():
    numbers = itertools.count(1)
    return lambda h: h * next(numbers), lambda n: None


def in_slots():
    settings = type("Settings", (), {"__slots__": ["scale"], "__module__": __name__})()
    return lambda h: h * settings.scale, lambda n: setattr(settings, "scale", n)


def through_a_weak_reference():
    trainer = nn.Module()
    reference = weakref.ref(trainer)
    return lambda h: h * reference().epoch, lambda n: setattr(trainer, "epoch", n)


def in_shared_memory():
    number = ctypes.c_int()
    return lambda h: h * number.value, lambda n: setattr(number, "value", n)


def in_the_environment():
    name = "LOWTIDE_TEST_SCALE"
    return lambda h: h * int(os.environ[name]), lambda n: os.environ.update({name: str(n)})


def in_a_function_cache():
    table = functools.cache(lambda size: torch.arange(size) / size)
    return lambda h: h * table(32), lambda n: None


def in_a_class():
    class Tables:
        last, by_size = None, {}

    def use(h):
        Tables.last = torch.ones(32) / 2 if Tables.last is None else Tables.last
        return h * Tables.last * Tables.by_size.setdefault(32, torch.arange(32))

    return use, lambda n: None


def behind_a_new_flag():
    state = SimpleNamespace(hooks=[])

    def use(h):
        if not hasattr(state, "is_ready"):
            state.is_ready, state.table = True, torch.arange(32)
            state.hooks.append(torch.sin)
        return sum(hook(h * state.table) for hook in state.hooks)

    return use, lambda n: None


def behind_a_new_flag_before_a_failure():
    use, before = behind_a_new_flag()
    return lambda h: use(h) * h.max().item(), before


def logged_in(log):
    return lambda h: log.append(h.detach().sum()) or h, lambda n: len(log) and sum(log)


def in_a_queue():
    return logged_in(collections.deque())


def in_a_long_list():
    return logged_in([torch.zeros(())] * 1100)


def in_a_closure():
    state = SimpleNamespace(read=lambda: None)

    def use(h):
        state.read = lambda total=h.detach().sum(): total  # noqa: B008
        return h

    return use, lambda n: state.read()


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        *(in_a_backward_method, from_an_iterator, in_slots, through_a_weak_reference),
        *(in_shared_memory, in_the_environment, in_a_function_cache, in_a_class),
        *(behind_a_new_flag, behind_a_new_flag_before_a_failure),
        *(in_a_queue, in_a_long_list, in_a_closure),
    ],
)
def test_state_is_neither_stale_nor_left_with_fakes(make, whole, monkeypatch):
    monkeypatch.setenv("LOWTIDE_TEST_SCALE", "0")
    assert_as_eager(make, whole)


def test_an_optimizer_updates_the_tensor_that_the_step_was_given():
    def train(plan):
        torch.manual_seed(0)
        model, codes = mlp().requires_grad_(False), [torch.randn(4096, 32) for _ in range(2)]
        optimizer = torch.optim.SGD([each.requires_grad_() for each in codes], 1.0)

        def step(code):
            model(code).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        planned = plan(step)
        for code in 2 * codes:
            planned(code)
        return codes

    assert_same(train(lambda step: lowtide.function(step, "min")), train(lambda step: step), 1e-5)


def test_an_array_that_a_module_gets_stays_an_array():
    model = Lambda(lambda self, pair: self.net(pair[0]) * float(pair[1].std()), net=nn.Linear(4, 4))
    x = torch.ones(2, 4)
    lowtide.limit(model, "1GB")
    for top in (2, 6):
        assert_same(model((x, np.array([0, top]))), model.net(x) * top / 2)


@pytest.mark.parametrize("plan", [lowtide.checkpoint, lambda model: lowtide.limit(model, "min")])
def test_small_state_may_change_before_the_backward_pass(plan):
    def gradients(plan):
        torch.manual_seed(0)
        net = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)), mlp())
        model = Lambda(lambda self, x: self.net(x - self.centre), net=net)
        model.register_buffer("centre", torch.zeros(32))
        call = plan(model)
        loss = call(torch.randn(4096, 32)).mean() - call(torch.randn(4096, 32)).mean()
        model.centre.data.add_(1)
        loss.backward()
        return [each.grad for each in model.parameters()]

    assert_same(gradients(plan), gradients(lambda model: model), 1e-4)
