"""Checks an install, and says how to put right what is wrong."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal

from paceline import __version__, kube
from paceline.api import Fabric, StragglerPolicy
from paceline.api.account import Answer
from paceline.api.base import JOB_UID_LABEL, Manifest
from paceline.api.inquiry import Overview
from paceline.api.job import JobPhase
from paceline.api.policy import DEFAULT_POLICY
from paceline.client import rights
from paceline.client.access import OWN_LABEL, Access, ClientError
from paceline.client.actions import fleet_holds
from paceline.kube import ApiError
from paceline.workload.gangs import API_VERSIONS, QUEUE_LABEL

_AGENT_LABEL = "app.kubernetes.io/component=agent"
_SILENT_S = 15
_PROBE_TRIES, _PROBE_POLL_S = 30, 0.5
_NAMES_SHOWN = 5
_UPGRADE = "Run `helm upgrade --install` with Paceline's chart"


@dataclass(frozen=True)
class Result:
    outcome: Literal["ok", "note", "fail"]
    message: str
    fix: str | None = None


Results = AsyncIterator[Result]


class Doctor:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._overview: Overview | None = None

    async def examine(self) -> AsyncIterator[tuple[str, Result]]:
        """Each result, with its subject."""
        async for result in self._resources():
            yield "install", result
            if result.outcome == "fail":
                return
        checks = {
            "operator": self._operator,
            "agents": self._agents,
            "rbac": self._rights,
            "policy": self._policies,
            "brakes": self._brakes,
            "signals": self._signals,
            "history": self._history,
            "fabric": self._fabrics,
            "cluster": self._surroundings,
        }
        for subject, check in checks.items():
            try:
                async for result in check():
                    yield subject, result
            except ClientError as error:
                yield subject, Result("fail", *str(error).split(". ", 1))
            except ApiError as error:
                if error.status != 403:
                    raise
                yield subject, Result("note", f"not checked: {error}", "Run it as an administrator")

    async def _resources(self) -> Results:
        wanted = (
            kube.TRAINING_JOBS,
            kube.POLICIES,
            kube.REMEDIATIONS,
            kube.FABRICS,
            kube.NODE_RECORDS,
        )
        served = await self._access.api.served(kube.TRAINING_JOBS.api_version)
        if missing := [kind.name for kind in wanted if kind.plural not in served]:
            yield Result("fail", f"this cluster has no CRD for {_some(missing)}", _UPGRADE)
        else:
            yield Result("ok", "the CRDs are installed")

    async def _operator(self) -> Results:
        operator = await self._access.operator()
        try:
            self._overview = overview = await self._access.overview()
        except ApiError as error:
            if error.status == 403:
                raise
            look = f"kubectl -n {operator.namespace} describe deployment {operator.name}"
            yield Result("fail", f"it does not answer: {error}", f"See why with `{look}`")
            return
        yield Result("ok", f"version {overview.version} runs in {operator.namespace}")
        if overview.version != __version__:
            same = "Use the same version, or `replay` may not match the live decisions"
            yield Result("note", f"this command is version {__version__}", same)

    async def _agents(self) -> Results:
        if not (overview := self._overview):
            yield Result("note", "not checked, since the operator could not be asked")
            return
        namespace = (await self._access.operator()).namespace
        heard = {node for node, ago in overview.silent_seconds.items() if ago < _SILENT_S}
        agents = await self._nodes_with(namespace, f"{OWN_LABEL},{_AGENT_LABEL}")
        training = await self._nodes_with(self._access.namespace, JOB_UID_LABEL)
        for job in await self._access.jobs():
            if job.spec.attach and job.status.attachment:
                selector = str(job.spec.attach.selector)
                training |= await self._nodes_with(job.metadata.namespace, selector)
        if silent := sorted(agents - heard):
            logs = f"kubectl -n {namespace} logs -l {_AGENT_LABEL} --prefix"
            yield Result("fail", f"no report from {_some(silent)}", f"See why with `{logs}`")
        if bare := sorted(training - agents) or ([] if agents else ["any node"]):
            fix = "Set the chart's agent.tolerations and agent.nodeSelector to cover the GPU nodes"
            fix += f", and look for a refusal in `kubectl -n {namespace} describe daemonsets`"
            yield Result("fail", f"no agent runs on {_some(bare)}", fix)
        if not silent and not bare:
            yield Result("ok", f"{len(agents)} of {len(agents)} are reporting")

    async def _rights(self) -> Results:
        access = self._access
        if lacking := await rights.user_lacks(access.api, access.namespace):
            for role, action in lacking.items():
                yield Result("note", f"you may not {action}", f"Ask for the role paceline-{role}")
        else:
            yield Result("ok", "you may view, pause, revert, record and approve")
        operator, namespace = await access.operator(), access.namespace or access.api.namespace
        fabrics = not self._overview or self._overview.keeps_fabrics
        if denied := await rights.operator_lacks(access.api, operator, namespace, fabrics=fabrics):
            fix = f"{_UPGRADE}, with {namespace} among its namespaces if it names any"
            yield Result("fail", f"the operator may not {_some(denied)}", fix)
        else:
            yield Result("ok", "the operator has the rights that it needs")

    async def _policies(self) -> Results:
        bodies = await self._access.listed(kube.POLICIES)
        policies = {p.metadata.name: p.spec for p in map(StragglerPolicy.model_validate, bodies)}
        if DEFAULT_POLICY in policies:
            yield Result("ok", f"there is {_some(sorted(policies))}")
        else:
            yield Result("fail", f"there is no StragglerPolicy {DEFAULT_POLICY}", _UPGRADE)
        asking = [name for name, spec in policies.items() if spec.guards or spec.evidence]
        if not asking or not self._overview:
            return
        for _ in range(_PROBE_TRIES):
            if probe := (await self._access.overview()).prometheus:
                break
            await asyncio.sleep(_PROBE_POLL_S)
        if probe and probe.answer is Answer.SERIES:
            yield Result("ok", "Prometheus answers")
        else:
            why = probe.detail if probe else "Prometheus has yet to answer"
            fix = "Set the chart's prometheus.url, and its secret for a token or a CA"
            yield Result("fail", f"the queries of {_some(asking)} cannot be evaluated: {why}", fix)

    async def _brakes(self) -> Results:
        holds = fleet_holds(await self._access.brakes())
        for hold in holds:
            yield Result("note", *hold.rsplit(". ", 1))
        if not holds:
            yield Result("ok", "the breaker is closed, and there is no pause on all jobs")

    async def _signals(self) -> Results:
        running = [j for j in await self._access.jobs() if j.status.phase is JobPhase.RUNNING]
        if not running:
            where = self._access.namespace or "any namespace"
            yield Result("note", f"no job is running in {where}")
        for job in running:
            name, status = f"{job.metadata.namespace}/{job.metadata.name}", job.status
            reasons = {condition.reason: condition.message for condition in status.conditions}
            if unwired := reasons.get("NoTelemetryVolume"):
                yield Result("fail", *f"{name}: {unwired.rstrip('.')}".rsplit(". ", 1))
            elif "NoTelemetry" in reasons and status.baseline:
                fix = "If every agent reports, read the job's log"
                yield Result("fail", f"{name} has fallen silent", fix)
            elif "NoTelemetry" in reasons:
                fix = "Set its spec.instrument, or its spec.inspector"
                yield Result("fail", f"{name} sends no step times", fix)
            else:
                yield Result("ok", f"{name} has {', '.join(status.signals) or 'only just begun'}")
            if why := reasons.get("PolicyMissing") or reasons.get("PolicyForbidden"):
                fix = "Correct its spec.policy, or that policy's spec.namespaces"
                yield Result("fail", f"{name}: {why.rstrip('.')}", fix)

    async def _history(self) -> Results:
        if not (overview := self._overview):
            return
        if overview.recordings_last:
            yield Result("ok", "recordings are on a volume, and outlast the operator")
            return
        since = overview.recording_since
        back = f", and so go back only to {since:%b %d %H:%M} UTC" if since else ""
        fix = "To keep them, set the chart's recordings.volume.enabled"
        yield Result("note", f"recordings are lost with the operator's pod{back}", fix)

    async def _fabrics(self) -> Results:
        fabrics = list(map(Fabric.model_validate, await self._access.listed(kube.FABRICS)))
        if not fabrics:
            lost = "there is none, so ReweightPaths and InNetworkReduction are unavailable"
            yield Result("note", lost)
        for fabric in fabrics:
            name, ready = fabric.metadata.name, fabric.status.condition("Ready")
            if ready and ready.status == "True":
                yield Result("ok", f"{name} is ready")
            else:
                why = ready.message.rstrip(".") if ready else "the operator has yet to look at it"
                fix = "Correct the Fabric or the chart's drivers. To change paths, delete it first"
                yield Result("fail", f"{name} is not ready: {why}", fix)
            for condition in fabric.status.conditions:
                if condition.reason in ("Unverified", "Unusable"):
                    yield Result("fail", f"{name}: {condition.message.rstrip('.')}")
            for issue in fabric.status.issues:
                trouble = f"{name} has trouble on {issue.finding.place}"
                yield Result("note", trouble, f"See the plan with `paceline fabric {name}`")

    async def _surroundings(self) -> Results:
        api = self._access.api
        if await api.served("kueue.x-k8s.io/v1beta1") or await api.served("kueue.x-k8s.io/v1beta2"):
            yield Result("note", "it has Kueue", f"Label a TrainingJob {QUEUE_LABEL} to queue it")
        schedulers = [
            s for s, group in API_VERSIONS.items() if "podgroups" in await api.served(group)
        ]
        if schedulers:
            yield Result("ok", f"spec.podGroup may be {' or '.join(schedulers)}")
        else:
            yield Result("note", "it has no PodGroups, so a job's pods are placed one by one")
        namespace = (await self._access.operator()).namespace
        agents = await self._access.listed(kube.PODS, namespace, f"{OWN_LABEL},{_AGENT_LABEL}")
        addresses = {
            pod["spec"].get("nodeName", ""): pod["status"].get("hostIPs") for pod in agents
        }
        if only_v6 := [
            n for n, own in addresses.items() if own and all(":" in a["ip"] for a in own)
        ]:
            yield Result("note", f"{_some(only_v6)} has only IPv6, and a Fabric needs IPv4")

    async def _nodes_with(self, namespace: str, labels: str) -> set[str]:
        pods: list[Manifest] = await self._access.listed(kube.PODS, namespace, labels)
        alive = (pod for pod in pods if pod["status"].get("phase") not in ("Succeeded", "Failed"))
        return {pod["spec"].get("nodeName", "") for pod in alive} - {""}


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
