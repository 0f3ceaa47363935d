"""Keeps a trace from changing the real tensors that gradients are collected in."""

from typing import NamedTuple

import torch

from lowtide.backends.torch.private import FakeTensor


class Leaf(NamedTuple):
    """A real tensor with the attributes that a step can change."""

    tensor: torch.Tensor
    grad: torch.Tensor | None
    requires_grad: bool


class Leaves:
    def __init__(self) -> None:
        self._before: dict[int, Leaf] = {}

    def note(self, tensor: torch.Tensor) -> None:
        """Remember how a tensor is, unless that has been done."""
        if id(tensor) not in self._before and tensor.is_leaf and not isinstance(tensor, FakeTensor):
            self._before[id(tensor)] = Leaf(tensor, tensor.grad, tensor.requires_grad)

    def restore(self) -> list[tuple[Leaf, Leaf]]:
        """Undo what the trace did, and return each tensor as it was before and after."""
        pairs = []
        for before in self._before.values():
            tensor = before.tensor
            pairs.append((before, Leaf(tensor, tensor.grad, tensor.requires_grad)))
            tensor.grad = before.grad
            if tensor.requires_grad != before.requires_grad:
                tensor.requires_grad = before.requires_grad
        self._before = {}
        return pairs
