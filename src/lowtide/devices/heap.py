"""Reads and sets how glibc's malloc gets pages for arrays, and gives them back.

glibc maps a large block by itself, and gives its pages back when it is freed, but only if the heap
has no hole for it. Tracing leaves such holes, and a block that is freed there stays resident.
Without glibc nothing is changed.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

SMALL_THRESHOLD = 2**16
USUAL_THRESHOLD = 2**25
"""Where glibc's own adjusting of the threshold ends."""

_SMALL_ARRAY = 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_IS_MMAPPED = 2  # a bit of the word before a block


def mapping_threshold() -> int:
    """Return the bytes from which a block gets new pages, as the process was started."""
    setting = os.environ.get("MALLOC_MMAP_THRESHOLD_", "")
    return max(1, int(setting)) if setting.isdecimal() else USUAL_THRESHOLD


def keeps_freed_arrays() -> bool:
    """Whether the pages of an array of a few MiB stay in the process when it is freed."""
    return _glibc() is not None and mapping_threshold() > _SMALL_ARRAY


def trim() -> None:
    """Give the heap's free pages back to the system."""
    if libc := _glibc():
        libc.malloc_trim(0)


def map_blocks_from(size: int) -> None:
    """Have every block of this many bytes or more get new pages, which takes time."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, size)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)


@contextmanager
def holes_plugged() -> Iterator[None]:
    """Have this thread's arrays leave the process as they are freed, whatever ran before."""
    map_blocks_from(SMALL_THRESHOLD)
    libc, plugs = _glibc(), list[int]()
    while libc and not (plugs and _is_mapped(plugs[-1])):
        plugs.append(libc.malloc(SMALL_THRESHOLD))
    try:
        yield
    finally:
        while libc and plugs:
            libc.free(plugs.pop())


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    return libc


def _is_mapped(block: int) -> bool:
    size = ctypes.c_size_t.from_address(block - ctypes.sizeof(ctypes.c_size_t))
    return bool(size.value & _IS_MMAPPED)
