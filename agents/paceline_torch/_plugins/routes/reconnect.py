"""Answers requests for fresh connections, and keeps what the draws have found for the record."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import torch
from torch._C._distributed_c10d import PrefixStore, Store

from paceline.wire.directive import Directive, DirectiveError
from paceline.wire.reconnect import MAX_DRAWS, Draw, Reconnection, ReconnectRecord
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._measure.groups import Group
from paceline_torch._measure.waits import Key, StepWaits
from paceline_torch._plugins.routes import kernels
from paceline_torch._plugins.routes.draw import Drawing
from paceline_torch._plugins.routes.moved import Moved
from paceline_torch._plugins.routes.reconnect_network import connections_a_link, is_on_infiniband
from paceline_torch._plugins.routes.selection import Selection, groups_on
from paceline_torch._plugins.routes.stopwatch import Stopwatch
from paceline_torch._plugins.routes.switchboard import Switchboard

log = logging.getLogger("paceline")

_INFINIBAND = "the job is on InfiniBand, whose paths go by address and not by connection"
_MOST_PATIENCE_S = 120.0


class Reconnector:
    """`check` and `choose` run on the agreement's thread, and all else on the job's."""

    def __init__(self, device: torch.device, switchboard: Switchboard) -> None:
        self._device, self._switchboard = device, switchboard
        self._operations: Sequence[Key] = ()
        """What the last timed step has done in each group."""
        backends = {group.backend(device) for group in groups_on(device)}
        backend = "nccl" if "nccl" in backends else "gloo"
        self.record = ReconnectRecord(
            obstacle=_INFINIBAND if is_on_infiniband(backend) else "",
            connections_a_link=connections_a_link(backend),
        )

    def note(self, step: StepWaits) -> None:
        """Call it at the end of each timed step."""
        self._operations = list(step.spans)

    def is_asked_to_draw(self, directive: Directive) -> bool:
        return bool(directive.reconnect and directive.reconnect.number > self.record.number)

    def check(self) -> None:
        """Raises DirectiveError if this rank cannot draw."""
        if self.record.obstacle:
            raise DirectiveError(f"unfit: {self.record.obstacle}")
        kernels.check_schemas()

    def choose(
        self, directive: Directive, selection: Selection, ballot: Ballot
    ) -> dict[Group, Store]:
        """This rank's groups that are to draw, in one order on all ranks, each with a store."""
        if not (directive.reconnect and self.is_asked_to_draw(directive)):
            return {}
        chosen = selection.choose("drawing", directive.reconnect.groups, ballot)
        return {group: ballot.store(f"draw/{group.name}") for group, _ in chosen}

    def follow(self, directive: Directive, stores: Mapping[Group, Store]) -> None:
        """Carries out a directive, between two steps. `stores` is what `choose` has returned."""
        if directive.reconnect and self.is_asked_to_draw(directive):
            self._draw(directive.reconnect, stores)
        elif self._switchboard.homes and not directive.reconnect:
            log.warning("Paceline is moving the job back to its own connections.")
            self._switchboard.use_homes({})

    def _draw(self, request: Reconnection, stores: Mapping[Group, Store]) -> None:
        began = time.monotonic()
        draws = tuple(self._draw_each(request, stores, began))
        self.record = replace(
            self.record,
            number=request.number,
            stall_ms=round(1000 * (time.monotonic() - began), 1),
            draws=draws[:MAX_DRAWS],
        )

    def _draw_each(
        self, request: Reconnection, stores: Mapping[Group, Store], began: float
    ) -> Iterator[Draw]:
        device = self._device
        # Ranks that have nothing to draw wait for this one in their next collective.
        timeouts_s = (group.timeout(device).total_seconds() for group in groups_on(device))
        timeout_s = min(timeouts_s, default=0.0)
        budget_s = min(request.budget_ms / 1000, timeout_s / 4)
        patience_s = min(_MOST_PATIENCE_S, timeout_s / 2)

        for turn, (group, store) in enumerate(stores.items(), start=1):
            home = self._switchboard.homes.get(group)
            present = home.connections if home else None
            operations = [name for used, name in self._operations if used is group]
            timing = PrefixStore("timing", store)
            stopwatch = Stopwatch(group, device, timing, operations, patience_s, present)
            with closing(stopwatch):
                drawing = Drawing(group, device, store, request, stopwatch)
                deadline = began + budget_s * turn / len(stores)
                draw, winner, failure = drawing.run(deadline)
                if winner:
                    log.warning("Paceline is moving group %s to fresh connections.", group.name)
                    moved = Moved(group, device, winner)
                    self._switchboard.use_homes(self._switchboard.homes | {group: moved})
            if failure:  # each may leave a thread behind, so none is risked again
                log.warning("%s. Training goes on.", failure)
                self.record = replace(self.record, obstacle=draw.cut_short)
            yield draw
