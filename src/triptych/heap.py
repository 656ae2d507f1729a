"""Gives freed memory back to the system, which glibc's malloc would keep."""

import ctypes

LARGE_BYTES = 16 * 2**20  # a message or a file that is worth a trim

_libc = ctypes.CDLL(None)


def trim_heap() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
