"""The whole loop, with real faults under the example job."""

import json
import re
from itertools import pairwise

import pytest

from harness import Job, example_manifest, operator_metric


@pytest.mark.parametrize("link", [*(pytest.param(n, marks=pytest.mark.slow) for n in (0, 1)), 2])
def test_a_slow_link_is_named_repaired_and_let_go(job, fault, link, tmp_path):
    ends = tuple(job.nodes()[link : link + 2])

    fault("delay", *ends, "60ms")
    status = job.wait_for_status(health="Mitigated")
    (finding,) = status.findings
    assert (finding.kind, finding.stages, finding.nodes) == ("Network", (link, link + 1), ends)
    (remediation,) = job.remediations
    assert remediation.spec.proposal.pipeline.link_delay_ms[link] == pytest.approx(60, abs=6)
    assert (
        job.recorded_steps(tmp_path)[-1].directed_order == remediation.spec.proposal.pipeline.order
    )

    fault("clear")
    job.wait_for_status(health="Healthy", remedy=None, findings=())
    for rank in range(4):
        job.wait_for("it runs its own plan", lambda r=rank: "the job's own plan" in job.log(r))
    job.wait_for_event("RemedyWithdrawn")
    assert [r.status.reason for r in job.remediations] == ["CauseGone"]
    switches = {
        tuple(line for line in job.log(n).splitlines() if "switch" in line) for n in range(4)
    }
    assert [len(lines) for lines in switches] == [2], "all ranks switch at the same two steps"
    # These two tell of the lab: its API server has only just learned the kind, or it is busy.
    assert [reason for reason in job.story if reason not in ("CreateRefused", "ShortOfCpu")] == [
        "Started",
        "BaselineLearned",
        "SlowLink",
        "RemedyProposed",
        "RemedyApplying",
        "RemedyVerifying",
        "RemedyActive",
        "Recovered",
        "RemedyWithdrawn",
    ]
    job.assert_never_interrupted()


@pytest.mark.slow
def test_a_slow_stage_is_reported_as_compute_and_no_link_is_blamed(job, fault):
    node = job.nodes()[1]

    fault("slow-stage", node, 1.5)
    job.wait_for("something is found", lambda: job.status.findings)
    job.wait_for_steps(5)

    assert [(f.kind, f.stages, f.nodes) for f in job.status.findings] == [
        ("Compute", (1,), (node,))
    ]
    assert "SlowLink" not in job.story
    assert job.remediations == []
    fault("clear")
    job.wait_for_status(health="Healthy")


@pytest.mark.slow
def test_a_healthy_job_raises_nothing_and_its_status_is_left_alone(job, kubectl):
    def writes():
        return operator_metric(kubectl, "paceline_status_writes_total", kind="TrainingJob")

    before, shown = writes(), [job.status]
    for _ in range(15):
        job.wait_for_steps(2)
        shown.append(job.status)

    # A busy machine may really move the step time by 5%. Nothing else may cause a write.
    timings = [(status.step_time, status.baseline) for status in (*shown, job.status)]
    assert writes() - before <= sum(a != b for a, b in pairwise(timings))
    assert {status.health for status in shown} == {"Healthy"}
    assert (set(job.story), job.remediations) == ({"Started", "BaselineLearned"}, [])
    heading, row = map(str.split, kubectl("get", "trainingjobs").splitlines())
    assert heading[1:7] == ["PHASE", "READY", "HEALTH", "STEP", "SLOWDOWN", "REMEDY"]
    assert re.fullmatch(r"Running 4/4 Healthy [\d.]+m?s \d+%", " ".join(row[1:6]))
    healthy = {"namespace": kubectl.namespace, "health": "Healthy"}
    assert operator_metric(kubectl, "paceline_job_health", **healthy) == 1


@pytest.mark.slow
def test_a_policy_can_hold_a_repair_for_approval_and_take_it_away(kubectl, fault):
    def set_mode(mode):
        # As text, since YAML reads a bare Off as false.
        text = (
            "{apiVersion: paceline.dev/v1alpha1, kind: StragglerPolicy,"
            f" metadata: {{name: {kubectl.namespace}}},"
            f" spec: {{remedies: {{replanPipeline: {{mode: {mode}}}}}}}}}"
        )
        kubectl("apply", "--filename=-", stdin=f"# YAML\n{text}")

    def reasons():
        return [r.status.reason for r in job.remediations if r.status]

    job = Job.apply(kubectl, example_manifest(policy=kubectl.namespace))
    job.wait_for("the policy is missed", lambda: "PolicyMissing" in job.story)
    set_mode("Approve")
    job.wait_for_status(health="Healthy")

    fault("delay", *job.nodes()[2:], "60ms")
    job.wait_for("a repair waits", lambda: reasons() == ["AwaitingApproval"])
    job.wait_for_steps(4)
    assert "switch" not in job.log(0)

    approval = json.dumps({"spec": {"approved": True}})
    kubectl("patch", "remediation", "pipeline-r1", "--type=merge", f"--patch={approval}")
    job.wait_for_status(health="Mitigated")

    set_mode("Off")
    job.wait_for("the job runs its own plan", lambda: "the job's own plan" in job.log(0))
    assert (reasons(), job.status.health) == (["PolicyChanged"], "Degraded")
