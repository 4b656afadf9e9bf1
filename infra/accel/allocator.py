"""Keep freed memory for the next step, where glibc would hand it back to the system.

A step frees and reallocates gigabytes of activations and gradients, and the kernel zeroes every
page of them anew, one fault at a time.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)  # large blocks come from the heap too,
        mallopt(_M_TRIM_THRESHOLD, -1)  # which never shrinks
