"""Reads the dumps that torch's flight recorder writes when a collective times out."""

import io
import math
import pickle
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, NamedTuple, NoReturn

import msgspec
import numpy as np

from paceline.telemetry.nccl.operations import Operations, Rows, Stream, merge
from paceline.wire.records import Progress

MAX_DUMP_BYTES = 256 * 2**20
RANK_PREFIX = "rank-"

_RANK_IN_NAME = re.compile(r"(\d+)(\.\w+)*$")
_AS_NCCL = {"allreduce": "AllReduce", "allgather": "AllGather", "reducescatter": "ReduceScatter"}
_BYTES = {"Half": 2, "BFloat16": 2, "Double": 8, "Long": 8, "Byte": 1}
_KEYS = b"pg_config", b"pg_status", b"collective_seq_id"
_PROFILERS_KEY = b"distributedInfo"
"""A trace of torch.profiler lists its process groups too, under this key."""
_BATCH = "coalesced"
_ALWAYS_ALLOWED_ITEMS = 2**22

_Name = Annotated[str, msgspec.Meta(max_length=256)]


class _Entry(msgspec.Struct):
    process_group: tuple[_Name, _Name]
    collective_seq_id: int
    profiling_name: _Name
    pg_id: int = -1
    """This rank's own number for the group, by which its `pg_status` goes."""
    is_p2p: bool = False
    retired: bool = False
    state: str = ""
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    duration_ms: float | None = None
    """Only with TORCH_NCCL_ENABLE_TIMING."""
    time_discovered_completed_ns: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.state == "completed" or self.retired

    @property
    def progress(self) -> Progress:
        number, description = self.process_group
        group = number if description in ("", "undefined") else f"{description} ({number})"
        operation = self.profiling_name.partition(":")[2].partition(" ")[0]
        return Progress(group, "transfer" * self.is_p2p, self.collective_seq_id, operation, 0)


class _Group(msgspec.Struct):
    ranks: str = "[]"


class _Status(msgspec.Struct):
    last_enqueued_collective: int | str = -1
    """Text, in JSON."""


class _Dump(msgspec.Struct):
    pg_config: dict[str, _Group]
    pg_status: dict[str, _Status] = {}
    entries: list[_Entry] = []


class Unfinished(NamedTuple):
    """An operation that had not ended."""

    progress: Progress
    group_name: str
    """As in `FlightDump.members`."""
    group_id: int
    """As in `FlightDump.enqueued`."""


@dataclass(frozen=True)
class FlightDump:
    rank: int
    progress: tuple[Progress, ...]
    """The last collective of each group that has an entry."""
    unfinished: tuple[Unfinished, ...]
    """The first of each group."""
    enqueued: Mapping[int, int]
    """The number of each group's last operation, also where the dump has no entry of it."""
    members: Mapping[str, Sequence[int]]
    timed: Sequence[_Entry]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it holds code, which no dump does")


def looks_like_a_dump(start: bytes) -> bool:
    return any(key in start for key in _KEYS) and _PROFILERS_KEY not in start


def decode_dump(name: str, data: bytes) -> FlightDump:
    """Of torch's pickle, or its JSON. Raises ValueError with the cause."""
    if not (rank := _RANK_IN_NAME.search(name)):
        raise ValueError("its name must end in its rank, as torch writes it")
    try:
        if data.startswith(pickle.PROTO):
            dump = _unpickled(data)
        else:
            dump = msgspec.json.decode(data.decode("utf-8-sig"), type=_Dump)
        enqueued = {int(n): int(own.last_enqueued_collective) for n, own in dump.pg_status.items()}
    except Exception as error:  # unpickling may raise nearly anything
        raise ValueError(f"it is cut short or damaged ({error})") from None

    collectives = [entry for entry in dump.entries if not entry.is_p2p]
    latest = {entry.process_group: entry for entry in collectives}
    return FlightDump(
        rank=int(rank[1]),
        progress=tuple(entry.progress for entry in latest.values()),
        unfinished=_first_unfinished(dump.entries),
        enqueued=enqueued,
        members={n: [*map(int, re.findall(r"\d+", g.ranks))] for n, g in dump.pg_config.items()},
        timed=[entry for entry in collectives if entry.duration_ms],
    )


def _unpickled(data: bytes) -> _Dump:
    """A pickle can refer to one list a million times, and each reference would become a copy."""
    plain = _PlainUnpickler(io.BytesIO(data)).load()
    most_items = _ALWAYS_ALLOWED_ITEMS + len(data)
    if any(items > most_items for items in accumulate(_lengths(plain))):
        raise ValueError("it unpacks to far more than its size, which no dump does")
    return msgspec.convert(plain, _Dump)


def _lengths(plain: Any) -> Iterator[int]:
    """Those of all that is read of a dump, and has no limit of its own."""
    for group in plain.get("pg_config", {}).values():
        yield len(group.get("ranks", ""))
    for entry in plain.get("entries", ()):
        yield 1 + len(entry.get("input_dtypes", ()))
        yield from (1 + len(shape) for shape in entry.get("input_sizes", ()))


def _first_unfinished(entries: Sequence[_Entry]) -> tuple[Unfinished, ...]:
    """The operations of a batch stay "scheduled" for ever. Only the batch's own entry ends."""
    first: dict[tuple[str, str], _Entry] = {}
    for entry in entries:
        if not entry.has_ended:
            first.setdefault(entry.process_group, entry)
        elif entry.profiling_name.endswith(_BATCH):
            first.pop(entry.process_group, None)
    return tuple(Unfinished(e.progress, e.process_group[0], e.pg_id) for e in first.values())


def timed_operations(dumps: Mapping[int, FlightDump], folder: str) -> Operations:
    """As Inspector would have logged them. Dumps name no host, so each rank stands for its own."""
    rows = defaultdict(list)
    for rank, dump in dumps.items():
        for entry in dump.timed:
            group, name = entry.process_group[0], entry.profiling_name.partition(":")[2]
            if rank not in (members := dump.members.get(group) or sorted(dumps)):
                continue
            operation = next(
                (o for key, o in _AS_NCCL.items() if key in name.replace("_", "")), name
            )
            place = f"{folder}/{group}", "", members.index(rank), len(members), len(members)
            width = _BYTES.get(next(iter(entry.input_dtypes), ""), 4)
            size = width * sum(map(math.prod, entry.input_sizes))
            times = (
                1000 * (entry.duration_ms or 0),
                (entry.time_discovered_completed_ns or 0) // 1000,
            )
            row = entry.collective_seq_id, 0, size, *times, 0
            rows[Stream(f"{RANK_PREFIX}{rank}", rank, *place, operation)].append(row)
    operations = merge(
        {s: Rows(np.clip(np.array(r, float), 0, 2**62).T.astype(np.int64))} for s, r in rows.items()
    )
    # A group numbers all its collectives together, where NCCL numbers each kind.
    numbers = defaultdict[tuple[str, str], set[int]](set)
    for stream, own in operations.items():
        numbers[stream.communicator, stream.operation].update(own.sequence.tolist())
    for stream, own in operations.items():
        every = sorted(numbers[stream.communicator, stream.operation])
        own.sequence[:] = own.ordinal[:] = np.searchsorted(every, own.sequence)
    return operations
