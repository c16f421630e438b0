"""When a job's ranks are asked to measure their links, or to time their buckets."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

from paceline.api.diagnosis import Finding, FindingKind, Loss
from paceline.api.job import TrainingJob
from paceline.api.policy import Mode, RemedyName
from paceline.api.remediation import Remediation
from paceline.detect.start_check import FIRST_CHECK, SECOND_CHECK, leaves_doubt
from paceline.policy.gates import pause
from paceline.policy.inputs import JobInputs
from paceline.remedies.reduction.remedy import why_not_offered
from paceline.telemetry.collectives import CollectivesStep
from paceline.telemetry.group_waits import STEPS_COMPARED
from paceline.telemetry.steps import Step
from paceline.wire.directive import ProbeRequest

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 20, 320
_ROUTES = RemedyName.REORDER_RING, RemedyName.MULTIPATH, RemedyName.RECONNECT
_EPOCH = datetime.fromtimestamp(0, UTC)


def due_probe(
    job: TrainingJob,
    remediations: Sequence[Remediation],
    latest: Step,
    inputs: JobInputs,
    now: datetime,
) -> ProbeRequest | None:
    """One at the job's start, one as soon as there is cause, and then ever less often.

    A job that is only watched is never asked.
    """

    def may_act(*remedies: RemedyName) -> bool:
        return any(inputs.mode(remedy) in (Mode.APPROVE, Mode.AUTO) for remedy in remedies)

    route, status = latest.collectives, job.status
    on_trial = any(remediation.phase.on_trial for remediation in remediations)
    if not route or route.obstacle or on_trial or pause(inputs, now):
        return None
    faults = [f.since for f in status.findings if may_act(*_remedies_that_need_a_probe(f))]
    links = bool(faults)
    if not links and may_act(*_ROUTES) and (check := _due_check(latest, route, remediations)):
        return ProbeRequest(time=check, links=True)
    buckets = (
        status.baseline is not None
        and route.is_reducible
        and not (route.is_rerouted or route.keeps_bits or why_not_offered(inputs.placement))
        and latest.reduction_mode == "ring"
        and may_act(RemedyName.IN_NETWORK_REDUCTION)
    )
    if not (links or buckets):
        return None
    endings = (r.status.last_transition_time for r in remediations if r.status and r.phase.ended)
    began = int(max((status.start_time or _EPOCH, *faults, *endings)).timestamp())
    time = began + _last_due_s(now.timestamp() - began)
    return ProbeRequest(time=time, links=links, buckets=buckets) if time > route.probed else None


def _remedies_that_need_a_probe(finding: Finding) -> tuple[RemedyName, ...]:
    if finding.kind is not FindingKind.NETWORK or finding.path:
        return ()
    if finding.stages:  # a pipeline has placed it already
        return (RemedyName.RECONNECT,) if finding.loss is Loss.BANDWIDTH else ()
    return _ROUTES


def _due_check(
    latest: Step, route: CollectivesStep, remediations: Sequence[Remediation]
) -> int | None:
    """The check at the start, or its repetition if it has left a link in doubt.

    Neither shares a directive with a remedy, since ranks that refuse one would refuse both.
    """
    is_remedy_due = any(not remediation.phase.ended for remediation in remediations)
    is_undisturbed = not (latest.directive.refusal or latest.was_aided or is_remedy_due)
    # Ranks that lack this capability would count the probe's pause as a slow step.
    if not (is_undisturbed and "groups" in latest.capabilities):
        return None
    if not route.probed:
        return FIRST_CHECK
    is_in_doubt = route.probe and leaves_doubt(route.probe)
    has_been_judged = latest.number > latest.directive.since_step + STEPS_COMPARED
    return SECOND_CHECK if route.probed == FIRST_CHECK and is_in_doubt and has_been_judged else None


def _last_due_s(age_s: float) -> int:
    if age_s >= _LONGEST_PAUSE_S:
        return int(age_s // _LONGEST_PAUSE_S) * _LONGEST_PAUSE_S
    return (
        _FIRST_PAUSE_S << int(math.log2(age_s / _FIRST_PAUSE_S)) if age_s >= _FIRST_PAUSE_S else 0
    )
