"""Times a candidate beside the connections that a process group has, by the group's own traffic."""

import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from statistics import median
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore, Store

from paceline_torch._agreement.polling import read
from paceline_torch._measure.collectives import untimed
from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes.connections import Connections
from paceline_torch._plugins.routes.sample import (
    Sample,
    Transfer,
    decode_transfers,
    encode_transfers,
    kinds_of_collectives,
    transfers_of,
)
from paceline_torch._plugins.routes.vote import first_objection

_LONG_ENOUGH_MS = 100.0
"""A sample grows until it takes this long. One that stays quicker is sent several times."""
_MOST_ROUNDS, _MOST_GROWTH = 15, 16
_FIRST_BYTES = 2**18
_MOST_BYTES_ON_A_GPU, _MOST_BYTES_ON_THE_HOST = 2**26, 2**23
_OTHER_THREADS = "another of the job's threads uses the group, and could meet the sample there"


class CannotTime(Exception):
    """Raised on all of a group's members, or on none. The message is for the job's status."""


class Stopwatch:
    """All members make the same calls between two steps, and all get the same times.

    Call `time_present` first, since it sizes the sample, and `close` last.
    """

    def __init__(
        self,
        group: Group,
        device: torch.device,
        store: Store,
        operations: Collection[str],
        patience_s: float,
        present: Connections | None = None,
    ) -> None:
        """
        Args:
            store: Used for nothing else.
            operations: What a step does in the group, as `Wait` names it.
            patience_s: How long a member waits for the others.
            present: The connections that the group has been moved to, if any.
        """
        self._group, self._device, self._store = group, device, store
        self._operations, self._patience_s = operations, patience_s
        self._present = present
        self.needs_all_pairs = False
        """Whether the traffic goes between others than a ring's neighbours."""
        self._sample: Sample | None = None
        self._votes = self._shared_keys = 0
        self._keys: list[str] = []
        """Those of the store that this member is to delete."""

    def time_present(self) -> float:
        """The sample's time in ms on the connections that the job uses. Raises CannotTime.

        These can never be given up, so it waits for them as the job itself would.
        """

        def run(task: Callable[[], object]) -> None:
            begun = self._group.begun
            with untimed():
                failure = _failure_of(task)
            self._group.diverted -= self._group.begun - begun  # the sample is not the job's
            self.agree(failure)

        if not self._sample:
            self._grow_sample(lambda: self._measure(self._present_group(), 1, run))
        return self._time(self._present_group(), run)

    def time_candidate(self, connections: Connections) -> float:
        """The same sample's time on started connections. Raises CannotStart or CannotTime.

        It also starts the communicator of each pair that has transfers, under the time limit.
        """
        return self._time(connections.process_group, connections.try_out)

    def agree(self, objection: str = "") -> None:
        """Waits for all members. Raises CannotTime if any of them objects, or does not come."""
        self._votes += 1
        votes = PrefixStore(f"vote/{self._votes}", self._store)
        if outcome := first_objection(
            votes, self._group.ranks, self._patience_s, lambda: objection
        ):
            raise CannotTime(outcome)

    def close(self) -> None:
        self._sample = None
        with suppress(CannotTime, RuntimeError):  # a late member may still read them
            self.agree()
            for key in self._keys:
                self._store.delete_key(key)

    def _present_group(self) -> Any:
        if self._present and (self._present.for_transfers or not self.needs_all_pairs):
            return self._present.process_group
        return self._group.own

    def _grow_sample(self, measure: Callable[[], float]) -> None:
        self.agree(_OTHER_THREADS if self._group.is_used_by_other_threads else "")
        collectives, transfers = self._agreed_collectives(), self._agreed_transfers()
        self.needs_all_pairs = self._anyone(bool(transfers) or "all_to_all" in collectives)
        is_on_gpu = self._device.type == "cuda"
        most_bytes = _MOST_BYTES_ON_A_GPU if is_on_gpu else _MOST_BYTES_ON_THE_HOST
        size_bytes = _FIRST_BYTES

        def allocate() -> None:
            self._sample = Sample(collectives, transfers, size_bytes, self._device)

        while True:
            self._sample = None
            self.agree(_failure_of(allocate))  # or the others would wait in the job's own group
            if size_bytes == most_bytes or (ms := measure()) >= _LONG_ENOUGH_MS:
                return
            growth = min(math.ceil(_LONG_ENOUGH_MS / ms), _MOST_GROWTH)
            size_bytes = min(size_bytes * growth, most_bytes)

    def _agreed_collectives(self) -> list[str]:
        """Members may have timed different steps, so the first to speak decides."""
        kinds = kinds_of_collectives(self._operations)
        if not (kinds or self._group.transfers):
            kinds = ["all_reduce"]
        if not self._group.has_collectives:  # on NCCL one would start a communicator, with no limit
            kinds = []
        decided = self._store.compare_set(self._shared_key(), "", " ".join(["kinds:", *kinds]))
        return decided.decode().split()[1:]

    def _agreed_transfers(self) -> list[Transfer]:
        """On NCCL a receive that is still open would take the sample for the job's data."""
        own, position = transfers_of(self._group), self._group.position
        if own:
            self._keys.append(f"transfers/{position}")
            self._store.set(f"transfers/{position}", encode_transfers(own))
        self.agree()

        def peers_count(transfer: Transfer) -> int:
            peer = transfer.receiver if transfer.sender == position else transfer.sender
            theirs = read(self._store, f"transfers/{peer}")
            return decode_transfers(theirs).get(transfer, 0) if theirs else 0

        is_settled = all(peers_count(transfer) == count for transfer, count in own.items())
        self.agree("" if is_settled else "its sends and receives do not pair up between two steps")
        return list(own)

    def _anyone(self, own: bool) -> bool:
        key = self._shared_key()
        _raise_to(self._store, key, float(own))
        self.agree()
        return float(self._store.get(key)) > 0

    def _time(self, process_group: Any, run: Callable[[Callable[[], object]], None]) -> float:
        ms = self._measure(process_group, 1, run)
        if rounds := min(int(_LONG_ENOUGH_MS / ms), _MOST_ROUNDS):
            return min(ms, self._measure(process_group, rounds, run))
        return ms

    def _measure(
        self, process_group: Any, rounds: int, run: Callable[[Callable[[], object]], None]
    ) -> float:
        """The slowest member's median. `run` does a task on all members, and ends with a vote."""
        key, sample = self._shared_key(), self._sample
        assert sample, "the present connections are timed first"

        def time_round() -> float:
            began = time.perf_counter()
            sample.send(process_group)
            if self._device.type == "cuda":
                torch.cuda.current_stream(self._device).synchronize()
            return 1000 * (time.perf_counter() - began)

        def task() -> None:
            time_round()  # it connects what NCCL has left unconnected, and lines the members up
            _raise_to(self._store, key, median(time_round() for _ in range(rounds)))

        run(task)
        return float(self._store.get(key))

    def _shared_key(self) -> str:
        self._shared_keys += 1
        key = f"shared/{self._shared_keys}"
        if self._group.position == 0:
            self._keys.append(key)
        return key


def _raise_to(store: Store, key: str, value: float) -> None:
    """Leaves the highest value that any member gives."""
    own = repr(value)
    stored = store.compare_set(key, "", own).decode()
    while float(stored) < value:
        stored = store.compare_set(key, stored, own).decode()


def _failure_of(task: Callable[[], object]) -> str:
    try:
        task()
    except (MemoryError, RuntimeError) as error:
        return " ".join(f"{type(error).__name__}: {error}".split())
    return ""
