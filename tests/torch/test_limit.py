"""`limit` on a module: what its budget counts, what it follows, and what it leaves behind."""

import copy
import gc
import io
import pickletools
import queue
import time
import weakref
import zipfile
from enum import Enum
from fractions import Fraction

import pytest
import torch
from torch import nn
from torch_models import MODELS, Lambda, assert_same, deep, mlp, trained, weight_bytes

import lowtide
from lowtide import BudgetError, LowtideWarning, UnsupportedError

MIB = 2**20
NOISE = 2 * MIB  # what Python adds to the process meanwhile


def added_by(step):
    step()
    with lowtide.measure("torch") as measured:
        step()
    return measured.added


def stepper(model, x):
    def step():
        model(x).square().mean().backward()
        model.zero_grad()

    return step


@pytest.mark.parametrize("swap", [None, "disk"])
def test_the_budget_holds(swap):
    model, x = deep(depth=24)
    plain = added_by(stepper(model, x))
    lowtide.limit(model, weight_bytes(model) + x.nbytes + plain // 4, swap=swap)
    assert added_by(stepper(model, x)) <= plain // 4 + NOISE


def test_gradients_that_add_up_count_once():
    model, x = deep(depth=8, width=1024)
    weights, room = weight_bytes(model), 24 * MIB
    lowtide.limit(model, 2 * weights + x.nbytes + room)
    model(x).sum().backward()
    assert added_by(lambda: model(x).sum().backward()) <= room + NOISE < weights


def test_calls_that_wait_share_the_budget():
    model, x = deep()
    room = 40 * MIB
    lowtide.limit(model, weight_bytes(model) + room)
    assert added_by(lambda: model(model(model(x))).sum().backward()) <= room + NOISE


@torch.library.custom_op("lowtide_tests::greedy", mutates_args=())
def greedy(x: torch.Tensor, size: int) -> torch.Tensor:
    """Take memory that no trace shows."""
    block = torch.ones(size // 4)
    time.sleep(0.02)
    return x.sum() * 0 * block[0]


greedy.register_fake(lambda x, size: x.new_empty(()))


def with_hidden_memory(size):
    model, x = deep(depth=24)
    return nn.Sequential(model, Lambda(lambda _, h: h + greedy(h.detach(), size))), x


def test_a_plan_that_goes_over_is_corrected_and_says_so_once(capsys):
    (model, x), (plain, _) = with_hidden_memory(24 * MIB), with_hidden_memory(4)
    room = 56 * MIB
    step = stepper(lowtide.limit(model, weight_bytes(model) + x.nbytes + room), x)
    with pytest.warns(LowtideWarning, match="planned to leave room") as caught:
        [added_by(step) for _ in range(3)]
    assert len(caught) == 1
    assert added_by(step) <= room + NOISE
    assert capsys.readouterr().err.count("estimated peak") == 2
    for each in model, plain:
        each(x).square().mean().backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (model, plain)), tolerance=1e-5)


def test_an_excess_that_no_plan_removes_is_named():
    model, x = with_hidden_memory(64 * MIB)
    step = stepper(lowtide.limit(model, "min"), x)
    with pytest.warns(LowtideWarning, match="MiB over the budget.*no plan needs less"):
        added_by(step)


def test_the_report_has_measured_figures_once_steps_have_run(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    model, x = deep(depth=24)
    step = stepper(lowtide.limit(model, "40%"), x)
    assert lowtide.explain(model, x).measured is None
    step()
    with lowtide.measure("torch") as measured:
        step()
    report = lowtide.explain(model, x)
    assert report.measured.peak - report.resident == pytest.approx(measured.added, rel=0.2)
    assert 0 < report.measured.step_seconds < measured.seconds


def minimum_of(model, x, **options):
    lowtide.limit(model, 1, **options)
    with pytest.raises(BudgetError) as caught:
        model(x)
    return caught.value.minimum


def test_a_refusal_changes_nothing_and_names_a_budget_that_works():
    model, x = MODELS["convolutions"][0](), torch.randn(16, 8, 16, 16)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    minimum = minimum_of(model, x)
    assert_same((model.state_dict(), torch.get_rng_state()), (before, state), tolerance=0)
    assert lowtide.explain(model, x, budget="min").minimum == minimum
    lowtide.limit(model, minimum)(x).sum().backward()
    assert model[0].weight.grad is not None


@pytest.mark.parametrize(("kind", "share"), [(torch.optim.Adam, 2), (torch.optim.SGD, 0)])
def test_an_optimizers_state_counts_before_it_is_made(kind, share):
    model, x = deep(depth=3)
    optimizer = kind(model.parameters())
    more = minimum_of(model, x, optimizer=optimizer) - minimum_of(model, x)
    assert more == share * weight_bytes(model)
    assert not optimizer.state


def test_copies_are_plain_models():
    model = lowtide.limit(mlp(), 1)
    saved = io.BytesIO()
    torch.save(model, saved)
    with zipfile.ZipFile(saved) as archive:
        pickled = archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
    assert not any("lowtide" in str(argument) for _, argument, _ in pickletools.genops(pickled))
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
    ):
        assert vars(other).keys() == vars(mlp()).keys()
        other(torch.ones(2, 32)).sum().backward()  # the limit would refuse this
    assert model[0].weight.grad is None
    assert model.state_dict().keys() == mlp().state_dict().keys()
    assert vars(lowtide.unlimit(model)).keys() == vars(mlp()).keys()


