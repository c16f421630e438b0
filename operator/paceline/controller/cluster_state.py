"""Reads what bears on a job from outside it: the brakes, Prometheus, and spare nodes."""

import logging
from collections.abc import Sequence
from datetime import datetime, timedelta

from paceline import kube
from paceline.api.account import Answer, Reading
from paceline.api.diagnosis import Gpu
from paceline.api.job import JobPhase, TrainingJob
from paceline.api.policy import Mode, StragglerPolicySpec
from paceline.api.remediation import Remediation, RemediationPhase
from paceline.api.units import span
from paceline.controller import dcgm
from paceline.controller.brakes import Brakes
from paceline.controller.cluster import Cluster
from paceline.controller.promql import Prometheus, any_of
from paceline.controller.spares import Spares
from paceline.engine.health import rebalanced, unanswered
from paceline.kube import ApiError
from paceline.policy.inputs import ClusterState
from paceline.remedies.evacuate import culprits, open_request
from paceline.workload.gangs import queue_of

log = logging.getLogger(__name__)

# Guards are also read at quiet times, so that a replay has them for a policy that acts sooner.
_GUARD_PERIOD_S, _QUIET_PERIOD_S, _GPU_PERIOD_S = 3.0, 60.0, 30.0
_BEFORE_A_RESTART = RemediationPhase.PROPOSED, RemediationPhase.APPLYING
_SPARES_FRESH, _SPARES_OLDEST = timedelta(seconds=15), timedelta(minutes=15)


class ClusterStateReader:
    def __init__(self, cluster: Cluster, brakes: Brakes, prometheus: Prometheus) -> None:
        self._cluster, self._brakes, self._prometheus = cluster, brakes, prometheus
        self._spares = Spares(cluster.api, cluster.scope.namespaces)

    async def read(
        self,
        job: TrainingJob,
        policy: StragglerPolicySpec | None,
        remediations: Sequence[Remediation],
        now: datetime,
    ) -> ClusterState:
        known = ClusterState()
        if policy and job.status.phase is JobPhase.RUNNING:
            spare_nodes = await self._spare_nodes(job, policy, remediations, now)
            known = self._readings(job, policy, remediations).replace(
                spare_nodes=spare_nodes, gpus=self._gpus(job), is_queued=self._is_queued(job)
            )
        brakes = self._brakes.current
        return known.replace(all_paused=brakes.paused, pause=brakes.pause, breaker=brakes.breaker)

    def _is_queued(self, job: TrainingJob) -> bool:
        """By its Job, to which Kueue may have given a default queue."""
        return any(map(queue_of, self._cluster[kube.JOBS].of_job(job.metadata)))

    def _gpus(self, job: TrainingJob) -> dict[str, Gpu]:
        pods = (f.pods[0] for f in job.status.findings if f.is_of_one_pods_compute)
        queries = {pod: dcgm.query_for(job.metadata.namespace, pod) for pod in pods}
        series = {p: self._prometheus.latest_series(q, _GPU_PERIOD_S) for p, q in queries.items()}
        return {pod: gpu for pod, own in series.items() if (gpu := dcgm.slowest_gpu(own))}

    def _readings(
        self, job: TrainingJob, policy: StragglerPolicySpec, remediations: Sequence[Remediation]
    ) -> ClusterState:
        if not (policy.guards or policy.evidence):
            return ClusterState()
        findings, pods = job.status.findings, self._cluster.pods_of(job)
        values = {
            "namespace": job.metadata.namespace,
            "job": job.metadata.name,
            "nodes": any_of(sorted({pod["spec"].get("nodeName", "") for pod in pods} - {""})),
            "culprits": any_of(sorted({node for finding in findings for node in finding.nodes})),
        }
        waiting = any(not r.phase.ended and not r.phase.in_force for r in remediations)
        period_s = _GUARD_PERIOD_S if waiting else _QUIET_PERIOD_S
        guards = {g.query: self._prometheus.latest(g, values, period_s) for g in policy.guards}
        evidence = (
            self._prometheus.latest(query, values, _QUIET_PERIOD_S)
            for query in (policy.evidence if findings else ())
        )
        return ClusterState(
            guards={query: _verdict(reading) for query, reading in guards.items() if reading},
            evidence=tuple(filter(None, evidence)),
        )

    async def _spare_nodes(
        self,
        job: TrainingJob,
        policy: StragglerPolicySpec,
        remediations: Sequence[Remediation],
        now: datetime,
    ) -> int | None:
        """It lists every pod in the cluster, so it waits until an evacuation is in question."""
        rules, findings = policy.remedies.evacuate, job.status.findings
        found = [*unanswered(findings, remediations), *dict(rebalanced(findings, remediations))]
        began = min((finding.began for finding in culprits(found)), default=None)
        plans = [r.spec.proposal.evacuation for r in remediations if r.phase in _BEFORE_A_RESTART]
        asked = open_request(job, remediations, now) or any(p and p.request for p in plans)
        if not (began or asked):
            return None
        overdue = timedelta(0) if asked or not began else now - began - span(rules.restart_cost)
        if rules.mode is Mode.OFF or job.spec.attach or not (pods := self._cluster.pods_of(job)):
            return None
        # The count must be fresh before a restart. While it only waits, the listings back off.
        restarts_soon = any(
            r.phase is RemediationPhase.APPLYING and r.spec.proposal.evacuation
            for r in remediations
        )
        max_age = timedelta(0) if restarts_soon else min(abs(overdue) / 4, _SPARES_OLDEST)
        try:
            return await self._spares.count(pods, max(_SPARES_FRESH, max_age), now)
        except ApiError as error:
            log.warning("Could not look for spare nodes: %s", error)
            return None


def _verdict(guard: Reading) -> Reading:
    """A guard's series may be another tenant's, and its value changes with every answer."""
    return guard.replace(detail="") if guard.answer is Answer.SERIES else guard
