"""The routes that are in force, one for each rerouted group. It is used on the job's thread."""

import atexit
from collections.abc import Mapping
from contextlib import ExitStack

from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes import kernels
from paceline_torch._plugins.routes.detour import Detour
from paceline_torch._plugins.routes.moved import Moved
from paceline_torch._plugins.routes.selection import has_ended


class Switchboard:
    def __init__(self) -> None:
        self.detours: dict[Group, Detour] = {}
        self.homes: dict[Group, Moved] = {}
        """Fresh connections that stand in for a group's own, also beneath its detour."""
        self._in_use: dict[Group, Detour] = {}
        self._retired = ExitStack()
        """Closes the routes that ended a step ago. Their last collectives are through by then."""

    def use(self, detours: Mapping[Group, Detour]) -> None:
        """From now on these groups take these detours, and all others their own connections."""
        self._connect(detours, self.homes)

    def use_homes(self, homes: Mapping[Group, Moved]) -> None:
        self._connect(self.detours, homes)

    def begin_step(self) -> None:
        """Lets go of each route whose group is destroyed, or that all its ranks have left."""
        self._retired.close()
        for group, detour in self._in_use.items():
            if has_ended(group):
                detour.interrupt()
            elif not detour.has_left:
                detour.begin_step()
        if any(detour.has_left for detour in self._in_use.values()):
            detours = {group: each for group, each in self.detours.items() if not each.has_left}
            homes = {group: home for group, home in self.homes.items() if not has_ended(group)}
            self._connect(detours, homes)

    def close(self) -> None:
        """Lets go of all routes at once, and waits for no other rank."""
        with ExitStack() as closing:
            closing.callback(self._retired.close)
            closing.callback(self._connect, {}, {})
            for detour in self._in_use.values():
                closing.callback(detour.interrupt)

    def _connect(self, detours: Mapping[Group, Detour], homes: Mapping[Group, Moved]) -> None:
        in_use = {group: Detour(home, None) for group, home in homes.items()} | dict(detours)
        for group, detour in self._in_use.items():
            if in_use.get(group) is not detour:
                detour.wait_for_route()
        kept = {*(detour.route for detour in detours.values()), *homes.values()}
        for route in *(detour.route for detour in self.detours.values()), *self.homes.values():
            if route not in kept:
                self._retired.callback(route.close)
        for group, detour in detours.items():
            detour.home = homes.get(group)
        self.detours, self.homes, self._in_use = dict(detours), dict(homes), in_use
        kernels.use({group.own: detour for group, detour in in_use.items()})
        atexit.unregister(self._stop_at_exit)
        if any(detour.route.uses_python_threads for detour in detours.values()):
            atexit.register(self._stop_at_exit)

    def _stop_at_exit(self) -> None:
        """Leaves no thread in torch for the shutdown.

        It frees nothing, since ending a communicator may wait for peers that have gone.
        """
        for detour in self.detours.values():
            if detour.route.uses_python_threads:
                detour.interrupt()
