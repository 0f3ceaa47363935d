"""Explains why a function could not be traced."""

import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

from lowtide.errors import TraceError

_LIBRARIES = (
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
)

Frame = tuple[str, int | None, str | None]
"""File, line number and source text."""


def trace_error(error: BaseException, reason: str, extra: Iterable[Frame] = ()) -> TraceError:
    """A TraceError that names the innermost line of the user's own code.

    `extra` holds frames, outermost first, that the framework knows better than the traceback.
    """
    frames: list[Frame] = []
    cause: BaseException | None = error
    while cause is not None:
        frames += [
            (f.filename, f.lineno, f.line) for f in traceback.extract_tb(cause.__traceback__)
        ]
        cause = cause.__cause__ or cause.__context__
    own = [frame for frame in (*frames, *extra) if _is_users(frame[0])]
    place = (
        f'\n  File "{own[-1][0]}", line {own[-1][1]}\n    {(own[-1][2] or "").strip()}'
        if own
        else ""
    )
    return TraceError(
        f"lowtide plans a traced graph, and this code cannot be traced:{place}\n{reason}\n"
        "A tensor has no value while tracing. Replace .numpy(), NumPy calls and Python "
        "branches on tensors with the framework's own operations, such as cond and where."
    )


def _is_users(filename: str) -> bool:
    path = Path(filename)
    return not (
        filename.startswith("<frozen")
        or path.name.startswith("__autograph_generated")
        or {"site-packages", "dist-packages"}.intersection(path.parts)
        or any(path.is_relative_to(library) for library in _LIBRARIES)
    )
