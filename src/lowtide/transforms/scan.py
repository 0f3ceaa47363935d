"""Loops over nested containers: over the items of `xs`, or over slices of a batch.

Containers come in dicts whose keys are their names, for error messages.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lowtide import structure
from lowtide.backends.protocol import Backend, Loops, Tensor
from lowtide.budget import Budget
from lowtide.devices.links import HOST
from lowtide.errors import TraceError
from lowtide.notices import caution
from lowtide.runtime.loops import choices
from lowtide.runtime.loops.arrays import Shape
from lowtide.runtime.loops.calls import Loop, Scanned
from lowtide.runtime.loops.unrolled import unrolled
from lowtide.transforms.context import collecting_caps, in_loop, is_in_loop, is_planning
from lowtide.transforms.loop_budget import LoopBudget
from lowtide.transforms.options import HOST_SAVES_NOTHING, Options, check_count

Named = dict[str, Any]


class Sliced(NamedTuple):
    """The results of a loop over slices."""

    carry: Named
    joined: Named
    changed: Sequence[str] | None
    """As in `Scanned`. It is None if there was only one slice."""


def scan(
    backend: Backend,
    f: Callable[[Named, Any], tuple[Named, Named]],
    init: Named,
    xs: Any,
    options: Options,
    length: Any = None,
    snapshots: int | None = None,
    truncate: int | None = None,
    reverse: bool = False,
    axis: int = 0,
) -> tuple[Named, Named]:
    """Run `f` over the items of `xs`, and return the final carry and the stacked results.

    With an `axis`, the items lie along that one, and the caller has checked their number.
    """
    loops = backend.needs(backend.loops, "lowtide.scan")
    carry, items = _Tree(loops, init), _Tree(loops, {"xs": xs})
    length = None if axis else _length(loops, items, length)
    caps: list[int] = []
    made = _Made()

    def step(state: Sequence[Tensor], item: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
        with in_loop(is_unrolled), collecting_caps(caps):
            after, results = f(carry.with_tensors(state), items.with_tensors(item)["xs"])
        made.carry, made.results = _Tree(loops, after), _Tree(loops, results)
        return _carried_on(carry, made.carry), made.results.tensors

    swap = options.swap
    if saves_nothing := swap == HOST and backend.device.is_on_host():
        caution(HOST_SAVES_NOTHING, 3)
    share = None
    if options.budget.kind == "auto":
        if enclosing := choices.current():
            share = enclosing.join(is_nested=is_in_loop())
        else:
            caps.append(backend.device.available(0))
    sizes = (shape[axis] for shape in items.shapes.values() if shape)
    steps = next((size for size in sizes if size is not None), length)
    is_unrolled = bool(share and share.is_unrolled and isinstance(steps, int) and not truncate)
    away = None if saves_nothing else swap
    budget = LoopBudget(options.budget, snapshots, away, caps, share, quiet=is_planning())
    loop = Loop(
        step,
        carry.tensors,
        items.tensors,
        length,
        truncate=truncate,
        reverse=reverse,
        axis=axis,
        swap=swap,
        expects_gradient=is_planning(),
        number=share.number if share else 0,
        is_deferred=bool(share and share.loops.choice.is_deferred)
        and not (snapshots or truncate or swap),
    )
    scanned = unrolled(loops.arrays, loop, steps) if is_unrolled else _run(backend, loop, budget)
    final = dict(zip(carry.found, scanned.carry, strict=True))
    reordered = [final[path] for path in made.carry.found]
    return made.carry.with_tensors(reordered), made.results.with_tensors(scanned.ys)


def _run(backend: Backend, loop: Loop, budget: LoopBudget) -> Scanned:
    """Run a loop by a plan. An eager framework checkpoints one whose step cannot be traced."""
    loops = backend.needs(backend.loops, "lowtide.scan")
    try:
        return loops.scan(loop, budget)
    except TraceError as error:
        eager_scan = loops.eager_scan()
        if not (backend.eager and backend.tapes and eager_scan):
            raise
        chain, cause = backend.tapes.chain(), str(error)

    def block(*arguments: Any) -> Any:
        return chain.block(loop.step, (arguments, {}), lambda _: nullcontext())

    # A plain mistake in the user's code shows here, before anything is blamed on tracing.
    scanned: Scanned = chain.whole(eager_scan, ((replace(loop, step=block),), {}))
    if not is_planning():  # or else the enclosing trace has taken in every step
        caution(
            f"this scan cannot be planned: {cause}\nIts steps are checkpointed in segments "
            "instead, which saves memory, but the budget is not guaranteed."
        )
    return scanned


def in_slices(
    loops: Loops,
    fn: Callable[[Named, Named], tuple[Named, Named]],
    init: Named,
    arguments: Named,
    size: int,
    traced: bool,
) -> Sliced:
    """Run `fn` on slices of `size` rows. Unless it is `traced`, its Python runs for each one."""
    carry, batch = _Tree(loops, init), _Tree(loops, arguments, only_batches=True)
    if not batch.tensors:
        raise TypeError("microbatch found no tensor or array to slice among the arguments.")
    known = _leading_size(batch, "All tensors that microbatch slices")
    made = _Made()

    def step(state: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
        after, results = fn(carry.with_tensors(state), batch.with_tensors(rows))
        made.carry, made.results = _Tree(loops, after), _Tree(loops, results)
        count = (loops.arrays.shape(rows[0]) or (None,))[:1]
        for path, shape in made.results.shapes.items():
            if not _may_match(shape and shape[:1], count):
                raise ValueError(
                    f"microbatch joins results along their first axis, but {path} has the shape "
                    f"{shape} for a slice of {count[0] or size} rows. Return a value for each "
                    "row, and reduce after joining."
                )
        return made.carry.tensors, made.results.tensors

    def planned(state: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
        with in_loop():
            return step(state, rows)

    if known and known.size <= size:
        final, results = step(carry.tensors, batch.tensors)
        return Sliced(carry.with_tensors(final), made.results.with_tensors(results), changed=None)
    body = planned if traced else step
    loop = Loop(body, carry.tensors, batch.tensors, rows=size, expects_gradient=is_planning())
    if not traced and (eager_scan := loops.eager_scan()):
        scanned = eager_scan(loop)
    else:
        one_at_a_time = LoopBudget(Budget("none"), snapshots=sys.maxsize, quiet=True)
        scanned = loops.scan(loop, one_at_a_time)
    joined = made.results.with_tensors(scanned.ys)
    return Sliced(carry.with_tensors(scanned.carry), joined, scanned.changed)


class _Tree:
    """A container, with its tensors by path. Numbers and arrays become tensors, and None stays."""

    def __init__(self, loops: Loops, named: Named, only_batches: bool = False) -> None:
        # A registered container among a function's arguments may be a model, which has no rows.
        opener = None if only_batches else loops.opened
        leaves, self._outline = structure.flatten(named, opener)
        paths = [name + p for name, tree in named.items() for p in structure.paths(tree, opener)]
        self.leaves = dict(zip(paths, leaves, strict=True))
        self.found = {
            path: loops.as_tensor(leaf, path)
            for path, leaf in self.leaves.items()
            if leaf is not None and (not only_batches or loops.is_batch(leaf))
        }
        self.tensors = list(self.found.values())
        self.shapes = {path: loops.arrays.shape(tensor) for path, tensor in self.found.items()}

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        leaves = self.leaves | dict(zip(self.found, tensors, strict=True))
        return structure.unflatten(self._outline, leaves.values())


class _Made:
    """What the step returned when it last ran, which gives the loop's results their structure."""

    carry: _Tree
    results: _Tree


