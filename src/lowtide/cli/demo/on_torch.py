"""The demo's model as a PyTorch module, in a hand-written loop."""

import torch
from torch import nn

from lowtide.cli.demo import task
from lowtide.cli.demo.task import Array


class TorchTrainer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = nn.Sequential(
            nn.Linear(task.PIXELS, task.WIDTH),
            *(_Block() for _ in range(task.BLOCKS)),
            nn.BatchNorm1d(task.WIDTH),
            nn.Linear(task.WIDTH, task.CLASSES),
        ).to(self._device)
        self._optimizer = torch.optim.SGD(self.model.parameters(), task.LEARNING_RATE)

    def weights(self) -> list[Array]:
        return [tensor.cpu().numpy().copy() for tensor in self._tensors()]

    def restart(self, weights: list[Array]) -> None:
        torch.manual_seed(0)
        for tensor, value in zip(self._tensors(), weights, strict=True):
            tensor.copy_(torch.from_numpy(value))

    def step(self, images: Array, labels: Array) -> float:
        x, y = (torch.from_numpy(array).to(self._device) for array in (images, labels))
        loss = nn.functional.cross_entropy(self.model(x), y)
        loss.backward()  # type: ignore[no-untyped-call]
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    def _tensors(self) -> list[torch.Tensor]:
        """Return the state without BatchNorm's counts of batches, which nothing reads."""
        return [tensor for tensor in self.model.state_dict().values() if tensor.is_floating_point()]


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Linear(task.WIDTH, task.WIDTH, bias=False),
            nn.BatchNorm1d(task.WIDTH),
            nn.Tanh(),
            nn.Dropout(task.DROPOUT),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.add(x, self.branch(x))
