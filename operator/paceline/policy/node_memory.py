"""Turns jobs' findings into their nodes' incidents, and says what follows from those.

Tenants write their own telemetry. So a namespace's incidents steer its own jobs, and make a node
suspect for all only with an agent's evidence, other namespaces' word, or an administrator's.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta

from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.job import TrainingJob
from paceline.api.nodes import Incident, NodeRecord, NodeRecordStatus
from paceline.api.policy import SuspectNodes
from paceline.api.remediation import Remediation

_KEPT_A_NAMESPACE, _MOST_DISFAVOURED = 8, 64
_REAL_MOVE = 0.25
_CLEAN_NOTED_EVERY = timedelta(minutes=10)

IncidentKey = tuple[str, str, FindingKind, datetime, str | None]


def incidents_of(
    job: TrainingJob, remediations: Sequence[Remediation], now: datetime
) -> Iterator[tuple[str, Incident]]:
    """With each one's node. An evacuation keeps its finding, which the new attempt has dropped."""
    status = job.status
    for finding in status.findings:
        yield from _incidents(finding, job, now, gpus_lost=_gpus_lost(finding, job))
    for left in remediations:
        if left.spec.proposal.evacuation and left.spec.attempt < status.attempt and left.has_moved:
            ended = (f.replace(until=left.status and left.status.started_at) for f in _causes(left))
            for finding in ended:
                yield from _incidents(finding, job, now, evacuated=True)


def acquitted(job: TrainingJob, remediations: Sequence[Remediation]) -> Iterator[IncidentKey]:
    """A job that is as slow elsewhere has shown that its node was not at fault."""
    for left in remediations:
        if left.spec.proposal.evacuation and left.reason == "NoGain":
            found = (i for f in _causes(left) for _, i in _incidents(f, job, f.since))
            yield from map(_key, found)


def followed(
    status: NodeRecordStatus,
    seen: Sequence[Incident],
    dropped: Iterable[IncidentKey],
    is_ours: Callable[[str], bool],
    runs_clean: bool,
    rules: SuspectNodes,
    now: datetime,
) -> NodeRecordStatus:
    """`is_ours` says which namespaces this operator follows. It changes only on a real move."""
    known, present = {_key(i): i for i in status.incidents}, {_key(i): i for i in seen}
    for key, old in known.items():
        if key not in present and not old.until and is_ours(old.namespace):
            known[key] = _at(old, now).replace(until=now, gpus_lost=0)
    for key, new in present.items():
        known[key] = _updated(known[key], new, now) if key in known else new
    for key in dropped:
        known.pop(key, None)

    kept, counts = [], Counter[str]()
    for incident in sorted(known.values(), key=lambda each: each.began, reverse=True):
        counts[incident.namespace] += 1  # so that one tenant cannot push out another's
        if incident.weight(rules, now) and counts[incident.namespace] <= _KEPT_A_NAMESPACE:
            kept.append(incident)
    clean = status.last_clean_time
    if runs_clean and all(incident.until for incident in kept):
        is_news = not clean or any(i.until and i.until > clean for i in kept)
        clean = now if is_news or now - (clean or now) >= _CLEAN_NOTED_EVERY else clean
    return status.replace(incidents=tuple(reversed(kept)), last_clean_time=clean)


def why_suspect(record: NodeRecord, rules: SuspectNodes, now: datetime) -> str | None:
    counted = record.counted(rules, now)
    if record.spec.suspect:
        return f"An administrator has marked it: {record.spec.suspect}"
    if seen := [incident for incident in counted if incident.witnessed]:
        return (
            f"It has slowed a job, and the node's own measurements show trouble on {seen[-1].part}"
        )
    if len(namespaces := {incident.namespace for incident in counted}) >= rules.namespaces:
        return f"It has slowed jobs in {len(namespaces)} namespaces"
    return None


def disfavoured(
    records: Sequence[NodeRecord], namespace: str, rules: SuspectNodes, now: datetime
) -> dict[str, str]:
    """The nodes that this namespace's jobs should keep off if they can, with why. Worst first."""
    reasons = {}
    for record in sorted(records, key=lambda record: -record.gpu_hours(rules, now)):
        own = [each for each in record.counted(rules, now) if each.namespace == namespace]
        if why := why_suspect(record, rules, now) or (own and f"It has slowed {own[-1].job}"):
            reasons[record.metadata.name] = why
    return dict(list(reasons.items())[:_MOST_DISFAVOURED])


def _incidents(
    finding: Finding, job: TrainingJob, now: datetime, gpus_lost: float = 0, evacuated: bool = False
) -> Iterator[tuple[str, Incident]]:
    port_node, _, port = (finding.port or "").partition("/")
    nodes = [port_node] if port else list(dict.fromkeys(finding.nodes))
    is_link = finding.kind is FindingKind.NETWORK and len(nodes) == 2
    if finding.likely or not (len(nodes) == 1 or is_link):
        return
    gpu, ranks = finding.gpu, ", ".join(map(str, finding.ranks))
    part = (
        (port and f"port {port}")
        or (finding.path and f"path {finding.path}")
        or (gpu and f"GPU {gpu.index}")
        or (ranks and not is_link and f"rank {ranks}")
    )
    began = finding.began.replace(microsecond=0)
    for node, other in zip(nodes, reversed(nodes), strict=True):
        yield (
            node,
            Incident(
                namespace=job.metadata.namespace,
                job=job.metadata.name,
                kind=finding.kind,
                part=part or None,
                peer=other if is_link else None,
                witnessed=bool(port or finding.path or (gpu and gpu.is_faulty)),
                evacuated=evacuated,
                began=began,
                until=finding.until,
                gpus_lost=round(gpus_lost / len(nodes), 3),
                as_of=min(began, now),
            ),
        )


def _gpus_lost(finding: Finding, job: TrainingJob) -> float:
    """Its share of what the job loses now, with any remedy in force."""
    account, costs = job.status.time_account, [f.cost_ms or 0 for f in job.status.findings]
    share = (finding.cost_ms or 0) / sum(costs) if any(costs) else 1 / len(costs)
    return job.pods * job.spec.processes_per_node * share * (account.losing if account else 0)


def _updated(old: Incident, new: Incident, now: datetime) -> Incident:
    news = {
        "part": old.part if old.witnessed else new.part,
        "witnessed": old.witnessed or new.witnessed,
        "evacuated": old.evacuated or new.evacuated,
        "until": new.until and (old.until or now),
    }
    if abs(new.gpus_lost - old.gpus_lost) > _REAL_MOVE * old.gpus_lost:
        old = _at(old, now).replace(gpus_lost=new.gpus_lost)
    return old.replace(**news)


def _at(incident: Incident, now: datetime) -> Incident:
    return incident.replace(gpu_hours=round(incident.gpu_hours_at(now), 5), as_of=now)


def _causes(evacuation: Remediation) -> tuple[Finding, ...]:
    return evacuation.spec.proposal.findings


def _key(incident: Incident) -> IncidentKey:
    return incident.namespace, incident.job, incident.kind, incident.began, incident.peer
