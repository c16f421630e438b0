"""What has come of the recent probes to one peer over one path."""

from collections import deque
from dataclasses import dataclass, field
from statistics import median

from paceline.wire.paths import ProbeResult

SINGLES_A_SECOND = 10
_JUDGED, _AWAITED = 3 * SINGLES_A_SECOND, SINGLES_A_SECOND
_DEAD_AFTER = 2 * SINGLES_A_SECOND
_TRAINS, _LEAST_ARRIVALS = 3, 4
# A train that arrives this much more thinly than it left was spaced by the path.
_HELD_BACK_AT = 1.5


@dataclass
class Single:
    sent_ns: int
    rtt_ms: float | None = None
    marked: bool = False


@dataclass
class Train:
    packet_bits: int
    sent_ns: list[int] = field(default_factory=list)
    arrived_ns: list[int] = field(default_factory=list)

    @property
    def mbps(self) -> float:
        return 1000 * self.packet_bits / _gap_ns(sorted(self.arrived_ns))

    @property
    def held_back(self) -> bool:
        return _gap_ns(sorted(self.arrived_ns)) >= _HELD_BACK_AT * _gap_ns(self.sent_ns)


class Tally:
    def __init__(self, peer: str, path: str) -> None:
        self._peer, self._path = peer, path
        self.singles: deque[Single] = deque(maxlen=_JUDGED + _AWAITED)
        self.trains: deque[Train] = deque(maxlen=_TRAINS + 1)

    def result(self) -> ProbeResult | None:
        singles = list(self.singles)
        if len(singles) < _JUDGED + _AWAITED:
            return None
        trips = [single.rtt_ms for single in singles[-_JUDGED:] if single.rtt_ms is not None]
        trains = list(self.trains)
        if trains and len(trains[-1].arrived_ns) < len(trains[-1].sent_ns):
            trains.pop()  # it may still be on its way
        trains = [train for train in trains[-_TRAINS:] if len(train.arrived_ns) >= _LEAST_ARRIVALS]
        return ProbeResult(
            peer=self._peer,
            path=self._path,
            sent=_JUDGED,
            lost=sum(single.rtt_ms is None for single in singles[:_JUDGED]),
            marked=sum(single.marked for single in singles[-_JUDGED:]),
            dead=all(single.rtt_ms is None for single in singles[-_DEAD_AFTER:]),
            least_rtt_ms=round(min(trips), 4) if trips else None,
            rtt_ms=round(median(trips), 4) if trips else None,
            trains_mbps=tuple(round(train.mbps, 2) for train in trains),
            held_back=len(trains) == _TRAINS and all(train.held_back for train in trains),
        )


def _gap_ns(times: list[int]) -> float:
    """In the latter half, since a rate limit lets a burst through untouched."""
    latter = times[(len(times) - 1) // 2 :]
    return max(1, latter[-1] - latter[0]) / max(1, len(latter) - 1)
