"""Knows which value each tensor of a trace stands for, as operators change memory in place.

A write makes a new value of the whole memory. Every view of that memory is then out of date, and is
taken again from the new value when it is next used. That is functionalisation by replaying views,
as in PyTorch's own pass. The write itself stays the operator that it was, run on a copy, or on the
old value if nothing needs that any more.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from lowtide.graph import Op, Value
from lowtide.graph.axes import Shape
from lowtide.runtime.stencils import Deferred

Tensor = Any
Kernel = Any
"""What the backend's emitter runs for an operation."""


class View(NamedTuple):
    name: str
    kernel: Kernel
    sized: Deferred | None
    """Gives its axes."""


class Builder(Protocol):
    """A graph under construction."""

    values: list[Value]
    ops: list[Op]

    def value(self, like: Any, base: int | None = None) -> int: ...

    def add(
        self,
        name: str,
        kernel: Kernel,
        inputs: Iterable[int],
        outputs: Iterable[int],
        sized: Deferred | None = None,
        **facts: Any,
    ) -> int: ...

    def exchange(self, index: int, op: Op, kernel: Kernel) -> None: ...


class Kit(NamedTuple):
    """The backend's kernels for the operations that are added here."""

    same: Kernel
    copy: Kernel
    reshaped: Callable[[Shape, Shape], View | None]


@dataclass(eq=False)
class Alias:
    """A tensor, as a view of another or as the owner of its memory."""

    value: int
    parent: "Alias | None" = None
    view: View | None = None
    seen: int = -1
    """The parent's value from which `value` was taken."""
    input: int | None = None
    """The graph's input, if this is one. `value` is then what was last read from it."""

    @property
    def chain(self) -> list["Alias"]:
        """The views from the owner to this one."""
        return [*self.parent.chain, self] if self.parent else []

    @property
    def owner(self) -> "Alias":
        return self.parent.owner if self.parent else self


class Aliases:
    def __init__(self, builder: Builder, kit: Kit) -> None:
        self._builder, self._kit = builder, kit
        self._known: dict[int, tuple[Alias, Any]] = {}
        self._reads: dict[int, list[int]] = {}
        self.written: set[int] = set()
        """The inputs that the step changes."""

    def get(self, tensor: Tensor) -> Alias | None:
        return self._known.get(id(tensor), (None,))[0]

    def bind(self, tensor: Tensor, alias: Alias) -> None:
        self._known[id(tensor)] = alias, tensor  # it is kept, so that no other tensor gets its id

    def unbind(self, tensor: Tensor) -> None:
        self._known.pop(id(tensor), None)

    def intermediates(self) -> dict[Alias, int]:
        """Return the value of each owner that is no input."""
        known = (alias for alias, _ in self._known.values())
        return {each: each.value for each in known if each.parent is None and each.input is None}

    def needed_again(self) -> set[int]:
        """Return the inputs that the step reads and does not change, and so has no copy of."""
        return self._reads.keys() - self.written

    def value_of(self, alias: Alias) -> int:
        """Return the value that a tensor has now."""
        builder = self._builder
        if alias.parent and alias.view:
            if (base := self.value_of(alias.parent)) != alias.seen:
                alias.value, alias.seen = self._viewed(base, alias.view, alias.value), base
        elif alias.value == alias.input:
            alias.value = builder.value(builder.values[alias.input], base=alias.input)
            given, same = (alias.input,), self._kit.same
            index = builder.add("read", same, given, [alias.value], kind="view", reads=given)
            self._reads.setdefault(alias.input, []).append(index)
        return alias.value

    def view(self, parent: Alias, view: View | None, like: Tensor) -> Alias:
        if view is None:
            return parent
        base = self.value_of(parent)
        value = self._builder.value(like, base)
        self._add_view(base, view, value)
        return Alias(value, parent, view, base)

    def replace(self, alias: Alias, value: int) -> None:
        """Note a new value for an owner, or for a reshape of one."""
        if alias.parent and alias.view:
            shapes = (self._builder.values[each].shape for each in (value, alias.parent.value))
            back = self._kit.reshaped(*shapes)
            assert back is not None
            alias.seen = self._viewed(value, back, alias.parent.value)
            self.replace(alias.parent, alias.seen)
        alias.value = value

    def update(self, owner: Alias) -> None:
        """Note that an effect has changed an input."""
        assert owner.input is not None
        owner.value = owner.input
        self.written.add(owner.input)

    def copy_written_inputs(self) -> None:
        """Have each read of an input that the step changes make a copy, and make it only once.

        A backward pass may come after later calls, which change the input again.
        """
        builder = self._builder
        for index in (index for value in self.written for index in self._reads.pop(value, ())):
            op = builder.ops[index]
            builder.values[op.outputs[0]] = replace(builder.values[op.outputs[0]], base=None)
            builder.exchange(index, replace(op, kind="copy", effect=True), self._kit.copy)

    def _viewed(self, base: int, view: View, like: int) -> int:
        value = self._builder.value(self._builder.values[like], base)
        self._add_view(base, view, value)
        return value

    def _add_view(self, base: int, view: View, value: int) -> None:
        kind = "slice" if view.name in ("narrow", "select") else "view"
        self._builder.add(view.name, view.kernel, [base], [value], view.sized, kind=kind)
