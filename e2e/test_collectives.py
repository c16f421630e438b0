"""An unmodified data-parallel job rides out a bad network, with no Fabric."""

import shlex
from functools import partial

import pytest

from harness import example_job, paceline
from paceline_lab.cluster import faults, routes
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import SPINES
from paceline_lab.frameworks import add_framework
from paceline_lab.paths import COLLECTIVES_EXAMPLE, FRAMEWORK_TESTS

pytestmark = pytest.mark.slow


def limit_spines(fault):
    for spine in SPINES:
        fault("spine", spine.number, "--megabits=400")


def healthy_job(kubectl, fault, *flags, example=COLLECTIVES_EXAMPLE, edit=lambda spec: None):
    limit_spines(fault)
    job = example_job(kubectl, example, *flags, edit=edit)
    job.wait_for_status(health="Healthy")
    return job


def assert_withdrawn_with_no_step_lost(job, remedy):
    job.wait_for("it is withdrawn", lambda: job.status.remedy is None, timeout_s=200)
    job.wait_for("the ranks are back", lambda: "the job's own ring" in job.log(0))
    job.wait_for_steps(5)
    assert [(r.spec.remedy, r.reason) for r in job.remediations] == [(remedy, "CauseGone")]
    job.assert_never_interrupted()


def test_a_slow_pair_is_placed_and_an_fsdp_ring_avoids_it(kubectl, fault, tmp_path):
    job = healthy_job(kubectl, fault, "--fsdp")
    ends = job.nodes()[1:3]

    fault("pair", *ends, 40)

    (finding,) = job.wait_for_status(health="Mitigated", remedy="ReorderRing").findings
    assert (finding.extent, finding.nodes, finding.likely) == ("Link", tuple(ends), None)
    print(paceline(kubectl, "explain", job.name))
    fault("pair", *ends, 400)
    assert_withdrawn_with_no_step_lost(job, "ReorderRing")
    paceline(kubectl, "record", job.name, "-o", tmp_path / "ring.jsonl.gz")
    assert "exactly the live ones" in paceline(kubectl, "replay", tmp_path / "ring.jsonl.gz")


def test_a_deepspeed_ring_avoids_a_slow_pair(kubectl, fault):
    with_deepspeed = partial(add_framework, "deepspeed")
    job = healthy_job(kubectl, fault, "zero-2", example=FRAMEWORK_TESTS, edit=with_deepspeed)
    ends = job.nodes()[1:3]

    fault("pair", *ends, 20)

    (finding,) = job.wait_for_status(health="Mitigated", remedy="ReorderRing").findings
    assert (finding.extent, finding.nodes) == ("Link", tuple(ends))
    fault("pair", *ends, 400)
    assert_withdrawn_with_no_step_lost(job, "ReorderRing")


def test_a_pair_that_is_slow_from_the_start_is_placed_and_avoided(kubectl, fault):
    def held_back(spec):
        """Until the pods have nodes, it is not known which will be neighbours."""
        trainer = spec["template"]["spec"]["containers"][0]
        script = (
            f"until [ -e /scratch/go ]; do sleep 0.2; done; exec {shlex.join(trainer['command'])}"
        )
        trainer["command"] = ["sh", "-c", script]

    limit_spines(fault)
    job = example_job(kubectl, COLLECTIVES_EXAMPLE, edit=held_back)
    ends = job.nodes()[1:3]
    fault("pair", *ends, 40)

    for pod in job.pods():
        kubectl("exec", pod["metadata"]["name"], "--", "touch", "/scratch/go")

    (finding,) = job.wait_for_status(health="Mitigated", remedy="ReorderRing").findings
    assert (finding.extent, finding.nodes) == ("Link", tuple(ends))
    (remediation,) = job.remediations
    slow_ms = remediation.spec.proposal.degraded_step_ms
    job.wait_for("its baseline is learned again", lambda: job.status.baseline.step_ms < slow_ms / 2)
    fault("pair", *ends, 400)
    assert_withdrawn_with_no_step_lost(job, "ReorderRing")


def test_fresh_connections_leave_a_slow_uplink(lab, kubectl, fault, set_policy):
    policy = set_policy(remedies={"multipath": {"mode": "Off"}})
    job = healthy_job(kubectl, fault, edit=lambda spec: spec.update(policy=policy))
    site, node = Site(lab.folder), faults.node_named(job.nodes()[2])

    def uplink_in_use():
        before = routes.uplink_bytes(site, node)
        job.wait_for_steps(3)
        return routes.busiest_uplink(site, node, before)

    slow_spine = uplink_in_use()

    fault("uplink", node.name, slow_spine.number, 40)

    job.wait_for_status(health="Healthy", remedy="Reconnect")
    assert uplink_in_use() != slow_spine
    job.wait_for("it is verified", lambda: job.remediations[-1].phase == "Active")
    assert {remediation.spec.remedy for remediation in job.remediations} == {"Reconnect"}
    job.assert_never_interrupted()


def test_multipath_outlasts_a_slow_a_lossy_and_a_black_holed_path(lab, kubectl, fault):
    job, site = healthy_job(kubectl, fault), Site(lab.folder)
    before = routes.forwarded_bytes(site)
    job.wait_for_steps(3)
    spine = routes.busiest_spine(site, before).number

    fault("spine", spine, "--megabits=40")

    (finding,) = job.wait_for_status(health="Mitigated", remedy="Multipath").findings
    assert (finding.extent, finding.nodes) == ("Paths", ())
    for trouble in "--loss=5", "--dead":
        fault("spine", spine, "--megabits=400", trouble)
        job.wait_for_steps(40)
        assert job.status.remedy == "Multipath"
    fault("spine", spine)
    assert_withdrawn_with_no_step_lost(job, "Multipath")


def test_multipath_outlasts_one_of_a_nodes_two_nics(kubectl, fault):
    level = "pod-security.kubernetes.io/enforce=privileged"
    kubectl("label", "--overwrite", "namespace", kubectl.namespace, level)

    def on_two_rails(spec):
        """On the host's network, a pod has an interface for each spine."""
        rails = {"GLOO_SOCKET_IFNAME": "spine-1", "PACELINE_SOCKET_IFNAME": "spine-1,spine-2"}
        spec["template"]["spec"]["hostNetwork"] = True
        trainer = spec["template"]["spec"]["containers"][0]
        trainer["env"] += [{"name": name, "value": value} for name, value in rails.items()]

    job = healthy_job(kubectl, fault, edit=on_two_rails)
    node = job.nodes()[2]

    fault("throttle", node, 40, "--spine=1")

    (finding,) = job.wait_for_status(health="Mitigated", remedy="Multipath").findings
    assert (finding.extent, finding.nodes) == ("Node", (node,))
    fault("link-down", node, 1)
    job.wait_for("it has failed over", lambda: "goes on without spine-1" in job.log(2))
    probed = job.condition("DirectiveAccepted").message
    job.wait_for("it is probed again", lambda: job.condition("DirectiveAccepted").message != probed)
    job.wait_for_steps(20)
    assert job.status.remedy == "Multipath"
    fault("clear")
    assert_withdrawn_with_no_step_lost(job, "Multipath")
