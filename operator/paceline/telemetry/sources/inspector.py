"""The latest operations that NCCL Inspector has logged of each process."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np

from paceline.telemetry.nccl.operations import Operations, Process, Rows, Stream, merge
from paceline.telemetry.sources.base import MAX_PROCESSES_A_POD, Delivery, Host

KEPT_OPERATIONS = 4096
"""For each process. The oldest go first, so it bounds the steps that can be compared."""
_TRIMMED_AT = KEPT_OPERATIONS + KEPT_OPERATIONS // 8
_MAX_STREAMS = 256


@dataclass(frozen=True)
class InspectorLogs:
    operations: Operations = field(default_factory=dict)
    """As they arrived. Some may be out of order, or there twice."""
    new: Mapping[Stream, int] = field(default_factory=dict)
    """How many of them have come since the last pass."""
    hosts: Mapping[str, Host] = field(default_factory=dict)
    """By the streams' host names."""


class InspectorSource:
    def __init__(self) -> None:
        self._pods: defaultdict[str, dict[Process, _ProcessLog]] = defaultdict(dict)
        self._hosts: dict[str, Host] = {}

    def add(self, delivery: Delivery) -> int:
        report, _, host, _ = delivery
        if not report.operations:
            return 0
        own, dropped = self._pods[host.pod], 0
        for part in report.operations:
            # The pod's name comes first, since a pod may claim any hostname.
            stream = Stream(f"{host.pod}/{part.stream[0]}", *part.stream[1:])
            log = own.get(stream.process) or _ProcessLog()
            try:
                log.add(stream, part.columns)
            except ValueError:
                dropped += 1
                continue
            if stream.process not in own and len(own) >= MAX_PROCESSES_A_POD:
                _forget_replaced(own, log)
                if len(own) >= MAX_PROCESSES_A_POD:
                    dropped += 1
                    continue
            own[stream.process], self._hosts[stream.host] = log, host
        for log in list(own.values()):
            if log.trim():
                _forget_replaced(own, log)
        return dropped

    def view(self, now: datetime) -> InspectorLogs:
        return InspectorLogs(self._operations(), self._new(), dict(self._hosts))

    def mark_seen(self) -> None:
        for log in self._logs():
            log.new.clear()

    def dump(self) -> dict[str, Any]:
        operations = self._operations().items()
        return {
            "operations": [{"stream": s[:-1], "columns": rows.table} for s, rows in operations],
            "new_operations": list(self._new().items()),
            "hosts": dict(self._hosts),
        }

    def load(self, fields: dict[str, Any]) -> None:
        self._hosts = {name: Host(**host) for name, host in fields["hosts"].items()}
        new = {Stream(*stream): count for stream, count in fields["new_operations"]}
        for part in fields["operations"]:
            stream = Stream(*part["stream"])
            log = self._pods[self._hosts[stream.host].pod].setdefault(stream.process, _ProcessLog())
            log.add(stream, part["columns"])
            log.new = {known: new[known] for known in log.new if known in new}

    def _logs(self) -> list["_ProcessLog"]:
        return [log for own in self._pods.values() for log in own.values()]

    def _operations(self) -> Operations:
        return {s: rows for log in self._logs() for s, rows in log.as_arrived().items()}

    def _new(self) -> dict[Stream, int]:
        return {s: count for log in self._logs() for s, count in log.new.items()}


class _ProcessLog:
    """Reports are many and small, so adding one copies nothing old."""

    def __init__(self) -> None:
        self._buffers: dict[Stream, _Buffer] = {}
        self._count = 0
        self.new: dict[Stream, int] = {}
        """How many each stream has gained since this was last cleared."""

    def add(self, stream: Stream, columns: Sequence[Sequence[int]]) -> None:
        """Raises ValueError unless the columns make a table."""
        buffer = self._buffers.get(stream) or _Buffer()
        added = buffer.append(columns)
        self._buffers[stream], self.new[stream] = buffer, self.new.get(stream, 0) + added
        self._count += added

    def as_arrived(self) -> Operations:
        """Later additions leave these as they are, so another thread may read them."""
        return {stream: buffer.rows for stream, buffer in self._buffers.items()}

    def trim(self) -> bool:
        """Whether it was full. It cuts at one moment, so that all streams cover the same steps."""
        if self._count <= _TRIMMED_AT and len(self._buffers) <= _MAX_STREAMS:
            return False
        own = merge([self.as_arrived()])
        cut = np.sort(np.concatenate([rows.logged_us for rows in own.values()]))[-KEPT_OPERATIONS:]
        kept = {s: rows[rows.logged_us >= cut[0]][-KEPT_OPERATIONS:] for s, rows in own.items()}
        busiest = sorted(kept, key=lambda stream: -len(kept[stream]))[:_MAX_STREAMS]
        self._buffers = {s: _Buffer(kept[s]) for s in busiest if len(kept[s])}
        self._count = sum(len(kept[stream]) for stream in self._buffers)
        self.new = {s: added for s, added in self.new.items() if s in self._buffers}
        return True


def _forget_replaced(pod: dict[Process, _ProcessLog], live: _ProcessLog) -> None:
    """Those whose last line precedes all of a live one's, as after torchrun has restarted them."""
    began_us = min(rows.logged_us.min() for rows in live.as_arrived().values())
    for process, log in list(pod.items()):
        if all(rows.logged_us.max() < began_us for rows in log.as_arrived().values()):
            del pod[process]


class _Buffer:
    def __init__(self, rows: Rows | None = None) -> None:
        self._table = rows.table if rows else np.empty((len(Rows.COLUMNS), 0), np.int64)
        self._filled = self._table.shape[1]

    @property
    def rows(self) -> Rows:
        return Rows(self._table[:, : self._filled])

    def append(self, columns: Sequence[Sequence[int]]) -> int:
        if len(columns) != len(Rows.COLUMNS) or not (added := len(columns[0])):
            raise ValueError("the columns do not make a table of operations")
        if (end := self._filled + added) > self._table.shape[1]:
            larger = np.empty((len(Rows.COLUMNS), end + end // 4), np.int64)
            larger[:, : self._filled] = self._table[:, : self._filled]
            self._table = larger
        try:
            self._table[:, self._filled : end] = columns
        except OverflowError as error:
            raise ValueError(error) from None
        self._filled = end
        return added
