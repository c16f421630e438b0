"""What NCCL Inspector has lately logged of each process, summed by step."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from msgspec import convert

from paceline.telemetry.nccl.operations import Process
from paceline.telemetry.sources.base import MAX_PROCESSES_A_POD, Delivery, Host
from paceline.telemetry.sum_log import SumLog
from paceline.wire.reports import ProcessReport


@dataclass(frozen=True)
class InspectorLogs:
    logs: Mapping[Process, SumLog] = field(default_factory=dict)
    """Of the processes in whose operations a step has been found."""
    hosts: Mapping[str, Host] = field(default_factory=dict)
    """By the host names of all that have logged."""
    lost: Mapping[str, datetime] = field(default_factory=dict)
    """When records were last lost, by node."""
    searching: bool = False
    """Some processes have logged, and no step has been found in their operations."""


class InspectorSource:
    def __init__(self) -> None:
        self._pods: defaultdict[str, dict[Process, SumLog]] = defaultdict(dict)
        self._hosts: dict[str, Host] = {}
        self._lost: dict[str, datetime] = {}

    def add(self, delivery: Delivery) -> int:
        report, _, host, at = delivery
        dropped = 0
        for part in report.sums:
            if part.lost:
                self._lost[host.node] = at
            try:
                # The pod's name comes first, since a pod may claim any hostname.
                self._add(part, f"{host.pod}/{part.host}", host)
            except ValueError:
                dropped += 1
        return dropped

    def view(self, now: datetime) -> InspectorLogs:
        logs = {p: log for own in self._pods.values() for p, log in own.items() if log.steps}
        searching = len(logs) < sum(map(len, self._pods.values()))
        return InspectorLogs(logs, dict(self._hosts), dict(self._lost), searching)

    def dump(self) -> dict[str, Any]:
        logs = [(process, log) for own in self._pods.values() for process, log in own.items()]
        return {
            "sums": [partial(log.to_report, process) for process, log in logs],
            "hosts": dict(self._hosts),
            "lost": dict(self._lost),
        }

    def load(self, fields: dict[str, Any]) -> None:
        self._hosts = convert(fields["hosts"], dict[str, Host])
        self._lost = convert(fields["lost"], dict[str, datetime])
        for part in convert(fields["sums"], list[ProcessReport]):
            self._add(part, part.host, self._hosts[part.host])

    def _add(self, part: ProcessReport, name: str, host: Host) -> None:
        own, process = self._pods[host.pod], Process(name, part.pid)
        if (log := own.get(process)) is None and len(own) >= MAX_PROCESSES_A_POD:
            raise ValueError(f"a pod may have {MAX_PROCESSES_A_POD} processes")
        own[process] = log or SumLog()
        if part.steps:
            own[process] = own[process].with_report(process, part)
            if not (log and log.steps):
                _forget_replaced(own, process)
        self._hosts[name] = host


def _forget_replaced(pod: dict[Process, SumLog], new: Process) -> None:
    """Those that had ended before a new one began, as when torchrun restarts its workers."""
    steps = pod[new].step_table
    began_us = steps.ended_us[0] - steps.duration_us.max()
    for process, log in list(pod.items()):
        shared = {s.communicator for s in log.streams} & {s.communicator for s in pod[new].streams}
        # One with no steps is told of again if it lives.
        if process != new and not shared and log.step_table.ended_us.max(initial=0) < began_us:
            del pod[process]
