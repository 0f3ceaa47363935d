"""State that is no framework's variable, in the form in which `verify` saves and compares it."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class State(NamedTuple):
    name: str
    read: Callable[[], np.ndarray]
    write: Callable[[np.ndarray], Any]


def of_actor(actor: Any) -> State:
    """Describe an object with a `state_dict`. It is compared only through what it updates."""
    return State(
        type(actor).__name__,
        lambda: np.array(_Uncompared(copy.deepcopy(actor.state_dict()))),
        lambda saved: actor.load_state_dict(copy.deepcopy(saved.item().state)),
    )


class _Uncompared:
    def __init__(self, state: Any) -> None:
        self.state = state

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Uncompared)
