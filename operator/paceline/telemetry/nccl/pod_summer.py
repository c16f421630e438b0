"""Turns one pod's logged operations into the sums that a report carries."""

from collections.abc import Iterable

import numpy as np

from paceline.telemetry.nccl.operations import Operations, Process, Rows, Stream, merge
from paceline.telemetry.nccl.summing import StepSummer, by_process
from paceline.telemetry.sum_log import SumLog
from paceline.wire.records import Heartbeat
from paceline.wire.reports import ProcessReport, StreamReport

_MOST_PROCESSES = 64


class PodSummer:
    def __init__(self) -> None:
        self._summers: dict[Process, StepSummer] = {}
        """The one that logged last comes last."""

    def mark(self, heartbeats: Iterable[Heartbeat]) -> None:
        by_pid = {process.pid: summer for process, summer in self._summers.items()}
        for heartbeat in heartbeats:
            if heartbeat.ended_us and (summer := by_pid.get(heartbeat.pid)):
                summer.mark(heartbeat.steps_done - 1, heartbeat.ended_us)

    def add(
        self, operations: Operations, lost: int = 0, complete: bool = False
    ) -> list[ProcessReport]:
        """One for each process that has logged, whether or not that completes a step."""
        reports = []
        for process, own in by_process(operations).items():
            summer = self._summers.pop(process, None) or StepSummer()
            self._summers[process] = summer
            if len(self._summers) > _MOST_PROCESSES:
                del self._summers[next(iter(self._summers))]
            sums = summer.add(own, complete)
            log = SumLog.of(sums) if sums else SumLog()
            reports.append(log.to_report(process, lost + summer.dropped))
            lost = summer.dropped = 0
        return reports


def unpack(parts: Iterable[StreamReport]) -> tuple[Operations, int]:
    """The operations that the first release's agent sends, and how many tables were misshapen."""
    tables, misshapen = [], 0
    for part in parts:
        try:
            table = np.array(part.columns, np.int64).reshape(
                len(Rows.COLUMNS), len(part.columns[0])
            )
        except (ValueError, OverflowError, IndexError):
            misshapen += 1
        else:
            tables.append({Stream(*part.stream): Rows(table)})
    return merge(tables), misshapen
