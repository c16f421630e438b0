"""Tells a job that hangs from one that pauses, and names the rank that the others wait for."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.api.units import span
from paceline.detect.base import Candidate, Detection, Prior, unchanged
from paceline.telemetry.sources.heartbeats import Received
from paceline.telemetry.store import Telemetry

# A live rank sends a heartbeat every two seconds, whatever its main thread is doing.
_ALIVE, _FROZEN = timedelta(seconds=8), timedelta(seconds=20)
_PLACES_STORED = 16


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
        candidates = [Candidate(hang, updates=False)] if hang else []
        return Detection(prior.baseline, candidates, heard=bool(hang))


def _find_hang(
    telemetry: Telemetry,
    alive: Sequence[Received],
    stalled_s: float,
    policy: StragglerPolicySpec,
    now: datetime,
) -> Finding | None:
    frozen = [
        r
        for r in telemetry.heartbeats.latest
        if now - r.at > _FROZEN and not r.heartbeat.exited and r.host in telemetry.nics
    ]
    if frozen and stalled_s >= _FROZEN.total_seconds() / 2:
        silent_s = (now - max(r.at for r in frozen)).total_seconds()
        why = f"its process has given no sign of life for {silent_s:.0f} s, though its node reports"
        return _finding(frozen, why, stalled_s, now)
    if stalled_s < span(policy.hang_timeout).total_seconds():
        return None

    progress = [(r.heartbeat.steps_done, r.heartbeat.collectives) for r in alive]
    whole = len(alive) == alive[0].heartbeat.world_size and all(n is not None for _, n in progress)
    if not whole or len(set(progress)) == 1:
        return _finding([], "no rank is known to be behind the others", stalled_s, now)
    least, most = min(progress), max(progress)
    behind = [r for r, own in zip(alive, progress, strict=True) if own == least]
    why = f"it is alive, but has begun {least[1]} collectives where its peers have begun {most[1]}"
    return _finding(behind, why, stalled_s, now)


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
