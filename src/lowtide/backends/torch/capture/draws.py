"""Makes a generator's state a value of the graph, so that a draw is pure and can run again.

Code such as `fork_rng` and `torch.utils.checkpoint` reads and sets that state without any operator.
So while a step is traced, the real generator is put in a new state after each draw. Whatever state
it is found in then tells which value the next draw starts from.
"""

import itertools
from functools import partial

import torch

from lowtide.backends.torch import devices, private
from lowtide.backends.torch.capture.builder import OPAQUE, Builder
from lowtide.backends.torch.kernels.kernel import Kernel
from lowtide.runtime.patches import unpatched
from lowtide.runtime.templates import Slot

_seeds = itertools.count(0x10F71DE0)  # which no user is likely to pick


class Draws:
    """Follows one device's default generator through the passes of a step."""

    def __init__(self, builder: Builder, device: torch.device) -> None:
        self._builder, self._device = builder, device
        self._values: dict[bytes, int] = {}

    def begin(self) -> None:
        self._real = devices.random_state(self._device)
        self._start = self._mark()

    def seeded(self, seed: int) -> torch.Generator:
        """Return a generator that stands for one which is seeded with a value of the graph."""
        generator = torch.Generator(self._device)
        kernel = Kernel(_seeded_state, (self._device, Slot(0)))
        self._builder.add("manual_seed", kernel, [seed], [self.advance(generator)])
        return generator

    def state(self, generator: torch.Generator | None = None) -> int:
        """Return the value that the next draw takes. None is the default generator."""
        state = generator.get_state() if generator else devices.random_state(self._device)
        key = _key(state)
        if key not in self._values:
            if generator:
                raise NotImplementedError("it draws from a torch.Generator of its own")
            self._values[key] = self._builder.value(OPAQUE)
            is_live = key == self._start  # or else the step has seeded the generator itself
            kernel = Kernel(partial(devices.random_state, self._device) if is_live else state.clone)
            self._builder.add("get_rng_state", kernel, (), [self._values[key]], effect=is_live)
        return self._values[key]

    def advance(self, generator: torch.Generator | None = None) -> int:
        """Return the value for the state that a draw leaves."""
        value = self._values[self._mark(generator)] = self._builder.value(OPAQUE)
        return value

    def commit(self) -> None:
        """Have the step leave the generator where its Python has."""
        if _key(devices.random_state(self._device)) != self._start:
            kernel = Kernel(partial(devices.set_random_state, self._device), (Slot(0),), picks=())
            first = self._values.get(self._start)
            states = [self.state(), *([] if first is None else [first])]
            self._builder.add("set_rng_state", kernel, states, (), effect=True)

    def end(self) -> None:
        devices.set_random_state(self._device, self._real)

    def _mark(self, generator: torch.Generator | None = None) -> bytes:
        if generator:
            return _key(generator.manual_seed(next(_seeds)).get_state())
        devices.set_random_state(self._device, _seeded_state(self._device, next(_seeds)))
        return _key(devices.random_state(self._device))


def _seeded_state(device: torch.device, seed: int | torch.Tensor) -> torch.Tensor:
    return torch.Generator(device).manual_seed(int(seed)).get_state()


def _key(state: torch.Tensor) -> bytes:
    # A function mode, as a default device is, would be handed the method that refuses.
    with private.modes_paused(), private.function_modes_paused():
        return bytes(unpatched(torch.Tensor.numpy)(state))
