"""The routes that are in force, one for each rerouted group. It is used on the job's thread."""

import atexit
from collections.abc import Mapping
from contextlib import ExitStack

from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes import kernels
from paceline_torch._plugins.routes.detour import Detour
from paceline_torch._plugins.routes.selection import has_ended


class Switchboard:
    def __init__(self) -> None:
        self.detours: dict[Group, Detour] = {}
        self._retired = ExitStack()
        """Closes the routes that ended a step ago. Their last collectives are through by then."""

    def use(self, detours: Mapping[Group, Detour]) -> None:
        """From now on these groups take these detours, and all others their own connections."""
        kept = {detour.route for detour in detours.values()}
        for detour in self.detours.values():
            if detour.route not in kept:
                detour.wait_for_route()
                self._retired.callback(detour.route.close)
        self.detours = dict(detours)
        kernels.use({group.own: detour for group, detour in detours.items()})
        atexit.unregister(self._stop_at_exit)
        if any(detour.route.uses_python_threads for detour in detours.values()):
            atexit.register(self._stop_at_exit)

    def begin_step(self) -> None:
        """Lets go of each route whose group is destroyed, or that all its ranks have left."""
        self._retired.close()
        kept = {}
        for group, detour in self.detours.items():
            if has_ended(group):
                detour.interrupt()
            elif not detour.has_left:
                kept[group] = detour
                detour.begin_step()
        if len(kept) < len(self.detours):
            self.use(kept)

    def close(self) -> None:
        """Lets go of all routes at once, and waits for no other rank."""
        with ExitStack() as closing:
            closing.callback(self._retired.close)
            closing.callback(self.use, {})
            for detour in self.detours.values():
                closing.callback(detour.interrupt)

    def _stop_at_exit(self) -> None:
        """Leaves no thread in torch for the shutdown.

        It frees nothing, since ending a communicator may wait for peers that have gone.
        """
        for detour in self.detours.values():
            if detour.route.uses_python_threads:
                detour.interrupt()
