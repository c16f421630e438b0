"""Whether a path is clearly worse than its alternatives.

Paths are compared with each other, since a job's own queues raise every round trip. The path is
taken at its best and the others at their worse, so that a change that reaches them a moment apart
never singles one out.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from paceline.api.diagnosis import PathTrouble
from paceline.fabric.readings import Reading

_DELAYED_AT, _NARROW_AT = 2.5, 0.5
_LOSSY_AT, _MARKED_AT, _LEAST_COUNT = 0.01, 0.05, 4
# A rough model of TCP: each percent of loss costs as much time again as the transfer itself.
_COST_OF_LOSS = 100


@dataclass(frozen=True)
class Sign:
    trouble: PathTrouble
    evidence: str
    speed: float
    """An estimate of a flow's speed on the path, as a share of that on the best."""
    capacity: float = 1.0
    """The same from rate and delay alone."""
    loss: float = 0.0
    marks: float = 0.0


def compare(paths: Mapping[str, Reading], least_delay_ms: float) -> dict[str, Sign]:
    signs = {
        name: sign_of(reading, [paths[other] for other in paths if other != name], least_delay_ms)
        for name, reading in paths.items()
    }
    return {name: sign for name, sign in signs.items() if sign}


def sign_of(path: Reading, others: Collection[Reading], least_delay_ms: float) -> Sign | None:
    if not (alive := [other for other in others if not other.dead]):
        return None
    if path.dead:
        return Sign(PathTrouble.DEAD, "no probe is answered", speed=0.0, capacity=0.0)

    lossy = _stands_out(path.lost, path.sent, [other.loss for other in alive], _LOSSY_AT)
    marked = _stands_out(path.marked, path.sent, [other.marks for other in alive], _MARKED_AT)
    loss, marks = path.loss * lossy, path.marks * marked

    def found(trouble: PathTrouble, evidence: str, capacity: float = 1.0) -> Sign:
        speed = capacity / (1 + _COST_OF_LOSS * loss)
        return Sign(trouble, evidence, speed, capacity, loss, marks)

    quickest_ms = min(other.rtt_ms for other in alive)
    if path.least_rtt_ms >= max(_DELAYED_AT * quickest_ms, quickest_ms + least_delay_ms):
        evidence = f"a round trip takes {path.least_rtt_ms:.3g} ms, against {quickest_ms:.2g} ms"
        return found(PathTrouble.DELAYED, evidence, quickest_ms / path.least_rtt_ms)
    if path.most_mbps < _NARROW_AT * max(other.least_mbps for other in alive):
        widest = max(other.rate_mbps for other in alive)
        evidence = f"trains arrive at {path.rate_mbps:.0f} Mbit/s, against {widest:.0f}"
        return found(PathTrouble.NARROW, evidence, path.rate_mbps / widest)
    if lossy:
        usual = min(other.loss for other in alive)
        return found(PathTrouble.LOSSY, f"{loss:.1%} of probes are lost, against {usual:.1%}")
    if marked:
        usual = min(other.marks for other in alive)
        return found(PathTrouble.MARKED, f"{marks:.0%} of probes are marked, against {usual:.0%}")
    return None


def plain_sign(path: Reading) -> Sign | None:
    """What is bad with nothing to compare it with: silence, loss and marks."""
    return sign_of(path, [Reading()], 0.0)


def _stands_out(count: int, sent: int, others: Sequence[float], least: float) -> bool:
    # The best path alone may just have been lucky, and the median is bad when most paths are.
    usual = min(median(others), 2 * min(others) + 3 / sent)
    return count >= _LEAST_COUNT and count / sent >= max(least, 3 * usual)
