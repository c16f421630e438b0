"""Writes down every input of one job's engine, as segments that can each be replayed alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from paceline import __version__
from paceline.api.account import Decision
from paceline.api.job import TrainingJob
from paceline.api.remediation import Remediation
from paceline.policy.inputs import JobInputs
from paceline.recording import entries, format_v1
from paceline.recording.inputs import Settings, Stored, bare, to_setting, to_state
from paceline.telemetry.sources.base import Delivery
from paceline.telemetry.sources.steps import JoinedStep
from paceline.telemetry.store import TelemetryStore

_LEAST_SEGMENT_BYTES = 8 * 2**20
_SEGMENT_OVER_MEMORY = 4


@dataclass
class Chunk:
    opening: Callable[[], bytes] | None = None
    """Set if it begins a segment."""
    lines: list[bytes] = field(default_factory=list)

    def encode(self) -> bytes:
        """For a large job this takes seconds, so call it off the event loop."""
        return b"".join([self.opening() if self.opening else b"", *self.lines])


class Recorder:
    def __init__(self) -> None:
        self._chunks, self._memory_bytes = [Chunk()], 0
        self._written: int | None = None
        """The bytes in this segment. None before the first."""
        self._stored: Stored | None = None
        self._settings: Settings | None = None

    def record_delivery(self, delivery: Delivery) -> None:
        # A full segment takes no more, should passes stop. The next one's Memory makes up for it.
        if self._has_room():
            self._write(entries.to_reported(delivery))

    def record_step(self, step: JoinedStep) -> None:
        if self._has_room():
            self._write(entries.to_stepped(step))

    def record_inputs(self, inputs: JobInputs, store: TelemetryStore, now: datetime) -> None:
        if not self._has_room():
            self._open_segment(entries.memory_of(store))
        if (stored := bare(inputs.job, inputs.remediations)) != self._stored:
            self._write(to_state(stored))
        if (settings := (inputs.policy, inputs.placement, inputs.cluster)) != self._settings:
            self._write(to_setting(settings))
        self._write(format_v1.Turn(now))
        self._stored, self._settings = stored, settings

    def record_outcome(
        self, job: TrainingJob, remediations: Sequence[Remediation], decisions: Sequence[Decision]
    ) -> None:
        assert self._stored, "the inputs come first"
        before, self._stored = self._stored[0].status.findings, bare(job, remediations)
        if outcome := entries.to_outcome(before, job.status.findings, decisions):
            self._write(outcome)

    def end_segment(self) -> None:
        """The next pass opens one, which needs nothing that was recorded before."""
        self._written = None

    def drain(self) -> list[Chunk]:
        """What has been recorded since the last call."""
        chunks, self._chunks = self._chunks, [Chunk()]
        return [chunk for chunk in chunks if chunk.lines]

    def _has_room(self) -> bool:
        limit = max(_LEAST_SEGMENT_BYTES, _SEGMENT_OVER_MEMORY * self._memory_bytes)
        return self._written is not None and self._written < limit

    def _open_segment(self, encode_memory: Callable[[], bytes]) -> None:
        def opening() -> bytes:
            self._memory_bytes = len(memory := encode_memory())
            return entries.encode(format_v1.Start(format_v1.VERSION, __version__)) + memory

        self._chunks.append(Chunk(opening))
        self._written, self._stored, self._settings = 0, None, None

    def _write(self, entry: format_v1.Entry) -> None:
        self._chunks[-1].lines.append(line := entries.encode(entry))
        if self._written is not None:
            self._written += len(line)
