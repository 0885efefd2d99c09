"""Settings for glibc's allocator. With any other C library they do nothing."""

import ctypes

KEEP_FREED_MEMORY = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**31}:glibc.malloc.hugetlb=1"
"""By default each large tensor is mapped afresh, and faulting its pages in takes a fifth of a CPU step."""


def release_freed_memory() -> None:
    """Hand freed memory back to the system, after a use of it that won't recur."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
