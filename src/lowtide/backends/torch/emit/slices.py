"""Runs a loop over slices, and the other operations that passes make."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from lowtide.backends.torch.capture.builder import Recording
from lowtide.backends.torch.kernels.kernel import Kernel
from lowtide.graph import MADE, Op
from lowtide.graph.axes import Combine, Shape
from lowtide.graph.passes.slicing.masks import BITS
from lowtide.planning.overwriting import spent_in_loop
from lowtide.runtime.slices import Fusion, InPlace, Span, Window, run_in_slices
from lowtide.runtime.stretches import Fused
from lowtide.runtime.templates import Slot

Tensor = torch.Tensor

_COMBINE = {"sum": torch.add, "mean": torch.add, "max": torch.maximum, "min": torch.minimum}


def kernel_for(op: Op, recording: Recording) -> Kernel:
    if op.source != MADE:
        return recording.kernels[op.source]
    slots = tuple(map(Slot, range(len(op.inputs))))
    if op.kind == "sum":
        return Kernel(torch.add, slots)
    assert op.kind == "concat", f"no pass makes a {op.kind} from PyTorch's operators"
    return Kernel(lambda *pieces: torch.cat(pieces, op.axis), slots)


def loop_runner(
    op: Op, recording: Recording, fused: dict[int, Fused]
) -> Callable[[list[Any]], list[Any]]:
    """Return a function from a loop's inputs to its results, which lie as they were recorded."""
    loop = op.loop
    assert loop is not None
    kit, fusion = _Kit(recording, spent_in_loop(loop)), Fusion(fused, _Kit(recording, {}))
    strides = [recording.strides.get(value) for value in op.outputs]
    in_place = InPlace(Tensor.addmm_, [partial(kit.full, strides=each) for each in strides])
    run = partial(run_in_slices, loop, kit=kit, fusion=fusion, in_place=in_place)
    return lambda inputs: list(map(_laid_out, run(inputs), strides))


def _order_in_memory(strides: tuple[int, ...] | None, rank: int) -> list[int]:
    if strides is None or 0 in strides:
        return list(range(rank))
    return sorted(range(rank), key=lambda axis: -strides[axis])


def _laid_out(tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    """Return the tensor with its axes in the order in memory that the strides have."""
    order = _order_in_memory(strides, tensor.dim())
    return tensor.permute(order).contiguous().permute([*map(order.index, range(tensor.dim()))])


class _Kit:
    def __init__(self, recording: Recording, spent: dict[tuple[int, ...], tuple[int, ...]]) -> None:
        self._recording, self._device, self._spent = recording, recording.device, spent

    def run(self, op: Op, inputs: Sequence[Tensor], shape: Shape) -> Sequence[Tensor]:
        kernel = kernel_for(op, self._recording).resized(shape)
        spent = self._spent.get(op.outputs, ())  # but not a slice that is part of a loop's input
        own = [at for at in spent if inputs[at].untyped_storage().nbytes() == inputs[at].nbytes]
        return kernel.run(inputs, own)

    def draw(self, op: Op, inputs: Sequence[Tensor], shape: Shape, window: Window) -> Tensor:
        raise AssertionError("PyTorch's draws have no axes, so no loop has one")

    def run_at(self, op: Op, inputs: Sequence[Tensor], shape: Shape, span: Span) -> Tensor:
        """Keep a slice's part of a triangle."""
        kernel, (piece,) = self._recording.kernels[op.source], inputs
        lines = [torch.arange(size, device=piece.device) for size in shape[-2:]]
        axis = span.factor.axis - (len(shape) - 2)
        lines[axis] = span.positions(lines[axis])
        diagonal = lines[0][:, None] + (kernel.args[1] if len(kernel.args) > 1 else 0)
        is_dropped = lines[1] > diagonal if op.name.endswith("tril") else lines[1] < diagonal
        return piece.masked_fill(is_dropped, 0)

    def pad(self, op: Op, inputs: Sequence[Tensor], span: Span) -> Tensor:
        piece, axis = inputs[0], span.factor.axis
        is_own = span.is_own(torch.arange(piece.shape[axis], device=piece.device))
        return piece.masked_fill(~is_own.reshape(-1, *[1] * (piece.dim() - axis - 1)), 0)

    def pack(self, mask: Tensor) -> Tensor:
        """Put each eighth of the last axis in one bit, so that every kernel works on long rows."""
        width = -(-mask.shape[-1] // BITS)
        bits = mask.new_zeros((*mask.shape[:-1], width), dtype=torch.uint8)
        for bit, part in enumerate(mask.view(torch.uint8).split(width, -1)):
            bits[..., : part.shape[-1]].add_(part, alpha=1 << bit)
        return bits

    def unpack(self, bits: Tensor, length: int) -> Tensor:
        shifts = torch.arange(BITS, dtype=torch.uint8, device=bits.device)[:, None]
        parts = (bits.unsqueeze(-2) >> shifts).bitwise_and_(1)
        return parts.flatten(-2)[..., :length].view(torch.bool).contiguous()

    def reshape(self, array: Tensor, shape: Shape) -> Tensor:
        return array.reshape(shape)

    def broadcast(self, array: Tensor, shape: Shape) -> Tensor:
        return array.expand(shape)

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(getattr(torch, dtype))

    def take(self, array: Tensor, axis: int, start: int, rows: int) -> Tensor:
        piece = array.narrow(axis, start, rows)
        is_part = piece.is_contiguous() and piece.nbytes < piece.untyped_storage().nbytes()
        return piece if is_part else piece.clone(memory_format=torch.contiguous_format)

    def take_nearest(self, array: Tensor, axis: int, start: int, rows: int) -> Tensor:
        indices = torch.arange(start, start + rows, device=array.device)
        return array.index_select(axis, indices.clamp(0, array.shape[axis] - 1))

    def put(self, array: Tensor, axis: int, start: int, piece: Tensor) -> Tensor:
        array.narrow(axis, start, piece.shape[axis]).copy_(piece)
        return array

    def full(self, shape: Shape, dtype: str, value: float, strides: Any = None) -> Tensor:
        order, kind = _order_in_memory(strides, len(shape)), getattr(torch, dtype)
        return torch.empty_permuted(shape, order, dtype=kind, device=self._device).fill_(value)

    def combine(self, total: Tensor, part: Tensor, combine: Combine) -> Tensor:
        return _COMBINE[combine](total, part, out=total)  # type: ignore[operator]

    def repeat(
        self, trips: int, step: Callable[[int, list[Tensor]], list[Tensor]], carry: list[Tensor]
    ) -> list[Tensor]:
        for trip in range(trips):
            carry = step(trip, carry)
        return carry
