"""Measures a device's rates once, and remembers them.

Plans follow from costs. With the rates on disk, every process on a machine makes the same plan,
and a minimum that one of them reports holds in the next.
"""

import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar, get_origin, get_type_hints

from lowtide.caches import cache_folder, store
from lowtide.notices import caution

FORMAT_VERSION = 6

_SECONDS_EACH = 0.15
_known: dict[str, Any] = {}

Measured = TypeVar("Measured")
"""A dataclass of positive numbers, mappings to them, and flags."""


def remembered_rates(
    device: str, measure: Callable[[], Measured], kind: type[Measured]
) -> Measured:
    """Return the rates on record, or else measure them. `device` is all that they depend on."""
    if device not in _known:
        name = f"rates-{hashlib.sha256(device.encode()).hexdigest()[:16]}.json"
        path = cache_folder() / name
        _known[device] = _read(path, kind) or _write(path, device, measure())
    rates: Measured = _known[device]
    return rates


def measured_or_typical(
    device: str, measure: Callable[[], Measured], typical: Measured, *failures: type[Exception]
) -> Measured:
    """Return the remembered rates, or with a warning `typical` if measuring raises `failures`.

    A full card, or one without a compiler, can still train. The next process tries again.
    """
    try:
        return remembered_rates(device, measure, type(typical))
    except failures as error:
        reason = str(error).strip().partition("\n")[0]
        caution(f"the device could not be timed ({reason}), so plans assume a typical one.")
        _known[device] = typical
        return typical


def fastest(run: Callable[[], object]) -> float:
    """Return the seconds of the quickest of several runs, which other programs disturbed least."""
    run()
    best, deadline = math.inf, time.perf_counter() + _SECONDS_EACH
    while (start := time.perf_counter()) < deadline or best == math.inf:
        run()
        best = min(best, time.perf_counter() - start)
    return best


def _read(path: Path, kind: type[Measured]) -> Measured | None:
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        record = json.loads(path.read_text(encoding="utf-8"))
        if record["version"] == FORMAT_VERSION and _are_sound(record["rates"], kind):
            return kind(**record["rates"])
    return None


def _are_sound(rates: dict[str, Any], kind: type) -> bool:
    """Whether each rate has the type of its field, and each number is positive."""

    def is_sound(rate: Any, declared: Any) -> bool:
        if get_origin(declared) is Mapping:
            return all(is_sound(each, float) for each in rate.values())
        is_number = rate is not None and declared is not bool
        return isinstance(rate, declared) and (not is_number or 0 < rate < math.inf)

    fields = get_type_hints(kind)
    return all(is_sound(rate, fields[name]) for name, rate in rates.items())


def _write(path: Path, device: str, rates: Any) -> Any:
    record = {"version": FORMAT_VERSION, "device": device, "rates": asdict(rates)}
    store(path, json.dumps(record, indent=2).encode())
    return rates
