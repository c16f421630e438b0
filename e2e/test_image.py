"""The Dockerfile's own image. In the lab's thin one, no missing dependency could show."""

import os
import shutil

import pytest

from harness import Job, paceline
from paceline_lab.cluster.node import PLAIN_RUNTIME
from paceline_lab.host import run
from paceline_lab.install import NAMESPACE, install_paceline
from paceline_lab.paths import EXAMPLE

BASE, IMAGE = os.environ.get("PACELINE_BASE_IMAGE"), "localhost/paceline-built"
IMPORT_EVERYTHING = """
import importlib.util, os, pkgutil, shutil, paceline, paceline_agent
for package in paceline, paceline_agent:
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
print(os.getuid(), importlib.util.find_spec("torch"), bool(shutil.which("ip")))
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (BASE and shutil.which("buildah")), reason="it needs buildah and PACELINE_BASE_IMAGE"
    ),
]


@pytest.fixture
def built_install(lab, cluster, tmp_path, pytestconfig):
    image, archive = f"{IMAGE}:test", tmp_path / "image.tar"
    flags = "--isolation=chroot", "--pull-never", f"--build-arg=BASE={BASE}", f"--tag={image}"
    run("buildah", "build", *flags, pytestconfig.rootpath)
    run("buildah", "push", image, f"docker-archive:{archive}:{image}")
    run("buildah", "rmi", image)
    lab("load", archive)
    archive.unlink()
    values = f"image.repository={IMAGE},image.tag=test,runtimeClassName={PLAIN_RUNTIME}"
    install_paceline(cluster, f"--set={values},aggregator.replicas=1")
    yield cluster.within(NAMESPACE)
    install_paceline(cluster, "--reset-values")


@pytest.mark.timeout(1200)
def test_the_chart_repairs_a_job_from_the_built_image(built_install, kubectl, fault):
    inside = "exec", "deployment/paceline-operator", "--", "python", "-c", IMPORT_EVERYTHING
    assert built_install(*inside) == "65532 None True\n"

    kubectl("apply", "--kustomize", EXAMPLE)
    job = Job(kubectl)
    job.wait_for_status(health="Healthy")
    fault("delay", *job.nodes()[2:], "60ms")

    job.wait_for_status(health="Mitigated")
    assert "4 of 4 are reporting" in paceline(kubectl, "doctor")
    assert {pod["spec"]["runtimeClassName"] for pod in built_install.items("pods")} == {"plain"}
