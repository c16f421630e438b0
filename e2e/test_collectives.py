"""An unmodified data-parallel job rides out a bad network, with no Fabric."""

import pytest

from harness import example_job, paceline
from paceline_lab.cluster import routes
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import SPINES
from paceline_lab.paths import COLLECTIVES_EXAMPLE

pytestmark = pytest.mark.slow


def healthy_job(kubectl, fault, *flags, edit=lambda spec: None):
    for spine in SPINES:
        fault("spine", spine.number, "--megabits=400")
    job = example_job(kubectl, COLLECTIVES_EXAMPLE, *flags, edit=edit)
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
