"""Keeps and frees a process's memory. The settings for glibc do nothing with any other C library."""

import ctypes
import gc
import time

KEEP_FREED_MEMORY = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**31}:glibc.malloc.hugetlb=1"
"""By default each large tensor is mapped afresh, and faulting its pages in takes a fifth of a CPU step."""
MAX_TIME_SHARE = 0.01


def release_freed_memory() -> None:
    """Hand freed memory back to the system, after a use of it that won't recur."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


class GarbageCollector:
    """Frees reference cycles, such as a cancelled episode's, in at most `MAX_TIME_SHARE` of the time.

    Python itself leaves old ones until they number a quarter of all objects.
    """

    def __init__(self) -> None:
        self._due = 0.0

    def sweep_if_due(self) -> None:
        started = time.monotonic()
        if started >= self._due:
            gc.collect()
            release_freed_memory()
            self._due = started + (time.monotonic() - started) / MAX_TIME_SHARE
