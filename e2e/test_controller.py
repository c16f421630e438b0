"""The operator against a real API server with no nodes."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest
import yaml

from harness import IDLE, LAB_COMMAND, Job, bare_pod, manifest_running, named, paceline, pod_spec
from manifests import job_around, public_templates
from paceline import kube
from paceline_lab.host import peak_mib, run, succeeds, wait_until
from paceline_lab.install import NAMESPACE
from paceline_lab.paths import CHART
from paceline_lab.relay import relay
from stand_ins import finish, new_tenant, pending_job, report_steps, running_job, start


def wait_for_a_pass(control_plane):
    """By the time a new job has its pods, every older one has been looked at."""
    pending_job(new_tenant(control_plane))


@dataclass
class Proxy:
    """A connection that carries anything while it is stalled stays open, and deaf for good."""

    url: str
    stalled: bool = False
    chunks: int = 0

    def delay_s(self):
        self.chunks += 1
        return 3600 * self.stalled


@pytest.fixture
def proxy(control_plane, operator):
    """The operator reaches the API server through it."""
    config = json.loads(control_plane.kubectl.kubeconfig.read_text())
    server, ended = urlsplit(config["clusters"][0]["cluster"]["server"]), threading.Event()

    async def serve():
        carrying = asyncio.create_task(relay(door, (server.hostname, server.port), proxy.delay_s))
        await asyncio.to_thread(ended.wait)
        carrying.cancel()

    with socket.create_server(("127.0.0.1", 0)) as door, ThreadPoolExecutor() as threads:
        proxy = Proxy(f"https://127.0.0.1:{door.getsockname()[1]}")
        threads.submit(asyncio.run, serve())
        try:
            operator.kill()
            operator.start(server=proxy.url)
            yield proxy
        finally:
            operator.kill()
            ended.set()


def test_each_crd_can_be_applied_from_the_client(control_plane, pytestconfig):
    control_plane.kubectl("apply", "--filename", pytestconfig.rootpath / "crds")

    copies = [crd["metadata"]["annotations"] for crd in control_plane.kubectl.items("crds")]
    assert ["kubectl.kubernetes.io/last-applied-configuration" in c for c in copies] == [True] * 5


def test_a_multus_annotation_a_label_and_an_rdma_resource_reach_the_pod(tenant, operator):
    template = manifest_running(*IDLE)["spec"]["template"]
    networks, limits = {"k8s.v1.cni.cncf.io/networks": "roce-1,roce-2"}, {"rdma/roce": "2"}
    template["metadata"] = {"labels": {"team": "vision"}, "annotations": networks}
    template["spec"]["containers"][0]["resources"] = {"limits": limits}

    pod, _ = pending_job(tenant, template=template).pods()

    assert networks.items() <= pod["metadata"]["annotations"].items()
    assert pod["metadata"]["labels"]["team"] == "vision"
    assert pod["spec"]["containers"][0]["resources"]["limits"] == limits


def test_the_server_takes_what_is_rendered_of_public_templates_as_the_operator_makes_it(
    tenant, operator
):
    for name, template in public_templates():
        manifest = job_around(template, name)
        job = Job.apply(tenant, manifest)
        stored = yaml.safe_dump(job.body)
        rendered = run(LAB_COMMAND.with_name("paceline"), "render", "-", stdin=stored)
        selector = f"--selector=paceline.dev/job-uid={job.body['metadata']['uid']}"
        (made,) = job.wait_for("it has its Job", lambda s=selector: tenant.items("jobs", s))
        _, batch_job = yaml.safe_load_all(rendered)
        batch_job["metadata"]["name"] = "rendered"

        check = "create", "--dry-run=server", "--validate=strict", "--output=json", "--filename=-"
        taken = json.loads(tenant(*check, stdin=json.dumps(batch_job)))

        assert pod_spec(taken) == pod_spec(made), name


@pytest.mark.parametrize(("code", "phase"), [(0, "Succeeded"), (1, "Failed")])
def test_a_job_that_has_ended_never_runs_again(control_plane, tenant, operator, code, phase):
    job = running_job(tenant, restartLimit=0)
    for pod in job.pods():
        finish(tenant, pod, code)
    ended = job.wait_for_status(phase=phase)

    tenant("delete", "jobs,services,pods", "--all")
    operator.kill()
    operator.start()
    wait_for_a_pass(control_plane)

    assert (tenant.items("jobs,services,pods"), job.status) == ([], ended)


def test_a_ttl_fires_and_not_before_it_is_due_also_across_a_restart(tenant, operator):
    job = running_job(tenant, ttlAfterFinished="10s")
    for pod in job.pods():
        finish(tenant, pod, 0)
    due = job.wait_for_status(phase="Succeeded").completion_time + timedelta(seconds=10)

    operator.kill()
    operator.start()
    wait_until("it is deleted", lambda: not tenant.items("trainingjobs"))

    assert due <= datetime.now(UTC)


def test_writes_that_race_lose_nothing(tenant, operator):
    job, done = pending_job(tenant), threading.Event()

    def outdate_the_operators_copy():
        while not done.is_set():
            tenant("annotate", "trainingjob", job.name, "--overwrite", f"at={datetime.now(UTC)}")

    with ThreadPoolExecutor() as threads:
        rival = threads.submit(outdate_the_operators_copy)
        try:
            for pod in job.pods():
                start(tenant, pod)
            job.wait_for_status(phase="Running")
            report_steps(operator, job, range(30))
            job.wait_for_status(health="Healthy")
            report_steps(operator, job, range(30, 40), late_rank=1)
            job.edit(policy="absent")
            job.wait_for_event("PolicyMissing")
            status = job.wait_for_status(health="Degraded")
        finally:
            done.set()
    rival.result()
    holds = {condition.type: condition.status for condition in status.conditions}
    assert holds == {
        "Running": "True",
        "Healthy": "False",
        "PolicyFound": "False",
        "NodesTrusted": "True",
    }


def test_an_idle_job_causes_no_write(control_plane, tenant, operator):
    job = running_job(tenant)
    version = job.body["metadata"]["resourceVersion"]
    operator.kill()
    operator.start()
    wait_for_a_pass(control_plane)
    assert job.body["metadata"]["resourceVersion"] == version


def test_with_the_operator_stopped_a_jobs_whole_namespace_can_be_deleted(tenant, operator):
    job = pending_job(tenant)
    job.wait_for_status(ready="0/2")
    operator.kill()

    tenant("delete", "namespace", tenant.namespace, "--timeout=90s")

    assert tenant.items("trainingjobs,jobs,pods") == []


def test_two_releases_share_a_cluster_by_namespaces(control_plane, tenant, operator):
    other, system = new_tenant(control_plane), control_plane.kubectl.within(NAMESPACE)
    second = "--create-namespace", "--no-hooks", "--set=primary=false"
    upgrade = "upgrade", "paceline", CHART, "--no-hooks"
    operator.kill()
    system.helm(*upgrade, f"--set=namespaces={{{tenant.namespace}}}")
    try:
        theirs = f"--set=namespaces={{{other.namespace}}}"
        system.within("second").helm("install", "second", CHART, *second, theirs)
        operator.start(f"--watch={tenant.namespace}")
        left_alone = Job.apply(other, manifest_running(*IDLE))

        running_job(tenant)

        assert "status" not in left_alone.body
        account = f"--as=system:serviceaccount:{NAMESPACE}:paceline-operator"
        may_list = [succeeds(lambda k=k: k("get", "pods", account)) for k in (other, system)]
        assert may_list == [False, True], "its own namespace has the aggregators"
        assert "Choose one with --paceline-namespace" in paceline(
            tenant, "pause", "--all", fails=True
        )
        assert "pipeline" in paceline(tenant, "status")
    finally:
        system.within("second").helm("uninstall", "second", "--ignore-not-found")
        system.helm(*upgrade, "--reset-values")


@pytest.mark.slow
def test_a_watch_that_goes_deaf_is_made_anew_and_the_gap_shows(
    control_plane, tenant, operator, proxy
):
    wait_for_a_pass(control_plane)
    proxy.stalled = True
    job = Job.apply(tenant, manifest_running(*IDLE))
    assert "status" not in job.body
    proxy.stalled = False

    job.wait_for("it has its pods", job.pods, timeout_s=90)

    assert operator.metric("paceline_watch_lag_seconds", kind="TrainingJob") > 30


@pytest.mark.slow
def test_ten_thousand_unrelated_pods_never_reach_the_operator(
    control_plane, tenant, operator, proxy
):
    async def make_pods():
        api = await kube.Kube.connect(kubeconfig=str(tenant.kubeconfig))
        spec = {"containers": [{"name": "web", "image": "web"}]}
        pods = [bare_pod(f"web-{number}", spec, {"app": "web"}) for number in range(10_000)]
        for pod in pods:
            pod["metadata"]["namespace"] = tenant.namespace
        await asyncio.gather(*(api.create(kube.PODS, pod) for pod in pods))
        await api.close()

    def memory_after_a_job(name):
        job = Job.apply(tenant, named(name, manifest_running(*IDLE)))
        job.wait_for_status(ready="0/2")
        return peak_mib(control_plane.ledger.pid("operator"))

    before_mib, chunks = memory_after_a_job("before"), proxy.chunks

    asyncio.run(make_pods())

    assert proxy.chunks - chunks < 1000, "the server filters the watch"
    assert memory_after_a_job("watched") < 1.1 * before_mib
    operator.kill()
    operator.start()
    assert memory_after_a_job("listed") < 1.1 * before_mib
