"""A stretch of operators that have run on real tensors, and can run again.

It follows storages and not tensors, so views and changes in place need no special care.
"""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lowtide.backends.torch import devices, private
from lowtide.backends.torch.capture import views
from lowtide.backends.torch.emit.executor import as_recorded
from lowtide.backends.torch.kernels import table
from lowtide.backends.torch.kernels.kernel import Kernel, with_slots
from lowtide.runtime.templates import leaves_of

Tensor = torch.Tensor

_NOT_REPEATED = "c10d", "_c10d_functional", "profiler", "prim"
_MOVES_MEMORY = "set_", "resize_", "resize_as_", "record_stream"
_SMALL_STATE = 64 * 1024
_MODIFIED = (
    "A tensor of shape {shape} that a checkpointed call needs for its gradient has been modified "
    "by an inplace operation. Change a clone of it, or change it after the backward pass."
)


def is_worth_copying(given: Tensor) -> bool:
    """Whether a call's input is small state, which the loop may update before the backward pass."""
    is_weight = given.requires_grad or isinstance(given, torch.nn.Parameter)
    return not is_weight and max(given.nbytes, given.untyped_storage().nbytes()) < _SMALL_STATE


class _View(NamedTuple):
    """A tensor, as a part of the storage with some number."""

    number: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def of(self, storage: torch.UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


class _Run(NamedTuple):
    kernel: Kernel
    operands: list[_View]
    written: list[int]
    made: list[int | None]
    """The storage of each result, if that is a new one."""
    state: Tensor | None
    """The generator's, if it draws."""


@dataclass
class _Input:
    """A storage that the segment has not made. It is a copy if something has changed it since."""

    storage: torch.UntypedStorage
    tensor: Tensor | None
    version: int


@dataclass(eq=False)
class Saved:
    """What autograd holds in place of a tensor."""

    tensor: Tensor
    """Once it is dropped, this is empty, and only counts the changes in place."""
    version: int
    view: _View | None = None
    segment: "Segment | None" = None
    remade: Tensor | None = field(default=None, init=False)
    is_dropped: bool = field(default=False, init=False)

    @private.hidden_from_dynamo
    def unpack(self) -> Tensor:
        if private.version_of(self.tensor) != self.version:
            raise RuntimeError(_MODIFIED.format(shape=tuple((self.view or self.tensor).shape)))
        if self.is_dropped and self.remade is None and self.segment:
            self.segment.replay()
        return self.tensor if self.remade is None else self.remade


class Segment:
    def __init__(self) -> None:
        self.saved_bytes = 0
        self._runs: list[_Run] = []
        self._inputs: dict[int, _Input] = {}
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._versions: dict[int, int | None] = {}
        """Of the storages that it has made, as last seen. None after a write that it has noted."""
        self._blank: set[int] = set()
        self._counted: set[int] = set()
        self._saved: weakref.WeakSet[Saved] = weakref.WeakSet()
        self._count = itertools.count()

    def run(self, operator: Any, args: Any, kwargs: Any, earlier: Iterable["Segment"]) -> Any:
        """Run an operator, and note it if that can be done again."""
        if views.is_view(operator):
            return operator(*args, **kwargs)
        named = table.by_parameter(operator, args, kwargs)
        changed = leaves_of([named[name] for name in table.written_by(operator, named)])
        changed = list(filter(private.is_plain, changed))
        template, options, operands = with_slots(args, kwargs)
        # Without gradients this may be a custom function, whose kernels write to memory unseen.
        is_repeatable = (
            torch.is_grad_enabled()
            and operator.namespace not in _NOT_REPEATED
            and private.name_of(operator) not in _MOVES_MEMORY
            and all(map(private.is_plain, operands))
            and not ("dropout_state" in named and named["dropout"])  # cuDNN's own generator
        )
        ids = set(map(id, changed))
        given = [self._view(each, id(each) in ids) for each in operands] if is_repeatable else []
        for tensor, segment in itertools.product(changed, (self, *earlier) if changed else ()):
            segment._copy_input(tensor)
        if not is_repeatable:
            for tensor in changed:  # later operators meet it as a new input
                self._numbers.pop(tensor.untyped_storage(), None)
            return operator(*args, **kwargs)
        generator, state = named.get("generator"), None
        device = torch.device(kwargs.get("device") or devices.device_of(operands))
        if table.may_draw(operator, named):
            state = generator.get_state() if generator else devices.random_state(device)
        result = operator(*args, **kwargs)
        leaves = leaves_of(result)
        made = [self._own(each, "empty" in private.name_of(operator)) for each in leaves]
        draws_on = None if state is None else device
        kernel = Kernel(operator, template, options, tuple(range(len(leaves))), draws_on=draws_on)
        written = [view.number for view, x in zip(given, operands, strict=True) if id(x) in ids]
        self._versions.update((number, None) for number in written if number in self._versions)
        self._runs.append(_Run(kernel, given, written, made, state))
        return result

    def save(self, tensor: Tensor) -> Saved:
        saved = Saved(tensor.detach(), private.version_of(tensor))
        if private.is_plain(tensor) and self._is_own(tensor, is_written=False):
            saved.view, saved.segment = self._view(tensor, is_written=False), self
            self._saved.add(saved)
            if saved.view.number not in self._counted:
                self._counted.add(saved.view.number)
                self.saved_bytes += tensor.untyped_storage().nbytes()
        return saved

    def disown(self, tensor: Tensor) -> None:
        """Treat a tensor as an input from now on, since it cannot be made again."""
        if (
            private.is_plain(tensor)
            and self._numbers.get(tensor.untyped_storage()) in self._versions
        ):
            del self._numbers[tensor.untyped_storage()]

    def drop(self) -> None:
        for saved in self._saved:
            saved.tensor.data, saved.is_dropped = saved.tensor.new_empty(0), True

    def replay(self) -> None:
        """Make all the tensors again that autograd still waits for."""
        waiting = [
            (saved, saved.view) for saved in self._saved if saved.view and saved.remade is None
        ]
        needed, steps = {view.number for _, view in waiting}, []
        for run in reversed(self._runs):
            if not needed.isdisjoint((*run.made, *run.written)):
                last_uses = {*(view.number for view in run.operands), *run.made} - needed
                needed.update(view.number for view in run.operands)
                steps.append((run, last_uses))
        with private.modes_paused(), as_recorded():
            storages = {n: self._start_of(n) for n in needed.intersection(self._inputs)}
            for run, last_uses in reversed(steps):
                operands = [view.of(storages[view.number]) for view in run.operands]
                made = zip(run.made, run.kernel.run([*operands, run.state]), strict=False)
                storages.update((n, x.untyped_storage()) for n, x in made if n is not None)
                del operands, made
                for number in last_uses:
                    storages.pop(number, None)  # type: ignore[arg-type]
            for saved, view in waiting:
                saved.remade = view.of(storages[view.number])

    def _start_of(self, number: int) -> torch.UntypedStorage:
        given = self._inputs[number]
        if given.tensor is None:
            return given.storage.clone()  # the replay may change it too
        if private.version_of(given.tensor) != given.version:
            raise RuntimeError(_MODIFIED.format(shape=tuple(given.tensor.shape)))
        return given.storage

    def _is_own(self, tensor: Tensor, is_written: bool) -> bool:
        """Whether the noted operators give its contents. No kernel has written to it unseen."""
        number = self._numbers.get(tensor.untyped_storage())
        if number not in self._versions:
            return False
        version = private.version_of(tensor)
        is_unseen = self._versions[number] not in (None, version)
        if is_unseen or (number in self._blank and not is_written):
            self.disown(tensor)
            return False
        self._versions[number] = version
        self._blank.discard(number)
        return True

    def _view(self, tensor: Tensor, is_written: bool) -> _View:
        storage = tensor.untyped_storage()
        if not self._is_own(tensor, is_written) and storage not in self._numbers:
            number = self._numbers[storage] = next(self._count)
            self._inputs[number] = _Input(storage, tensor, private.version_of(tensor))
            if is_worth_copying(tensor):
                self._copy_input(tensor)
        layout = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return _View(self._numbers[storage], tensor.dtype, *layout)

    def _own(self, result: Any, is_blank: bool) -> int | None:
        if not private.is_plain(result) or result.untyped_storage() in self._numbers:
            return None
        number = self._numbers[result.untyped_storage()] = next(self._count)
        self._versions[number] = None
        if is_blank:
            self._blank.add(number)
        return number

    def _copy_input(self, tensor: Tensor) -> None:
        """Keep what an input holds now, since it is about to change."""
        given = self._inputs.get(self._numbers.get(tensor.untyped_storage(), -1))
        if given and given.tensor is not None:
            given.storage, given.tensor = given.storage.clone(), None
