"""How fast a PyTorch device computes."""

import os
import platform
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from lowtide.backends.torch import devices, private
from lowtide.devices.calibration import fastest, remembered_rates
from lowtide.devices.probes import EXPONENTIALS, Probe, ProbeKernel, is_worth_timing, measure_rates
from lowtide.graph import Value, costs

_SIDE, _PAGED = 1024, 2**24  # measuring then takes 32 MiB


def for_step(device: torch.device, values: Sequence[Value]) -> costs.Rates:
    """Return the rates for a step with these values. A CPU's are measured if the step is large."""
    if card := devices.card_of(device):
        return card.rates()
    if device != devices.CPU or not is_worth_timing(values):
        return costs.CPU if device == devices.CPU else costs.ACCELERATOR
    mapping = os.environ.get("MALLOC_MMAP_THRESHOLD_")  # new pages take longer than most kernels
    facts = repr((platform.node(), torch.__version__, torch.get_num_threads(), mapping))
    with private.modes_paused(), private.without_autocast():
        return remembered_rates(facts, _measure, costs.Rates)


def _measure() -> costs.Rates:
    new = partial(torch.ones, _PAGED, dtype=torch.uint8, device=devices.CPU)
    return replace(measure_rates(_chain, ["float32"], _SIDE), paging=_PAGED / fastest(new))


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
