"""Between the `paceline` command and the operator."""

import hashlib
from datetime import datetime

from pydantic import Field

from paceline.api.account import Reading
from paceline.api.base import Model

OVERVIEW_ROUTE, RECORDING_ROUTE = "/v1/overview", "/v1/recordings"
GRANT_HEADER = "Paceline-Grant"


class Overview(Model):
    version: str
    keeps_fabrics: bool = True
    silent_seconds: dict[str, float]
    """Since each node's agent last reported."""
    step_ms: dict[str, tuple[float, ...]]
    """Each job's recent steps, by its UID."""
    prometheus: Reading | None = None
    """The answer to a trivial query. None while it is being evaluated."""
    interfaces: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Each node's."""
    recordings_last: bool = False
    """Whether they are on a volume that outlasts the operator's pod."""
    recording_since: datetime | None = None
    """When this operator began to lead."""


def grant_for(token: str) -> str:
    """Whoever may read the job sees the grant, and so it must not give the token away."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
