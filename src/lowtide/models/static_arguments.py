"""`static_argnums` and `static_argnames`, with the meaning that jax.jit gives them."""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lowtide import structure
from lowtide.backends.protocol import Call, Tensor
from lowtide.runtime.cache_keys import ByIdentity, static_key
from lowtide.transforms.options import check_count

Values = dict[int | str, Any]
"""A call's static arguments, by position or by keyword."""

_Kind = inspect.Parameter


@dataclass(frozen=True)
class StaticArguments:
    """The arguments that a function gets as they are. Each new value is traced anew."""

    positions: tuple[int, ...] = ()
    """A negative one counts from the last positional argument of a call."""
    names: tuple[str, ...] = ()

    @classmethod
    def parse(
        cls, positions: int | Iterable[int] | None, names: str | Iterable[str] | None
    ) -> "StaticArguments":
        """Check what the user has given, which may be a single number or name."""
        for name in _listed(names):
            if not isinstance(name, str):
                raise TypeError(
                    f"static_argnames must be names, not {name!r}. Positions go in static_argnums."
                )
        numbers = [check_count("static_argnums", p, least=-sys.maxsize) for p in _listed(positions)]
        return cls(tuple(numbers), tuple(_listed(names)))

    def completed(self, fn: Callable[..., Any], donate: Sequence[int]) -> "StaticArguments":
        """Check these against the signature of `fn`, and add the names and positions it implies."""
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except (TypeError, ValueError):  # some built-ins have none
            return self
        self._check_against(parameters)
        either = {
            place: each.name
            for place, each in enumerate(parameters)
            if each.kind is _Kind.POSITIONAL_OR_KEYWORD
            and (place in self.positions or each.name in self.names)
        }
        complete = StaticArguments((*self.positions, *either), (*self.names, *either.values()))
        _refuse_donated(complete.positions, donate)
        return complete

    def of_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], donate: Sequence[int] = ()
    ) -> Values:
        """Return a call's static arguments. Those that it leaves to their defaults are missing."""
        if (lowest := min(self.positions, default=0)) < -len(args):
            raise ValueError(
                f"static_argnums has {lowest}, but this call has {len(args)} positional "
                "arguments. Pass that argument by position, or name it in static_argnames."
            )
        places = sorted({place % len(args) for place in self.positions if place < len(args)})
        _refuse_donated(places, donate)
        values: Values = {place: args[place] for place in places}
        values.update((name, kwargs[name]) for name in sorted(self.names) if name in kwargs)
        for place, value in values.items():
            try:
                hash(value)
            except TypeError:
                raise _unusable(place, f"a {type(value).__name__} that is not hashable") from None
        return values

    def _check_against(self, parameters: Sequence[inspect.Parameter]) -> None:
        kinds = {each.name: each.kind for each in parameters}
        count = sum(kind <= _Kind.POSITIONAL_OR_KEYWORD for kind in kinds.values())
        for place in self.positions:
            if not -count <= place < count and _Kind.VAR_POSITIONAL not in kinds.values():
                raise ValueError(
                    f"static_argnums has {place}, but the function takes {count} positional "
                    "arguments. Count from 0, with a method's self, and name keyword-only "
                    "arguments in static_argnames."
                )
        for name in self.names:
            if kinds.get(name) in (_Kind.POSITIONAL_ONLY, _Kind.VAR_POSITIONAL):
                raise ValueError(
                    f"static_argnames has {name!r}, which cannot be passed by name. Give its "
                    "position in static_argnums."
                )
            if name not in kinds and _Kind.VAR_KEYWORD not in kinds.values():
                raise ValueError(
                    f"static_argnames has {name!r}, but the function has no such argument. It "
                    f"takes: {', '.join(kinds) or 'nothing'}."
                )


def refuse_tensors(values: Values, is_tensor: Callable[[Any], bool]) -> None:
    """Raise an error for a static tensor, in a framework whose tensors are hashable."""
    for place, value in values.items():
        if any(map(is_tensor, structure.flatten(value)[0])):
            raise _unusable(place, "a tensor, or holds one")


def filled(
    args: Sequence[Any], kwargs: dict[str, Any], values: Values
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a call's arguments with `values` in their places."""
    return (
        tuple(values.get(place, arg) for place, arg in enumerate(args)),
        {name: values.get(name, arg) for name, arg in kwargs.items()},
    )


def with_statics(call: Call, values: Values) -> Call:
    """Add the static arguments to a call that was bound with None in their places."""
    if not values:
        return call
    keys = {place: static_key(value) for place, value in values.items()}
    # A program may keep `rebuild`, which must not keep a model alive.
    held = {p: key if isinstance(key, ByIdentity) else values[p] for p, key in keys.items()}
    rebuild_others = call.rebuild

    def rebuild(tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        alive = {p: x.target() if isinstance(x, ByIdentity) else x for p, x in held.items()}
        return filled(*rebuild_others(tensors), alive)

    return replace(call, kind=(call.kind, tuple(keys.items())), rebuild=rebuild)


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _refuse_donated(positions: Iterable[int], donate: Sequence[int]) -> None:
    if both := sorted(set(positions).intersection(donate)):
        raise ValueError(
            f"Argument {both[0]} is both static and donated, but a static argument has no memory "
            "to give up. Take it out of donate_argnums, which counts static arguments too."
        )


def _unusable(place: int | str, what: str) -> ValueError:
    return ValueError(
        f"The static argument {place!r} is {what}. A plan is looked up by the values of static "
        "arguments, so pass a number, a string, a tuple or a frozen dataclass. Leave arrays out "
        "of static_argnums and static_argnames."
    )
