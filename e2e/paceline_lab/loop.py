"""The operator's loop for one job, with its objects in memory in place of a cluster."""

from datetime import UTC, datetime
from pathlib import Path

from paceline.actuators.directive import next_directive
from paceline.api.base import Metadata, Notice
from paceline.api.job import JobPhase, TrainingJob, TrainingJobSpec, TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.policy.circumstances import Circumstances
from paceline.policy.story import job_notices, remediation_notice
from paceline.recording.recorder import Recorder
from paceline.remedies.base import Placement
from paceline.telemetry.codec import decode_record
from paceline.telemetry.history import Host
from paceline.wire import channels
from paceline_agent.tailing import FolderTail


class Loop:
    def __init__(self, job: TrainingJob) -> None:
        self.job, self.recorder = job, Recorder()
        self.policy: StragglerPolicySpec | None = StragglerPolicySpec()
        self.remediations: list[Remediation] = []
        self.notices: list[Notice] = []
        self.published = ""
        self.placement: Placement | None = None
        self.circumstances = Circumstances()

    def turn(self, now: datetime) -> bool:
        """Whether any remediation has moved. In a cluster, that wakes the operator again."""
        window, before = self.recorder.history.window(now), self.remediations
        surroundings = self.policy, self.placement, self.circumstances
        outcome = self.recorder.turn(self.job, before, surroundings, now)()
        self.recorder.conclude(outcome)
        self.notices += job_notices(self.job.status, outcome.status)
        self.notices += (remediation_notice(r) for r in outcome.remediations if r not in before)
        self.job = self.job.replace(status=outcome.status)
        self.remediations = list(outcome.all_remediations)
        latest = window.steps[-1] if window else None
        if directive := next_directive(
            self.job, self.remediations, self.published, latest, _no_ticket
        ):
            self.published = directive.encode()
        return self.remediations != before


def _no_ticket(_job: TrainingJob, _seats: int) -> str:
    return ""


class FolderLoop(Loop):
    """For local processes, which keep their telemetry and their directive in one folder."""

    def __init__(self, folder: Path, ranks: int) -> None:
        job = TrainingJob(
            metadata=Metadata(name="pipeline", uid="local"),
            spec=TrainingJobSpec(nodes=ranks),
            status=TrainingJobStatus(phase=JobPhase.RUNNING),
        )
        super().__init__(job)
        self.hosts = [f"rank-{rank}" for rank in range(ranks)]
        self._telemetry = FolderTail(folder)
        self._directive = folder / "directive.json"
        self.environment = {
            channels.JOB_UID_ENV: job.metadata.uid,
            channels.ATTEMPT_ENV: str(job.status.attempt),
            channels.TELEMETRY_DIR_ENV: str(folder),
            channels.DIRECTIVE_FILE_ENV: str(self._directive),
        }

    def listen(self) -> bool:
        """Read the ranks' telemetry, and say whether a step has been completed."""
        now, stepped = datetime.now(UTC), False
        for record in map(decode_record, b"".join(self._telemetry.poll().values()).splitlines()):
            name = self.hosts[record.rank]
            stepped |= self.recorder.hear_record(record, Host(pod=name, node=name), now)
        return stepped

    def catch_up(self) -> None:
        stepped, published = self.listen(), self.published
        while stepped and self.turn(datetime.now(UTC)):
            pass
        if self.published != published:
            self.publish(self.published)

    def publish(self, directive: str) -> None:
        draft = self._directive.with_suffix(".draft")
        draft.write_text(directive)
        draft.replace(self._directive)
