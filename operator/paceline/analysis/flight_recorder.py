"""Reads the dumps that torch's flight recorder writes when a collective times out."""

import io
import math
import pickle
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import msgspec
import numpy as np

from paceline.detect.laggards import find_lag
from paceline.telemetry.nccl.operations import Operations, Rows, Stream, merge
from paceline.wire.records import Progress

MAX_DUMP_BYTES = 256 * 2**20
RANK_PREFIX = "rank-"

_RANK_IN_NAME = re.compile(r"(\d+)(\.\w+)*$")
_AS_NCCL = {"allreduce": "AllReduce", "allgather": "AllGather", "reducescatter": "ReduceScatter"}
_BYTES = {"Half": 2, "BFloat16": 2, "Double": 8, "Long": 8, "Byte": 1}
_KEYS = b"pg_config", b"pg_status", b"collective_seq_id"


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]
    collective_seq_id: int
    profiling_name: str
    is_p2p: bool = False
    retired: bool = False
    state: str = ""
    input_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    duration_ms: float | None = None
    """Only with TORCH_NCCL_ENABLE_TIMING."""
    time_discovered_completed_ns: int | None = None


class _Group(msgspec.Struct):
    ranks: str = "[]"


class _Dump(msgspec.Struct):
    pg_config: dict[str, _Group]
    entries: list[_Entry] = []


@dataclass(frozen=True)
class FlightDump:
    rank: int
    progress: tuple[Progress, ...]
    unfinished: tuple[Progress, ...]
    """The first operation of each group that had not ended."""
    members: Mapping[str, Sequence[int]]
    timed: Sequence[_Entry]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it holds code, which no dump does")


def looks_like_a_dump(start: bytes) -> bool:
    return any(key in start for key in _KEYS)


def decode_dump(name: str, data: bytes) -> FlightDump:
    """Of torch's pickle, or its JSON. Raises ValueError with the cause."""
    if not (rank := _RANK_IN_NAME.search(name)):
        raise ValueError("its name must end in its rank, as torch writes it")
    try:
        if data.startswith(pickle.PROTO):
            dump = msgspec.convert(_PlainUnpickler(io.BytesIO(data)).load(), _Dump)
        else:
            dump = msgspec.json.decode(data.decode("utf-8-sig"), type=_Dump)
    except Exception as error:  # unpickling may raise nearly anything
        raise ValueError(f"it is cut short or damaged ({error})") from None

    latest, unfinished = dict[tuple[str, str], Progress](), dict[str, Progress]()
    for entry in dump.entries:
        number, description = entry.process_group
        group = number if description in ("", "undefined") else f"{description} ({number})"
        operation = entry.profiling_name.partition(":")[2].partition(" ")[0]
        progress = Progress(group, "", entry.collective_seq_id, operation, 0)
        if not entry.is_p2p:
            latest[group, ""] = progress
        if entry.state != "completed" and not entry.retired:
            unfinished.setdefault(group, progress._replace(link="transfer" * entry.is_p2p))
    members = {n: [*map(int, re.findall(r"\d+", g.ranks))] for n, g in dump.pg_config.items()}
    timed = [entry for entry in dump.entries if entry.duration_ms and not entry.is_p2p]
    return FlightDump(int(rank[1]), (*latest.values(),), (*unfinished.values(),), members, timed)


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


def explain(dumps: Mapping[int, FlightDump]) -> tuple[tuple[int, ...], str] | None:
    """The ranks that the others waited for, if they are known, and why. None if nothing hung."""
    waiting = {rank: dump.unfinished[0] for rank, dump in sorted(dumps.items()) if dump.unfinished}
    progress = {rank: dump.progress for rank, dump in dumps.items()}
    # Ranks dump at different moments, so some are behind in a healthy job too.
    if not waiting:
        return None
    lag = find_lag(progress, dumps.keys() - waiting.keys())
    rank, (group, link, number, operation, _) = next(iter(waiting.items()))
    stuck = f"rank {rank} waits in {operation if link else f'collective {number} ({operation})'}"
    stuck += f" of process group {group}"
    if lag:
        return lag.ranks, lag.evidence
    known = {r for dump in dumps.values() for members in dump.members.values() for r in members}
    absent = sorted(known - dumps.keys())
    if absent:
        return (), f"{stuck}; ranks without a dump may have died first: {_listed(absent)}"
    idle = sorted(dumps.keys() - waiting.keys())
    if idle and all(each.link for each in waiting.values()):
        return (), f"{stuck}; ranks that wait for nothing: {_listed(idle)}"
    return (), f"{stuck}, and no rank is known to be behind the others"


def _listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:8])) + " and others" * (len(ranks) > 8)
