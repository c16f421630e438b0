"""One congestion window for all of a stream's paths, sized from queueing delay as in STrack."""

from typing import NamedTuple

from paceline_torch._transport.frames import BLOCK_BYTES, MAX_CHUNK_BYTES

SUBFLOWS = 24
"""With fewer, one of four equal paths would too often get none."""
DESCRIPTORS = 2 * SUBFLOWS + 16
"""What a sender and a receiver keep open together, with their listeners and event loops."""

# STrack aims at microseconds. A Python thread needs this much in the queue to keep a link busy.
_TARGET_DELAY_S = 0.008
_LEAST_BYTES, _MOST_BYTES = SUBFLOWS * BLOCK_BYTES, SUBFLOWS * MAX_CHUNK_BYTES
_GAIN, _DECREASE, _BYTES_A_ROUND_TRIP = 1 / 16, 0.8, 2 * BLOCK_BYTES


class Signals(NamedTuple):
    """What the kernel knows of one subflow."""

    rtt_s: float = 0.0
    least_rtt_s: float = 0.0
    retransmitted: int = 0
    marked: int = 0
    """These two count packets, from the subflow's start. Marks need ECN to be on."""


class Window:
    def __init__(self) -> None:
        self.bytes = float(_LEAST_BYTES)
        self._usual_delay_s = self._next_decrease_at = 0.0

    def update(self, size: int, signals: Signals, *, may_grow: bool, now: float) -> None:
        """One slow path changes little, since a decrease needs the mean delay to be high too."""
        delay_s = signals.rtt_s - signals.least_rtt_s
        self._usual_delay_s += _GAIN * (delay_s - self._usual_delay_s)
        usual_s = self._usual_delay_s
        if min(delay_s, usual_s) > _TARGET_DELAY_S and now >= self._next_decrease_at:
            self.bytes *= max(0.5, 1 - _DECREASE * (usual_s - _TARGET_DELAY_S) / usual_s)
            self._next_decrease_at = now + signals.rtt_s
        elif may_grow and max(delay_s, usual_s) < _TARGET_DELAY_S / 8:
            self.bytes += size
        elif may_grow and delay_s < _TARGET_DELAY_S:
            self.bytes += _BYTES_A_ROUND_TRIP * size / self.bytes
        self.bytes = min(max(self.bytes, _LEAST_BYTES), _MOST_BYTES)
