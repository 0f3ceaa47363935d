"""Loops over nested containers: over the items of `xs`, or over slices of a batch.

Containers come in dicts whose keys are their names, for error messages.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from lowtide import backends, structure
from lowtide.backends.protocol import HOST, Loop, Tensor
from lowtide.budget import Budget
from lowtide.errors import LowtideWarning
from lowtide.transforms.loop_budget import LoopBudget
from lowtide.transforms.options import HOST_SAVES_NOTHING, Options, check_count
from lowtide.transforms.pressure import allowed_repeats, collecting_caps
from lowtide.transforms.tracing import is_planning, planning

Named = dict[str, Any]


def scan(
    f: Callable[[Named, Any], tuple[Named, Named]],
    init: Named,
    xs: Any,
    length: Any,
    options: Options,
    snapshots: int | None,
    truncate: int | None,
) -> tuple[Named, Named]:
    """The final carry and the stacked results."""
    carry, items = _Tree(init), _Tree({"xs": xs})
    length = _length(items, length)
    caps: list[int] = []
    made: list[_Tree] = []

    def step(state: Sequence[Tensor], item: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
        with planning(), collecting_caps(caps):
            made[:] = map(_Tree, f(carry.with_tensors(state), items.with_tensors(item)["xs"]))
        return _carried_on(carry, made[0]), made[1].tensors

    backend, swap = backends.load("tensorflow"), options.swap
    if saves_nothing := swap == HOST and backend.is_on_host():
        warnings.warn(f"lowtide: {HOST_SAVES_NOTHING}", LowtideWarning, stacklevel=3)
    auto = options.budget.kind == "auto"
    repeats = allowed_repeats() if auto else None
    caps += [backend.available(0)] if auto and repeats is None else []
    away = None if saves_nothing else swap
    budget = LoopBudget(options.budget, snapshots, away, caps, repeats, is_planning())
    loop = Loop(step, carry.tensors, items.tensors, length, None, truncate, swap, is_planning())
    scanned = backends.loops().scan(loop, budget)
    final = dict(zip(carry.found, scanned.carry, strict=True))
    return made[0].with_tensors([final[p] for p in made[0].found]), made[1].with_tensors(scanned.ys)


def in_slices(
    fn: Callable[[Named], Named], arguments: Named, size: int, traced: bool
) -> tuple[Named, Sequence[str]]:
    """The joined results, and the names of the variables that `fn` changes, if it is `traced`."""
    batch = _Tree(arguments, only_batches=True)
    if not batch.tensors:
        raise TypeError("microbatch found no tensor or array to slice among the arguments.")
    known = _leading_size(batch, "All tensors that microbatch slices")
    made: list[_Tree] = []

    def step(_: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
        made[:] = [_Tree(fn(batch.with_tensors(rows)))]
        for path, result in made[0].found.items():
            if result.shape.rank == 0 or not result.shape[:1].is_compatible_with(rows[0].shape[:1]):
                raise ValueError(
                    f"microbatch joins results along their first axis, but {path} has the shape "
                    f"{result.shape} for a slice of {rows[0].shape[0] or size} rows. Return a "
                    "value for each row, and reduce after joining."
                )
        return [], made[0].tensors

    def planned(state: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
        with planning():
            return step(state, rows)

    if known and known[1] <= size:
        joined = step((), batch.tensors)[1]
        return made[0].with_tensors(joined), ()
    loops, body = backends.loops(), planned if traced else step
    loop = Loop(body, (), batch.tensors, rows=size, expects_gradient=is_planning())
    one_at_a_time = LoopBudget(Budget("none"), snapshots=sys.maxsize, quiet=True)
    scanned = loops.scan(loop, one_at_a_time) if traced else loops.plain_scan(loop)
    return made[0].with_tensors(scanned.ys), scanned.changed


class _Tree:
    """Its tensors by path. Numbers and arrays become tensors, and None stays."""

    def __init__(self, named: Named, only_batches: bool = False) -> None:
        leaves, self._outline = structure.flatten(named)
        paths = [name + path for name, tree in named.items() for path in structure.paths(tree)]
        self.leaves = dict(zip(paths, leaves, strict=True))
        self.found = {
            path: backends.loops().as_tensor(leaf, path)
            for path, leaf in self.leaves.items()
            if leaf is not None and (not only_batches or backends.loops().is_batch(leaf))
        }
        self.tensors = list(self.found.values())

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        leaves = self.leaves | dict(zip(self.found, tensors, strict=True))
        return structure.unflatten(self._outline, leaves.values())


def _carried_on(before: _Tree, after: _Tree) -> list[Tensor]:
    for path in before.leaves | after.leaves:
        old, new = before.found.get(path), after.found.get(path)
        if old is None or new is None:
            same = old is new and (path in before.leaves) == (path in after.leaves)
        else:
            same = old.dtype == new.dtype and old.shape.is_compatible_with(new.shape)
        if not same:
            raise ValueError(
                f"A step must not change the carry's structure, shapes or dtypes, but {path} is "
                f"{_described(before, path)} before it and {_described(after, path)} after it. "
                "Give init the form that f returns."
            )
    return [after.found[path] for path in before.found]


def _described(tree: _Tree, path: str) -> str:
    if path in tree.found:
        return f"{tree.found[path].dtype.name} of shape {tree.found[path].shape}"
    return "None" if path in tree.leaves else "absent"


def _leading_size(tree: _Tree, what: str) -> tuple[str, int] | None:
    """A leaf whose first axis has a fixed size, and that size."""
    known = None
    for path, tensor in tree.found.items():
        if tensor.shape.rank == 0:
            raise ValueError(f"{what} need a first axis, but {path} is a single number.")
        if tensor.shape.rank and (size := tensor.shape[0]) is not None:
            known = known or (path, size)
            if size != known[1]:
                raise ValueError(
                    f"{what} must be equally long, but {known[0]} has {known[1]} items and "
                    f"{path} has {size}."
                )
    return known


def _length(items: _Tree, length: Any) -> Any:
    known = _leading_size(items, "The leaves of xs")
    if length is None:
        if not items.tensors:
            raise ValueError("scan needs xs or length, to know how many steps to run.")
        return None
    if backends.tapes().is_traced(length):
        return length
    length = check_count("length", length.numpy() if hasattr(length, "numpy") else length, least=0)
    if known and known[1] != length:
        raise ValueError(f"length is {length}, but {known[0]} has {known[1]} items.")
    return length
