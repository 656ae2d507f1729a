"""Tunes a service's allocators, once it has loaded."""

import ctypes
import gc

MIB = 2**20
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


def settle_memory(runs_a_tower: bool) -> None:
    """Freeze what loading created, turn the garbage collector back on, and tune malloc."""
    # A full collection would walk the million objects of torch and transformers, and stall answers.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # or each step's messages would be walked several times
    gc.enable()
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    libc.malloc_trim(0)  # loading converts every weight, and the originals' space would stay
    if runs_a_tower:
        # Keep a layer's activations for the next layer, or each would fault its pages in anew.
        libc.mallopt(M_MMAP_THRESHOLD, 32 * MIB)
        libc.mallopt(M_TRIM_THRESHOLD, 64 * MIB)
        libc.mallopt(M_TOP_PAD, 32 * MIB)