@pytest.mark.parametrize("whole", [False, True])
def test_a_deleted_model_and_its_first_batch_are_freed(whole):
    model, x = mlp(), torch.randn(512, 32)

    def step(model, x):
        model(x).sum().backward()

    step = lowtide.function(step, "min") if whole else step
    step(model if whole else lowtide.limit(model, "min"), x)
    batch, weight = weakref.ref(x), weakref.ref(model[0].weight)
    del x
    gc.collect()
    assert batch() is None
    del model
    gc.collect(), gc.collect()
    assert weight() is None


def test_a_loss_that_is_kept_holds_no_residuals():
    model, x = deep()
    lowtide.limit(model, "1GB")
    losses = []

    def steps():
        for _ in range(3):
            losses.append(model(x).sum())
            losses[-1].backward()

    with lowtide.measure("torch") as first:
        steps()
    assert added_by(steps) <= first.added + NOISE < 100 * MIB


class Settings:
    scale = 1.0


def scaled():
    model = Lambda(lambda self, x: self.net(x) * self.factor * self.settings.scale, net=mlp(2))
    model.factor, model.settings = 1.0, Settings()
    return model


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "factor", model.factor + 1),
        lambda model: setattr(model.settings, "scale", model.settings.scale + 1),
        lambda model: setattr(model.net[2], "p", model.net[2].p / 2),
        lambda model: model.train(not model.training),
        lambda model: model.net[0].requires_grad_(not model.net[0].weight.requires_grad),
        lambda model: model.net.append(nn.Softsign()),
        lambda model: model.net[1].register_forward_hook(lambda _, given, made: made + given[0]),
        lambda model: setattr(model.net[0], "bias", nn.Parameter(torch.randn(32).double())),
        lambda model: setattr(model.net[0].weight, "data", model.net[0].weight.data * 2),
    ],
    ids=["number", "setting", "rate", "mode", "frozen", "layer", "hook", "parameter", "data"],
)
def test_nothing_that_changes_between_steps_is_stale(change, whole):
    def changing(plan):
        def prepare(run, step):
            step = plan(run, step) or step
            return lambda x: (step(x), change(run.model))[0]

        return prepare

    def plan(run, step):
        return lowtide.function(step, "min") if whole else lowtide.limit(run.model, "min") and step

    actual = trained(scaled, (512, 32), changing(plan))
    assert_same(actual, trained(scaled, (512, 32), changing(lambda *_: None)))


def _doubled(x):
    return 2 * x


def _halved(x):
    return x / 2


@pytest.mark.parametrize(
    ("first", "second", "use"),
    [
        (torch.sin, torch.tanh, lambda choice, x: choice(x)),
        (torch.Tensor.sin, torch.Tensor.tanh, lambda choice, x: choice(x)),
        (_doubled, _halved, lambda choice, x: choice(x)),
        (nn.Tanh, nn.Softsign, lambda choice, x: choice()(x)),
        (slice(3), slice(5), lambda choice, x: x[:, choice]),
        (Fraction(1, 2), Fraction(1, 3), lambda choice, x: x * float(choice)),
        (*Enum("Sign", {"UP": 1, "DOWN": 2}), lambda choice, x: x * choice.value),
    ],
    ids=["builtin", "method", "function that was met", "class", "slice", "fraction", "enum"],
)
def test_a_choice_among_objects_is_not_stale(first, second, use):
    model = Lambda(lambda self, x: use(self.choice, self.net(x)), net=nn.Linear(32, 32))
    model.choices, x = [first, second], torch.randn(512, 32)
    lowtide.limit(model, "1GB")
    for choice in model.choices:
        model.choice = choice
        assert torch.equal(model(x), use(choice, model.net(x)))


