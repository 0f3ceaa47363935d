"""The operating system's view of memory, for steps that run on a CPU."""

import ctypes
import re
from pathlib import Path

import psutil

from lowtide.backends.protocol import Usage
from lowtide.errors import UnsupportedError

POOL_SHARE = 0.8
"""Of an allocator's pool, what "auto" takes. Its free memory ends up in pieces."""

_RAM_SHARE = 0.9

_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available() -> int:
    """What the budget "auto" takes of the host's memory."""
    return int(free_bytes() * _RAM_SHARE)


def free_bytes(root: Path = Path("/")) -> int:
    """What the RAM has free, or the tightest enclosing container if that is less."""
    return min([psutil.virtual_memory().available, *_container_room(root)])


def _container_room(root: Path) -> list[int]:
    try:
        groups = (root / "proc/self/cgroup").read_text()
    except OSError:
        return []
    rooms = []
    for controller, limit_file, usage_file, cache_field in _CGROUP_FILES:
        match = re.search(rf"^\d+:{controller}:/(.*)$", groups, re.MULTILINE)
        for group in (Path(match[1]), *Path(match[1]).parents) if match else ():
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


def usage() -> Usage:
    """The process's resident memory and its high-water mark."""
    status = Path("/proc/self/status").read_text()
    kib = dict(re.findall(r"^(VmRSS|VmHWM):\s+(\d+) kB$", status, re.MULTILINE))
    return Usage(int(kib["VmRSS"]) * 1024, int(kib["VmHWM"]) * 1024)


def reset_peak() -> None:
    """Restart the high-water mark from what is resident now."""
    try:
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # or arrays would fill glibc's free pages unseen
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, TypeError) as error:  # Windows has no CDLL(None)
        raise UnsupportedError(
            "Memory cannot be measured here: the framework's allocator keeps no figures, and "
            f"the process's high-water mark cannot be reset ({error}). With TensorFlow, set "
            "TF_ENABLE_ONEDNN_OPTS=1 before importing it."
        ) from error
