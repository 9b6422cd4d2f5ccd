"""Keeps a CPU run's resident memory near what its tensors need.

glibc seldom reuses the hole that a freed tensor leaves between two saved ones, and it keeps the hole's pages. Left
alone, a LoRA run can hold nearly twice its tensors' bytes, and another amount on every step.
"""

import ctypes
import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

POLL_SECONDS = 0.02
HEADROOM = 1.04
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


@contextmanager
def trimming_heap(budget: float) -> Iterator[None]:
    """Return the heap's free pages to the system whenever the process holds more than `budget` bytes."""
    if _malloc_trim is None or budget == math.inf:
        yield
        return
    done = threading.Event()

    def watch(limit: float) -> None:
        process = psutil.Process()
        while not done.wait(POLL_SECONDS):
            if process.memory_info().rss > limit:
                _malloc_trim(ctypes.c_size_t(0))
                # Pages that come back cost time, so a run that really needs more is not trimmed again and again.
                limit = max(limit, HEADROOM * process.memory_info().rss)

    watcher = threading.Thread(target=watch, args=(HEADROOM * budget,), name="gpt2b-heap", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
