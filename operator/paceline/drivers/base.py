"""What a Fabric needs of a driver."""

from typing import Protocol

from paceline.api.paths import PathPlan
from paceline.wire.paths import Misconfiguration


class DriverError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.problem = Misconfiguration(reason, message)


class PathDriver(Protocol):
    """Each call may be repeated, and raises DriverError for whatever goes wrong."""

    recheck_s: float
    """How often a plan in force is read back."""

    async def apply(self, plan: PathPlan) -> None:
        """Put it in place of any other. The empty plan restores the original state."""

    async def in_force(self, plan: PathPlan) -> bool:
        """Read back. That a plan was accepted counts for nothing."""

    def commands(self, plan: PathPlan) -> list[str]:
        """What applying it would do, for a dry run."""

    async def close(self) -> None: ...
