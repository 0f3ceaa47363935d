"""The process's memory as a meter, in a heap with a history."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import contextlib
from lowtide.devices import heap, host

heap.map_blocks_from(heap.SMALL_THRESHOLD)
blocks = [bytearray(60_000) for _ in range(1000)]
blocks = blocks[::100]
for meter in heap.holes_plugged(), contextlib.nullcontext():
    with meter:
        host.reset_peak()
        before = host.usage().current
        arrays = [b"1" * 2**22 for _ in range(4)]
        del arrays
        print(host.usage().current - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_freed_arrays_leave_the_process_only_if_the_holes_are_plugged():
    plugged, unplugged = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert plugged < 2**20 < 2**23 < unplugged
