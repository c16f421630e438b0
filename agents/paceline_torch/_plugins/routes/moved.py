"""The route on which a group's operations go over other connections, in the same order."""

from typing import Any

import torch

from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes.calls import Call
from paceline_torch._plugins.routes.connections import Connections
from paceline_torch._plugins.routes.route import Route


class OverConnections(Route):
    """A route that has connections of the job's own kind."""

    def __init__(self, group: Group, device: torch.device, connections: Connections) -> None:
        super().__init__(group, device)
        self.connections = connections

    def takes(self, call: Call) -> bool:
        return self.connections.can_carry(call)

    def start(self) -> None:
        self.connections.start()

    def interrupt(self) -> None:
        """NCCL holds up no thread, and its device may not have run the job's last collectives."""
        if self.connections.backend.name() != "nccl":
            self.abort()

    def abort(self) -> None:
        self.connections.abort()

    def close(self) -> None:
        self.connections.close()

    def _begin_there(self, call: Call, *operator: Any, **changes: Any) -> Any:
        self.connections.set_timeout(self.group.timeout(self.device))
        there = self.connections.process_group.boxed()
        return call.begin(*operator, process_group=there, **changes)


class Moved(OverConnections):
    """Every rank keeps its place, so no operator needs a rule, and every sum keeps its bits."""

    keeps_bits = True

    @property
    def process_group(self) -> Any:
        return self.connections.process_group if self.connections.for_transfers else None

    def begin(self, call: Call) -> Any:
        return self._begin_there(call)

    def adopt(self, call: Call) -> bool:
        """Makes these the call's own connections, if they can carry it."""
        if not self.takes(call):
            return False
        self.connections.set_timeout(self.group.timeout(self.device))
        call.arguments["process_group"] = self.connections.process_group.boxed()
        return True
