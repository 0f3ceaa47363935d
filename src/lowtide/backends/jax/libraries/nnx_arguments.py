"""Carries the Flax NNX objects among a call's arguments through a trace, as nnx.jit does.

The objects are split into graphdefs and values. The trace merges those into copies, runs the
function on them, and returns what has changed. That is then written to the caller's objects.
"""

import inspect
import operator
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from flax import nnx

from lowtide.backends.jax.libraries.nnx_closures import (
    Versions,
    changes_refused,
    closed_over,
    is_object,
    value_of,
)
from lowtide.backends.protocol import Split
from lowtide.errors import UnsupportedError

# The keyword under which the objects travel that are bound to the function itself.
_BOUND = "lowtide bound objects"


@jax.tree_util.register_pytree_node_class
class _Piece:
    """Values for a trace, with a description that is static."""

    def __init__(self, about: Any, values: Any = None) -> None:
        self.about, self.values = about, values

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        return (self.values,), self.about

    @classmethod
    def tree_unflatten(cls, about: Any, children: Sequence[Any]) -> "_Piece":
        return cls(about, *children)


class _Argument(NamedTuple):
    """Describes the piece that stands for an object among the arguments."""

    number: int
    graphdef: Any
    is_donated: bool


class _Outcome(NamedTuple):
    """What a trace returns if objects go in or come out."""

    state: _Piece
    """Without a description, new values by the variable's position. Otherwise the graphdef and the
    whole state of a list of the objects that were given, followed by those that are returned."""
    result: Any
    """For each object it has a piece, which is described by the position in that list."""


class Purified:
    """A function of NNX objects, as one of pytrees."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._versions = Versions()

    def split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], donate: Collection[int] = ()
    ) -> Split:
        known = nnx.graphlib.RefMap()
        states: list[list[Any]] = []
        bound: list[_Piece] = []

        def piece(target: Any, is_donated: bool = False) -> _Piece:
            graphdef, state = nnx.flatten(target, ref_index=known, graph=True)
            _refuse_references(state.leaves)
            states.append(state.leaves)
            about = _Argument(len(states) - 1, graphdef, is_donated)
            return _Piece(about, [value_of(leaf) for leaf in state.leaves])

        def note(target: Any) -> Any:
            bound.append(piece(target))
            return target

        with nnx.update_context(self):  # nnx.cached_partial insists on one
            args = tuple(
                _replaced(arg, is_object, partial(piece, is_donated=place in donate))
                for place, arg in enumerate(args)
            )
            kwargs = {name: _replaced(kwargs[name], is_object, piece) for name in sorted(kwargs)}
            _rebound(self._fn, note)
        leaves = [leaf for state in states for leaf in state]
        return Split(
            args,
            kwargs | {_BOUND: bound} if bound else kwargs,
            key=partial(self._key, known, (args, kwargs)),
            finish=partial(_finish, known, leaves),
        )

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        pieces = sorted(_found((args, kwargs), _is_piece), key=lambda piece: piece.about.number)
        made = nnx.graphlib.IndexMap()
        # A variable may hold a list, which the function must not change for its caller.
        copies = [nnx.unflatten(p.about.graphdef, _copy(p.values), index_ref=made) for p in pieces]
        given = nnx.graphlib.RefMap.from_indexmap(made)
        graphdef, state = nnx.flatten(copies, ref_outer_index=given, graph=True)
        before = [jax.tree.flatten(value_of(leaf)) for leaf in state.leaves]

        def merged(tree: Any) -> Any:
            tree = _replaced(tree, _is_state, _copy)  # its variables then belong to this trace
            return _replaced(tree, _is_piece, lambda piece: copies[piece.about.number])

        bound = map(merged, kwargs.pop(_BOUND, ()))
        with changes_refused(closed_over(self._fn, _untraced((args, kwargs)))):
            fn = _rebound(self._fn, lambda _: next(bound))
            result = fn(*map(merged, args), **{name: merged(x) for name, x in kwargs.items()})

        objects = list(copies)

        def returned(target: Any) -> _Piece:
            objects.append(target)
            return _Piece(len(objects) - 1)

        result = _replaced(result, is_object, returned)
        if not objects:
            return result
        new_graphdef, state = nnx.flatten(objects, ref_outer_index=given, graph=True)
        if new_graphdef == graphdef:
            # A donated array is gone after the step, even if its variable has not changed.
            donated = [piece.about.is_donated for piece in pieces for _ in piece.values]
            changed = {
                place: leaf
                for place, leaf in enumerate(state.leaves)
                if donated[place] or not _holds(leaf, *before[place])
            }
            if all(isinstance(leaf, nnx.Variable) for leaf in changed.values()):
                values = {place: value_of(leaf) for place, leaf in changed.items()}
                return _Outcome(_Piece(None, values), result)
        return _Outcome(_Piece(new_graphdef, state.leaves), result)

    def _key(self, known: Any, arguments: Any, statics: Sequence[Any]) -> Hashable:
        others = closed_over(self._fn, [*statics, *_untraced(arguments)])
        seen = nnx.graphlib.RefMap(known.items()) if others else known
        return tuple(self._versions.key(each, seen) for each in others if each not in known)


def _finish(known: Any, leaves: Sequence[Any], outcome: Any) -> Any:
    """Update the objects that were split into `leaves`, and return the function's own result."""
    if not isinstance(outcome, _Outcome):
        return outcome
    graphdef, values = outcome.state.about, outcome.state.values
    if graphdef is None:
        for place, value in values.items():
            leaves[place].set_raw_value(value)
        return outcome.result
    # Flax refuses to write to a variable of an outer trace only after it has emptied its module.
    for leaf in leaves:
        if isinstance(leaf, nnx.Variable):
            leaf.set_raw_value(leaf.get_raw_value())
    originals = nnx.graphlib.IndexMap.from_refmap(known)
    objects = nnx.unflatten(graphdef, values, outer_index_outer_ref=originals)
    return _replaced(outcome.result, _is_piece, lambda piece: objects[piece.about])


