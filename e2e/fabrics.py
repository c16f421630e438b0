"""Drives a Fabric, and a job across it, with the commands that a user has."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from harness import example_job
from paceline.api import Fabric
from paceline_lab.host import LabError, run, wait_until
from paceline_lab.kubectl import Kubectl
from paceline_lab.paths import ALL_REDUCE_EXAMPLE, FABRIC_EXAMPLES

STEERING = "--set=drivers.linux.enabled=true"


def fabric_manifest(example="linux", **spec):
    manifest = yaml.safe_load((FABRIC_EXAMPLES / f"{example}.yaml").read_text())
    manifest["spec"]["limits"] |= {"holdSeconds": 2} | spec.pop("limits", {})
    manifest["spec"] |= spec
    return manifest


def all_reduce_job(kubectl, edit=lambda spec: None):
    job = example_job(kubectl, ALL_REDUCE_EXAMPLE, edit=edit)
    job.wait_for_steps(2)
    return job


@dataclass
class LiveFabric:
    kubectl: Kubectl
    name: str = "lab"

    @classmethod
    def apply(cls, kubectl, manifest):
        kubectl.apply(manifest)
        return cls(kubectl, manifest["metadata"]["name"])

    @property
    def status(self):
        return Fabric.model_validate(self.kubectl.get("fabric", self.name)).status

    def edit(self, **spec):
        self.kubectl("patch", "fabric", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def shown(self):
        environment = self.kubectl.environment | {"KUBECONFIG": str(self.kubectl.kubeconfig)}
        command = Path(sys.executable).with_name("paceline"), "fabric", self.name
        return " ".join(run(*command, env=environment).split())

    def wait_for(self, what, condition):
        try:
            return wait_until(what, lambda: condition(s := self.status) and s, period_s=1)
        except LabError as error:
            pytest.fail(f"{error}\n{self.kubectl('describe', 'fabrics')}")

    def wait_for_reason(self, kind, reason):
        def reached(status):
            return (condition := status.condition(kind)) and condition.reason == reason

        return self.wait_for(f"{kind} is {reason}", reached).condition(kind)

    def wait_for_cut(self, path):
        status = self.wait_for(f"{path} is cut", lambda s: s.applied.weight(path) < 100)
        return next(fault for fault in status.faults if (fault.path, fault.nodes) == (path, ()))

    def wait_until_restored(self):
        self.wait_for("all is restored", lambda status: status.restored and not status.faults)
