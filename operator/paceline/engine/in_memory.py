"""The engine around one job whose objects are held in memory, in place of a cluster."""

from dataclasses import replace
from datetime import datetime

from paceline.api.base import Event
from paceline.api.job import TrainingJob
from paceline.api.policy import StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.engine.events import remediation_event
from paceline.engine.job import JobEngine, Outcome, Snapshot, decide
from paceline.policy.inputs import ClusterState, JobInputs
from paceline.remedies.base import Placement


class InMemoryJob:
    def __init__(self, job: TrainingJob) -> None:
        self.job, self.engine = job, JobEngine()
        self.policy: StragglerPolicySpec | None = StragglerPolicySpec()
        self.remediations: list[Remediation] = []
        self.events: list[Event] = []
        self.published = ""
        self.placement: Placement | None = None
        self.cluster_state = ClusterState()

    @property
    def inputs(self) -> JobInputs:
        return JobInputs(
            job=self.job,
            remediations=tuple(self.remediations),
            policy=self.policy,
            placement=self.placement,
            cluster=self.cluster_state,
            published=self.published,
        )

    def reconcile(self, now: datetime) -> bool:
        """Whether any Remediation has moved. In a cluster, that wakes the operator again."""
        before, snapshot = self.remediations, self.engine.snapshot(self.inputs, now)
        self.engine.commit(snapshot, self.apply(snapshot))
        return self.remediations != before

    def apply(self, snapshot: Snapshot) -> Outcome:
        """Decides on the snapshot's telemetry, and stores the outcome here."""
        outcome = decide(replace(snapshot, inputs=self.inputs))
        moved = (r for r in outcome.remediations if r not in self.remediations)
        self.events += *outcome.events, *map(remediation_event, moved)
        self.job, self.remediations = outcome.job, list(outcome.kept)
        self.published = outcome.directive or self.published
        return outcome
