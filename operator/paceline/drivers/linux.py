"""The operator's end of the `linux` driver. The agents change the routes and read them back."""

import time
from collections.abc import Callable, Collection, Mapping

from paceline.api.paths import PathPlan
from paceline.wire.paths import PathReport

# An agent that stays silent for longer restores its routes when it next hears, or by itself.
_WAIT_FOR_SILENT_S = 15.0


class LinuxDriver:
    recheck_s = 0.0

    def __init__(
        self,
        reports: Callable[[], Mapping[str, PathReport]],
        busy_nodes: Callable[[], Collection[str]],
    ) -> None:
        self._reports, self._busy_nodes = reports, busy_nodes
        self._started = time.monotonic()

    async def apply(self, plan: PathPlan) -> None:
        """The stored plan reaches each agent in the reply to its next report."""

    async def in_force(self, plan: PathPlan) -> bool:
        reports = self._reports()
        if any(report.generation != plan.generation for report in reports.values()):
            return False
        all_heard = bool(reports) and all(node in reports for node in self._busy_nodes())
        return all_heard or (plan.empty and time.monotonic() - self._started > _WAIT_FOR_SILENT_S)

    def commands(self, plan: PathPlan) -> list[str]:
        cuts = [
            f"in the groups of {' and '.join(cut.nodes) or 'every job'}: "
            + (f"weigh {cut.path} at {cut.weight}%" if cut.weight else f"remove {cut.path}")
            for cut in plan.cuts
        ]
        return cuts + [
            f"in {pin.node}'s group for {pin.peer}: "
            + ", ".join(map("{} {}".format, pin.paths, pin.weights))
            for pin in plan.pins
        ]

    async def close(self) -> None:
        """It holds nothing."""
