"""All that a job's decisions rest on, apart from its telemetry and the time."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import Field

from paceline.api.account import Reading
from paceline.api.base import Model
from paceline.api.diagnosis import Gpu
from paceline.api.job import TrainingJob, TrainingJobStatus
from paceline.api.pause import Pause
from paceline.api.policy import Mode, RemedyName, StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.remedies.base import Placement


class ClusterState(Model):
    all_paused: bool = False
    pause: Pause | None = None
    """Who has paused all jobs, and why."""
    gpus: dict[str, Gpu] = Field(default_factory=dict)
    """By the pods that are slow."""
    breaker: str | None = None
    """Why it is open."""
    guards: dict[str, Reading] = Field(default_factory=dict)
    """By their queries. One that is missing is being evaluated."""
    evidence: tuple[Reading, ...] = ()
    spare_nodes: int | None = None
    """None unless they have been looked for."""
    is_queued: bool = False
    """Kueue admits each of the job's attempts, so a new one waits behind other jobs."""
    rehearsal: bool = False
    """The job will not do what is asked, since this is a recording of another policy."""


@dataclass(frozen=True, kw_only=True)
class JobInputs:
    job: TrainingJob
    remediations: tuple[Remediation, ...] = ()
    """The oldest first."""
    policy: StragglerPolicySpec | None
    """None while it is missing. Nothing then starts, and nothing is withdrawn for that."""
    placement: Placement | None = None
    cluster: ClusterState = field(default_factory=ClusterState)

    # No decision rests on the rest, so it is not recorded.
    stored: TrainingJobStatus | None = None
    """The status before the caller brought it up to date with the pods."""
    published: str = ""
    """The directive that the ranks were last given."""
    ticket: Callable[[TrainingJob, int], str] = lambda _job, _seats: ""
    """Admits that many of the job's nodes to the aggregators."""

    def mode(self, remedy: RemedyName) -> Mode | None:
        return self.policy.remedies.mode(remedy) if self.policy else None
