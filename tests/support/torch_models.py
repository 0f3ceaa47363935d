"""Small PyTorch models, each with something that a trace could get wrong, and their training."""

import copy
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


class Lambda(nn.Module):
    """Computes `fn(self, x)`, with the modules and parameters that it is given as attributes."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.fn(self, x)


def mlp(depth=4, width=32):
    layers = [(nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.2)) for _ in range(depth)]
    return nn.Sequential(*(layer for group in layers for layer in group))


def convolutions():
    def block():
        return [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)]

    pooled = [nn.Dropout(0.1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)]
    return nn.Sequential(*block(), nn.Dropout2d(0.1), *block(), nn.MaxPool2d(2), *block(), *pooled)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return (x * scale).round() / scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() / ctx.scale, None


def _through_views(self, x):
    h = self.a(x)
    left, whole = h[:, :16], h.view(-1)
    h[:, 16:] *= 2
    whole[::3] += 1
    h.t()[0].zero_()
    return self.b(torch.cat([left.tanh(), h[:, 16:].sigmoid_()], 1))


def _dense(self, x):
    for layer in self.layers:
        x = torch.cat([x, layer(x).tanh()], 1)
    return x


def _forked(self, x):
    with torch.random.fork_rng():
        first = self.net(x)
    return first * self.net(x) + torch.randn_like(x)


def _averaging(self, x):
    h = self.net(x) * self.average
    self.average = 0.9 * self.average + 0.1 * h.detach().mean(0)
    return h


def _with_buffer(module):
    module.register_buffer("average", torch.ones(32))
    return module


def _lora():
    adapted = Lambda(
        lambda self, x: self.base(x).tanh() + self.up(self.down(functional.dropout(x, 0.1))),
        base=nn.Linear(32, 32).requires_grad_(False),
        down=nn.Linear(32, 2),
        up=nn.Linear(2, 32),
    )
    return nn.Sequential(mlp(1).requires_grad_(False), adapted, copy.deepcopy(adapted))


def _tied():
    model = mlp()
    model[3].weight = model[0].weight
    return nn.Sequential(model, model[6])


def _checkpointed(self, x):
    return self.last(torch.utils.checkpoint.checkpoint(self.net, x, use_reentrant=False))


def _sum_of_weights(self, x):
    return x * (self.a + self.b) * (self.a.view(4, 8) + self.c).flatten()


def _parameter(*shape):
    return nn.Parameter(torch.randn(shape))


ROWS, IMAGES, SEQUENCES = (512, 32), (16, 8, 16, 16), (16, 24, 32)
MODELS = {
    "dropout": (mlp, ROWS),
    "convolutions": (convolutions, IMAGES),
    "channels last": (lambda: convolutions().to(memory_format=torch.channels_last), IMAGES),
    "large BatchNorm": (convolutions, (8, 8, 64, 64)),
    "writes through views": (lambda: Lambda(_through_views, a=mlp(1), b=mlp(1)), ROWS),
    "dense": (
        lambda: Lambda(_dense, layers=nn.ModuleList(nn.Linear(32 + 8 * i, 8) for i in range(4))),
        ROWS,
    ),
    "custom function": (
        lambda: Lambda(lambda self, x: self.b(Rounded.apply(self.a(x), 4)), a=mlp(2), b=mlp(2)),
        ROWS,
    ),
    "forked generator": (lambda: Lambda(_forked, net=mlp(2)), ROWS),
    "assigned buffer": (lambda: _with_buffer(Lambda(_averaging, net=mlp(2))), ROWS),
    "LoRA": (_lora, ROWS),
    "tied": (_tied, ROWS),
    "equal gradients": (
        lambda: Lambda(_sum_of_weights, a=_parameter(32), b=_parameter(32), c=_parameter(4, 8)),
        ROWS,
    ),
    "unused weight": (lambda: Lambda(lambda self, x: self.a(x), a=mlp(2), b=mlp(1)), ROWS),
    "own checkpoint": (lambda: Lambda(_checkpointed, net=mlp(2), last=mlp(1)), ROWS),
    "spectral norm": (
        lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)), mlp(2)),
        ROWS,
    ),
    "attention": (lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), SEQUENCES),
    "LSTM": (lambda: Lambda(lambda self, x: self.a(x)[0], a=nn.LSTM(32, 16, 2)), SEQUENCES),
    "GRU": (lambda: Lambda(lambda self, x: self.a(x)[0], a=nn.GRU(32, 16)), (4, 64, 32)),
}


@dataclass
class Run:
    """A model with its optimizer, as a user sets them up."""

    model: nn.Module
    optimizer: torch.optim.Optimizer

    def __post_init__(self):
        self.forward = self.model
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.7)

    def step(self, x):
        self.optimizer.zero_grad()
        loss = self.forward(x).square().mean()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return loss.detach()


def trained(build, shape, prepare=None, steps=3, dtype=torch.float64, step=Run.step):
    """Train from a fixed seed, and return all that can be seen afterwards.

    `prepare(run, step)` may return another step.
    """
    torch.manual_seed(0)
    model = build().to(dtype)
    run = Run(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))

    def plain(x):
        return step(run, x)

    chosen = (prepare and prepare(run, plain)) or plain
    results = [chosen(torch.randn(shape, dtype=dtype)) for _ in range(steps)]
    return {
        "results": results,
        "state": model.state_dict(),
        "gradients": [each.grad for each in model.parameters()],
        "next draw": torch.rand(4),
    }


def assert_same(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def deep(depth=12, width=256):
    """Return a model whose activations take 2 MiB each, and a batch for it."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)]
    return nn.Sequential(*blocks), torch.randn(2**19 // width, width)


def weight_bytes(model):
    return sum(each.nbytes for each in model.state_dict().values())
