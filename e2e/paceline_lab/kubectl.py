"""kubectl and Helm, bound to one cluster. The lab works as a user would, through these two."""

import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from paceline.api.base import Manifest
from paceline_lab.host import Argument, LabError, run
from paceline_lab.tools import cached_tools


@dataclass(frozen=True)
class Kubectl:
    kubeconfig: Path
    scratch: Path
    """For the clients' caches, which would otherwise be left in the user's home."""
    namespace: str = "default"

    def within(self, namespace: str) -> Self:
        return replace(self, namespace=namespace)

    def __call__(self, *arguments: Argument, stdin: str = "") -> str:
        return run(*self.command("kubectl"), *arguments, stdin=stdin, env=self.environment)

    def helm(self, *arguments: Argument) -> str:
        return run(*self.command("helm"), *arguments, env=self.environment)

    def get(self, *arguments: str) -> Manifest:
        return dict(json.loads(self("get", *arguments, "--output=json")))

    def items(self, *arguments: str) -> list[Manifest]:
        return list(self.get(*arguments)["items"])

    def apply(self, manifest: Manifest) -> None:
        self("apply", "--filename=-", stdin=json.dumps(manifest))

    def create_namespace(self, pod_security: str) -> None:
        labels = {"pod-security.kubernetes.io/enforce": pod_security}
        metadata = {"name": self.namespace, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    def command(self, name: str) -> list[Argument]:
        chosen = os.environ.get(f"PACELINE_{name.upper()}")
        program = chosen or shutil.which(name, path=cached_tools().clients) or shutil.which(name)
        if program is None:
            raise LabError(f"there is no {name} here. `paceline-lab tools` fetches it.")
        return [program, f"--kubeconfig={self.kubeconfig}", f"--namespace={self.namespace}"]

    @property
    def environment(self) -> dict[str, str]:
        caches = "KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"
        return {**os.environ, **dict.fromkeys(caches, str(self.scratch))}
