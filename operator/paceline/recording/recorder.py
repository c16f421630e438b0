"""Holds one job's telemetry, and turns its loop. Nothing reaches the policy unrecorded."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

from paceline import __version__
from paceline.api.job import TrainingJob
from paceline.api.remediation import Remediation
from paceline.engine.job import Assessment, assess
from paceline.recording import entries, format_v1
from paceline.recording.inputs import Stored, Surroundings, bare, to_setting, to_state
from paceline.telemetry.sources.steps import History, Host
from paceline.telemetry.store import GangHistory
from paceline.wire.records import StepRecord
from paceline.wire.reports import NicAnomaly, PodReport

_LEAST_SEGMENT_BYTES = 8 * 2**20
_SEGMENT_OVER_MEMORY = 4


class Chunk(NamedTuple):
    lines: bytes
    opens_segment: bool


class Recorder:
    def __init__(self) -> None:
        self.history, self.gang = History(), GangHistory()
        self._segments: list[list[bytes]] = [[]]
        self._room = 0
        """The bytes left in this segment."""
        self._stored: Stored | None = None
        self._surroundings: Surroundings | None = None

    def forget(self) -> None:
        self.history, self.gang = History(), GangHistory()
        self.break_off()

    def break_off(self) -> None:
        """The next turn opens a segment, which needs nothing that was recorded before."""
        self._room = 0

    def hear_record(self, record: StepRecord, host: Host, now: datetime) -> bool:
        """Whether it has completed a step. Raises ValueError as `History.add` does."""
        if heard := self.history.add(record, host, now):
            self._write(entries.to_stepped(heard))
        return bool(heard)

    def hear_report(
        self, report: PodReport, anomalies: Sequence[NicAnomaly], host: Host, now: datetime
    ) -> int:
        """Returns how many of its parts were unsound."""
        rest = PodReport(pod_uid="", pulses=report.pulses, operations=report.operations)
        self._write(entries.to_reported(now, host, rest, tuple(anomalies)))
        return self.gang.add(report, anomalies, host, now)

    def turn(
        self,
        job: TrainingJob,
        remediations: Sequence[Remediation],
        surroundings: Surroundings,
        now: datetime,
    ) -> Callable[[], Assessment]:
        """Fixes a turn's inputs. The call that it returns may be made on any thread."""
        if self._room <= 0:
            self._open_segment()
        if (stored := bare(job, remediations)) != self._stored:
            self._write(to_state(stored))
        if surroundings != self._surroundings:
            self._write(to_setting(surroundings))
        self._write(format_v1.Turn(now))
        self._stored, self._surroundings = stored, surroundings

        policy, placement, circumstances = surroundings
        window, gang = self.history.window(now), self.gang.window(job.pods, now)
        return partial(
            assess, job, window, policy, remediations, now, gang, placement, circumstances
        )

    def conclude(self, outcome: Assessment) -> None:
        assert self._stored, "a turn comes first"
        job, _ = self._stored
        self._stored = bare(job.replace(status=outcome.status), outcome.all_remediations)
        if result := entries.outcome_of(job.status, outcome):
            self._write(result)

    def drain(self) -> list[Chunk]:
        """What has been recorded since the last call."""
        segments, self._segments = self._segments, [[]]
        return [Chunk(b"".join(lines), n > 0) for n, lines in enumerate(segments) if lines]

    def _open_segment(self) -> None:
        memory = entries.encode(entries.to_memory(self.history, self.gang))
        self._segments.append(
            [entries.encode(format_v1.Start(format_v1.VERSION, __version__)), memory]
        )
        self._room = max(_LEAST_SEGMENT_BYTES, _SEGMENT_OVER_MEMORY * len(memory))
        self._stored = self._surroundings = None

    def _write(self, entry: format_v1.Entry) -> None:
        # A segment's room bounds this memory too, should turns stop. The next Memory makes up.
        if self._room > 0 or not isinstance(entry, format_v1.Stepped | format_v1.Reported):
            line = entries.encode(entry)
            self._segments[-1].append(line)
            self._room -= len(line)
