"""The controller's reads and writes, in virtual time, around a simulated job."""

import asyncio
import contextlib
import socket
from datetime import timedelta
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client import REGISTRY

from builders import pod, training_job
from fake_api import FakeApi
from paceline import kube
from paceline.api import Remediation, TrainingJob
from paceline.api.base import JOB_UID_LABEL
from paceline.api.fleet import BRAKES_CONFIG_MAP
from paceline.controller import main
from paceline.controller.aggregators import Aggregators
from paceline.controller.brakes import Brakes
from paceline.controller.cluster import Cluster, Scope
from paceline.controller.cluster_state import ClusterStateReader
from paceline.controller.job import JobReconciler
from paceline.controller.promql import Prometheus, PrometheusSettings
from paceline.controller.worker import Workers
from paceline.kube import ApiError
from paceline.policy.breaker import BreakerLimits
from paceline.recording.archive import Archive
from paceline.telemetry.sources.base import Host
from paceline.wire.channels import DIRECTIVE_ANNOTATION
from paceline.wire.reports import PodReport
from paceline.workload.instrumentation import Instrumentation
from simulated_fabric import fabric
from simulation import PipelineJob

OWN = {"namespace": "team", "labels": {JOB_UID_LABEL: "job-uid"}}


class ReconciledJob(PipelineJob):
    """The simulation supplies the ranks, and the real reconciler all the rest."""

    def __init__(self, folder, **policy):
        super().__init__()
        self.api, self.folder = FakeApi(), folder
        self.api.put(kube.TRAINING_JOBS, training_job().to_manifest())
        self.api.put(kube.POLICIES, {"metadata": {"name": "default"}, "spec": policy})
        self.set_brakes()
        for index in range(4):
            body = pod(index)
            body["metadata"] |= OWN | {"ownerReferences": [{"name": "llama-1"}]}
            self.api.put(kube.PODS, body)
        self.restart_operator()

    def set_brakes(self, **data):
        metadata = {"namespace": "system", "name": BRAKES_CONFIG_MAP}
        self.api.put(kube.CONFIG_MAPS, {"metadata": metadata, "data": data})

    def restart_operator(self):
        self.cluster = cluster = Cluster(self.api, Scope(), lambda: self.now)
        self.brakes = Brakes(cluster, "system", BreakerLimits())
        state, archive = (
            ClusterStateReader(cluster, self.brakes, Prometheus(PrometheusSettings())),
            Archive(self.folder, 10**8, 10**8),
        )
        self.reconciler = JobReconciler(
            cluster, {}, Aggregators(None, "system"), state, archive, Instrumentation()
        )
        asyncio.run(cluster.list_everything())

    def report(self, rank, **telemetry):
        self.reconciler.ingest(
            Host(f"pod-{rank}", f"node-{rank}"), PodReport(pod_uid="", **telemetry), ()
        )

    def reconcile(self):
        async def reconcile():
            await self.brakes.refresh()
            await self.reconciler.reconcile(self.cluster[kube.TRAINING_JOBS].get("job-uid"))

        before = self.remediations
        asyncio.run(reconcile())
        self.job = TrainingJob.model_validate(self.api.of(kube.TRAINING_JOBS)[0])
        self.remediations = self.cluster.remediations_of(self.job)
        self.published = self.api.of(kube.PODS)[0]["metadata"]["annotations"].get(
            DIRECTIVE_ANNOTATION, ""
        )
        return self.remediations != before

    @property
    def story(self):
        return [event["reason"] for event in self.api.of(kube.EVENTS)]

    @property
    def writes(self):
        return sum(count for (method, _), count in self.api.calls.items() if method != "GET")


@pytest.fixture
def job(tmp_path):
    return ReconciledJob(tmp_path).run(14)


def test_a_slow_link_is_repaired_through_the_clusters_objects_and_then_nothing_is_written(job):
    job.delay(2, 60)
    job.run_until(lambda: job.status.health == "Mitigated").run(12)
    stored = Remediation.model_validate(*job.api.of(kube.REMEDIATIONS))
    assert (stored.phase, job.story[-1]) == ("Active", "RemedyActive")

    writes = job.writes
    assert job.run(20).writes == writes


def test_tokens_are_still_reviewed_while_the_lease_has_lapsed():
    api = FakeApi()
    api.may_write = lambda: False

    asyncio.run(api.create(kube.TOKEN_REVIEWS, {"metadata": {"name": "review"}}))
    with pytest.raises(ApiError, match="does not hold the Lease"):
        asyncio.run(api.create(kube.CONFIG_MAPS, {"metadata": OWN | {"name": "map"}}))


@pytest.mark.parametrize("writes", range(0, 14, 2))
def test_an_operator_that_loses_the_lease_between_any_two_writes_is_replaced(job, writes):
    limit = job.writes + writes
    job.api.may_write = lambda: job.writes < limit
    job.delay(2, 60)
    with pytest.raises(ApiError, match="does not hold the Lease"):
        job.run(40)
    assert job.writes == limit

    job.api.may_write = lambda: True
    job.restart_operator()
    assert job.run_until(lambda: job.status.health == "Mitigated").phases == ["Active"]
    assert job.directive.generation == 1


