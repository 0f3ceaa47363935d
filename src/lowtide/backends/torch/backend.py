"""PyTorch as a backend."""

from lowtide.backends.protocol import Backend
from lowtide.backends.torch import devices, eager, steps
from lowtide.backends.torch.tape import tapes

BACKEND = Backend("torch", steps, devices, tapes=tapes, eager=eager)
