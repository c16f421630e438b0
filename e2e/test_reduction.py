"""In-network reduction, from the Fabric that offers it to where the gradients are summed."""

import json

import pytest
import yaml

from fabrics import LiveFabric
from harness import example_job
from paceline.api.policy import RemedyName
from paceline_lab.host import LabError
from paceline_lab.install import NAMESPACE, install_paceline
from paceline_lab.paths import COLLECTIVES_EXAMPLE, FABRIC_EXAMPLES

POD = "paceline-aggregator-0"


def manifest(**spec):
    manifest = yaml.safe_load((FABRIC_EXAMPLES / "aggregator.yaml").read_text())
    manifest["spec"] |= spec
    return manifest


@pytest.fixture
def fabric(lab, cluster):
    lab("aggregator")
    yield LiveFabric.apply(cluster, manifest())
    cluster("delete", "fabrics", "--all")


@pytest.fixture
def one_pod(cluster):
    install_paceline(cluster, "--set=aggregator.replicas=1")
    yield cluster.within(NAMESPACE).get("pod", POD)["spec"]["nodeName"]
    install_paceline(cluster, "--set=aggregator.replicas=0")


def wait_for_refusal(job, words):
    def availability():
        named = (r for r in job.status.remedies if r.name is RemedyName.IN_NETWORK_REDUCTION)
        return any(r.available and words in (r.reason or "") for r in named)

    job.wait_for(f"it is declined, since {words}", availability)


def wait_for_phase(job, phase):
    def reached():
        return next((r for r in job.remediations[-1:] if r.phase == phase), None)

    return job.wait_for(f"the last remediation is {phase}", reached)


@pytest.mark.slow
def test_it_is_switched_on_under_capped_links_verified_and_withdrawn(
    kubectl, fabric, fault, tmp_path
):
    job = example_job(kubectl, COLLECTIVES_EXAMPLE)
    job.wait_for_status(health="Healthy")
    wait_for_refusal(job, "the fabric is fast")

    fault("links", 100)
    active = wait_for_phase(job, "Active")
    job.wait_for_status(health="Mitigated", remedy="InNetworkReduction")
    switch, proposal = active.status.applied_at_step, active.spec.proposal
    timed = [step for step in job.recorded_steps(tmp_path) if step.reduction]
    assert {(s.number >= switch, s.reduction.mode, s.reduction.lost) for s in timed} == {
        (False, "ring", False),
        (True, "aggregator", False),
    }
    assert proposal.reduction.link_mbps == pytest.approx(100, rel=0.25)
    assert f"spine-1 at 10.81.0.1, used by {kubectl.namespace}/collectives." in fabric.shown()

    fault("clear")
    withdrawn = wait_for_phase(job, "Withdrawn")
    assert (withdrawn.metadata.name, withdrawn.status.reason) == (active.metadata.name, "CauseGone")
    assert "a trial of the ring is as fast" in withdrawn.status.message
    job.wait_for("the ranks are on the ring", lambda: "the job's own ring" in job.log(0))
    job.wait_for_status(health="Healthy", remedy=None)
    job.assert_never_interrupted()


@pytest.mark.slow
def test_it_is_declined_for_a_job_that_is_bound_by_compute(kubectl, fabric, fault):
    fault("links", 500)
    job = example_job(kubectl, COLLECTIVES_EXAMPLE, "--compute-ms=1500")
    wait_for_refusal(job, "bound by compute")
    assert not job.remediations


@pytest.mark.slow
def test_one_pod_on_an_ordinary_link_is_declined(kubectl, fabric, fault, one_pod):
    fabric.edit(aggregators=[{"name": "pod", "pod": POD, "linkMbps": 200}])
    fault("links", 200)
    job = example_job(kubectl, COLLECTIVES_EXAMPLE)
    wait_for_refusal(job, "it takes more aggregators, or faster links")
    assert not job.remediations
    assert fabric.status.aggregators[0].node == one_pod


@pytest.mark.slow
def test_a_pod_on_a_faster_link_is_used_and_its_death_costs_no_step(
    kubectl, fabric, fault, one_pod
):
    others = [node["name"] for node in manifest()["spec"]["nodes"] if node["name"] != one_pod]
    fabric.edit(aggregators=[{"name": "pod", "pod": POD, "linkMbps": 10_000}])
    for node in others:
        fault("throttle", node, 100)

    def away_from_the_pod(spec):
        elsewhere = {"key": "kubernetes.io/hostname", "operator": "In", "values": others}
        terms = {"nodeSelectorTerms": [{"matchExpressions": [elsewhere]}]}
        spec["nodes"] = 3
        spec["template"]["spec"]["affinity"]["nodeAffinity"] = {
            "requiredDuringSchedulingIgnoredDuringExecution": terms
        }

    job = example_job(kubectl, COLLECTIVES_EXAMPLE, edit=away_from_the_pod)
    first = wait_for_phase(job, "Active")
    metrics = kubectl("get", f"--raw=/api/v1/namespaces/{NAMESPACE}/pods/{POD}:8080/proxy/metrics")
    assert "paceline_aggregator_jobs 1.0" in metrics

    kubectl.within(NAMESPACE)("delete", "pod", POD, "--grace-period=1")
    job.wait_for("it has ended", lambda: job.remediations[0].phase.ended)
    second = wait_for_phase(job, "Active")
    assert second.spec.proposal.reduction.aggregators != first.spec.proposal.reduction.aggregators
    job.assert_never_interrupted()


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"aggregators": []}, "needs a driver and paths, or aggregators, or collnet"),
        ({"driver": "frr"}, "a driver needs two paths or more"),
        ({"aggregators": [{"name": "a", "linkMbps": 1}]}, "needs either an address or a pod"),
        ({"aggregators": [{"name": "a", "address": "a.name", "linkMbps": 1}]}, "ipv4"),
        ({"aggregators": [{"name": "a", "pod": POD}]}, "linkMbps: Required"),
    ],
)
def test_a_mistaken_fabric_is_refused_at_apply(cluster, spec, words):
    with pytest.raises(LabError, match=words):
        cluster("apply", "--dry-run=server", "--filename=-", stdin=json.dumps(manifest(**spec)))


def test_a_fabric_says_why_an_aggregator_cannot_be_used(fabric):
    fabric.edit(aggregators=[{"name": "typo", "pod": "aggregator-9", "linkMbps": 200}])
    fabric.wait_for("it is missed", lambda status: any(a.problem for a in status.aggregators))
    assert "typo cannot be used: there is no aggregator pod aggregator-9" in fabric.shown()