def unreadable_objects():
    job, bad_fabric = training_job().to_manifest(), fabric().to_manifest()
    job["metadata"] |= {"name": "later", "uid": "later-uid"}
    job["status"]["signals"] = ["FromALaterRelease"]
    bad_fabric["spec"]["paths"][0]["uplink"] = "eth1\u00a0"
    remediation = {"metadata": {"name": "llama-r1", **OWN}, "spec": {"remedy": "FromALaterRelease"}}
    policy = {"metadata": {"name": "later"}, "spec": {"leastGain": "plenty"}}
    return {
        kube.TRAINING_JOBS: job,
        kube.FABRICS: bad_fabric,
        kube.REMEDIATIONS: remediation,
        kube.POLICIES: policy,
    }


@pytest.mark.parametrize("kind", unreadable_objects(), ids=lambda kind: kind.name)
def test_an_unreadable_object_is_reported_and_holds_up_neither_a_pause_nor_a_repair(
    job, kind, caplog
):
    job.cluster[kind].put(job.api.put(kind, unreadable_objects()[kind]))
    job.set_brakes(paused="true")
    job.delay(2, 60)

    assert [r.reason for r in job.run(8).remediations] == ["Paused"]
    job.set_brakes()
    job.run_until(lambda: job.status.health == "Mitigated")
    assert caplog.text.count("Skipping") == 1
    assert REGISTRY.get_sample_value("paceline_unreadable_objects", {"kind": kind.name}) == 1


def test_a_worker_retries_a_failed_pass_and_tells_of_an_unreadable_object_once(job):
    class Flaky:
        passes = 0

        async def reconcile(self, body):
            self.passes += 1
            if self.passes == 1:
                raise RuntimeError
            job.cluster[kube.TRAINING_JOBS].drop(body)
            return 0

        async def close(self):
            closed.append(self.passes)

    async def run():
        async with asyncio.TaskGroup() as tasks:
            workers = Workers(job.cluster, kube.TRAINING_JOBS, Flaky, tasks, longest_retry_s=1)
            while not closed:
                workers.wake_all()
                await asyncio.sleep(0.01)
            job.cluster[kube.TRAINING_JOBS].drop(later)
            workers.wake_all()

    closed, later = [], job.api.put(kube.TRAINING_JOBS, unreadable_objects()[kube.TRAINING_JOBS])
    job.cluster[kube.TRAINING_JOBS].put(later)
    asyncio.run(run())

    assert (closed, job.story.count("Unreadable")) == ([2, 0], 1)


def test_spare_nodes_are_listed_ever_less_often_while_waiting_and_afresh_before_a_restart(tmp_path):
    job = ReconciledJob(tmp_path, remedies={"evacuate": {"restartCost": "5s"}}).run(14)
    ready = {"conditions": [{"type": "Ready", "status": "True"}], "allocatable": {"pods": "9"}}
    spare = job.api.put(kube.NODES, {"metadata": {"name": "spare"}, "spec": {}, "status": ready})
    job.slow_down([1], 2)
    job.run_until(lambda: job.phases == ["Proposed"])
    for _ in range(150):
        job.now += timedelta(seconds=20)
        job.run(1)
    assert job.api.calls["GET", kube.NODES.path()] < 30

    job.api.put(kube.NODES, spare | {"spec": {"unschedulable": True}})
    asyncio.run(
        job.cluster.patch(
            kube.REMEDIATIONS, *job.api.of(kube.REMEDIATIONS), {"spec": {"approved": True}}
        )
    )

    assert [r.reason for r in job.run(1).remediations] == ["NoSpareNode"]
    assert job.status.attempt == 1


def test_a_background_task_that_dies_takes_the_health_endpoint_with_it(job, monkeypatch):
    async def healthy(port):
        try:
            async with httpx.AsyncClient(trust_env=False) as client:
                return (await client.get(f"http://127.0.0.1:{port}/healthz")).is_success
        except httpx.TransportError:
            return False

    async def keep_up():
        seen.append(await healthy(port))
        raise RuntimeError("a bug")

    async def run():
        with pytest.raises(ExceptionGroup, match="TaskGroup"):
            await main.run_operator(settings)
        seen.append(await healthy(port))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, seen = listener.getsockname()[1], []
    job.api.objects.pop(kube.TRAINING_JOBS.path("team", "llama"))
    monkeypatch.setattr(main, "_connection", lambda: contextlib.nullcontext(job.api))
    monkeypatch.setattr(main, "_watch", lambda *_: asyncio.Event().wait())
    monkeypatch.setattr(main, "collect_garbage", asyncio.Event().wait)
    settings = main.Settings(
        **dict.fromkeys(main.Settings.__dataclass_fields__)
        | {"scope": Scope(), "breaker": BreakerLimits(), "namespace": "system"}
        | {"address": "127.0.0.1", "metrics_port": port, "report_port": 0}
        | {"archive": SimpleNamespace(read_folder=lambda: None)}
        | {"certificate": SimpleNamespace(keep_up=keep_up, context=None)}
    )
    asyncio.run(run())

    assert seen == [True, False]
