"""The operator's loop for one job, with its objects in memory in place of a cluster."""

from datetime import datetime

from paceline.api.base import Event
from paceline.api.job import TrainingJob
from paceline.api.policy import StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.engine.effects import next_directive
from paceline.engine.events import job_events, remediation_event
from paceline.policy.cluster_state import ClusterState
from paceline.recording.recorder import Recorder
from paceline.remedies.base import Placement


class InMemoryJob:
    def __init__(self, job: TrainingJob) -> None:
        self.job, self.recorder = job, Recorder()
        self.policy: StragglerPolicySpec | None = StragglerPolicySpec()
        self.remediations: list[Remediation] = []
        self.events: list[Event] = []
        self.published = ""
        self.placement: Placement | None = None
        self.cluster_state = ClusterState()

    def turn(self, now: datetime) -> bool:
        """Whether any remediation has moved. In a cluster, that wakes the operator again."""
        window, before = self.recorder.history.window(now), self.remediations
        surroundings = self.policy, self.placement, self.cluster_state
        outcome = self.recorder.turn(self.job, before, surroundings, now)()
        self.recorder.conclude(outcome)
        self.events += job_events(self.job.status, outcome.status)
        self.events += (remediation_event(r) for r in outcome.remediations if r not in before)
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
