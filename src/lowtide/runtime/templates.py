"""A call's arguments with slots in the places of its arrays, so that it can be made on others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lowtide import structure


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for one of a call's operands among its arguments."""

    place: int


class _Operands(list[Any]):
    """A list that has slots in it."""


def slotted(argument: Any, operands: list[Any], array_type: type) -> Any:
    """Return an argument with a slot for each array in it, which is added to `operands`."""
    if isinstance(argument, array_type):
        operands.append(argument)
        return Slot(len(operands) - 1)
    if isinstance(argument, list | tuple) and any(isinstance(x, array_type) for x in argument):
        return _Operands(slotted(item, operands, array_type) for item in argument)
    return argument


def filled(argument: Any, operands: Sequence[Any]) -> Any:
    if type(argument) is Slot:
        return operands[argument.place]
    return [filled(x, operands) for x in argument] if type(argument) is _Operands else argument


def opened(value: Any) -> structure.Opened | None:
    """Take apart a list with slots, so that it is one again when it is put together."""
    if type(value) is not _Operands:
        return None
    return structure.Opened({f"[{i}]": item for i, item in enumerate(value)}, _Operands.__call__)


def leaves_of(result: Any) -> list[Any]:
    """List what an operator takes or returns, without the tuples and lists around it."""
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in leaves_of(item)]
    return [result]
