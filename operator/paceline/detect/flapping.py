"""Makes one finding, with a count, of a place that keeps failing.

A fault that returns within the policy's `flapWindow` reopens its finding. From then on the finding
stays open between episodes, as a quiet one, until a whole window has passed without any.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from paceline.api.diagnosis import Finding, FindingKind

Findings = tuple[Finding, ...]


def follow_flapping(
    known: Sequence[Finding], found: Findings, past: Findings, window: timedelta, now: datetime
) -> tuple[Findings, Findings]:
    """The open findings and the past ones. `found` and `past` are what the detectors make of it."""
    flapping = {finding.identity: finding for finding in known if finding.episodes}
    past = tuple(finding for finding in past if finding.identity not in flapping)
    resting = {_place(f): f for f in past if f.until and now - f.until < window}
    resting |= {_place(f): f for f in flapping.values() if f.quiet_since}
    already_open = {finding.identity for finding in known}

    def continued(finding: Finding) -> Finding:
        if old := flapping.get(finding.identity):
            return finding.replace(episodes=old.episodes, quiet_seconds=old.quiet_seconds)
        is_new = finding.identity not in already_open
        can_flap = finding.pods and finding.kind is not FindingKind.HANG
        if not (is_new and can_flap and (old := resting.get(_place(finding)))):
            return finding
        gap = now - (old.quiet_since or old.until or now)
        return finding.replace(
            since=old.since,
            found_after_ms=old.found_after_ms,
            episodes=(old.episodes or 1) + 1,
            quiet_seconds=(old.quiet_seconds or 0) + round(gap.total_seconds()),
        )

    findings = list(map(continued, found))
    present = {finding.identity for finding in findings}
    ended = [finding for finding in past if finding.identity not in present]
    for old in (finding for identity, finding in flapping.items() if identity not in present):
        quiet_since = old.quiet_since or now
        if now - quiet_since < window:
            findings.append(old.replace(quiet_since=quiet_since))
        else:
            ended.append(old.replace(until=quiet_since, quiet_since=None))
    return tuple(findings), tuple(ended)


def _place(finding: Finding) -> object:
    return finding.identity[:-1]
