"""Every entry point gives what eager mode gives: weights, buffers, gradients and the next draw."""

from functools import cache

import pytest
import torch
from torch_models import MODELS, Run, assert_same, trained

import lowtide


def limited(run, step):
    lowtide.limit(run.model, "min")


def swapped(run, step):
    lowtide.limit(run.model, None, swap="disk")


def whole(run, step):
    return lowtide.function(step, "min")


def checkpointed(run, step):
    run.forward = lowtide.checkpoint(run.model)


def one_block(run, step):
    run.forward = lowtide.checkpoint(lambda x: run.model(x))


@cache
def eager(name, dtype):
    return trained(*MODELS[name], dtype=dtype)


@pytest.mark.filterwarnings("ignore:lowtide. (no plan needs less|checkpointing .* saves nothing)")
@pytest.mark.filterwarnings("ignore:lowtide. swap= ")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("prepare", [limited, whole, checkpointed, one_block, swapped])
def test_training_equals_eager(name, prepare):
    assert_same(trained(*MODELS[name], prepare), eager(name, torch.float64))


@pytest.mark.parametrize("name", ["convolutions", "channels last", "large BatchNorm", "LSTM"])
def test_without_slices_float32_has_the_same_bits(name):
    def prepare(run, step):
        lowtide.limit(run.model, "min", split=False)

    actual = trained(*MODELS[name], prepare, dtype=torch.float32)
    assert_same(actual, eager(name, torch.float32), tolerance=0)


@pytest.mark.parametrize("name", ["dropout", "convolutions", "attention", "dense", "LoRA"])
@pytest.mark.parametrize("prepare", [limited, whole])
def test_in_slices_training_equals_eager(name, prepare, forced_slices):
    assert_same(trained(*MODELS[name], prepare), eager(name, torch.float64))


def clipped(run, x):
    run.model.zero_grad()
    run.forward(x).square().mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)
    run.optimizer.step()
    return norm


def accumulated(run, x):
    for part in x.chunk(2):
        run.forward(part).square().mean().backward()
    run.optimizer.step()
    run.optimizer.zero_grad(set_to_none=False)


def never_cleared(run, x):
    run.forward(x).square().mean().backward()


def two_calls(run, x):
    run.optimizer.zero_grad()
    (run.forward(x) * run.forward(x.flip(0))).mean().backward()
    run.optimizer.step()


def two_backward_passes(run, x):
    run.optimizer.zero_grad()
    result = run.forward(x)
    result.square().mean().backward(retain_graph=True)
    result.sin().mean().backward()
    run.optimizer.step()


def changed_result(run, x):
    run.optimizer.zero_grad()
    result = run.forward(x)
    result += 1
    result.square().mean().backward()
    run.optimizer.step()


def by_the_input(run, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(run.forward(x).square().sum(), x)[0]


def with_evaluation(run, x):
    loss = Run.step(run, x)
    run.model.eval()
    with torch.no_grad():
        first = run.forward(x)
    second = run.forward(x).detach()
    run.model.train()
    return loss, first, second


LOOPS = [
    *(clipped, accumulated, never_cleared, two_calls, two_backward_passes, changed_result),
    *(by_the_input, with_evaluation),
]


@pytest.mark.parametrize("step", LOOPS)
@pytest.mark.parametrize("prepare", [limited, whole, checkpointed])
@pytest.mark.filterwarnings("ignore:lowtide. this step needs")
def test_the_users_loop_stays_as_it_is(step, prepare):
    model = MODELS["convolutions"]
    assert_same(trained(*model, prepare, step=step), trained(*model, step=step))


@pytest.mark.parametrize("prepare", [limited, whole, checkpointed])
def test_autocast_gives_the_same_bits(prepare):
    def step(run, x):
        run.optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            result = run.forward(x)
        result.float().square().mean().backward()
        run.optimizer.step()
        return result.detach()

    options = {"step": step, "dtype": torch.float32}
    actual = trained(*MODELS["dropout"], prepare, **options)
    assert actual["results"][0].dtype == torch.bfloat16
    assert_same(actual, trained(*MODELS["dropout"], **options), tolerance=0)


def test_a_gradient_scaler_skips_the_same_steps():
    def train(prepare):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)

        def step(run, x):
            run.optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = run.forward(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(run.optimizer)
            scaler.update()
            return scaler.get_scale()

        return trained(*MODELS["dropout"], prepare, steps=10, step=step, dtype=torch.float32)

    actual = train(limited)
    assert actual["results"][-2] == actual["results"][-1] < 2.0**26
    assert_same(actual, train(None), tolerance=0)


class Signs(torch.optim.Optimizer):
    """Its update depends on all gradients at once, and on their values in Python."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        largest = max(each.grad.abs().max().item() for each in group["params"])
        for each in group["params"]:
            each -= group["lr"] * largest * each.grad.sign()


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.AdamW(weights, 0.01, foreach=True),
        lambda weights: torch.optim.Adam(weights, 0.01, fused=True),
        lambda weights: torch.optim.Adafactor(weights),
        lambda weights: torch.optim.SGD(weights, 0.1, 0.9, nesterov=True, foreach=True),
        lambda weights: Signs(weights, 0.1),
    ],
    ids=["AdamW", "fused Adam", "Adafactor", "Nesterov", "the user's"],
)
def test_a_whole_step_takes_any_optimizer(make):
    def with_optimizer(run, step):
        run.optimizer = make(run.model.parameters())
        run.scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.7)

    def build():
        wide = [torch.nn.Linear(32, 384), torch.nn.Linear(384, 384), torch.nn.Linear(384, 32)]
        return torch.nn.Sequential(*(layer for each in wide for layer in (each, torch.nn.GELU())))

    actual = trained(build, (2048, 32), lambda *given: with_optimizer(*given) or whole(*given))
    assert_same(actual, trained(build, (2048, 32), with_optimizer))
