"""Makes the process's resident memory a meter that does not depend on what ran before.

glibc maps a large block by itself, and gives its pages back when it is freed, but only if the heap
has no hole for it. Earlier tests leave such holes, and a block that is freed there stays resident.
"""

import ctypes

from lowtide.devices import host

_LARGE = 65536  # bytes
_M_MMAP_THRESHOLD = -3
_IS_MMAPPED = 2  # a bit of the word before a block


def give_back_large_blocks():
    """Have every large block of the main thread leave the process during a measurement."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE)
    plugs, reset_peak = [], host.reset_peak

    def plug_holes_and_reset():
        while plugs:
            libc.free(plugs.pop())
        while not (plugs and _is_mapped(plugs[-1])):
            plugs.append(libc.malloc(_LARGE))
        return reset_peak()

    host.reset_peak = plug_holes_and_reset


def _is_mapped(block):
    return ctypes.c_size_t.from_address(block - ctypes.sizeof(ctypes.c_size_t)).value & _IS_MMAPPED
