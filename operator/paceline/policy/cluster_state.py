"""What bears on a job's decisions from outside the job and its telemetry."""

from pydantic import Field

from paceline.api.account import Reading
from paceline.api.base import Model


class ClusterState(Model):
    all_paused: bool = False
    breaker: str | None = None
    """Why it is open."""
    guards: dict[str, Reading] = Field(default_factory=dict)
    """By their queries. One that is missing is being evaluated."""
    evidence: tuple[Reading, ...] = ()
    spare_nodes: int | None = None
    """None unless they have been looked for."""
    rehearsal: bool = False
    """The job will not do what is asked, since this is a recording of another policy."""
