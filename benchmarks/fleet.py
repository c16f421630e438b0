"""Stands in for a large cluster's scheduler, kubelets and agents. Tokens and reports are real."""

import asyncio
import json
import random
import ssl
import time
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from paceline import kube
from paceline.api.base import API_VERSION, JOB_NAME_LABEL, Manifest
from paceline.telemetry.codec import REPORT_HEADERS, compress_report
from paceline.telemetry.summary import is_uneventful
from paceline.wire.channels import REPORT_ROUTE, TOKEN_AUDIENCE
from paceline.wire.reports import REPORT_PERIOD_S, Report
from paceline.workload.pods import rank_order
from paceline_lab.cluster.nodeless import LocalOperator
from paceline_lab.install import NAMESPACE
from simulated_ranks import RANKS_A_NODE, SimulatedRanks

_RUNNING = {
    "phase": "Running",
    "containerStatuses": [
        {"name": "trainer", "image": "trainer", "imageID": "", "ready": True, "restartCount": 0}
        | {"state": {"running": {}}}
    ],
}


@dataclass(frozen=True)
class Member:
    node: str
    pod: Manifest
    token: str


@dataclass
class Gang:
    name: str
    members: list[Member]
    job: SimulatedRanks


def job_manifest(name: str, nodes: int, template: Manifest) -> Manifest:
    spec = {"nodes": nodes, "processesPerNode": RANKS_A_NODE, "template": template}
    metadata = {"name": name, "namespace": "default"}
    return {"apiVersion": API_VERSION, "kind": "TrainingJob", "metadata": metadata, "spec": spec}


async def start_gang(api: kube.Kube, name: str, nodes: int, template: Manifest) -> Gang:
    """Applies the job, and has each of its pods run on a new node."""
    await api.create(kube.TRAINING_JOBS, job_manifest(name, nodes, template))
    scope = kube.PODS, f"{JOB_NAME_LABEL}={name}", "default"
    while len(pods := (await api.list_all(*scope))["items"]) < nodes:  # noqa: ASYNC110
        await asyncio.sleep(0.5 + nodes / 500)
    places = enumerate(sorted(pods, key=rank_order))
    return Gang(
        name,
        await asyncio.gather(*(_run(api, p, f"{name}-node-{n}") for n, p in places)),
        SimulatedRanks(nodes),
    )


async def _run(api: kube.Kube, pod: Manifest, node: str) -> Member:
    await api.create(kube.NODES, {"metadata": {"name": node}})
    name = pod["metadata"]["name"]
    binding = {"metadata": {"name": name, "namespace": "default"}, "target": {"name": node}}
    await api.create(kube.Kind("v1", "Binding", "bindings"), binding)
    await api.patch(
        kube.Kind("v1", "Pod", f"pods/{name}"), _in("default", "status"), {"status": _RUNNING}
    )
    claim = {"audiences": [TOKEN_AUDIENCE], "expirationSeconds": 7200}
    claim |= {"boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": node}}
    request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": claim}
    tokens = kube.Kind("v1", "", "serviceaccounts/paceline-agent/token")
    granted = await api.create(tokens, request | _in(NAMESPACE, "paceline-agent"))
    return Member(node, pod, granted["status"]["token"])


def _in(namespace: str, name: str) -> Manifest:
    return {"metadata": {"namespace": namespace, "name": name}}


class Agents:
    """Each keeps one TLS connection, and sends the request that a real one would."""

    def __init__(self, operator: LocalOperator) -> None:
        self._url = urlsplit(operator.url)
        self._tls = ssl.create_default_context(cafile=operator.ca)
        self._tasks: list[asyncio.Task[None]] = []
        self.turns = 0
        """An agent takes its next one only when its last report has been answered."""
        self.held_back = 0
        """Reports that the operator has refused, or answered with a request for fewer steps."""

    def start(self, gang: Gang) -> None:
        self._tasks += (asyncio.create_task(self._run(gang, n)) for n in range(len(gang.members)))

    def check(self) -> None:
        """Raises if any report was not accepted."""
        for task in self._tasks:
            if task.done():
                task.result()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, gang: Gang, index: int) -> None:
        member, sent, skipped = gang.members[index], 0, True
        headers = {"Host": self._url.netloc, "Authorization": f"Bearer {member.token}"}
        headers |= {"Accept-Encoding": "identity", "User-Agent": "simulated", **REPORT_HEADERS}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"POST {REPORT_ROUTE} HTTP/1.1\r\n{lines}Content-Length: ".encode()
        due = time.monotonic() + random.random() * REPORT_PERIOD_S
        await asyncio.sleep(due - time.monotonic())
        connect = partial(
            asyncio.open_connection, self._url.hostname, self._url.port, ssl=self._tls
        )
        reader, writer = await connect()
        try:
            while True:
                gang.job.advance(time.monotonic())
                news, sent = range(sent, len(gang.job.steps)), len(gang.job.steps)
                part = gang.job.report(index, news, member.pod["metadata"]["uid"])
                report = Report(pods=(part,))
                if not (skipped := not skipped and is_uneventful(report)):
                    body = compress_report(report)
                    writer.write(b"%s%d\r\n\r\n%s" % (head, len(body), body))
                    answer = await reader.readuntil(b"\r\n\r\n")
                    length = int(answer.partition(b"Length: ")[2].split()[0])
                    reply = await reader.readexactly(length)
                    if answer.startswith(b"HTTP/1.1 200"):
                        gang.job.sampler.least_stride = stride = json.loads(reply)["stride"]
                        self.held_back += stride > 1
                    elif answer.startswith(b"HTTP/1.1 503"):
                        self.held_back += 1
                    else:
                        raise SystemExit(f"{member.node} was answered: {answer.decode()}")
                    if b"Connection: close" in answer:
                        writer.close()
                        reader, writer = await connect()
                self.turns += 1
                due = max(due + REPORT_PERIOD_S, time.monotonic())
                await asyncio.sleep(due - time.monotonic())
        finally:
            writer.close()
