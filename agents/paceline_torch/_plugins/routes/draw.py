"""One process group's draw: it tries fresh connections one at a time, and keeps a clear winner."""

import time
from typing import NamedTuple

import torch
from torch._C._distributed_c10d import PrefixStore, Store

from paceline.wire.directive import DirectiveError
from paceline.wire.reconnect import Draw, Reconnection
from paceline.wire.records import MAX_TEXT_LENGTH
from paceline_torch._c10d import check_gloo_group
from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes import communicator
from paceline_torch._plugins.routes.communicator import CannotStart
from paceline_torch._plugins.routes.connections import Connections
from paceline_torch._plugins.routes.holders import why_unmovable
from paceline_torch._plugins.routes.resources import Needs
from paceline_torch._plugins.routes.stopwatch import CannotTime, Stopwatch

_CLEARLY_QUICKER = 0.75
"""The share of the present time that a winner may take. A collision of two flows gives a half."""


class Outcome(NamedTuple):
    draw: Draw
    winner: Connections | None
    failure: str
    """Set if a candidate could not be started."""


class Drawing:
    """All members make one at once, between two steps, and all reach the same outcome."""

    def __init__(
        self,
        group: Group,
        device: torch.device,
        store: Store,
        request: Reconnection,
        stopwatch: Stopwatch,
    ) -> None:
        self._group, self._device, self._store = group, device, store
        self._request, self._stopwatch = request, stopwatch
        self._present_ms = 0.0
        self._candidates: list[Connections] = []
        """All stay open until the end, so that none is given the ports of an earlier one."""
        self._times_ms: list[float] = []

    def run(self, deadline: float) -> Outcome:
        """No candidate is begun that would end after the deadline, by `time.monotonic()`."""
        winner, cut_short, failure = None, "", ""
        try:
            try:
                self._stopwatch.agree(why_unmovable(self._group, self._device))
                self._present_ms = self._stopwatch.time_present()
                self._try_candidates(deadline)
            except CannotTime as error:
                cut_short = str(error)
            except CannotStart as error:
                cut_short = failure = str(error)
            winner = self._confirmed_winner()
        finally:
            for candidate in self._candidates:
                if candidate is not winner:
                    candidate.close()
        draw = Draw(
            group=self._group.name,
            present_ms=round(self._present_ms, 2),
            candidates_ms=tuple(round(ms, 2) for ms in self._times_ms),
            has_switched=winner is not None,
            cut_short=cut_short[:MAX_TEXT_LENGTH],
        )
        return Outcome(draw, winner, failure)

    def _try_candidates(self, deadline: float) -> None:
        good_enough = min(self._request.healthy_percent / 100, _CLEARLY_QUICKER)
        longest_s = 0.0
        for number in range(self._request.candidates):
            began = time.monotonic()
            # Each group may try one, or those that come last would never be repaired.
            is_late = number > 0 and began + longest_s > deadline
            self._stopwatch.agree("its time was up" if is_late else self._lack_of_room())
            candidate = self._connect(PrefixStore(f"candidate/{number}", self._store))
            candidate.start()
            self._times_ms.append(self._stopwatch.time_candidate(candidate))
            if self._has_one_within(good_enough):
                return
            longest_s = max(longest_s, time.monotonic() - began)

    def _lack_of_room(self) -> str:
        needs = Needs(self._device)
        try:
            needs.add_connections(self._group)
            needs.check()
            if self._stopwatch.needs_all_pairs and self._group.backend(self._device) == "gloo":
                check_gloo_group(self._group.ranks)
        except DirectiveError as error:
            return str(error).removeprefix("unfit: ")
        return ""

    def _connect(self, store: Store) -> Connections:
        """gloo connects at once, and may hang on a dead path. So this too has a time limit."""
        group, device = self._group, self._device
        # NCCL connects a pair only once it is used, and may batch collectives as it does transfers.
        for_transfers = self._stopwatch.needs_all_pairs or group.backend(device) == "nccl"

        def connect() -> None:
            self._candidates.append(Connections(group, device, store, for_transfers=for_transfers))

        votes, timeout = PrefixStore("connected", store), group.timeout(device)
        if objection := communicator.try_together(connect, device, votes, group.ranks, timeout):
            raise CannotStart(f"fresh connections could not be made ({objection[:120]})")
        return self._candidates[-1]

    def _confirmed_winner(self) -> Connections | None:
        """The present connections are timed again, in case they have only had a bad moment."""
        if not self._has_one_within(_CLEARLY_QUICKER):
            return None
        try:
            self._present_ms = min(self._present_ms, self._stopwatch.time_present())
        except CannotTime:
            return None
        if not self._has_one_within(_CLEARLY_QUICKER):
            return None
        return self._candidates[self._times_ms.index(min(self._times_ms))]

    def _has_one_within(self, share: float) -> bool:
        return any(ms <= share * self._present_ms for ms in self._times_ms)
