"""The drivers that the administrator has enabled, and what they need."""

from dataclasses import dataclass
from pathlib import Path

from paceline.api.fabric import Driver, Fabric
from paceline.drivers.base import DriverError, PathDriver
from paceline.drivers.linux import LinuxDriver
from paceline.drivers.webhook import WebhookDriver


@dataclass(frozen=True)
class DriverSettings:
    frr_credentials: Path | None = None
    frr_allowed: tuple[str, ...] = ()
    webhook_credentials: Path | None = None

    def driver_for(self, fabric: Fabric, through_agents: LinuxDriver) -> PathDriver:
        """Whether the `linux` driver is enabled is for each agent to say."""
        name = fabric.spec.driver
        if name is Driver.LINUX:
            return through_agents
        if name is Driver.FRR and self.frr_credentials:
            # Imported here because AsyncSSH takes a second to load.
            from paceline.drivers.frr import FrrDriver

            return FrrDriver(fabric.spec, self.frr_credentials, self.frr_allowed)
        if name is Driver.WEBHOOK and self.webhook_credentials:
            return WebhookDriver(fabric, self.webhook_credentials)
        raise DriverError("DriverDisabled", f"The chart's drivers.{name}.enabled is not set.")
