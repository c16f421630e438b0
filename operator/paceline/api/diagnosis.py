"""What the detector has learned about a job. It is stored, so that it outlives the operator."""

from datetime import datetime
from enum import StrEnum

from paceline.api.base import Model


class Health(StrEnum):
    HEALTHY = "Healthy"
    DEGRADED = "Degraded"
    MITIGATED = "Mitigated"
    UNKNOWN = "Unknown"


class FindingKind(StrEnum):
    NETWORK = "Network"
    COMPUTE = "Compute"
    HANG = "Hang"


class Loss(StrEnum):
    LATENCY = "Latency"
    BANDWIDTH = "Bandwidth"


class Finding(Model):
    kind: FindingKind
    """`Network` for a slow link, `Compute` for a slow stage."""
    stages: tuple[int, ...] = ()
    """The slow stage, or the two ends of the slow link. Empty when the place is unknown."""
    ranks: tuple[int, ...] = ()
    """The global ranks of those stages."""
    pods: tuple[str, ...] = ()
    """Their pods."""
    nodes: tuple[str, ...] = ()
    """Their nodes."""
    since: datetime
    """When it was found."""
    cost_ms: int
    """What it adds to a step of the job's own plan, by the pipeline model."""
    evidence: str
    """What was measured."""

    @property
    def identity(self) -> tuple[FindingKind, tuple[int, ...], datetime]:
        """The same for as long as one episode of one fault lasts."""
        return self.kind, self.stages, self.since

    @property
    def place(self) -> str:
        where = [f"stage {s} ({node})" for s, node in zip(self.stages, self.nodes, strict=True)]
        if self.kind is FindingKind.NETWORK:
            return f"the link between {' and '.join(where)}"
        return where[0] if where else "the pipeline as a whole"


class Baseline(Model):
    step_ms: float
    """The healthy step time."""
    forward_ms: tuple[float, ...] = ()
    """Each stage's forward time for one microbatch."""
    backward_ms: tuple[float, ...] = ()
    """Each stage's input-gradient time."""
    weight_ms: tuple[float, ...] = ()
    """Each stage's weight-gradient time."""
    link_delay_ms: tuple[float, ...] = ()
    """Each link's one-way transfer time."""
