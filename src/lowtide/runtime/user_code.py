"""Tells the user's code from lowtide's as a function is traced."""

import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from lowtide.errors import TraceError, UnsupportedError

_LIBRARIES = (
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
)
_QUOTED_FRAME = re.compile(r'File "([^"]+)", line (\d+), in ')

Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(fn: Function) -> Function:
    """Keep AutoGraph out of a function, from which it would go on to rewrite all of lowtide."""
    vars(fn)["autograph_info__"] = None
    return fn


def trace_error(error: BaseException, reason: str) -> TraceError:
    return TraceError(
        f"lowtide plans a traced graph, and this code cannot be traced:{users_line(error)}\n"
        f"{reason}\nA tensor has no value while tracing. Replace .numpy(), NumPy calls and Python "
        "branches on tensors with the framework's own operations, such as cond and where."
    )


def unrepeatable(name: str, hint: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"A step of this loop may run again, but its operation {name} would not do the same "
        f"twice. Do that outside the loop and pass the results in. {hint}".strip()
    )


def users_line(error: BaseException) -> str:
    """Return the innermost line of the user's own code behind `error`, as a traceback shows it."""
    frames: list[tuple[str, int]] = []
    cause: BaseException | None = error
    while cause is not None:
        frames += [(f.filename, f.lineno or 0) for f in traceback.extract_tb(cause.__traceback__)]
        cause = cause.__cause__ or cause.__context__
    # For code that it has rewritten, a framework names the original lines in the message.
    frames += [(name, int(line)) for name, line in _QUOTED_FRAME.findall(str(error))]
    place = ""
    for name, line in frames:
        if is_users(name):
            place = f'\n  File "{name}", line {line}\n    {linecache.getline(name, line).strip()}'
    return place


def is_caller_outside(packages: Collection[str]) -> bool:
    """Whether the hook that asks was reached from outside these packages and lowtide.

    Python's own modules only pass a call on.
    """
    frame: Any = sys._getframe(2)
    while frame:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if module != "lowtide.runtime.patches" and package not in sys.stdlib_module_names:
            return package not in (*packages, "lowtide")
        frame = frame.f_back
    return False


def is_users(filename: str) -> bool:
    path = Path(filename)
    return not (
        filename.startswith("<frozen")
        or path.name.startswith("__autograph_generated")
        or {"site-packages", "dist-packages"}.intersection(path.parts)
        or any(path.is_relative_to(library) for library in _LIBRARIES)
    )
