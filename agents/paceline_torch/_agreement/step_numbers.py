"""Gives a training step the same number on all ranks.

A rank's own count can drift: it may skip an update, or sit out steps under `join()`. What the
members of a process group do share is how many collectives the group has begun. So a step is known
by its position, which is that count at its end, and ranks that number one position differently all
take the highest number. They learn of it by passing positions round through the job's store.
"""

from collections import deque
from typing import NamedTuple

from paceline.wire.records import Position
from paceline_torch._agreement.run import Run

_STEPS_REMEMBERED = 1024


class _Step(NamedTuple):
    own_count: int
    positions: tuple[Position, ...]


class StepNumbers:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._history = deque[_Step](maxlen=_STEPS_REMEMBERED)
        self._own_count = 0
        self._lead = 0
        """By how much the shared number is ahead of this rank's own count."""
        self._lead_found = 0
        """The same, as the background thread has found it. It takes effect when a step ends."""
        self._compared_count = 0
        self._turn = 0
        self._unreached: dict[str, str] = {}
        """By group, what a peer has said of a step that this rank has yet to end."""

    @property
    def steps_done(self) -> int:
        return self._own_count + self._lead

    @property
    def positions(self) -> tuple[Position, ...]:
        """Where the last step ended."""
        return self._history[-1].positions if self._history else ()

    def end_step(self, positions: tuple[Position, ...]) -> int:
        """Returns the number of the step that has ended at these positions."""
        self._history.append(_Step(self._own_count, positions))
        self._own_count += 1
        self._lead = self._lead_found
        return self.steps_done - 1

    def compare_with_peers(self) -> None:
        """One exchange with the store, for one group. Call it in the background, now and then."""
        history = self._history.copy()
        last = history[-1] if history else None
        if not last or not last.positions or last.own_count < self._compared_count:
            return
        self._compared_count = last.own_count + 1
        self._turn += 1
        group, collectives = last.positions[self._turn % len(last.positions)]

        store = self._run.store("positions")
        theirs = store.compare_set(group, "", "0 0").decode()
        for entry in filter(None, [self._unreached.pop(group, None), theirs]):
            their_collectives, their_number = map(int, entry.split())
            if their_collectives > collectives:
                self._unreached.setdefault(group, entry)
            else:
                self._catch_up(history, Position(group, their_collectives), their_number)
        # Only if nobody has written since, or a higher number could be lost unread.
        store.compare_set(group, theirs, f"{collectives} {last.own_count + self._lead_found}")

    def _catch_up(self, history: deque[_Step], position: Position, number: int) -> None:
        for step in reversed(history):
            if position in step.positions:
                self._lead_found = max(self._lead_found, number - step.own_count)
                return
