"""NodeRecord: what one node has cost the jobs that ran on it. It outlives them."""

from datetime import datetime, timedelta

from pydantic import Field

from paceline.api.base import GROUP, Column, Model, Resource
from paceline.api.diagnosis import FindingKind
from paceline.api.policy import SuspectNodes
from paceline.api.units import span

NODE_CONDITION, NODE_TAINT = "PacelineStraggler", f"{GROUP}/straggler"


class Incident(Model):
    namespace: str
    """The job's."""
    job: str
    """The TrainingJob."""
    kind: FindingKind
    """The finding's."""
    part: str | None = None
    """The GPU, port, path or ranks at fault."""
    peer: str | None = None
    """The node at the other end of a slow link. Either may be at fault, so it does not count."""
    witnessed: bool = False
    """Whether an agent or DCGM saw it too. The job's own telemetry could be forged."""
    evacuated: bool = False
    """Whether the job left the node for it."""
    began: datetime
    """When the fault began."""
    until: datetime | None = None
    """When it ended, or the job left."""
    gpu_hours: float = 0
    """What it had cost by `asOf`. An estimate, at one GPU a rank."""
    gpus_lost: float = 0
    """The rate at which that grows while it lasts."""
    as_of: datetime
    """When the cost was last brought up to date."""

    def gpu_hours_at(self, now: datetime) -> float:
        return self.gpu_hours + self.gpus_lost * max(0.0, (now - self.as_of) / timedelta(hours=1))

    def weight(self, rules: SuspectNodes, now: datetime) -> float:
        """From 1 while it lasts, down to 0 once it has faded."""
        fade = max(span(rules.fade_after), timedelta(seconds=1))
        return max(0.0, 1 - (now - (self.until or now)) / fade)


class NodeRecordSpec(Model):
    cleared_at: datetime | None = None
    """Incidents that began before this no longer count. `paceline nodes clear` sets it."""
    suspect: str | None = Field(default=None, min_length=1, max_length=256)
    """An administrator's reason for taking the node as suspect. `paceline nodes mark` sets it."""


class NodeRecordStatus(Model):
    suspect: bool = False
    """Whether all jobs prefer other nodes. The Node's condition says the same."""
    reason: str | None = None
    """Why it is suspect."""
    taint: str | None = None
    """`Tainted`, or why it is not, if the policy asks for a taint."""
    last_clean_time: datetime | None = None
    """When a job last ran healthily on it, to within ten minutes."""
    incidents: tuple[Incident, ...] = ()
    """The last few of each namespace, until they have faded."""


class NodeRecord(Resource):
    """The incidents of the node that has its name. The operator makes one at a node's first."""

    plural = "noderecords"
    short_name = "nrec"
    namespaced = False
    columns = (
        Column("Suspect", ".status.suspect", "boolean"),
        Column("Last clean", ".status.lastCleanTime", "date"),
        Column("Reason", ".status.reason"),
    )

    spec: NodeRecordSpec = NodeRecordSpec()
    status: NodeRecordStatus = NodeRecordStatus()

    def since_cleared(self) -> list[Incident]:
        cleared = self.spec.cleared_at
        return [each for each in self.status.incidents if not cleared or each.began > cleared]

    def counted(self, rules: SuspectNodes, now: datetime) -> list[Incident]:
        """The incidents that speak against the node."""
        return [
            each
            for each in self.since_cleared()
            if not each.peer
            and each.weight(rules, now)
            and (each.evacuated or (each.until or now) - each.began >= span(rules.after))
        ]

    def gpu_hours(self, rules: SuspectNodes, now: datetime) -> float:
        """What it has cost since it was cleared, with old incidents faded."""
        return sum(
            each.gpu_hours_at(now) * each.weight(rules, now) for each in self.since_cleared()
        )
