"""Does by hand what a scheduler, a kubelet and an agent would, on a control plane with no nodes."""

import json
import secrets
import ssl

import httpx

from harness import IDLE, Job, manifest_running
from paceline.telemetry.codec import encode_report
from paceline.wire.channels import REPORT_ROUTE, TOKEN_AUDIENCE
from paceline.wire.records import Heartbeat, Wait
from paceline.wire.reports import PodReport, Report
from paceline_lab.host import wait_until
from paceline_lab.install import NAMESPACE

STEP_MS = 20_000
"""A report is fresh for three steps, which a test on a busy machine may need."""


def new_tenant(site):
    kubectl = site.kubectl.within(f"test-{secrets.token_hex(3)}")
    kubectl.create_namespace("privileged")
    wait_until("pods can be made", lambda: kubectl.items("serviceaccounts"))
    return kubectl


def pending_job(kubectl, **spec):
    job = Job.apply(kubectl, manifest_running(*IDLE, **spec))
    job.wait_for("it has its pods", lambda: len(job.pods()) == 2, period_s=0.2)
    return job


def running_job(kubectl, **spec):
    job = pending_job(kubectl, **spec)
    for pod in job.pods():
        start(kubectl, pod)
    job.wait_for_status(phase="Running")
    return job


def start(kubectl, pod):
    """On a new node, which has the pod's name."""
    name = {"name": pod["metadata"]["name"]}
    kubectl.apply({"apiVersion": "v1", "kind": "Node", "metadata": name})
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": name, "target": name}
    kubectl("create", "--filename=-", stdin=json.dumps(binding))
    _set_status(kubectl, pod, "Running", {"running": {}})


def finish(kubectl, pod, code):
    _set_status(kubectl, pod, "Failed" if code else "Succeeded", {"terminated": {"exitCode": code}})


def _set_status(kubectl, pod, phase, state):
    trainer = {"name": "trainer", "image": "trainer", "imageID": "", "restartCount": 0}
    status = {"phase": phase, "containerStatuses": [trainer | {"ready": False, "state": state}]}
    patch = "--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}"
    kubectl("patch", "pod", pod["metadata"]["name"], *patch)


def agent_token(kubectl, pod):
    """That of the agent on this pod's node."""
    bound = "--bound-object-kind=Node", f"--bound-object-name={pod['metadata']['name']}"
    request = "create", "token", "paceline-agent", f"--audience={TOKEN_AUDIENCE}", *bound
    return kubectl.within(NAMESPACE)(*request).strip()


def steps_report(pod, rank, steps, late_rank=None):
    """As one of two ranks under `observe()`. A late one makes a step half as long again."""
    late_ms = 0 if late_rank is None else STEP_MS / 2
    waited_ms = 30 if rank == late_rank else 30 + late_ms
    heartbeats = tuple(
        Heartbeat(
            run="0.0",
            rank=rank,
            world_size=2,
            pid=1,
            steps_done=step + 1,
            step_ms=STEP_MS + late_ms,
            waits=(Wait("world", "all_reduce", rank, 2, waited_ms, waited_ms),),
        )
        for step in steps
    )
    return Report(pods=(PodReport(pod_uid=pod["metadata"]["uid"], pulses=heartbeats),))


def post(operator, token, report):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    with httpx.Client(
        verify=ssl.create_default_context(cafile=operator.ca), trust_env=False
    ) as client:
        return client.post(
            operator.url + REPORT_ROUTE, content=encode_report(report), headers=headers
        )


def report_steps(operator, job, steps, late_rank=None):
    for rank, pod in enumerate(job.pods()):
        report = steps_report(pod, rank, steps, late_rank)
        post(operator, agent_token(job.kubectl, pod), report).raise_for_status()
