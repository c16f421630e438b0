"""Installs Paceline, as its README tells users to."""

from paceline_lab.kubectl import Kubectl
from paceline_lab.paths import CHART

NAMESPACE = "paceline-system"


def install_paceline(kubectl: Kubectl, *helm_flags: str) -> None:
    system = kubectl.within(NAMESPACE)
    system.create_namespace("privileged")  # the agent mounts the kubelet's pods folder
    system.helm("upgrade", "--install", "paceline", CHART, "--wait", "--timeout=4m", *helm_flags)
