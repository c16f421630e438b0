"""Tells a job that hangs from one that pauses, and names the rank that the others wait for."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.api.units import span
from paceline.detect.base import Candidate, Detection, Prior, unchanged
from paceline.detect.laggards import find_lag
from paceline.telemetry.sources.heartbeats import Received
from paceline.telemetry.store import Telemetry
from paceline.wire.records import Heartbeat, Progress

# A rank sends a heartbeat every two seconds, unless it is frozen or some call keeps its GIL.
_ALIVE, _FROZEN = timedelta(seconds=8), timedelta(seconds=20)
_SHARE_OF_A_TIMEOUT, _PLACES_STORED = 2 / 3, 16


class HangDetector:
    def owns(self, finding: Finding) -> bool:
        return finding.kind is FindingKind.HANG

    def detect(
        self, telemetry: Telemetry, prior: Prior, policy: StragglerPolicySpec, now: datetime
    ) -> Detection:
        latest = telemetry.heartbeats.latest
        alive = [r for r in latest if now - r.at <= _ALIVE and not r.heartbeat.exited]
        stalled_s = min((r.heartbeat.stalled_s for r in alive), default=0)
        if stalled_s <= _ALIVE.total_seconds():
            return Detection(prior.baseline, heard=False)

        hang = _find_hang(telemetry, alive, stalled_s, policy, now)
        # A restarted operator has never heard from a frozen rank, so cannot name it again.
        living = {r.heartbeat.rank for r in alive}
        still_silent = [known for known in prior.findings if living.isdisjoint(known.ranks)]
        if still_silent and not (hang and hang.ranks):
            return Detection(prior.baseline, unchanged(still_silent))
        unplaced = not any(known.pods for known in prior.findings)
        candidates = [Candidate(hang, updates=unplaced and bool(hang.pods))] if hang else []
        return Detection(prior.baseline, candidates, heard=bool(hang))


def _find_hang(
    telemetry: Telemetry,
    alive: Sequence[Received],
    stalled_s: float,
    policy: StragglerPolicySpec,
    now: datetime,
) -> Finding | None:
    silent = [
        r
        for r in telemetry.heartbeats.latest
        if now - r.at > _FROZEN and not r.heartbeat.exited and r.host in telemetry.nics
    ]
    gone = [r for r in silent if r.is_gone]
    holds_gil = [r for r in silent if _holds_gil(r, now)]
    frozen = [r for r in silent if not (r.is_gone or _holds_gil(r, now))]
    if stalled_s >= _FROZEN.total_seconds() / 2:
        if frozen and _silence_tells(frozen, alive):
            silent_s = _silent_s(frozen, now)
            why = f"its process has given no sign of life for {silent_s:.0f} s"
            return _finding(frozen, f"{why}, though its node reports", stalled_s, now)
        # A rank that has finished looks the same, while another saves the model.
        if gone and len(gone) == len(silent) and all(r.heartbeat.blocked for r in alive):
            why = "its process has ended, while every other rank waits in a collective"
            return _finding(gone, why, stalled_s, now)
    progress = {received.heartbeat.rank: _progress(received.heartbeat) for received in alive}
    lag, stuck = None, list[Received]()
    if len(alive) == alive[0].heartbeat.world_size and all(progress.values()):
        lag = find_lag(progress, _running(alive))
        stuck = [r for r in alive if r.heartbeat.device_lags and r.heartbeat.blocked is False]
    # A process group ends the job at its own time-out, and takes the evidence with it.
    groups = [lag.awaited] if lag else [each for own in progress.values() for each in own]
    timeouts_s = (_SHARE_OF_A_TIMEOUT * each.timeout_s for each in groups if each.timeout_s)
    if stalled_s < min([span(policy.hang_timeout).total_seconds(), *timeouts_s]):
        return None
    if stuck:
        return _stuck_gpu(stuck, alive, stalled_s, now)
    if holds_gil and _silence_tells(holds_gil, alive):
        why = f"one call in its process has kept the GIL for {_silent_s(holds_gil, now):.0f} s"
        return _finding(holds_gil, why, stalled_s, now)
    if not lag:
        return _finding([], "no rank is known to be behind the others", stalled_s, now)
    behind = [received for received in alive if received.heartbeat.rank in lag.ranks]
    if len({received.host.node for received in behind}) > 1 and 2 * len(behind) > len(alive):
        return _finding([], f"most ranks are behind; of the first, {lag.evidence}", stalled_s, now)
    finding = _finding(behind, f"it is alive, but {lag.evidence}", stalled_s, now)
    # Ranks that cannot say where their devices are may be hosts that have run ahead of a hung GPU.
    return finding if _running(alive) is not None else finding.replace(likely=True)


def _holds_gil(silent: Received, now: datetime) -> bool:
    seen_at = silent.held_gil_at
    return not silent.is_gone and seen_at is not None and now - seen_at <= _FROZEN


def _silent_s(silent: Sequence[Received], now: datetime) -> float:
    return (now - max(received.at for received in silent)).total_seconds()


def _silence_tells(silent: Sequence[Received], alive: Sequence[Received]) -> bool:
    """Whether these ranks are the cause of a hang, and may not be silent because of it.

    A host that waits for room in its GPU's queue may hold Python's lock, and so fall silent too.
    """
    nodes = {received.host.node for received in silent}
    if any(r.heartbeat.blocked is False and r.host.node not in nodes for r in alive):
        return False
    return len(nodes) == 1 or not any(received.heartbeat.device_lags for received in alive)


def _running(alive: Sequence[Received]) -> list[int] | None:
    """The ranks that are outside any collective, and whose counts their devices have reached.

    A host that is ahead of its GPU stops wherever it next needs a result, so its counts are no
    evidence. None if the ranks cannot tell where they are, and none says that its GPU lags.
    """
    heartbeats = [received.heartbeat for received in alive]
    if any(h.blocked is None for h in heartbeats) and not any(h.device_lags for h in heartbeats):
        return None
    return [h.rank for h in heartbeats if h.blocked is False and not h.device_lags]


def _stuck_gpu(
    stuck: Sequence[Received], alive: Sequence[Received], stalled_s: float, now: datetime
) -> Finding:
    """A GPU that seems to compute may be in a wait that Paceline cannot see, as in a custom kernel.

    So it is named only if it is on the one node whose ranks are not seen to wait.
    """
    not_waiting = {received.host.node for received in alive if not received.heartbeat.blocked}
    if len(not_waiting) > 1 or len(stuck) == len(alive) > 1:
        return _finding([], "more than one place is not known to wait for others", stalled_s, now)
    why = "its GPU is stuck in its own work, short of the collective in which its peers' GPUs wait"
    return _finding(stuck, why, stalled_s, now)


def _progress(heartbeat: Heartbeat) -> Sequence[Progress]:
    if heartbeat.collectives is None:
        return heartbeat.progress
    return [Progress("world", "", heartbeat.collectives, "", 0)]


def _finding(culprits: Sequence[Received], why: str, stalled_s: float, now: datetime) -> Finding:
    named = sorted(culprits, key=lambda r: r.heartbeat.rank)[:_PLACES_STORED]
    hosts = dict.fromkeys(r.host for r in named)
    return Finding(
        kind=FindingKind.HANG,
        ranks=tuple(r.heartbeat.rank for r in named),
        pods=tuple(host.pod for host in hosts),
        nodes=tuple(host.node for host in hosts),
        since=now,
        found_after_ms=round(stalled_s * 1000),
        cost_ms=round(stalled_s * 1000),
        evidence=f"nothing has moved for {stalled_s:.0f} s, and {why}",
    )
