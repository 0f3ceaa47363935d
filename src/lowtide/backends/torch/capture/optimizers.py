"""Records the steps of optimizers and schedulers as effects that call the real ones.

Their Python is not traced. So no learning rate is stale, and any optimizer works, with its own
kernels. One of PyTorch's own treats each parameter by itself, and so can update a few at a time.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lowtide.backends.torch import devices, private
from lowtide.backends.torch.capture.builder import Builder
from lowtide.backends.torch.kernels.kernel import Kernel
from lowtide.graph import Value, Work
from lowtide.runtime.aliases import Alias, Aliases
from lowtide.runtime.buckets import in_buckets
from lowtide.runtime.templates import Slot

_TEMPORARIES = 3  # of a parameter's size; Adam with weight decay makes that many
_PASSES = 16  # over a parameter's size, by Adam's kernels
_PROBE_SHAPE = (24, 40)
_USUAL_STATE = 2  # numbers for each element, as Adam keeps


class Optimizers:
    def __init__(
        self, builder: Builder, aliases: Aliases, alias_of: Callable[[torch.Tensor], Alias]
    ) -> None:
        self._builder, self._aliases, self._alias_of = builder, aliases, alias_of
        self.states: dict[int, int] = {}
        """By an optimizer's id, the input that stands for its state."""
        self.stepped: dict[int, weakref.ref[Any]] = {}
        self._is_passing = False

    def hooks(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        return [(owner, "__getattribute__", self._attribute) for owner in (Optimizer, LRScheduler)]

    def state_of(self, optimizer: Optimizer) -> int:
        """Return the input for an optimizer's state, which counts even before it is made."""
        if id(optimizer) not in self.states:
            size = self._passing(state_bytes, optimizer, self._builder.device)
            self.states[id(optimizer)] = self._builder.input(Value(size, dense=False))
        return self.states[id(optimizer)]

    def _attribute(self, lookup: Callable[..., Any], actor: Any, name: str) -> Any:
        if self._is_passing or name.startswith("__"):
            return lookup(actor, name)
        if name == "step":
            return partial(self._passing, self._step, actor)
        if name == "zero_grad" and type(actor).zero_grad is Optimizer.zero_grad:
            return partial(self._passing, lookup(actor, name), pause=False)
        raise NotImplementedError(
            f"it uses {type(actor).__name__}.{name}, which a trace would freeze"
        )

    def _passing(
        self, fn: Callable[..., Any], *args: Any, pause: bool = True, **kwargs: Any
    ) -> Any:
        """Call a function that may look into the real objects."""
        outer, self._is_passing = self._is_passing, True
        try:
            if not pause:
                return fn(*args, **kwargs)
            with private.modes_paused():
                return fn(*args, **kwargs)
        finally:
            self._is_passing = outer

    def _step(self, actor: Any, *args: Any, **kwargs: Any) -> None:
        name, builder = type(actor).__name__, self._builder
        if any(each is not None for each in (*args, *kwargs.values())):
            raise NotImplementedError(f"it gives {name}.step an argument")
        held = self.stepped[id(actor)] = weakref.ref(actor)
        builder.scope, builder.is_backward = f"{name}/", True
        if isinstance(actor, LRScheduler):
            kernel, state = (
                Kernel(partial(_advance, held), picks=()),
                self.state_of(actor.optimizer),
            )
            builder.add("step", kernel, (), (), effect=True, writes=(state,))
            return
        everyone = [each for group in actor.param_groups for each in group["params"]]
        ready = [each for each in everyone if each.grad is not None]
        if not _is_separable(actor):
            self._update(actor, ready, everyone)
            return
        ready.sort(key=lambda each: self._aliases.value_of(self._alias_of(each.grad)))
        for bucket in list(in_buckets(ready, _bytes)) or [[]]:
            self._update(actor, bucket, None)

    def _update(self, optimizer: Any, ready: list[Any], everyone: list[Any] | None) -> None:
        """Record an update of the parameters that are `ready`, or a step that may change all."""
        aliases, state = self._aliases, self.state_of(optimizer)
        owners = [self._alias_of(each) for each in everyone or ready]
        written = tuple(owner.input for owner in owners if owner.input is not None)
        gradients = [aliases.value_of(self._alias_of(each.grad)) for each in ready]
        sizes = list(map(_bytes, ready))
        at_once = max(sizes, default=0) if self._builder.device.type == "cpu" else sum(sizes)
        update = partial(_update, weakref.ref(optimizer), ready, everyone is None)
        self._builder.add(
            "step",
            Kernel(update, tuple(map(Slot, range(len(ready)))), picks=()),
            [*gradients, *written],
            (),
            effect=True,
            reads=(state,),
            writes=written,
            scratch=_TEMPORARIES * at_once,
            work=Work(traffic=_PASSES * sum(sizes)),
        )
        for owner in owners:
            aliases.update(owner)


def _is_separable(optimizer: Optimizer) -> bool:
    is_stock = type(optimizer).__module__.startswith("torch.optim.")
    return is_stock and not private.has_own_step(optimizer)


def _advance(scheduler: weakref.ref[Any]) -> None:
    scheduler().step()  # type: ignore[union-attr]


def _update(held: weakref.ref[Any], ready: list[Any], is_part: bool, *gradients: Any) -> None:
    optimizer: Any = held()
    earlier = [each.grad for each in ready]
    for parameter, gradient in zip(ready, gradients, strict=True):
        parameter.grad = gradient
    try:
        if is_part:
            ids = set(map(id, ready))
            groups = [
                {**group, "params": [each for each in group["params"] if id(each) in ids]}
                for group in optimizer.param_groups
            ]
            _twin(optimizer, param_groups=groups).step()
            private.note_step(optimizer)
        else:
            optimizer.step()
    finally:
        for parameter, gradient in zip(ready, earlier, strict=True):
            parameter.grad = gradient


def _twin(optimizer: Optimizer, **attributes: Any) -> Any:
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), **attributes)
    vars(twin).pop("step", None)  # a scheduler's wrapper, which is bound to the original
    return twin


def state_bytes(optimizer: Optimizer, device: torch.device | None = None) -> int:
    """Return the size of the state on a device. What is not made yet is estimated."""
    device = device or devices.current()
    total = 0
    for group in optimizer.param_groups:
        new = [p for p in group["params"] if p.requires_grad and not optimizer.state.get(p)]
        if new:
            total += int(sum(map(_bytes, new)) * _state_share(optimizer, group, new[0]))
    tensors = (
        x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)
    )
    return total + sum(_bytes(each) for each in tensors if each.device == device)


def _state_share(optimizer: Optimizer, group: dict[str, Any], like: torch.Tensor) -> float:
    """Return the state's size over the parameter's, from a step on a small one."""
    if not _is_separable(optimizer) or isinstance(
        optimizer, torch.optim.LBFGS | torch.optim.SparseAdam
    ):
        return _USUAL_STATE
    probe = torch.zeros(_PROBE_SHAPE, dtype=like.dtype, device=like.device, requires_grad=True)
    probe.grad = torch.ones_like(probe)
    state: Any = type(optimizer.state)(dict)
    _twin(optimizer, param_groups=[{**group, "params": [probe]}], state=state).step()
    probe.grad = None  # or the trace would take it for one of the step's
    full = (x for x in state[probe].values() if torch.is_tensor(x) and x.shape == probe.shape)
    return sum(map(_bytes, full)) / _bytes(probe)


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
