"""Tunes the allocator and the garbage collector for a process with thousands of connections."""

import asyncio
import ctypes
import gc
import itertools

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_MAPPED_FROM_BYTES = 2**17
_YOUNG_COLLECTED_EVERY_S, _YOUNG_COLLECTIONS_TO_A_FULL_ONE = 10.0, 30


def tune_malloc() -> None:
    """Call it before any thread starts. It does nothing where the C library is not glibc.

    With an arena each, the threads that decide would all keep the memory of their largest pass.
    And a TLS connection's buffer is mostly never touched, so it costs little if it is mapped.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES)


async def collect_garbage() -> None:
    """Mostly by the clock. Reports make many objects and few cycles, so Python's own counts would
    have a busy operator walk its caches all the time, and higher ones let a quiet one swell.
    """
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
    for count in itertools.count(1):
        await asyncio.sleep(_YOUNG_COLLECTED_EVERY_S)
        gc.collect(1 if count % _YOUNG_COLLECTIONS_TO_A_FULL_ONE else 2)
