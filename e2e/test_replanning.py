"""The harder cases of re-planning. The job checks its own gradients and memory at every step."""

from pathlib import Path

import pytest

import ranks
from harness import Job, manifest_running

CODE = Path(__file__).with_name("checked_job.py"), Path(ranks.__file__)

pytestmark = pytest.mark.slow


def start(kubectl, *flags, pod=(), **variables):
    manifest = manifest_running("torchrun", "/app/checked_job.py", *flags, nodes=4)
    spec = manifest["spec"]["template"]["spec"]
    spec.update(pod)
    spec["containers"][0]["env"] += [{"name": k, "value": v} for k, v in variables.items()]
    job = Job.apply(kubectl, manifest, *CODE)
    job.wait_for_status(health="Healthy")
    return job


def test_a_delegated_link_outlives_its_interface(kubectl, fault):
    # On the host's network, a pod has an interface for each spine.
    level = "pod-security.kubernetes.io/enforce=privileged"
    kubectl("label", "--overwrite", "namespace", kubectl.namespace, level)
    job = start(
        kubectl,
        "--rows=64",
        pod={"hostNetwork": True},
        GLOO_SOCKET_IFNAME="spine-1",
        PACELINE_SOCKET_IFNAME="spine-2,spine-3",
    )
    ends = job.nodes()[1:3]
    fault("delay", *ends, "60ms")
    job.wait_for_status(health="Mitigated")
    assert job.condition("LinksDelegated").reason == "On"

    fault("link-down", ends[1], 2)
    job.wait_for("the failover is reported", lambda: "FailedOver" in job.story)
    job.wait_for_steps(5)

    assert "goes on without spine-2" in job.log(1)
    assert [r.phase for r in job.remediations] == ["Active"]
    fault("delay", *ends, "0")
    job.wait_for_status(health="Healthy", remedy=None)
    job.wait_for_steps(5)
    assert job.condition("LinksDelegated").reason == "FailedOver"
    job.assert_never_interrupted()


@pytest.mark.parametrize("stage", [0, 3], ids=["activations", "gradients"])
def test_a_link_that_has_lost_bandwidth_is_named_and_gets_no_useless_plan(kubectl, fault, stage):
    """No order carries more than the link does, but 1F1B does not even keep it busy."""
    job = start(kubectl, "--rows=1024")
    link = min(stage, 2)

    def is_judged():
        """`Reconnect` is declined first, until the ranks have probed the link."""
        return "RemedyActive" in job.story or "lost bandwidth" in (replanning().reason or "")

    def replanning():
        return next(each for each in job.status.remedies if each.name == "ReplanPipeline")

    fault("throttle", job.nodes()[stage], 2)
    job.wait_for("it is judged", is_judged)

    status = job.status
    assert [(f.stages, f.loss) for f in status.findings] == [((link, link + 1), "Bandwidth")]
    if job.remediations:
        assert job.remediations[-1].status.result.gains(0.2)
    else:
        assert status.health == "Degraded"
    assert "RemedyReverted" not in job.story
    job.assert_never_interrupted()


def test_one_replicas_slow_link_is_named_and_all_replicas_switch_together(kubectl, fault):
    job = start(kubectl, "--replicas=2")
    ends = tuple(job.nodes()[2:])

    fault("delay", *ends, "60ms")
    (finding,) = job.wait_for_status(health="Mitigated").findings

    assert (finding.stages, finding.ranks, finding.nodes) == ((0, 1), (2, 3), ends)
    assert [r.spec.proposal.pipeline.delegated_links for r in job.remediations] == [(2,)]
    fault("clear")
    job.wait_for("delegation has ended", lambda: job.condition("LinksDelegated").reason == "Off")
    job.wait_for_steps(2)
    switches = {tuple(s for s in job.log(n).splitlines() if "switch" in s) for n in range(4)}
    assert [len(lines) for lines in switches] == [2]
    job.assert_never_interrupted()
