"""What a traced call does to Python state. It is done again on every call that the trace serves."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from lowtide import structure
from lowtide.models import kinds
from lowtide.models.keras import private
from lowtide.models.keras.added_losses import AddedLosses, append_losses, identity
from lowtide.models.keras.call_state import masks_of, set_masks
from lowtide.models.taped.escapes import Unadvanced, clear_caches, holds
from lowtide.models.taped.guards import PLAIN, Guards, Place


class _Changes(NamedTuple):
    """By the index of a place."""

    assigned: dict[int, Any]
    """The new values of places."""
    edited: dict[int, Any]
    """The new contents of the lists and dicts in places."""


class _Losses(NamedTuple):
    """By the index of a layer."""

    cleared: list[int]
    """The layers that forget their earlier losses, as those of an outermost call do."""
    added: dict[int, list[Any]]


@dataclass(frozen=True)
class Recording:
    """All that a call returns or leaves behind.

    It refers to layers, places and namespaces by their index in the guards, so it keeps none alive.
    """

    result: Any
    masks: list[Any]
    losses: _Losses
    changes: _Changes
    attributes: dict[tuple[int, str], Any]
    """What was set under names that are no places, by namespace and name."""


def record(run: Callable[[], Any], guards: Guards, symbols: list[Any]) -> Recording:
    """Run with `symbols` in the places that hold tensors, and then take all symbols out again."""
    eager = guards.eager if guards.eager and guards.eager.tracer() else None  # or it is a real run
    with ExitStack() as stack:
        for place, symbol in zip(guards.tensors, symbols, strict=True):
            stack.callback(_Snapshot(place).restore)
            if _is_mutable(place.get()):
                _refill(place.get(), symbol)
            else:
                place.set(symbol)
        if eager:
            stack.callback(clear_caches, eager.is_symbol, guards.known)
            stack.enter_context(_only_repeatable(guards))
        snapshots = [_Snapshot(place) for place in guards.places]
        namespaces = [dict(namespace) for namespace in guards.namespaces]
        losses, has_failed = AddedLosses(), True
        try:
            with losses.taken() as added:
                result = run()
            if eager:
                changed = (each.place.get() for each in snapshots if each.is_changed())
                new = (value for *_, value in _new_attributes(guards, namespaces))
                _check_visible(guards, eager.is_symbol, [result, *changed, *new])
            has_failed = False
        finally:
            changes = _take_changes(guards, snapshots, has_failed)
            attributes = _take_new_attributes(guards, namespaces)
    masks = masks_of(structure.flatten(result)[0])
    return Recording(result, masks, _by_index(guards, losses, added), changes, attributes)


def replay(recording: Recording, guards: Guards) -> Any:
    """Change Python's state as the recorded call did, and return its result."""
    set_masks(structure.flatten(recording.result)[0], recording.masks)
    for index, contents in recording.changes.edited.items():
        _refill(guards.places[index].get(), contents)
    for index, value in recording.changes.assigned.items():
        guards.places[index].set(value)
    for (index, name), value in recording.attributes.items():
        guards.namespaces[index][name] = value
    # These come last, since Keras 2 keeps its list of losses in one of the places.
    for index in recording.losses.cleared:
        private.set_own_losses(guards.layers[index], [])
    for index, added in recording.losses.added.items():
        append_losses(guards.layers[index], added)
    return recording.result


@contextmanager
def changes_refused(guards: Guards) -> Iterator[None]:
    """Raise if a branch changes Python's state, which would happen even when it is not taken."""
    snapshots = [_Snapshot(place) for place in guards.places]
    with AddedLosses().taken() as added:
        yield
    if added or any(each.is_changed() for each in snapshots):
        raise NotImplementedError("a branch in it changes a Python value, or adds a loss")


@contextmanager
def _only_repeatable(guards: Guards) -> Iterator[None]:
    """Refuse a call that advances an iterator or changes a collection, and undo the change."""
    iterators = [(each, each.get()) for each in guards.places if isinstance(each.get(), Iterator)]
    contents = [(each, each.copy()) for each in guards.collections if hasattr(each, "clear")]
    for place, iterator in iterators:
        place.set(Unadvanced(iterator))
    try:
        yield
    finally:
        for place, iterator in iterators:
            place.set(iterator)
        changed = [(now, before) for now, before in contents if _ids(now) != _ids(before)]
        for now, before in changed:
            _refill(now, before)
    if changed:
        kind = changed[0][0]
        raise NotImplementedError(f"it changes a {type(kind).__name__} of {len(kind):,} items")


