"""The protocol for input gradients, on PyTorch. Steps run eagerly, so any model will do."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from lowtide.backends.protocol.input_gradients import Forward, Inputs, RunBatch
from lowtide.backends.torch import devices, private
from lowtide.backends.torch.kernels import table
from lowtide.backends.torch.kernels.kernel import with_slots
from lowtide.backends.torch.kernels.scratch import scratch_of
from lowtide.backends.torch.variables import as_numpy
from lowtide.extras import require
from lowtide.runtime.patches import patched
from lowtide.runtime.probe import Probe
from lowtide.runtime.templates import leaves_of

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

read_dataset = None
thaw: Callable[[bytes], RunBatch] = pickle.loads


def traceable(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn


def room() -> tuple[int, bool]:
    return devices.available(0), devices.is_on_host()


class GradientProgram:
    def __init__(
        self, forward: Forward, state: Sequence[Any], inputs: Inputs, sessions_to_try: Sequence[Any]
    ) -> None:
        device = devices.device_of(state)
        self.run: RunBatch = partial(_run, forward, device)
        self._probe = probe = Probe(inputs, torch.Tensor.untyped_storage, as_numpy)
        # A kernel from outside PyTorch reads weights that no operator shows.
        probe.depends_on([each for each in state if each.is_floating_point()])
        hooks = [(torch.Tensor, name, probe.around_reading) for name in ("numpy", "tolist")]
        with patched(hooks), _Watcher(probe):
            self.connected = _gradients(forward, device, probe.example, 0)[1]

    def peak(self) -> int:
        return self._probe.peak

    def digest(self) -> str | None:
        return self._probe.digest()

    def freeze(self) -> bytes:
        return bytes(require("cloudpickle", "dask").dumps(self.run))


class _Watcher(private.DispatchMode):  # type: ignore[misc]
    """Runs each operator, and tells a probe about it."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._probe = probe

    def __torch_dispatch__(
        self, operator: private.Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs := kwargs or {}))
        template, options, operands = with_slots(args, kwargs)
        results = [each for each in leaves_of(result) if torch.is_tensor(each)]
        if not all(map(private.is_plain, (*operands, *results))):
            self._probe.is_opaque = True
            return result
        call = table.Called(operator, args, kwargs, operands, results)
        scratch = scratch_of(call) if results else 0
        is_lookup = call.name == "index" and all(x.element_size() > 1 for x in operands[1:])
        reads = not (is_lookup or _READS_VALUES.isdisjoint(operator.tags))
        self._probe.note(f"{operator}{template}{options}", operands, results, scratch, reads)
        return result


def _run(
    forward: Forward, device: torch.device, arrays: Sequence[np.ndarray], first: int
) -> list[np.ndarray]:
    return [each.numpy(force=True) for each in _gradients(forward, device, arrays, first)[0]]


@torch.inference_mode(False)
@torch.enable_grad()
def _gradients(
    forward: Forward, device: torch.device, arrays: Sequence[np.ndarray], first: int
) -> tuple[list[torch.Tensor], list[bool]]:
    """Return each real input's gradients, and whether the outputs have any with respect to it."""
    given = [torch.tensor(x, device=device, requires_grad=x.dtype.kind == "f") for x in arrays]
    sources = [each for each in given if each.requires_grad]
    # A model may change its inputs in place. A probe takes memory from `empty` to grow with rows.
    copies = [torch.empty(x.shape, dtype=x.dtype, device=device).copy_(x) for x in given]
    outputs, passes = forward((), copies)
    values = torch.cat([y.reshape(len(y), -1) for y in outputs], dim=1)
    results = [x.new_zeros(len(x), passes, *x.shape[1:]) for x in sources]
    found: Sequence[Any] = [None] * len(sources)
    end = min(first + passes, values.shape[1]) if sources and values.requires_grad else 0
    for column in range(first, end):
        total, has_next = values[:, column].sum(), column + 1 < end
        found = torch.autograd.grad(total, sources, retain_graph=has_next, allow_unused=True)
        for result, gradient in zip(results, found, strict=True):
            result[:, column - first] = 0 if gradient is None else gradient
    return results, [each is not None for each in found]
