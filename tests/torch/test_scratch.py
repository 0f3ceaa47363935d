"""The estimates of kernels' scratch memory, against what PyTorch's allocator hands them."""

from functools import partial
from itertools import accumulate, product

import pytest
import torch
from torch import nn
from torch.nn import functional

import lowtide
from lowtide.backends.torch import private
from lowtide.backends.torch.kernels.scratch import scratch_of
from lowtide.backends.torch.kernels.table import Called
from lowtide.runtime.templates import leaves_of

IMAGES, SEQUENCES = (8, 32, 32, 32), (8, 32, 1024)
ON_IMAGES = {
    "gelu": nn.GELU,
    "softmax": partial(nn.Softmax, -1),
    "layer norm": partial(nn.LayerNorm, 32),
    "group norm": partial(nn.GroupNorm, 4, 32),
    "max pooling": partial(nn.MaxPool2d, 2),
    "average pooling": partial(nn.AvgPool2d, 2),
    "upsampling": partial(nn.Upsample, scale_factor=2, mode="bilinear"),
    "reflection": partial(nn.ReflectionPad2d, 1),
    "linear": partial(nn.Linear, 32, 48),
    "mean": lambda: lambda x: x.mean((2, 3)),
    "maximum": lambda: lambda x: x.amax(1),
    "triangle": lambda: torch.tril,
    "roll": lambda: lambda x: x.roll((1, 1), (2, 3)),
    "squared error": lambda: lambda x: functional.mse_loss(x, x.detach()),
    "logistic loss": lambda: lambda x: functional.binary_cross_entropy_with_logits(x, x.detach()),
}
CONVOLUTIONS = {
    "plain": (partial(nn.Conv2d, 32, 48, 3, padding=1), IMAGES),
    "strided": (partial(nn.Conv2d, 32, 64, 3, stride=2), IMAGES),
    "transposed": (partial(nn.ConvTranspose2d, 32, 16, 3, stride=2), IMAGES),
    "dilated": (partial(nn.Conv1d, 32, 32, 3, dilation=4), SEQUENCES),
}
LAYOUTS = (
    lambda x: x,
    lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
)


class Calls(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.seen.append((operator, args, kwargs or {}))
        return operator(*args, **(kwargs or {}))


def tensors_in(tree):
    return [each for each in leaves_of(tree) if torch.is_tensor(each)]


@torch.no_grad()
def missed_by_estimate(operator, args, kwargs):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        results = tensors_in(operator(*args, **kwargs))
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    held = list(accumulate((e.nbytes() for e in events if e.name() == "[memory]"), initial=0))
    call = Called(operator, args, kwargs, tensors_in([args, *kwargs.values()]), results)
    return max(held) - held[-1] - scratch_of(call)


def check(layer, shape, dtype):
    for of_input, of_cotangent in product(LAYOUTS, repeat=2):
        x = of_input(torch.rand(shape, dtype=dtype)).requires_grad_()
        with Calls() as forward:
            y = layer(x)
        cotangent = of_cotangent(torch.rand_like(y).contiguous()) if y.dim() else None
        with Calls() as backward:
            y.backward(cotangent)
        for call in forward.seen + backward.seen:
            assert missed_by_estimate(*call) < x.nbytes / 3, (call[0], x.stride())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ON_IMAGES)
def test_no_kernel_holds_a_tensor_that_is_not_counted(name, dtype, monkeypatch):
    layer = ON_IMAGES[name]()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", dtype == torch.float32)  # as on any CPU
    check(layer.to(dtype) if isinstance(layer, nn.Module) else layer, IMAGES, dtype)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX2", reason="oneDNN picks other kernels here"
)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_no_convolution_holds_a_tensor_that_is_not_counted(name):
    build, shape = CONVOLUTIONS[name]
    check(build(), shape, torch.float32)


def test_gradients_that_a_step_drops_do_not_break_its_budget():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(12)))
    x = torch.randn(8192, 64)

    def step(x):
        loss = model(x).square().mean()
        torch.autograd.grad(loss, list(model.parameters()))
        return loss.detach()

    planned = lowtide.function(step, 7 * x.nbytes)
    for _ in range(2):
        with lowtide.measure("torch") as measured:
            loss = planned(x)
    assert measured.added <= 6 * x.nbytes
    assert torch.equal(loss, step(x))
