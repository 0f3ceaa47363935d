"""The operating system's view of memory, for steps that run on a CPU."""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from lowtide.devices import heap

POOL_SHARE = 0.8
"""Of an allocator's pool, what "auto" takes. Its free memory ends up in pieces."""

_RAM_SHARE = 0.9
_MAPPINGS_SHARE = 0.75  # the rest is for planning one more step
_SAMPLE_SECONDS = 0.001
_PROCESS = Path("/proc/self")

_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("", "memory.high", "memory.current", "inactive_file"),  # above it, the process is throttled
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class Usage:
    """A reading of a device's memory, in bytes."""

    current: int
    peak: int


def available() -> int:
    """Return what the budget "auto" takes of the host's memory."""
    return int(free_bytes() * _RAM_SHARE)


def free_bytes(root: Path = Path("/")) -> int:
    """Return what the RAM has free, or the tightest enclosing container if that is less."""
    return min([psutil.virtual_memory().available, *_container_room(root)])


def _container_room(root: Path) -> list[int]:
    """Return the room under each limit of the control groups that this process is in."""
    try:
        groups = (root / "proc/self/cgroup").read_text()
    except OSError:
        return []
    rooms = []
    for controller, limit_file, usage_file, cache_field in _CGROUP_FILES:
        match = re.search(rf"^\d+:{controller}:/(.*)$", groups, re.MULTILINE)
        if match is None:
            continue
        for group in (Path(match[1]), *Path(match[1]).parents):
            folder = root / "sys/fs/cgroup" / controller / group
            try:
                limit = int((folder / limit_file).read_text())
                used = int((folder / usage_file).read_text())
                stats = (folder / "memory.stat").read_text()
            except (OSError, ValueError):  # no such group here, or its limit is "max"
                continue
            cache = re.search(rf"^{cache_field} (\d+)$", stats, re.MULTILINE)
            rooms.append(max(0, limit - used + (int(cache[1]) if cache else 0)))
    return rooms


def is_short_of_mappings(root: Path = Path("/")) -> bool:
    """Whether the process is near Linux's limit on memory mappings, at which a compiler crashes.

    Each kernel that XLA compiles for a CPU takes a few, and the usual limit is 65,530.
    """
    try:
        most = int((root / "proc/sys/vm/max_map_count").read_text())
        return (root / "proc/self/maps").read_bytes().count(b"\n") > _MAPPINGS_SHARE * most
    except OSError:
        return False


def usage() -> Usage:
    """Return the process's resident memory and its high-water mark."""
    with suppress(OSError, KeyError):
        status = (_PROCESS / "status").read_text()
        kib = dict(re.findall(r"^(VmRSS|VmHWM):\s+(\d+) kB$", status, re.MULTILINE))
        return Usage(int(kib["VmRSS"]) * 1024, int(kib["VmHWM"]) * 1024)
    current = resident_bytes()
    return Usage(current, max(current, _lifetime_peak()))


@dataclass
class Readings:
    """The process's resident memory over a block of code, in bytes."""

    start: int
    highest: int
    end: int


@contextmanager
def sampling() -> Iterator[Readings]:
    """Read the process's resident memory until the block ends, when the readings are final.

    Unlike the high-water mark this needs no reset. Pages are touched too slowly to miss much.
    """
    start = resident_bytes()
    readings = Readings(start, start, start)

    def note(resident: int) -> None:
        readings.highest = max(readings.highest, resident)

    try:
        with polling(note):
            yield readings
    finally:
        readings.end = resident_bytes()


@contextmanager
def polling(note: Callable[[int], None]) -> Iterator[None]:
    """Pass the process's resident memory to `note`, on another thread, until the block ends."""
    process, done = psutil.Process(), threading.Event()

    def poll() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            note(process.memory_info().rss)

    thread = threading.Thread(target=poll, name="lowtide-meter", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _lifetime_peak() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def reset_peak() -> bool:
    """Restart the high-water mark from what is resident now, and return whether that worked.

    Only Linux can, and not in every sandbox.
    """
    heap.trim()  # or arrays would fill glibc's free pages unseen
    try:
        (_PROCESS / "clear_refs").write_text("5")
    except OSError:
        return False
    return True
