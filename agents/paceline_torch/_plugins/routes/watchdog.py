"""Gives up a failing NCCL trial before torch's watchdog can see an error in it.

The watchdog takes an error in any communicator for the end of the job. Whatever that communicator's
own settings, it tells all ranks to dump their flight recorders, and then to end. It stops looking
once the communicator is aborted.
"""

import os
import time

import torch
from torch._C._distributed_c10d import Store

from paceline_torch._measure.timing import SideStream
from paceline_torch._plugins.routes.vote import first_objection

_RDMA_TIMEOUT_UNIT_S = 4.096e-6
_RDMA_RETRIES = 7
_MEETING_S = 2.0
_HEAD_START_S = 0.5


class Silence:
    """How long a trial's stream has had unfinished work. Ask it often, since it only samples."""

    def __init__(self, stream: SideStream) -> None:
        self._stream = stream
        self._limit_s = _rdma_retries_s() / 2
        self._idle_at = time.monotonic()

    def objection(self) -> str | None:
        """None until the silence is so long that a NIC will soon report its path as dead."""
        now = time.monotonic()
        if self._stream.is_idle:
            self._idle_at = now
        if now - self._idle_at < self._limit_s:
            return None
        return f"a peer did not answer within {self._limit_s:.2g} s"


def line_up_to_abort(stream: SideStream, store: Store, ranks: int) -> None:
    """Returns when this rank should abort a trial that has failed.

    One rank's abort closes its sockets, which is an error to each peer that still waits for it. So
    the ranks that wait go first, and all at once.
    """
    first_objection(store, ranks, _MEETING_S, backs_off=False)
    if stream.is_idle:
        time.sleep(_HEAD_START_S)


def _rdma_retries_s() -> float:
    """How long a NIC goes on sending a packet that is not acknowledged, by NCCL's settings."""
    usual_timeout = 20 if torch.cuda.nccl.version() >= (2, 23) else 18
    timeout = _nccl_setting("NCCL_IB_TIMEOUT", usual_timeout)
    retries = _nccl_setting("NCCL_IB_RETRY_CNT", _RDMA_RETRIES)
    if not 0 < timeout < 32:
        return float("inf")
    return _RDMA_TIMEOUT_UNIT_S * (1 << timeout) * max(retries, 1)


def _nccl_setting(name: str, usual: int) -> int:
    """NCCL too takes its default in place of a value that is no number."""
    value = os.environ.get(name, "").strip()
    return int(value) if value.isdecimal() else usual
