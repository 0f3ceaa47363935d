"""What a limited module may return, and what its user may then do with that."""

import pytest
import torch
from torch import nn
from torch_models import Lambda, assert_same, mlp

import lowtide
from lowtide.backends.torch.tape.nodes import PlannedCall

X = torch.ones(8, 32)


def limited(forward):
    torch.manual_seed(0)
    return lowtide.limit(Lambda(forward, a=mlp(2), b=mlp(2)), "1GB")


def with_features(self, x):
    return self.b(features := self.a(x)), features


class Output:
    def __init__(self, scores, activation):
        self.scores, self.activation = scores, activation


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda y: (y, y.shape), lambda made: made[0].reshape(made[1])),
        (lambda y: y.max(1), lambda made: made.values),
        (lambda y: Output(y, torch.sigmoid), lambda made: made.scores),
        (lambda y: torch.distributions.Normal(y, 1, validate_args=False), lambda made: made.loc),
    ],
    ids=["size", "maximum", "object with a function", "distribution"],
)
def test_any_kind_of_result_is_planned(wrap, unwrap):
    model = limited(lambda self, x: wrap(self.a(x)))
    made = model(X)
    assert type(made) is type(wrap(X))
    unwrap(made).sum().backward()
    assert type(model.a[0].weight.grad) is torch.Tensor


@pytest.mark.parametrize(
    "use",
    [
        lambda y, h: torch.autograd.grad(y.sum() + h.sum(), h),
        lambda y, h: (h.retain_grad(), y.sum().backward(), h.grad)[-1],
        lambda y, h: (h.register_hook(torch.neg), y.sum().backward())[-1],
    ],
    ids=["grad", "retain_grad", "hook"],
)
def test_a_gradient_that_passes_from_result_to_result_is_refused_with_a_way_that_works(use):
    model = limited(with_features)
    with pytest.raises(lowtide.UnsupportedError, match=r"lowtide\.checkpoint\(model\)"):
        use(*model(X))

    def after(call):
        model.zero_grad(), torch.manual_seed(0)
        return use(*call(X)), model.a[0].bias.grad

    assert_same(after(lowtide.checkpoint(lowtide.unlimit(model))), after(model))


def test_the_last_result_may_be_watched_and_an_earlier_one_used_alone():
    y, h = limited(with_features)(X)
    y.retain_grad()
    assert_same(torch.autograd.grad(h.sum(), h)[0], torch.ones_like(h))
    y.sum().backward()
    assert_same(y.grad, torch.ones_like(y))


def test_a_change_in_place_does_not_pass_unseen_to_a_view():
    scores, first = limited(lambda self, x: (y := self.a(x) + 1, y[:, 0]))(X)
    scores /= 0.1
    with pytest.raises(lowtide.UnsupportedError, match="in place"):
        first.sum().backward()


def test_results_with_nothing_in_common_each_have_a_backward_pass():
    def gradients(model):
        for each in model(X):
            assert isinstance(each.grad_fn, PlannedCall._backward_cls) == (model is planned)
            each.sum().backward()
        return [each.grad for each in model.parameters()]

    def heads(self, x):
        return self.a(x), self.b(x)

    planned = limited(heads)
    assert_same(gradients(planned), gradients(lowtide.unlimit(limited(heads))))


@pytest.mark.filterwarnings("ignore:lowtide. this call cannot be planned")
def test_a_lazy_buffer_is_made_by_the_first_call():
    model = lowtide.limit(nn.Sequential(nn.Linear(32, 8), nn.LazyBatchNorm1d()), "1GB")
    assert [model(X).shape for _ in range(2)] == [(8, 8)] * 2
    assert model[1].num_batches_tracked == 2
