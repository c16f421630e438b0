"""Drives the lab and a TrainingJob from outside, with the commands that a user has."""

import gzip
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from paceline.api import Remediation, TrainingJob
from paceline.api.base import API_VERSION, ATTEMPT_LABEL, JOB_NAME_LABEL
from paceline.recording import entries
from paceline.recording.format_v1 import Stepped
from paceline_lab.cluster.startup import lack_of_privilege
from paceline_lab.demo.run import STEP_LINE
from paceline_lab.host import LabError, run, wait_until
from paceline_lab.install import NAMESPACE
from paceline_lab.kubectl import Kubectl
from paceline_lab.paths import EXAMPLE

LAB_COMMAND = Path(sys.executable).with_name("paceline-lab")
IDLE = "sh", "-c", "trap exit TERM; sleep 600 & wait"


def skip_without_privilege():
    if reason := lack_of_privilege():
        pytest.skip(reason)


@dataclass
class Lab:
    folder: Path

    @property
    def environment(self):
        return os.environ | {"PACELINE_LAB_DIR": str(self.folder)}

    def __call__(self, *arguments):
        return run(LAB_COMMAND, *map(str, arguments), env=self.environment)


def example_manifest(**spec):
    manifest = yaml.safe_load((EXAMPLE / "job.yaml").read_text())
    manifest["spec"] |= spec
    return manifest


def manifest_running(*command, nodes=2, **spec):
    manifest = example_manifest(nodes=nodes, instrument="torchrun" in command, **spec)
    manifest["spec"]["template"]["spec"]["containers"][0]["command"] = command
    return manifest


def named(name, manifest):
    """Its pods keep apart only from each other."""
    return json.loads(json.dumps(manifest).replace('"pipeline"', json.dumps(name)))


def pod_spec(manifest):
    return manifest["spec"]["template"]["spec"]


def bare_pod(name, spec, labels):
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def example_job(kubectl, example, *flags, edit=lambda spec: None):
    for manifest in yaml.safe_load_all(kubectl("kustomize", example)):
        if manifest["kind"] == "TrainingJob":
            manifest["spec"]["template"]["spec"]["containers"][0]["command"] += flags
            edit(manifest["spec"])
        kubectl.apply(manifest)
    job = Job(kubectl, example.name)
    job.wait_for_status(phase="Running")
    return job


def policy_manifest(name, **spec):
    kind = {"apiVersion": API_VERSION, "kind": "StragglerPolicy"}
    return kind | {"metadata": {"name": name}, "spec": spec}


def paceline(kubectl, *arguments, fails=False, piped=False):
    """Through kubectl, as its plugin. It gives what was printed: errors too, unless it is piped."""
    path = f"{LAB_COMMAND.parent}{os.pathsep}{os.environ['PATH']}"
    program, *flags = kubectl.command("kubectl")
    done = subprocess.run(
        [program, "paceline", *flags, *arguments],
        env=kubectl.environment | {"PATH": path, "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr
    assert fails in (None, done.returncode), done
    return done.stdout if piped else done.stdout + done.stderr


def operator_metric(kubectl, name, **labels):
    service = f"/api/v1/namespaces/{NAMESPACE}/services/paceline-operator:metrics"
    families = text_string_to_metric_families(kubectl("get", f"--raw={service}/proxy/metrics"))
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@contextmanager
def killed(cluster, kind, component):
    """Its pods get no time to tidy up, and no successor until the block ends."""
    system, workload = cluster.within(NAMESPACE), f"{kind}/paceline-{component}"
    selector = f"--selector=app.kubernetes.io/component={component}"

    def select_nodes(labels):
        patch = json.dumps({"spec": {"template": {"spec": {"nodeSelector": labels}}}})
        system("patch", workload, "--type=merge", f"--patch={patch}")

    select_nodes({"no-such": "node"})
    system("delete", "pods", selector, "--grace-period=1")
    running = "--field-selector=status.phase=Running"
    wait_until(f"no {component} runs", lambda: not system.items("pods", selector, running))
    try:
        yield
    finally:
        select_nodes(None)
        system("rollout", "status", workload, "--timeout=2m")


@dataclass
class Job:
    kubectl: Kubectl
    name: str = "pipeline"

    @classmethod
    def apply(cls, kubectl, manifest, *more_code):
        """The example's code is there for any manifest to run."""
        files = (f"--from-file={file}" for file in (*EXAMPLE.glob("*.py"), *more_code))
        if not kubectl.items("configmaps", "--field-selector=metadata.name=pipeline-code"):
            kubectl("create", "configmap", "pipeline-code", *files)
        kubectl.apply(manifest)
        return cls(kubectl, manifest["metadata"]["name"])

    def edit(self, **spec):
        patch = json.dumps({"spec": spec})
        self.kubectl("patch", "trainingjob", self.name, "--type=merge", f"--patch={patch}")

    @property
    def body(self):
        return self.kubectl.get("trainingjob", self.name)

    @property
    def status(self):
        return TrainingJob.model_validate(self.body).status

    @property
    def remediations(self):
        return list(map(Remediation.model_validate, self.kubectl.items("remediations")))

    @property
    def reasons(self):
        """Why each Remediation is in its phase."""
        return [r.status.reason for r in self.remediations if r.status]

    @property
    def story(self):
        events = self.kubectl.items("events", "--field-selector=involvedObject.kind=TrainingJob")
        return [event["reason"] for event in events]

    def condition(self, kind):
        return next((c for c in self.status.conditions if c.type == kind), None)

    def pods(self, attempt=1):
        selector = f"--selector={JOB_NAME_LABEL}={self.name},{ATTEMPT_LABEL}={attempt}"
        return self.kubectl.items("pods", selector)

    def nodes(self):
        return [pod["spec"]["nodeName"] for pod in self.pods()]

    def log(self, index, attempt=1):
        return self.kubectl("logs", self.pods(attempt)[index]["metadata"]["name"])

    def steps(self):
        return [int(number) for number, _, _ in STEP_LINE.findall(self.log(-1))]

    def recorded_steps(self, folder):
        """As its ranks reported them."""
        paceline(self.kubectl, "record", self.name, "--output", file := folder / "recording.gz")
        with gzip.open(file) as lines:
            stepped = (entry for entry in entries.read(lines) if isinstance(entry, Stepped))
            return [entries.from_stepped(entry).step for entry in stepped]

    def wait_for(self, what, condition, timeout_s=120, period_s=1):
        try:
            return wait_until(what, condition, timeout_s, period_s)
        except LabError as error:
            pytest.fail(f"{error}\n{self.kubectl('describe', 'pods,trainingjobs')}")

    def wait_for_status(self, **wanted):
        def reached():
            status = self.status
            return all(getattr(status, k) == v for k, v in wanted.items()) and status

        return self.wait_for(f"the status has {wanted}", reached)

    def wait_for_event(self, reason):
        self.wait_for(f"it is told that {reason}", lambda: reason in self.story)

    def wait_for_reasons(self, *reasons):
        self.wait_for(f"its Remediations are {reasons}", lambda: self.reasons == list(reasons))

    def wait_for_steps(self, count):
        enough = len(self.steps()) + count
        self.wait_for(f"{count} more steps have run", lambda: len(self.steps()) >= enough)

    def assert_never_interrupted(self):
        steps = self.steps()
        assert steps == list(range(len(steps)))
        assert (self.status.phase, self.status.restarts) == ("Running", 0)
        containers = [c for pod in self.pods() for c in pod["status"]["containerStatuses"]]
        assert [container["restartCount"] for container in containers] == [0] * self.body["spec"][
            "nodes"
        ]
