"""What is particular to slices on PyTorch, and the rates by which they are chosen."""

import torch
from torch import nn
from torch.nn import functional
from torch_models import assert_same

import lowtide
from lowtide.backends.torch.kernels import rates
from lowtide.graph import costs
from lowtide.runtime import slices


def gradients(model, loss_of, x):
    torch.manual_seed(0)
    return torch.autograd.grad(loss_of(model(x)), list(model.parameters()))


def test_a_wide_heads_gradient_is_added_up_in_place():
    head, x = nn.Linear(512, 8192, bias=False), torch.randn(2048, 512)
    labels = torch.randint(8192, (2048,))

    def step(x):
        return gradients(head, lambda logits: functional.cross_entropy(logits, labels), x)

    expected, inputs = step(x), head.weight.nbytes + x.nbytes
    planned = lowtide.function(step, inputs + head.weight.nbytes * 7 // 4)
    for _ in range(2):
        with lowtide.measure("torch") as measured:
            actual = planned(x)
    assert measured.added < head.weight.nbytes * 2  # which a sum and its term would take
    assert_same(actual, expected, tolerance=1e-5)


def test_a_loops_results_are_not_copied_to_get_their_layout(forced_slices):
    x = torch.randn(64, 256, 256).permute(2, 0, 1)

    def step(x):
        h = x.sin()
        return h.cos(), h.tanh(), h.exp(), h.sum()

    minimum = lowtide.explain(step, x, budget="min").peak
    planned = lowtide.function(step, "min")
    for _ in range(2):
        with lowtide.measure("torch") as measured:
            results = planned(x)
    assert x.nbytes + measured.added <= minimum + 2**21
    assert results[0].stride() == x.stride()
    assert_same(results, step(x), tolerance=1e-4)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(8, 8)

    def forward(self, x):
        h = self.projection(x)
        return h + functional.dropout((h @ h.mT).softmax(-1), 0.1) @ h


def test_the_masks_of_pytorchs_own_dropout_wait_in_bits(monkeypatch):
    kinds, run = set(), slices._run
    monkeypatch.setattr(slices, "_run", lambda *given: kinds.add(given[1].kind) or run(*given))
    model, x = nn.Sequential(Attention(), Attention()), torch.randn(4, 512, 8)
    expected = gradients(model, torch.mean, x)
    assert_same(gradients(lowtide.limit(model, "min"), torch.mean, x), expected, tolerance=1e-5)
    assert {"pack", "unpack"} <= kinds


def test_only_a_large_step_has_the_cpu_timed_and_that_draws_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("lowtide.devices.calibration._known", {})
    monkeypatch.setattr("lowtide.devices.probes._SIDE_ON_A_CPU", 64)
    cpu, before = torch.device("cpu"), torch.get_rng_state()
    assert rates.for_step(cpu, 2**20) == costs.CPU
    with torch.autocast("cpu"):
        measured = rates.for_step(cpu, 2**28)
    assert measured.paging > 0
    assert torch.equal(torch.get_rng_state(), before)
    monkeypatch.setattr("lowtide.devices.calibration._known", {})
    assert rates.for_step(cpu, 2**28) == measured
