"""How a process that moves batches gets and frees its memory."""

import gc
import os

_GC_THRESHOLDS = 50_000, 20, 100
_REUSED_BYTES = 12 << 20
_M_ARENA_MAX = -8


def tune_allocation() -> None:
    # Batches make short-lived objects by the thousand, and next to none of them form cycles.
    gc.set_threshold(*_GC_THRESHOLDS)
    # Once glibc has freed a block this large, it reuses the memory of smaller ones. Until then it
    # gives each fetch and frame back to the kernel, and faults on every page of the next.
    bytes(_REUSED_BYTES)
    # Arrow's own allocator takes huge pages for each thread, and none of that is shared with glibc.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def share_one_heap() -> None:
    """For a process with a thread for each client. glibc would keep what one has freed from the
    others, and so hold far more than their common budget."""
    import ctypes

    if hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)
