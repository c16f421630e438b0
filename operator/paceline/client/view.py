"""What `status` and `explain` know of a job."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from paceline import kube
from paceline.api.account import TimeAccount
from paceline.api.base import JOB_UID_LABEL
from paceline.api.fleet import FleetBrakes
from paceline.api.job import TrainingJob
from paceline.api.policy import StragglerPolicy, StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.client.access import Access, ClientError
from paceline.kube import ApiError

_OPERATOR_DOWN = "The operator does not answer, so this may be out of date. Run: paceline doctor"


@dataclass(frozen=True)
class JobView:
    job: TrainingJob
    steps_ms: tuple[float, ...] | None
    """None if the operator cannot be asked."""
    now: datetime
    remediations: tuple[Remediation, ...] = ()
    policy: StragglerPolicySpec | None = None

    @property
    def ranks(self) -> int:
        return self.job.pods * self.job.spec.processes_per_node

    @property
    def awaiting_approval(self) -> list[Remediation]:
        return [each for each in self.remediations if each.reason == "AwaitingApproval"]

    @property
    def healthy_ms(self) -> float | None:
        return baseline.step_ms if (baseline := self.job.status.baseline) else None

    @property
    def gpu_hours(self) -> tuple[float, float]:
        """Lost and won back, taking a GPU for each rank."""
        account = (self.job.status.time_account or TimeAccount(as_of=self.now)).at(self.now)
        return account.lost_seconds * self.ranks / 3600, account.won_seconds * self.ranks / 3600

    @property
    def waiting_ranks(self) -> int | None:
        """Those that are slow only because others are. None unless every culprit is known."""
        findings, spec = [f for f in self.job.status.findings if not f.path], self.job.spec
        if not findings or not all(finding.pods and not finding.likely for finding in findings):
            return None
        ranks = {rank for finding in findings for rank in finding.ranks}
        pods = {pod for finding in findings if not finding.ranks for pod in finding.pods}
        return max(0, self.ranks - len(ranks) - len(pods) * spec.processes_per_node)

    def to_json(self) -> dict[str, Any]:
        metadata, (lost, won) = self.job.metadata, self.gpu_hours
        return {
            "name": metadata.name,
            "namespace": metadata.namespace,
            "policy": self.job.policy,
            "health": self.job.status.health,
            **self.job.status.to_manifest(),
            "paused": self.job.paused,
            "pause": (pause := self.job.pause(self.now)) and pause.to_manifest(),
            "awaitingApproval": [each.metadata.name for each in self.awaiting_approval],
            "recentStepsMs": self.steps_ms and list(self.steps_ms),
            "estimatedGpuHours": {"lost": round(lost, 3), "wonBack": round(won, 3)},
            "waitingRanks": self.waiting_ranks,
        }


@dataclass(frozen=True)
class Survey:
    views: list[JobView]
    brakes: FleetBrakes | None
    """None if the user may not read them."""
    troubles: tuple[str, ...] = ()
    """What is wrong with Paceline itself."""


async def survey(access: Access, name: str | None) -> Survey:
    """Of one job in detail, or of all. Only the jobs themselves must be readable."""
    jobs = [await access.job(name)] if name else await access.jobs()
    brakes, steps, now = None, None, datetime.now(UTC)
    troubles = []
    with contextlib.suppress(ApiError):
        try:
            brakes = await access.brakes()
        except ClientError as error:
            troubles.append(f"Remedies may be held back: {error}.")
    with contextlib.suppress(ClientError):
        try:
            steps = (await access.overview()).step_ms
        except ApiError as error:
            troubles += [_OPERATOR_DOWN] * (error.status != 403)
    by_job = defaultdict(list)
    with contextlib.suppress(ApiError):
        for remediation in () if name else await access.remediations():
            by_job[remediation.metadata.labels.get(JOB_UID_LABEL)].append(remediation)

    async def view(job: TrainingJob) -> JobView:
        own = None if steps is None else steps.get(job.metadata.uid, ())
        if not name:
            return JobView(job, own, now, tuple(by_job[job.metadata.uid]))
        policy = None
        with contextlib.suppress(ApiError):
            if body := await access.api.get(kube.POLICIES, "", job.policy):
                policy = StragglerPolicy.model_validate(body).spec
        in_use = policy if policy and policy.admits(job.metadata.namespace) else None
        return JobView(job, own, now, tuple(await access.remediations(job)), in_use)

    return Survey([await view(job) for job in jobs], brakes, tuple(troubles))