def _ids(collection: Any) -> list[int]:
    items = collection.values() if isinstance(collection, dict) else collection
    return sorted(map(id, items)) if isinstance(collection, set) else list(map(id, items))


def _check_visible(guards: Guards, is_symbol: Callable[[Any], bool], made: list[Any]) -> None:
    """Refuse a call that has put a tensor where no replay can put its value."""
    for leaf in guards.flatten(made)[0]:
        if not guards.is_tensor(leaf) and holds(leaf, is_symbol, guards.known):
            raise NotImplementedError(f"it keeps a tensor inside a {type(leaf).__name__}")


class _Snapshot:
    """The value of a place, and the contents of that if it is a list or a dict."""

    def __init__(self, place: Place) -> None:
        self.place, self.value = place, place.get()
        self._leaves, self._outline = structure.flatten(self.value)

    def is_changed(self) -> bool:
        return self.place.get() is not self.value or self.is_edited()

    def is_edited(self) -> bool:
        if not _is_mutable(self.value):
            return False
        leaves, outline = structure.flatten(self.value)
        return outline != self._outline or list(map(id, leaves)) != list(map(id, self._leaves))

    def restore(self) -> None:
        if self.is_edited():
            _refill(self.value, structure.unflatten(self._outline, self._leaves))
        self.place.set(self.value)


def _by_index(guards: Guards, losses: AddedLosses, added: list[Any]) -> _Losses:
    """Describe what a call did to its layers' losses without referring to the layers."""
    indices = {identity(layer): index for index, layer in enumerate(guards.layers)}
    found = _Losses(cleared=[indices[key] for key in losses.cleared if key in indices], added={})
    for layer, loss in zip(losses.owners, added, strict=True):
        if identity(layer) in indices:
            found.added.setdefault(indices[identity(layer)], []).append(loss)
        else:
            # It cannot be replayed. Left as a symbol, it raises an error if anyone uses it.
            append_losses(layer, [loss])
    return found


def _takes_all(guards: Guards) -> bool:
    """Whether every change waits for a replay. A layer of Keras cannot be unbuilt."""
    return bool(guards.eager) and all(map(kinds.is_module, guards.layers))


def _take_changes(guards: Guards, snapshots: list[_Snapshot], has_failed: bool) -> _Changes:
    """Return the changes to numbers and tensors. Undo those to tensors, or all after a failure.

    Other changes, such as a layer that is made on first use, simply stay. In an eager framework
    the Python may run again before a replay, so changes to numbers are undone too.
    """
    takes_all = _takes_all(guards)
    changes = _Changes(assigned={}, edited={})
    undone = []
    for index, snapshot in enumerate(snapshots):
        if not snapshot.is_changed():
            continue
        value = snapshot.place.get()
        leaves, outline = guards.flatten(value)
        is_symbolic = any(map(guards.is_tensor, leaves))
        if is_symbolic or takes_all or all(isinstance(leaf, PLAIN) for leaf in leaves):
            by_index = changes.edited if value is snapshot.value else changes.assigned
            by_index[index] = structure.unflatten(outline, leaves)
            if is_symbolic or has_failed or guards.eager:
                undone.append(snapshot)
        elif has_failed and guards.eager:
            undone.append(snapshot)
    for snapshot in undone:
        snapshot.restore()
    return changes


def _new_attributes(guards: Guards, before: list[dict[str, Any]]) -> list[tuple[int, str, Any]]:
    return [
        (index, name, value)
        for index, (namespace, old) in enumerate(zip(guards.namespaces, before, strict=True))
        for name, value in namespace.items()
        if name not in old or value is not old[name]
    ]


def _take_new_attributes(
    guards: Guards, before: list[dict[str, Any]]
) -> dict[tuple[int, str], Any]:
    """Return and undo the attributes that were set to tensors, such as scores kept for a plot."""
    taken, takes_all = {}, _takes_all(guards)
    for index, name, value in _new_attributes(guards, before):
        namespace, old = guards.namespaces[index], before[index]
        # Python itself keeps some facts about a class or a module under such names.
        is_taken = takes_all and not name.startswith("__")
        if is_taken or _has_symbols(guards, value):
            taken[index, name] = value
            namespace[name] = old.get(name)
            if name not in old:  # code may ask `hasattr`, as for a cache that it fills once
                del namespace[name]
    return taken


def _has_symbols(guards: Guards, value: Any) -> bool:
    eager, leaves = guards.eager, guards.flatten(value)[0]
    return any(guards.is_tensor(leaf) or (eager and eager.is_symbol(leaf)) for leaf in leaves)


def _is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(contents)
    else:
        container.extend(contents)