class _Leading(NamedTuple):
    """The size of a leaf's first axis."""

    path: str
    size: int


def _carried_on(before: _Tree, after: _Tree) -> list[Tensor]:
    """Check that a step kept the carry's form, and return its tensors in the first order."""
    for path in before.leaves | after.leaves:
        old, new = before.found.get(path), after.found.get(path)
        if old is None or new is None:
            same = old is new and (path in before.leaves) == (path in after.leaves)
        else:
            same = old.dtype == new.dtype and _may_match(before.shapes[path], after.shapes[path])
        if not same:
            raise ValueError(
                f"A step must not change the carry's structure, shapes or dtypes, but {path} is "
                f"{_described(before, path)} before it and {_described(after, path)} after it. "
                "Give init the form that f returns."
            )
    return [after.found[path] for path in before.found]


def _may_match(first: Shape, second: Shape) -> bool:
    if first is None or second is None:
        return True
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in pairs)


def _described(tree: _Tree, path: str) -> str:
    if path in tree.found:
        dtype = tree.found[path].dtype
        name = getattr(dtype, "name", None) or str(dtype).rpartition(".")[2]
        return f"{name} of shape {tree.shapes[path]}"
    return "None" if path in tree.leaves else "absent"


def _leading_size(tree: _Tree, what: str) -> _Leading | None:
    """Check that the leaves are equally long, and return the first whose length is fixed."""
    known = None
    for path, shape in tree.shapes.items():
        if shape == ():
            raise ValueError(f"{what} need a first axis, but {path} is a single number.")
        if shape and (size := shape[0]) is not None:
            known = known or _Leading(path, size)
            if size != known.size:
                raise ValueError(
                    f"{what} must be equally long, but {known.path} has {known.size} items and "
                    f"{path} has {size}."
                )
    return known


def _length(loops: Loops, items: _Tree, length: Any) -> Any:
    """Check the length that the user gave against `xs`, and return it."""
    known = _leading_size(items, "The leaves of xs")
    if length is None:
        if not items.tensors:
            raise ValueError("scan needs xs or length, to know how many steps to run.")
        return None
    if loops.is_open(length):
        return length
    length = np.asarray(length)[()] if hasattr(length, "dtype") else length
    length = check_count("length", length, least=0)
    if known and known.size != length:
        raise ValueError(f"length is {length}, but {known.path} has {known.size} items.")
    return length
