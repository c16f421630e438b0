"""Tells a job that hangs from one that pauses, and names the rank that the others wait for."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.api.units import span
from paceline.telemetry.store import GangWindow, Heard

# A live rank sends a heartbeat every two seconds, whatever its main thread is doing.
_ALIVE, _FROZEN = timedelta(seconds=8), timedelta(seconds=20)
_PLACES_STORED = 16


def find_hang(
    gang: GangWindow, known: Finding | None, policy: StragglerPolicySpec, now: datetime
) -> Finding | None:
    alive = [
        heard
        for heard in gang.heartbeats
        if now - heard.at <= _ALIVE and not heard.heartbeat.exited
    ]
    stalled_s = min((heard.heartbeat.stalled_s for heard in alive), default=0)
    if known and stalled_s > _ALIVE.total_seconds():
        return known

    frozen = [
        heard
        for heard in gang.heartbeats
        if now - heard.at > _FROZEN
        and not heard.heartbeat.exited
        and heard.host.pod in gang.watched_pods
    ]
    if frozen and stalled_s >= _FROZEN.total_seconds() / 2:
        silent_s = (now - max(heard.at for heard in frozen)).total_seconds()
        why = f"its process has given no sign of life for {silent_s:.0f} s, though its node reports"
        return _finding(frozen, why, stalled_s, now)
    if stalled_s <= _ALIVE.total_seconds() or stalled_s < span(policy.hang_timeout).total_seconds():
        return None

    progress = [(heard.heartbeat.steps_done, heard.heartbeat.collectives) for heard in alive]
    whole = len(alive) == alive[0].heartbeat.world_size and all(n is not None for _, n in progress)
    if not whole or len(set(progress)) == 1:
        return _finding([], "no rank is known to be behind the others", stalled_s, now)
    least, most = min(progress), max(progress)
    behind = [heard for heard, own in zip(alive, progress, strict=True) if own == least]
    why = f"it is alive, but has begun {least[1]} collectives where its peers have begun {most[1]}"
    return _finding(behind, why, stalled_s, now)


def _finding(culprits: Sequence[Heard], why: str, stalled_s: float, now: datetime) -> Finding:
    named = sorted(culprits, key=lambda heard: heard.heartbeat.rank)[:_PLACES_STORED]
    hosts = dict.fromkeys(heard.host for heard in named)
    return Finding(
        kind=FindingKind.HANG,
        ranks=tuple(heard.heartbeat.rank for heard in named),
        pods=tuple(host.pod for host in hosts),
        nodes=tuple(host.node for host in hosts),
        since=now,
        found_after_ms=round(stalled_s * 1000),
        cost_ms=round(stalled_s * 1000),
        evidence=f"nothing has moved for {stalled_s:.0f} s, and {why}",
    )
