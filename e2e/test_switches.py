"""The drivers that act beyond the nodes: BGP on real FRR, and a site's controller."""

import subprocess
import sys

import pytest

from fabrics import LiveFabric, all_reduce_job, fabric_manifest
from harness import Lab, skip_without_privilege
from paceline_lab.cluster import routes
from paceline_lab.cluster.leaves import spine_weights
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import CONTROL_IP, CONTROL_PLANE, NODES, SPINES
from paceline_lab.host import run, wait_until
from paceline_lab.install import NAMESPACE, install_paceline
from paceline_lab.janitor import Janitor

pytestmark = pytest.mark.slow


def install_with(kubectl, driver, secret_folder, *flags):
    system = kubectl.within(NAMESPACE)
    system.create_namespace("privileged")
    system("create", "secret", "generic", f"paceline-{driver}", f"--from-file={secret_folder}")
    install_paceline(kubectl, f"--set=drivers.{driver}.enabled=true", *flags)


def test_frr_moves_a_job_behind_leaves_off_a_bad_spine(tmp_path):
    skip_without_privilege()
    lab, site = Lab(tmp_path / "lab"), Site(tmp_path / "lab")

    def weights():
        return [spine_weights(site, a.leaf, b) for a in NODES for b in NODES if a.leaf != b.leaf]

    def configurations():
        folders = (site.folder / spine.name for spine in SPINES)
        vtysh = (
            [f"--vty_socket={f}", f"--config_dir={f}", "--histfile=/dev/null"] for f in folders
        )
        return [run(site.tools.programs / "vtysh", *flags, "-c", "show run") for flags in vtysh]

    with Janitor(lab.folder):
        lab("up", "--leaves")
        kubectl, at_first = site.kubectl, (weights(), configurations())
        install_with(
            kubectl, "frr", site.switch_access, f"--set=drivers.frr.allow[0]={CONTROL_IP}:2201"
        )
        fabric = LiveFabric.apply(kubectl, fabric_manifest("frr", dryRun=True))
        assert "2202" in fabric.wait_for_reason("Ready", "NotAllowed").message
        install_paceline(kubectl, "--reuse-values", f"--set=drivers.frr.allow[0]={CONTROL_IP}")
        for spine in SPINES:
            lab("fault", "spine", spine.number, "--megabits=200")
        job = all_reduce_job(kubectl)
        fabric.wait_for_reason("PathsHealthy", "Healthy")

        bytes_before = routes.forwarded_bytes(site)
        job.wait_for_steps(3)
        spine = routes.busiest_spine(site, bytes_before)
        lab("fault", "spine", spine.number, "--megabits=20")
        (rehearsed,) = fabric.wait_for("it rehearses", lambda status: status.dry_run).dry_run
        assert "as-path prepend" in rehearsed
        assert (weights(), configurations()) == at_first

        fabric.edit(dryRun=False)
        job.wait_for_status(health="Mitigated")
        wait_until("no leaf uses it", lambda: not any(spine.name in each for each in weights()))
        bytes_before = routes.forwarded_bytes(site)
        job.wait_for_steps(10)
        assert routes.busiest_spine(site, bytes_before) != spine

        lab("fault", "spine", spine.number, "--megabits=200")
        fabric.wait_until_restored()
        wait_until("all is as at first", lambda: (weights(), configurations()) == at_first)

        fabric.edit(strategy="Spray")
        lab("fault", "spine", 2, "--marks=40")
        wait_until(
            "the leaves weigh it less",
            lambda: all(0 < w.get("spine-2", 0) < 0.7 * w["spine-1"] for w in weights()),
        )
        kubectl.within(NAMESPACE).helm("uninstall", "paceline", "--wait")
        assert configurations() == at_first[1]
        wait_until("the leaves are as at first", lambda: weights() == at_first[0])
        job.assert_never_interrupted()


@pytest.fixture
def controller(lab, cluster, tmp_path, pytestconfig):
    """Its folder. It prints each plan that takes effect to `log` there."""
    script = pytestconfig.rootpath / "tests/controllers.py"
    command = [*Site(lab.folder).inside(CONTROL_PLANE), sys.executable, script]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen([*command, tmp_path, CONTROL_IP, "9443"], stdout=log)
    try:
        wait_until("the controller is up", (tmp_path / "secret/token").exists)
        install_with(cluster, "webhook", tmp_path / "secret")
        yield tmp_path
        cluster("delete", "fabrics", "--all", "--timeout=60s")
    finally:
        process.kill()
        process.wait()
        install_paceline(cluster, "--reset-values")


def test_a_controller_that_fails_or_ignores_a_plan_has_not_applied_it(controller, kubectl, fault):
    def last_plan():
        return (controller / "log").read_text().splitlines()[-1:]

    webhook = {"url": f"https://{CONTROL_IP}:9443/plans/lab"}
    fabric = LiveFabric.apply(kubectl, fabric_manifest(driver="webhook", webhook=webhook))
    job = all_reduce_job(kubectl)
    for mood, reason in ("failing", "ControllerError"), ("silent", "Unreachable"):
        (controller / "mood").write_text(mood)
        fabric.wait_for_reason("Ready", reason)

    (controller / "mood").write_text("ignoring")
    fault("spine", 2, "--loss=10")
    fabric.wait_for_reason("Applied", "RolledBack")
    job.wait_for("the remedy has failed", lambda: "RemedyFailed" in job.story)
    assert "RemedyVerifying" not in job.story
    assert (fabric.status.plan.empty, last_plan()) == (True, [])

    (controller / "mood").write_text("obedient")
    job.wait_for_status(health="Mitigated")
    assert last_plan() == ['cuts: [{"path": "spine-2", "nodes": [], "weight": 0}]']

    kubectl.within(NAMESPACE).helm("uninstall", "paceline", "--wait")
    assert last_plan() == ["cuts: []"]
    job.assert_never_interrupted()
