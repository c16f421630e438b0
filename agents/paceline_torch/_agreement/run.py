"""Who this rank is, and where it meets the others, for as long as one default group lasts."""

import secrets
import threading
from contextlib import suppress

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import distributed_c10d

_NAME_KEY = "paceline/run"
_UNSHARED = "unshared"

_latest_has_ended = threading.Event()
"""The event of the process's latest run."""


class Ended(Exception):
    """The run is over, so there is nobody left to agree with."""


def pause(seconds: float) -> None:
    """Sleeps, but raises Ended as soon as the process's run is over."""
    if _latest_has_ended.wait(seconds):
        raise Ended


class Run:
    """A stretch of training in which the ranks, and their count of steps, stay the same.

    Rank 0 draws its name, and shares it through the job's store. torchrun's count of restarts
    would not do, since each node keeps its own.
    """

    def __init__(self) -> None:
        global _latest_has_ended
        self.is_distributed = dist.is_initialized()
        self.rank = dist.get_rank() if self.is_distributed else 0
        self.ranks = dist.get_world_size() if self.is_distributed else 1
        self.ended = _latest_has_ended = threading.Event()
        self.name = _UNSHARED
        self._drawn_name = secrets.token_hex(6)
        if self.rank == 0:
            # It overwrites the last run's name, in a store that has outlived a restart.
            with suppress(Ended, RuntimeError):
                self._jobs_store().set(_NAME_KEY, self._drawn_name)

    @property
    def has_store(self) -> bool:
        """False for a lone process, and under MPI. It is known once the name has been read."""
        return self.name != _UNSHARED

    def read_name(self) -> None:
        """The answer is final once this rank has communicated with rank 0."""
        with suppress(Ended, RuntimeError):
            self.name = self._jobs_store().compare_set(_NAME_KEY, "", self._drawn_name).decode()

    def store(self, prefix: str) -> Store:
        """This run's part of the job's store. Keep it no longer than needed. Raises Ended."""
        return PrefixStore(f"paceline/{self.name}/{prefix}", self._jobs_store())

    def _jobs_store(self) -> Store:
        """It is looked up each time, since a store that outlived its group would spoil the next."""
        if self.is_distributed and not self.ended.is_set():
            with suppress(ValueError, KeyError):  # the job is destroying its group just now
                store: Store = distributed_c10d._get_default_store()
                return store
        raise Ended
