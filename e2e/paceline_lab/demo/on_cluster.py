"""The demo on a lab of its own, with Paceline installed and the job applied as a user would."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import yaml

from paceline.api import Remediation, TrainingJob
from paceline.api.base import Event, Manifest
from paceline_lab import paths
from paceline_lab.cluster import faults, startup
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import NODES, SPINES
from paceline_lab.demo.run import STAGES, JobState, StepLog
from paceline_lab.demo.script import SPINE_MEGABITS
from paceline_lab.demo.view import View
from paceline_lab.host import LabError
from paceline_lab.install import install_paceline
from paceline_lab.janitor import Janitor
from paceline_lab.kubectl import Kubectl
from paceline_lab.ledger import Ledger
from paceline_lab.tools import fetch_tools

_REFRESH_S = 1.0


class ClusterTestbed:
    def __init__(self, site: Site, kubectl: Kubectl, pods: list[Manifest], log: Path) -> None:
        self.site, self._kubectl = site, kubectl
        self._pods_seen: set[str] = set()
        self.hosts: list[str] = [pod["spec"]["nodeName"] for pod in pods]
        self.log = StepLog(log)
        # kubectl takes a while, and steps must be noticed as they end.
        self._reader = ThreadPoolExecutor(max_workers=1)
        self._state = JobState()
        self._reading, self._asked_at = self._reader.submit(self._read), time.monotonic()

    def observe(self) -> JobState:
        if self._reading.done():
            self._state = self._reading.result()
            if time.monotonic() - self._asked_at >= _REFRESH_S:
                self._reading, self._asked_at = self._reader.submit(self._read), time.monotonic()
        return self._state

    def delay_link(self, stages: tuple[int, int], ms: float) -> None:
        faults.delay(self.site, self.hosts[stages[0]], self.hosts[stages[1]], ms)

    def delete_job(self) -> None:
        self._reading.result()
        self._kubectl("delete", "trainingjobs", "--all", "--cascade=foreground")
        self.site.ledger.kill(self._kubectl.namespace)

    def all_logs(self) -> str:
        pods = _running_pods(self._kubectl)
        return "".join(self._kubectl("logs", pod["metadata"]["name"]) for pod in pods)

    def _read(self) -> JobState:
        of_kind = defaultdict(list)
        for item in self._kubectl.items("trainingjobs,remediations,events,pods"):
            of_kind[item["kind"]].append(item)
        self._pods_seen |= {pod["metadata"]["uid"] for pod in of_kind["Pod"]}
        containers = (c for pod in of_kind["Pod"] for c in pod["status"]["containerStatuses"])
        return JobState(
            status=TrainingJob.model_validate(of_kind["TrainingJob"][0]).status,
            remediations=tuple(map(Remediation.model_validate, of_kind["Remediation"])),
            events=tuple(
                Event(event["reason"], event["message"], event["type"] == "Warning")
                for event in of_kind["Event"]
                if event["involvedObject"]["kind"] == "TrainingJob"
            ),
            restarts=len(self._pods_seen) - STAGES + sum(c["restartCount"] for c in containers),
        )


@contextmanager
def cluster_testbed(
    view: View, flags: Sequence[str] = (), edit: Callable[[Manifest], object] = id
) -> Iterator[ClusterTestbed]:
    if not view.script.example.exists():
        raise LabError(
            "this scenario needs a checkout, whose tests let the framework run on a CPU."
        )
    with demo_cluster(view) as site:
        yield start_job(site, view, "training", flags, edit)


@contextmanager
def demo_cluster(view: View) -> Iterator[Site]:
    """A lab with Paceline installed, and no job yet."""
    site = Site(paths.cache_folder() / f"demo-{os.getpid()}")
    startup.prepare_host(site.folder)
    view.introduce("on a real Kubernetes cluster")
    fetch_tools(view.tell)
    Ledger.create(site.folder)
    with Janitor(site.folder):
        view.tell(f"Starting {len(NODES)} nodes, joined by {len(SPINES)} spines.")
        startup.start_cluster(site)
        view.tell("Installing Paceline with Helm.")
        install_paceline(site.kubectl, *view.script.helm_flags)
        if view.script.limits_spines:
            view.tell(f"Limiting the spines' ports to {SPINE_MEGABITS} Mbit/s.")
            for spine in SPINES:
                faults.throttle_spine(site, spine, SPINE_MEGABITS)
        yield site


def start_job(
    site: Site,
    view: View,
    namespace: str,
    flags: Sequence[str] = (),
    edit: Callable[[Manifest], object] = id,
) -> ClusterTestbed:
    view.tell("Applying the TrainingJob.")
    kubectl = site.kubectl.within(namespace)
    kubectl.create_namespace("restricted")
    for manifest in yaml.safe_load_all(kubectl("kustomize", view.script.example)):
        if manifest["kind"] == "TrainingJob":
            manifest["spec"]["template"]["spec"]["containers"][0]["command"] += flags
            view.script.prepare(manifest["spec"])
            edit(manifest["spec"])
        kubectl.apply(manifest)
    site.wait_until("the job's pods run", lambda: len(_running_pods(kubectl)) == STAGES)

    pods = _running_pods(kubectl)
    follow = [*kubectl.command("kubectl"), "logs", "--follow", pods[-1]["metadata"]["name"]]
    site.ledger.start(namespace, follow, kubectl.environment)
    return ClusterTestbed(site, kubectl, pods, site.ledger.log(namespace))


def _running_pods(kubectl: Kubectl) -> list[Manifest]:
    """By stage: a pod's name holds its index."""
    return kubectl.items("pods", "--field-selector=status.phase=Running")
