"""Tell it how much memory you have, and your model trains in it, with the same results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowtide.errors import (
    BudgetError,
    LowtideError,
    LowtideWarning,
    MismatchError,
    ReplayError,
    SwapError,
    TraceError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from lowtide.inspection import explain, verify
    from lowtide.models.callback import log_peak
    from lowtide.models.checkpoint import checkpoint
    from lowtide.models.cuts import cut
    from lowtide.models.function import function
    from lowtide.models.limit import limit, unlimit
    from lowtide.models.loops import microbatch, scan
    from lowtide.reports.report import Report
    from lowtide.sensitivity.gradients import input_gradients
    from lowtide.transforms.measure import measure

__all__ = [
    "BudgetError",
    "LowtideError",
    "LowtideWarning",
    "MismatchError",
    "ReplayError",
    "Report",
    "SwapError",
    "TraceError",
    "UnsupportedError",
    "checkpoint",
    "cut",
    "explain",
    "function",
    "input_gradients",
    "limit",
    "log_peak",
    "measure",
    "microbatch",
    "scan",
    "unlimit",
    "verify",
]

_HOMES = {
    "Report": "reports.report",
    "checkpoint": "models.checkpoint",
    "cut": "models.cuts",
    "explain": "inspection",
    "function": "models.function",
    "input_gradients": "sensitivity.gradients",
    "limit": "models.limit",
    "log_peak": "models.callback",
    "measure": "transforms.measure",
    "microbatch": "models.loops",
    "scan": "models.loops",
    "unlimit": "models.limit",
    "verify": "inspection",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name == "tuner":
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
