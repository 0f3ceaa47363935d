"""PyTorch as a backend."""

from lowtide.backends.protocol import Backend
from lowtide.backends.torch import devices, eager, input_gradients, steps, varying
from lowtide.backends.torch.loops import Loops
from lowtide.backends.torch.tape import tapes

BACKEND = Backend(
    "torch",
    steps,
    devices,
    loops=Loops(),
    tapes=tapes,
    input_gradients=input_gradients,
    eager=eager,
    varying=varying,
    varying_tapes=varying,
)
