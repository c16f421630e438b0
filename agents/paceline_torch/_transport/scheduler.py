"""Decides which chunk goes on which subflow, what is sent again, and which subflows are bad.

A chunk is late when one that was sent well after it has been acknowledged, as in TCP's RACK. So a
subflow is judged against the others, and a peer that is merely busy makes none look bad.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline_torch._transport.frames import (
    BLOCK_BYTES,
    MAX_CHUNK_BYTES,
    POLL,
    Chunk,
    FrameError,
)
from paceline_torch._transport.window import SUBFLOWS, Signals, Window

_LATE_AT, _LEAST_LATE_S = 1.5, 0.003
_STALLED_AT, _LEAST_STALLED_S = 8, 0.05
# The turns that a subflow sits out, as in the Ultra Ethernet transport.
_FOR_A_MARK, _FOR_LOSS_OR_DELAY = 1, 4
_MOST_STRIKES, _FORGIVEN_A_CHUNK = 2, 0.25
_POLL_S, _LONGEST_TIMEOUT_S = 0.2, 1.0


@dataclass(eq=False)
class Subflow:
    in_flight: deque[tuple[Chunk, float]] = field(default_factory=deque)
    """With when each was sent."""
    bytes_in_flight: int = 0
    penalty: int = 0
    strikes: float = 0.0
    signals: Signals = field(default_factory=Signals)


class Transmission(NamedTuple):
    subflow: Subflow
    chunk: Chunk
    payload: memoryview


@dataclass
class _Message:
    data: memoryview
    unacknowledged: int


class Scheduler:
    def __init__(self, most_messages: int) -> None:
        self._most_messages, self._window = most_messages, Window()
        self.subflows = deque[Subflow]()
        """The one that has waited longest for its turn comes first."""
        self.posted = self.consumed = self.delivered_bytes = self.repeated_bytes = 0
        self._messages: dict[int, _Message] = {}
        self._unsent_message = self._unsent_offset = self._bytes_in_flight = 0
        self._sent_at: dict[Chunk, float] = {}
        """The unacknowledged chunks, in the order of their last transmission."""
        self._times_s, self.usual_s = deque[float](maxlen=32), 0.05
        """From sending a chunk to its acknowledgement."""
        self._newest_acknowledged = self._last_sent_at = 0.0
        self._timeouts = 0

    @property
    def is_drained(self) -> bool:
        return not self._messages

    @property
    def awaits_credit(self) -> bool:
        return self.posted - self.consumed >= self._most_messages

    @property
    def late_s(self) -> float:
        return _LATE_AT * self.usual_s + _LEAST_LATE_S

    @property
    def stalled_s(self) -> float:
        return max(_STALLED_AT * self.usual_s, _LEAST_STALLED_S)

    def post(self, data: memoryview) -> None:
        self._messages[self.posted] = _Message(data, len(data))
        self.posted += 1

    def remove(self, subflow: Subflow) -> None:
        self.subflows.remove(subflow)
        lost = {chunk: -math.inf for chunk, _ in subflow.in_flight if chunk in self._sent_at}
        self._sent_at = lost | {c: at for c, at in self._sent_at.items() if c not in lost}

    def is_bad(self, subflow: Subflow) -> bool:
        return subflow.strikes >= _MOST_STRIKES or self._lag_s(subflow) > self.stalled_s

    def next_transmission(self, now: float) -> Transmission | None:
        oldest, sent_at = next(iter(self._sent_at.items()), (POLL, math.inf))
        if self._newest_acknowledged - sent_at > self.late_s:
            return self._send(oldest, now)
        if chunk := self._unsent_chunk():
            return self._send(chunk, now)
        # With nothing to overtake it, one chunk is repeated to find out, ever less often.
        timeout_s = min(self.late_s * 2**self._timeouts, self.late_s + _LONGEST_TIMEOUT_S)
        if self._sent_at and now - self._last_sent_at > timeout_s:
            transmission = self._send(oldest, now)
            self._timeouts = min(self._timeouts + bool(transmission), 16)
            return transmission
        if self.is_drained and self.awaits_credit and now - self._last_sent_at > _POLL_S:
            return self._send(POLL, now)
        return None

    def acknowledge(self, subflow: Subflow, signals: Signals, now: float) -> None:
        """Takes the answer to the subflow's oldest chunk."""
        if not subflow.in_flight:
            raise FrameError("it has acknowledged what was never sent")
        troubled = self._lag_s(subflow) > self.late_s
        troubled |= signals.retransmitted > subflow.signals.retransmitted
        marked, subflow.signals = signals.marked > subflow.signals.marked, signals
        subflow.penalty = _FOR_LOSS_OR_DELAY * troubled + _FOR_A_MARK * marked
        subflow.strikes = max(0, subflow.strikes + (1 if troubled else -_FORGIVEN_A_CHUNK))

        chunk, sent_at = subflow.in_flight.popleft()
        subflow.bytes_in_flight -= chunk.length
        self._newest_acknowledged, self._timeouts = max(self._newest_acknowledged, sent_at), 0
        self._times_s.append(now - sent_at)
        self.usual_s = sorted(self._times_s)[len(self._times_s) * 2 // 3]
        may_grow = self._unsent_message < self.posted and not marked
        self._window.update(chunk.length, signals, may_grow=may_grow, now=now)
        if self._sent_at.pop(chunk, None) is not None:
            self._bytes_in_flight -= chunk.length
            self.delivered_bytes += chunk.length
            (message := self._messages[chunk.message]).unacknowledged -= chunk.length
            if not message.unacknowledged:
                del self._messages[chunk.message]

    @property
    def _chunk_bytes(self) -> int:
        """Each subflow carries about one chunk at a time, and so a path gets what it delivers."""
        blocks = int(self._window.bytes) // (BLOCK_BYTES * SUBFLOWS)
        return min(max(1, blocks) * BLOCK_BYTES, MAX_CHUNK_BYTES)

    def _unsent_chunk(self) -> Chunk | None:
        if self._unsent_message == self.posted or self._bytes_in_flight >= self._window.bytes:
            return None
        size, offset = len(self._messages[self._unsent_message].data), self._unsent_offset
        return Chunk(self._unsent_message, size, offset, min(self._chunk_bytes, size - offset))

    def _send(self, chunk: Chunk, now: float) -> Transmission | None:
        is_new = chunk.length and chunk not in self._sent_at
        # A repeat must not queue behind anything, least of all behind itself.
        if not (subflow := self._take_turn(most_bytes=self._chunk_bytes if is_new else 0)):
            return None
        subflow.in_flight.append((chunk, now))
        subflow.bytes_in_flight += chunk.length
        self._last_sent_at = now
        if chunk == POLL:
            return Transmission(subflow, chunk, memoryview(b""))
        if is_new:
            self._bytes_in_flight += chunk.length
            self._unsent_message += chunk.end == chunk.message_bytes
            self._unsent_offset = chunk.end % chunk.message_bytes
        else:
            self.repeated_bytes += chunk.length
            del self._sent_at[chunk]
        self._sent_at[chunk] = now
        payload = self._messages[chunk.message].data[chunk.offset : chunk.end]
        return Transmission(subflow, chunk, payload)

    def _take_turn(self, most_bytes: int) -> Subflow | None:
        free = [
            subflow
            for subflow in self.subflows
            if not subflow.in_flight
            or (2 * subflow.bytes_in_flight < most_bytes and self._lag_s(subflow) < self.late_s)
        ]
        if not free:
            return None
        chosen = min(free, key=lambda subflow: (len(subflow.in_flight), subflow.penalty))
        if skipped := next(
            (subflow for subflow in free[: free.index(chosen)] if subflow.penalty), None
        ):
            skipped.penalty -= 1
        self.subflows.remove(chosen)
        self.subflows.append(chosen)
        return chosen

    def _lag_s(self, subflow: Subflow) -> float:
        return self._newest_acknowledged - subflow.in_flight[0][1] if subflow.in_flight else 0.0
