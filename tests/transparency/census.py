"""Counts what a process holds: threads, descriptors and memory."""

import contextlib
import ctypes
import gc
import sys
import threading
from collections import Counter
from pathlib import Path

import torch

# Allocators, caches and bounded queues make two like processes differ by this much.
_SLACK = {"heap bytes": 512 * 1024, "Python's blocks": 350}


class _MallocInfo(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _names.split()]


_mallinfo = ctypes.CDLL(None).mallinfo2
_mallinfo.restype = _MallocInfo


def handles():
    """Threads by name, and descriptors by kind."""
    # Python also lists a dummy for a thread of torch's in which a line was logged.
    names = (thread.name for thread in threading.enumerate())
    held = Counter(f"thread {name}" for name in names if not name.startswith("Dummy-"))
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            held[f"native thread {(task / 'comm').read_text().strip()}"] += 1
    del held["native thread emulated-stream"]  # on a real GPU it is no thread, and torch pools them
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the listing's own
            target = str(descriptor.readlink())
            held["descriptor of a file" if target[0] == "/" else target.partition(":[")[0]] += 1
    return held


def memory():
    """Bytes are counted before a collection, which a job may not have for hours."""
    heap = _mallinfo()
    held = Counter({"heap bytes": heap.uordblks + heap.hblkhd})
    if torch.cuda.is_initialized():
        held["device bytes"] = torch.cuda.memory_allocated()
    return held


def objects():
    _forget_old_steps()
    gc.collect()
    sys._clear_type_cache()  # it keeps up to 4,096 names alive, and chance decides how many
    return Counter({"Python's blocks": sys.getallocatedblocks()})


def _forget_old_steps():
    """A rank remembers up to 1,024, and the machine's load decides how many it has run."""
    process = sys.modules.get("paceline_torch._process")
    if process and process.runtime:
        history = process.runtime._numbers._history
        assert history.maxlen, "only a bounded queue may be left out"
        while len(history) > 1:
            history.popleft()


def excess(ours, stock):
    """What we hold and the stock job does not."""
    return dict(Counter(ours) - Counter(stock) - Counter(_SLACK))
