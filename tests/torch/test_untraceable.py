"""Code that cannot be traced still trains with the same results, in less memory, and says so."""

import random

import numpy as np
import pytest
import torch
from torch_models import MODELS, Lambda, assert_same, deep, mlp, trained, weight_bytes

import lowtide
from lowtide import LowtideWarning

GENERATOR = torch.Generator()


class InNumPy(torch.autograd.Function):
    """Writes its result without any operator, as a Triton or a C++ kernel does."""

    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        np.tanh(x.detach().numpy(), out=result.numpy())
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


def _changed_in_numpy(h):
    mask = torch.ones_like(h)
    mask.numpy()[::2] = 0
    return h * mask


def _hooked(h):
    h.register_hook(lambda gradient: gradient * 2)
    return h


CAUSES = {
    "item": (lambda h: h / h.std().item(), "values in Python"),
    "branch": (lambda h: h.sin() if h.mean() > 0 else h.cos(), "values in Python"),
    "mask": (lambda h: h + h[h > 0].mean(), "values in Python"),
    "Python's generator": (lambda h: h * random.random(), "generator of Python"),
    "own generator": (lambda h: h * torch.rand(32, generator=GENERATOR), "torch.Generator"),
    "kernel": (InNumPy.apply, "values in Python"),
    "NumPy": (_changed_in_numpy, "values in Python"),
    "hook": (_hooked, "look at a gradient"),
}


def limited(run, step):
    lowtide.limit(run.model, "min")


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("prepare", [limited, lambda run, step: lowtide.function(step, "min")])
def test_the_results_are_eagers_and_the_cause_is_named(cause, prepare):
    middle, words = CAUSES[cause]

    def build():
        random.seed(0), GENERATOR.manual_seed(0)
        return Lambda(lambda self, x: self.b(middle(self.a(x))), a=mlp(2), b=mlp(2))

    with pytest.warns(LowtideWarning, match=f"(?s){words}.*(checkpointed|runs eagerly)"):
        actual = trained(build, (512, 32), prepare)
    assert_same(actual, trained(build, (512, 32)))


def test_a_backward_hook_on_a_module_runs_once_a_step():
    model, calls = mlp(), []
    model[3].register_full_backward_hook(lambda *_: calls.append(1))
    with pytest.warns(LowtideWarning, match="backward hook"):
        lowtide.limit(model, "min")(torch.randn(512, 32)).sum().backward()
    assert calls == [1]


def test_a_mistake_in_the_model_is_raised_as_it_is():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        lowtide.limit(mlp(), "min")(torch.randn(512, 31))


@pytest.mark.filterwarnings("ignore:lowtide. this call cannot be planned")
@pytest.mark.parametrize(("share", "least"), [(1 / 3, 0), (4, 0.9)])
def test_checkpoints_follow_the_measured_sizes_and_the_budget(share, least):
    net, x = deep(depth=32)
    model = Lambda(lambda self, x: self.net(x * x.max().item()), net=net)

    def added():
        for _ in range(2):
            with lowtide.measure("torch") as measured:
                model(x).sum().backward()
        return measured.added

    plain = added()
    lowtide.limit(model, weight_bytes(model) + int(share * plain))
    assert least * plain <= added() <= share * plain


def test_a_step_that_cannot_be_traced_has_its_model_planned(capsys):
    def step(run, x):
        run.optimizer.zero_grad()
        loss = run.model(x).square().mean()
        loss.backward()
        run.optimizer.param_groups[0]["lr"] = min(0.1, loss.item())
        run.optimizer.step()

    with pytest.warns(LowtideWarning, match="only its models' calls are planned"):
        actual = trained(*MODELS["dropout"], lambda _, fn: lowtide.function(fn, "min"), step=step)
    assert "estimated peak" in capsys.readouterr().err
    assert_same(actual, trained(*MODELS["dropout"], step=step))


def test_a_function_without_its_backward_pass_still_has_a_gradient():
    model = mlp()
    with pytest.warns(LowtideWarning, match="backward pass is still to come"):
        lowtide.function(lambda x: model(x).sum(), "min")(torch.randn(512, 32)).backward()
    assert model[0].weight.grad is not None


@pytest.mark.parametrize("whole", [False, True])
def test_a_penalty_on_a_gradient_equals_eagers(whole):
    def step(run, x):
        run.optimizer.zero_grad()
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(run.forward(x).sum(), x, create_graph=True)
        slope.square().mean().backward()
        run.optimizer.step()

    def prepare(run, step):
        if whole:
            return lowtide.function(step, "min")
        run.forward = lowtide.checkpoint(run.model)
        return step

    model = MODELS["dropout"]
    assert_same(trained(*model, prepare, step=step), trained(*model, step=step))
