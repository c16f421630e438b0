"""From the first release to this one, under a running job, and then to a standby."""

import signal
import subprocess

import pytest
import yaml

from harness import Job, pod_spec
from paceline_lab.cluster import outages
from paceline_lab.cluster.site import Site
from paceline_lab.install import NAMESPACE, install_paceline
from paceline_lab.paths import CHART

FIRST_RELEASE = "81b9d6e"


@pytest.fixture
def first_release(tmp_path):
    archive = tmp_path / "first.tar"
    export = "git", "-C", CHART.parents[1], "archive", f"--output={archive}", FIRST_RELEASE
    if subprocess.run(export).returncode:
        pytest.skip("it needs the repository's history")
    (tree := tmp_path / "first").mkdir()
    subprocess.run(("tar", "--extract", "--file", archive, "--directory", tree), check=True)
    return tree


@pytest.mark.slow
def test_an_upgrade_and_a_failover_disturb_no_job_of_the_first_release(
    first_release, image, lab, cluster, kubectl, fault
):
    sources = (f for part in ("operator", "agents") for f in (first_release / part).rglob("*.*"))
    files = {f"/first/{f.relative_to(first_release)}": f.read_bytes() for f in sources}
    tag = image("first", files=files, variables=["PYTHONPATH=/first/operator:/first/agents"])
    old_image = f"--set=image.repository={tag.rpartition(':')[0]}", "--set=image.tag=test"
    system, site = cluster.within(NAMESPACE), Site(lab.folder)
    try:
        system.helm("uninstall", "paceline", "--wait")
        system.helm("install", "paceline", first_release / "charts/paceline", "--wait", *old_image)
        for manifest in yaml.safe_load_all(
            kubectl("kustomize", first_release / "examples/pipeline")
        ):
            if manifest["kind"] == "TrainingJob":
                pod_spec(manifest)["containers"][0]["image"] = tag
            kubectl.apply(manifest)
        job = Job(kubectl)
        job.wait_for_status(health="Healthy")
        fault("delay", *job.nodes()[2:], "60ms")
        job.wait_for_status(health="Mitigated")

        install_paceline(cluster, "--reset-values", "--set=operator.replicas=2")
        system("set", "image", "daemonset/paceline-agent", f"agent={tag}")
        system("rollout", "status", "daemonset/paceline-agent", "--timeout=3m")
        job.wait_for_steps(5)
        job.wait_for_status(health="Mitigated")
        assert (job.reasons, job.log(0).count("switching")) == (["Verified"], 1)

        outages.signal_operator(site, frozen := outages.leader(site), signal.SIGSTOP)
        fault("clear")
        job.wait_for_status(health="Healthy", remedy=None)
        leader = outages.leader(site)
        outages.signal_operator(site, frozen, signal.SIGCONT)
        assert f"{leader} has taken over" in system("logs", frozen, "--follow")

        fault("delay", *job.nodes()[:2], "60ms")
        job.wait_for_reasons("CauseGone", "Verified")
        job.assert_never_interrupted()
    finally:
        system.helm("uninstall", "paceline", "--wait", "--ignore-not-found")
        install_paceline(cluster, "--reset-values")
