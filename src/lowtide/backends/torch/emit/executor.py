"""Runs a schedule's operations with PyTorch's kernels, as they were recorded."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from lowtide.backends.torch import private
from lowtide.backends.torch.capture.builder import Recording
from lowtide.backends.torch.emit.fused import INDUCTOR, fusable
from lowtide.backends.torch.emit.slices import Tensor, kernel_for, loop_runner
from lowtide.graph import Graph, Op
from lowtide.planning.schedule import Schedule
from lowtide.runtime import instructions as core
from lowtide.runtime.stretches import Fused


@dataclass(frozen=True)
class Executor:
    recording: Recording
    copied = staticmethod(torch.clone)

    def instructions(
        self, graph: Graph, schedule: Schedule, kept: Collection[int] = ()
    ) -> list[core.Instruction]:
        fusing, rates = None, self.recording.rates
        if self.recording.fuses:
            fusing = core.Fusing(fusable(graph, schedule, self.recording), INDUCTOR, rates)
        return core.instructions(graph, schedule, self, fusing, kept)

    def run(self, op: Op, inputs: list[Tensor], spent: Collection[int] = ()) -> list[Tensor]:
        return kernel_for(op, self.recording).run(inputs, spent)

    def loop(self, op: Op, fused: dict[int, Fused]) -> core.Runner:
        return loop_runner(op, self.recording, fused)

    def as_traced(self, value: int, tensor: Tensor) -> Tensor:
        """Give a tensor its value's strides. A sum's cotangent, say, is one number in memory."""
        tensor, strides = tensor.detach(), self.recording.strides[value]
        if tensor.stride() == strides:
            return tensor
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


@contextmanager
def as_recorded() -> Iterator[None]:
    """Let operators run as they were recorded, which was below autocast.

    No operand asks for a gradient. oneDNN's LSTM keeps its workspace only if gradients are on.
    """
    with torch.enable_grad(), private.without_autocast():
        yield


def follow(listed: Iterable[core.Instruction], frame: core.Frame) -> None:
    with as_recorded():
        for instruction in listed:
            instruction(frame)