def _refuse_references(leaves: Sequence[Any]) -> None:
    if any(isinstance(leaf, nnx.Variable) and (leaf.ref or leaf.hijax) for leaf in leaves):
        raise UnsupportedError(
            "lowtide cannot trace NNX variables that were made with ref=True or hijax=True. "
            "Convert the model with nnx.with_vars(model, ref=False, hijax=False)."
        )


def _rebound(fn: Any, replace: Callable[[Any], Any]) -> Any:
    """Return a module, a method or a partial with others in the places of its objects."""
    if is_object(fn):
        return replace(fn)
    if inspect.ismethod(fn) and is_object(fn.__self__):
        return types.MethodType(fn.__func__, replace(fn.__self__))
    if type(fn) is partial:
        args = [_replaced(arg, is_object, replace) for arg in fn.args]
        keywords = {name: _replaced(x, is_object, replace) for name, x in fn.keywords.items()}
        return partial(_rebound(fn.func, replace), *args, **keywords)
    return fn


def _holds(leaf: Any, arrays: Sequence[Any], structure: Any) -> bool:
    """Return whether a leaf of an object's state still holds these very arrays."""
    now, now_structure = jax.tree.flatten(value_of(leaf))
    return now_structure == structure and all(map(operator.is_, now, arrays))


def _is_piece(value: Any) -> bool:
    return isinstance(value, _Piece)


def _is_state(value: Any) -> bool:
    """Return whether it is an nnx.State. That is a value, as for jax.jit, and is not updated."""
    return isinstance(value, nnx.State)


def _is_closed(value: Any) -> bool:
    return is_object(value) or _is_piece(value) or _is_state(value)


def _found(tree: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, _is_closed) if is_wanted(leaf)]


def _untraced(tree: Any) -> list[Any]:
    return _found(tree, lambda x: not isinstance(x, jax.Array | _Piece | nnx.State))


def _replaced(tree: Any, is_wanted: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    """Return a pytree with its wanted leaves replaced. Without any, it is the very same one."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree, _is_closed)
    if not any(map(is_wanted, leaves)):
        return tree
    return structure.unflatten([replace(leaf) if is_wanted(leaf) else leaf for leaf in leaves])


def _copy(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf, tree)
