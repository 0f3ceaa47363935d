"""The contract between lowtide and a framework.

The rules:

- An idea is written once, in the core. A backend is a table that describes the framework's
  operations, and an emitter that writes a schedule out as a function of the framework.
- A backend is a folder whose `backend.py` has one `BACKEND`. Its parts are plain modules, and mypy
  checks each against its protocol here.
- `steps` and `device` are required, and give `function`, `explain`, `verify` and `measure`.
  Each other part is an ability that a backend may lack.
- The transforms and the entry points ask for an ability, and never for a framework's name.
"""

from dataclasses import dataclass
from typing import TypeVar

from lowtide.backends.protocol.blocks import Blocks, Planning
from lowtide.backends.protocol.device import Device
from lowtide.backends.protocol.eager import Eager, Tracer
from lowtide.backends.protocol.input_gradients import InputGradients
from lowtide.backends.protocol.loops import Chooser, Loops
from lowtide.backends.protocol.objects import Objects, PureFunction, Split
from lowtide.backends.protocol.steps import (
    CUT,
    SALVAGE,
    Call,
    Program,
    Rehearsal,
    Shapes,
    Steps,
    Tensor,
    Trace,
)
from lowtide.backends.protocol.tapes import (
    Backward,
    Chain,
    JointProgram,
    JointTrace,
    OpenJoint,
    SecondRun,
    Site,
    Tapes,
    Traceable,
    VaryingTapes,
)
from lowtide.backends.protocol.varying import OpenTrace, Varying
from lowtide.errors import UnsupportedError

__all__ = [
    "CUT",
    "SALVAGE",
    "Backend",
    "Backward",
    "Blocks",
    "Call",
    "Chain",
    "Chooser",
    "Device",
    "Eager",
    "InputGradients",
    "JointProgram",
    "JointTrace",
    "Loops",
    "Objects",
    "OpenJoint",
    "OpenTrace",
    "Planning",
    "Program",
    "PureFunction",
    "Rehearsal",
    "SecondRun",
    "Shapes",
    "Site",
    "Split",
    "Steps",
    "Tapes",
    "Tensor",
    "Trace",
    "Traceable",
    "Tracer",
    "Varying",
    "VaryingTapes",
]

Ability = TypeVar("Ability")


@dataclass(frozen=True)
class Backend:
    """A framework, as the parts that lowtide can use."""

    name: str
    steps: Steps
    device: Device
    loops: Loops | None = None
    tapes: Tapes | None = None
    blocks: Blocks | None = None
    input_gradients: InputGradients | None = None
    objects: Objects | None = None
    eager: Eager | None = None
    varying: Varying | None = None
    varying_tapes: VaryingTapes | None = None

    def needs(self, ability: Ability | None, feature: str) -> Ability:
        """Return one of this backend's abilities, or say that `feature` does not work on it."""
        if ability is None:
            raise UnsupportedError(f"{feature} does not work on the backend {self.name!r}.")
        return ability