def test_an_unchanged_model_is_traced_once():
    calls = queue.SimpleQueue()  # no guard looks into it
    model = lowtide.limit(Lambda(lambda self, x: calls.put(1) or self.net(x), net=mlp()), "min")
    for _ in range(3):
        stepper(model, torch.randn(512, 32))()
    assert calls.qsize() == 1


def test_what_a_hook_keeps_has_its_gradient():
    def train(limit):
        features = {}

        def prepare(run, step):
            run.model[3].register_forward_hook(lambda _, given, made: features.update(third=made))
            limit(run.model)

        def step(run, x):
            run.optimizer.zero_grad()
            (run.model(x).mean() + features["third"].square().mean()).backward()
            run.optimizer.step()

        return trained(*MODELS["dropout"], prepare, step=step)

    assert_same(train(lambda model: lowtide.limit(model, "min")), train(lambda model: None))


def test_hooks_on_parameters_run_once_with_real_gradients():
    def train(limit):
        seen = []

        def update(weight):
            weight.data -= 0.1 * weight.grad

        def prepare(run, step):
            run.model[0].weight.register_hook(
                lambda grad: seen.append(grad.sum().item()) or grad * 2
            )
            run.model[6].weight.register_post_accumulate_grad_hook(update)
            limit(run.model)

        return trained(*MODELS["dropout"], prepare), seen

    assert_same(train(lambda model: lowtide.limit(model, "min")), train(lambda model: None))


def test_gradients_arrive_while_the_backward_pass_goes_on():
    model, x = deep(depth=4, width=1024)
    lowtide.limit(model, "min")
    with torch.profiler.profile() as profile:
        model(x).sum().backward()
    names = [event.name for event in sorted(profile.events(), key=lambda e: e.time_range.start)]
    assert "aten::mm" in names[names.index("torch::autograd::AccumulateGrad") :]


@pytest.mark.parametrize("used", [("loss",), ("scores",), ("loss", "scores"), ("root",)])
def test_any_results_may_get_a_gradient_at_any_step(used):
    def results(self, x):
        scores = self.net(x)
        # The root's gradient is not a number at zero, which an unused result must not pass on.
        root = (self.other(x).relu() if "root" not in used else self.other(x).exp()).sqrt()
        return {"loss": scores.square().mean(), "scores": scores, "root": root, "given": x}

    def train(prepare):
        names = iter([("loss",), used, ("loss",), used])

        def step(run, x):
            run.optimizer.zero_grad()
            made = run.model(x=x)
            assert made["given"] is x
            sum(made[name].mean() for name in next(names)).backward()
            run.optimizer.step()

        def build():
            return Lambda(results, net=mlp(2), other=nn.Linear(32, 32))

        return trained(build, (512, 32), prepare, steps=4, step=step)

    assert_same(train(lambda run, _: lowtide.limit(run.model, "min") and None), train(None))


def test_an_input_that_is_changed_before_the_backward_pass_is_an_error():
    model, x = lowtide.limit(mlp(), "min"), torch.randn(512, 32)
    loss = model(x).sum()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_backward_pass_and_a_second_order_are_errors():
    model, x = lowtide.limit(mlp(), "min"), torch.randn(512, 32)
    loss = model(x).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()
    with pytest.raises(UnsupportedError, match=r"lowtide\.function"):
        torch.autograd.grad(model(x).sum(), model[0].weight, create_graph=True)


def test_cuts_go_by_the_names_of_modules():
    model, x = deep(depth=6)
    with pytest.raises(ValueError, match=r"nearest names are '1\.1'"):
        lowtide.limit(model, None, cuts=["1.11"])
    assert not lowtide.explain(model, x, budget=None).recomputed
    assert lowtide.explain(lowtide.limit(model, None, cuts=["1", "3.1"]), x).recomputed


@pytest.mark.parametrize(
    ("target", "options", "error", "words"),
    [
        (mlp, {"optimizer": "adam"}, TypeError, "torch.optim.Optimizer"),
        (mlp, {"microbatch": "auto"}, UnsupportedError, "number of rows"),
        (lambda: nn.DataParallel(mlp()), {}, UnsupportedError, "DistributedDataParallel"),
    ],
)
def test_bad_arguments_are_named(target, options, error, words):
    with pytest.raises(error, match=words):
        lowtide.limit(target(), "1GB", **options)


def test_a_lazy_module_is_planned_once_it_has_its_weights():
    model, x = lowtide.limit(nn.Sequential(nn.LazyLinear(32), mlp()), 1), torch.randn(512, 8)
    with pytest.warns(LowtideWarning, match="cannot be planned"):
        model(x).sum().backward()
    with pytest.raises(BudgetError):
        model(x)
