"""How fast a PyTorch device computes."""

import torch

from lowtide.backends.torch import devices, private
from lowtide.devices.probes import EXPONENTIALS, Probe, ProbeKernel, cpu_rates, is_worth_timing
from lowtide.graph import costs


def for_step(device: torch.device, elements: int) -> costs.Rates:
    """Return the rates for a step with so many elements. A CPU's are measured if it is large."""
    if card := devices.card_of(device):
        return card.rates()
    if device != devices.CPU or not is_worth_timing(elements, on_cpu=True):
        return costs.CPU if device == devices.CPU else costs.ACCELERATOR
    with private.modes_paused(), private.without_autocast():
        return cpu_rates(_chain, torch.__version__, torch.get_num_threads())


def _chain(kernel: ProbeKernel, count: int, side: int, dtype: str) -> Probe:
    first = torch.full((side, side), 1 / side, dtype=getattr(torch, dtype), device=devices.CPU)
    second, generator = torch.empty_like(first), torch.Generator()
    apply = {
        "product": lambda: torch.mm(first, first, out=second),
        "scale": lambda: torch.mul(first, 0.99, out=second),
        "exponentials": lambda: [first.neg_().exp_() for _ in range(EXPONENTIALS)].pop(),
        "draw": lambda: second.view(torch.int32).bernoulli_(0.9, generator=generator),
    }[kernel]
    return lambda: [apply().shape for _ in range(count)]
