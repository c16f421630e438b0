"""The operator's Prometheus metrics."""

from collections.abc import Sequence
from datetime import UTC, datetime

from prometheus_client import Counter, Gauge

from paceline.api.diagnosis import Health
from paceline.api.fabric import Fabric
from paceline.api.job import JobPhase, TrainingJob
from paceline.api.nodes import NodeRecord
from paceline.api.paths import FULL_WEIGHT, PathHealth
from paceline.api.policy import SuspectNodes
from paceline.api.remediation import BUDGET_SPENT, Remediation

STATUS_WRITES = Counter("paceline_status_writes", "Writes to a status.", ["kind"])
RECONCILE_ERRORS = Counter("paceline_reconcile_errors", "Passes that must be retried.")
DROPPED_RECORDS = Counter("paceline_dropped_records", "Records that were not used.", ["reason"])
TRANSITIONS = Counter(
    "paceline_remediation_transitions", "Remediations entering a phase.", ["remedy", "phase"]
)

BREAKER_OPEN = Gauge("paceline_breaker_open", "1 while the fleet's breaker holds every remedy.")
ALL_PAUSED = Gauge("paceline_all_paused", "1 while all jobs are paused.")
UNREADABLE = Gauge("paceline_unreadable_objects", "Those that the operator skips.", ["kind"])
_WATCH_LAG = Gauge(
    "paceline_watch_lag_seconds",
    "How old the latest new object was when a watch told of it. A stalled watch shows here.",
    ["kind"],
)

_JOB = ["namespace", "trainingjob"]
_STEP = Gauge("paceline_job_step_seconds", "The recent step time.", _JOB)
_BASELINE = Gauge("paceline_job_baseline_step_seconds", "The healthy step time.", _JOB)
_HEALTH = Gauge("paceline_job_health", "1 for a running job's health, else 0.", [*_JOB, "health"])
_SPENT = Gauge("paceline_job_budget_spent", "1 while a spent budget holds a remedy, else 0.", _JOB)
_FINDING = Gauge(
    "paceline_job_finding_cost_seconds",
    "What an open finding adds to a step, for each node that it names; `node` may be empty.",
    [*_JOB, "kind", "node"],
)
_FABRIC_READY = Gauge("paceline_fabric_ready", "1 if it can act, else 0.", ["fabric"])
_PATH = ["fabric", "path"]
_PATH_BAD = Gauge("paceline_path_bad", "1 while all or part of it is bad, else 0.", _PATH)
_PATH_HELD = Gauge(
    "paceline_path_held", "1 while watched jobs hold back its repair for others, else 0.", _PATH
)
_PATH_SHARE = Gauge("paceline_path_share", "What is left of its usual share, from 0 to 1.", _PATH)
_NODE_SUSPECT = Gauge("paceline_node_suspect", "1 while a node is suspect, else 0.", ["node"])
_NODE_COST = Gauge(
    "paceline_node_gpu_hours_lost", "What a node has cost jobs, with old incidents faded.", ["node"]
)
_shown_findings: dict[tuple[str, str], set[tuple[str, str]]] = {}


def show_watch_lag(kind: str, created: str) -> None:
    age = datetime.now(UTC) - datetime.fromisoformat(created)
    _WATCH_LAG.labels(kind).set(max(0, int(age.total_seconds())))


def show_job(job: TrainingJob, step_ms: float | None, remediations: Sequence[Remediation]) -> None:
    labels, status = (job.metadata.namespace, job.metadata.name), job.status
    baseline_ms = status.baseline.step_ms if status.baseline else None
    for gauge, ms in (_STEP, step_ms), (_BASELINE, baseline_ms):
        if ms is None:
            gauge.remove(*labels)
        else:
            gauge.labels(*labels).set(ms / 1000)
    for health in Health:
        # An ended job has no health. Calling it unknown would raise an alert.
        running = status.phase is JobPhase.RUNNING
        _HEALTH.labels(*labels, health).set(running and health is status.health)
    _SPENT.labels(*labels).set(any(r.reason == BUDGET_SPENT for r in remediations))

    costs = {
        (str(finding.kind), node): finding.cost_ms
        for finding in status.findings
        if finding.cost_ms is not None and not finding.quiet_since
        for node in finding.nodes or [""]
    }
    for place in _shown_findings.get(labels, set()) - costs.keys():
        _FINDING.remove(*labels, *place)
    for place, ms in costs.items():
        _FINDING.labels(*labels, *place).set(ms / 1000)
    _shown_findings[labels] = set(costs)


def forget_job(namespace: str, name: str) -> None:
    for gauge in _STEP, _BASELINE, _SPENT:
        gauge.remove(namespace, name)
    for health in Health:
        _HEALTH.remove(namespace, name, health)
    for place in _shown_findings.pop((namespace, name), ()):
        _FINDING.remove(namespace, name, *place)


def show_nodes(records: Sequence[NodeRecord], rules: SuspectNodes, now: datetime) -> None:
    _NODE_SUSPECT.clear()
    _NODE_COST.clear()
    for record in records:
        _NODE_SUSPECT.labels(record.metadata.name).set(record.status.suspect)
        _NODE_COST.labels(record.metadata.name).set(record.gpu_hours(rules, now))


def show_fabric(fabric: Fabric) -> None:
    name, status = fabric.metadata.name, fabric.status
    ready = status.condition("Ready")
    _FABRIC_READY.labels(name).set(bool(ready and ready.status == "True"))
    for path in status.paths:
        _PATH_BAD.labels(name, path.name).set(
            path.health in (PathHealth.BAD, PathHealth.PARTLY_BAD)
        )
        held = any(issue.watched_jobs for issue in status.issues if issue.path == path.name)
        _PATH_HELD.labels(name, path.name).set(held)
        _PATH_SHARE.labels(name, path.name).set(status.applied.weight(path.name) / FULL_WEIGHT)


def forget_fabric(name: str) -> None:
    for gauge in _FABRIC_READY, _PATH_BAD, _PATH_HELD, _PATH_SHARE:
        gauge.remove_by_labels({"fabric": name})
