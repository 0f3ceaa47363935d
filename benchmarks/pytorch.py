"""Races lowtide against PyTorch's own means: checkpoints by hand, and torch.compile's budget.

python benchmarks/pytorch.py gpt2 resnet50 densenet121

It needs transformers and torchvision, and uses a GPU if there is one. There the allocator may
reserve no more than the budget, and the memory in the table is what it has reserved.
"""

import argparse
import contextlib
import io
import time
from fractions import Fraction
from functools import partial

from harness import Result, announced_in
from shares import budget_for, plain_contender, print_started, start

# For `limit` and for `function`, the share of the plain step memory.
SHARES = {"gpt2": ("1/6", "1/12"), "resnet50": ("1/4", "1/4"), "densenet121": ("1/8", "1/8")}
# Ways to place checkpoints, as the classes of the modules that get one.
BLOCKS = {
    "gpt2": {"each block": ["GPT2Block"]},
    "resnet50": {"each block": ["Bottleneck"]},
    "densenet121": {"each layer": ["_DenseLayer", "_Transition"]},
}
COMPILE_BUDGETS = (0.3, 0.1)
TOOLS = ("lowtide", "hand", "compile", "fused")


def build(name, device):
    """Return the model, its batch, and a function from those two to the loss."""
    import torch

    torch.manual_seed(0)
    if name == "gpt2":
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_layer": 6, "n_embd": 256, "n_head": 8, "vocab_size": 16384, "n_positions": 512}
        config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
        tokens = torch.randint(config.vocab_size, (4, 512), device=device)
        return GPT2LMHeadModel(config).to(device), [tokens], lambda f, x: f(x, labels=x).loss
    import torchvision

    batch = [torch.randn(16, 3, 224, 224, device=device), torch.randint(1000, (16,), device=device)]
    model = torchvision.models.get_model(name).to(device)
    return model, batch, lambda f, x, y: torch.nn.functional.cross_entropy(f(x), y)


def limited(budget, model, step, fused=False):
    import torch

    import lowtide

    lowtide.limit(capped(model, budget), budget)
    return partial(step, torch.compile(model) if fused else model)


def whole_step(budget, model, step, fused=False):
    import lowtide

    return lowtide.function(partial(step, capped(model, budget)), budget, jit_compile=fused)


def capped(model, budget):
    import torch

    if (device := next(model.parameters()).device).type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(budget / total, device)
    return model


def by_hand(classes, model, step):
    from torch.utils.checkpoint import checkpoint

    def checkpointed(forward, *args, **kwargs):
        # A dense block goes on to add to the list that it has passed in.
        args = [list(each) if isinstance(each, list) else each for each in args]
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

    for module in model.modules():
        if type(module).__name__ in classes:
            module.forward = partial(checkpointed, module.forward)
    return partial(step, model)


def compiled(share, model, step):
    import torch
    import torch._functorch.config

    torch._functorch.config.activation_memory_budget = share
    return partial(step, torch.compile(model))


def train(pipe, build, prepare):
    """Take steps of plain SGD, one each time that the pipe asks."""
    import torch

    import lowtide

    model, batch, loss_of = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(forward, *batch):
        loss = loss_of(forward, *batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    run = prepare(model, step) if prepare else partial(step, model)
    resident = sum(each.nbytes for each in (*model.parameters(), *model.buffers(), *batch))
    began = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        run(*batch).item()
    pipe.send(Result(resident, time.perf_counter() - began, 0, *announced_in(said.getvalue())))
    while pipe.recv():
        with lowtide.measure("torch") as measured:
            run(*batch)
        peak = torch.cuda.max_memory_reserved() if batch[0].is_cuda else resident + measured.added
        pipe.send((measured.seconds, peak, measured.added))


def compare(name, args):
    model = partial(build, name, args.device)
    started = [("plain", plain := plain_contender(model, "torch", train))]

    def enter(label, prepare):
        started.append((label, start(label, model, prepare, "torch", train)))
        return started[-1][1]

    for how, each in zip((limited, whole_step), SHARES[name], strict=True):
        label = f"`{'limit' if how is limited else 'function'}`, {each}"
        if "lowtide" in args.tools:
            enter(label, partial(how, budget_for(each, plain)))
        if "fused" in args.tools:
            enter(f"{label}, compiled", partial(how, budget_for(each, plain), fused=True))
    for place, classes in BLOCKS[name].items() if "hand" in args.tools else ():
        hand = enter(f"`torch.utils.checkpoint`, {place}", partial(by_hand, classes))
        hand.step()
        hand.result.seconds.clear()
        same = Fraction(hand.result.step_memory, plain.result.step_memory)
        enter("`limit`, at that memory", partial(limited, budget_for(same, plain)))
    for each in COMPILE_BUDGETS if "compile" in args.tools else ():
        enter(f"`torch.compile`, budget {each}", partial(compiled, each))
    print_started(f"{name} on {args.device}", started, args.rounds)


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=SHARES)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    for name in args.models:
        compare(name, args)


if __name__ == "__main__":
    main()
