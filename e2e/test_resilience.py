"""Whatever goes wrong with Paceline, the job trains on."""

from pathlib import Path

import pytest

from harness import IDLE, Job, killed, manifest_running, named, paceline
from paceline.wire.channels import DIRECTIVE_ANNOTATION
from paceline.wire.directive import Directive
from paceline_lab.cluster import outages
from paceline_lab.cluster.site import Site
from paceline_lab.host import LabError, wait_until


@pytest.mark.slow
def test_killing_the_operator_and_then_the_agents_during_a_repair_costs_no_step(
    job, fault, cluster
):
    baseline = job.status.baseline
    fault("delay", *job.nodes()[2:], "60ms")
    job.wait_for_status(remedy="ReplanPipeline")

    with killed(cluster, "deployment", "operator"):
        assert job.remediations[0].phase in ("Applying", "Verifying")
        job.wait_for_steps(12)  # long enough to learn a baseline from
    job.wait_for_status(health="Mitigated")

    with killed(cluster, "daemonset", "agent"):
        job.wait_for_status(health="Unknown", step_time=None, remedy="ReplanPipeline")
        job.wait_for_steps(3)
        assert job.condition("Healthy").status == "Unknown"
    job.wait_for_status(health="Mitigated", baseline=baseline)

    assert [remediation.phase for remediation in job.remediations] == ["Active"]
    assert job.log(0).count("switching") == 1
    assert "Recovered" not in job.story

    with killed(cluster, "deployment", "operator"):
        fault("clear")
    job.wait_for_status(health="Healthy", remedy=None)
    job.assert_never_interrupted()


@pytest.mark.slow
def test_bad_directives_are_refused_by_all_ranks_and_reported(job, kubectl):
    own = {"job_uid": job.body["metadata"]["uid"], "generation": 1}
    deadlocking = ("FBW" * 12,) * 3 + ("FFBWBW" * 6,)
    bad_directives = {
        "malformed": "{",
        "stale": Directive(**own, attempt=2).encode(),
        "deadlock": Directive(**own, attempt=1, pipeline_order=deadlocking).encode(),
    }

    for reason, text in bad_directives.items():
        pod = job.pods()[0]["metadata"]["name"]
        kubectl("annotate", "pod", pod, "--overwrite", f"{DIRECTIVE_ANNOTATION}={text}")
        job.wait_for(
            f"a directive is reported as {reason}",
            lambda reason=reason: reason in str(job.condition("DirectiveAccepted")),
        )
        assert all(f"Refused a directive ({reason}" in job.log(rank) for rank in range(4))

    job.wait_for_steps(3)
    assert job.story.count("DirectiveRefused") == 3
    assert job.status.health == "Healthy"
    job.assert_never_interrupted()


@pytest.mark.slow
@pytest.mark.parametrize("on_trial", ["Applying", "Verifying"])
def test_a_repair_goes_on_from_whichever_phase_the_operator_was_killed_in(
    kubectl, set_policy, fault, cluster, on_trial
):
    def kill_operator_in(phase):
        def phases():
            return [remediation.phase for remediation in job.remediations]

        job.wait_for(f"it is {phase}", lambda: phases() == [phase], period_s=0.1)
        with killed(cluster, "deployment", "operator"):
            assert phases() == [phase]
            job.wait_for_steps(1)

    # Steps are long, so that no phase passes while the operator is being killed.
    command = "torchrun", "/app/train.py", "--steps=1000", "--operation-ms=40"
    policy = set_policy(remedies={"replanPipeline": {"mode": "Approve"}})
    job = Job.apply(kubectl, manifest_running(*command, nodes=4, policy=policy))
    job.wait_for_status(health="Healthy")
    fault("delay", *job.nodes()[2:], "120ms")

    kill_operator_in("Proposed")
    job.wait_for_status(health="Degraded")
    kubectl("patch", "remediation/pipeline-r1", "--type=merge", '-p={"spec": {"approved": true}}')
    kill_operator_in(on_trial)
    kill_operator_in("Active")

    job.wait_for_status(health="Mitigated")
    assert (job.reasons, job.log(0).count("switching")) == (["Verified"], 1)
    job.assert_never_interrupted()


@pytest.mark.slow
def test_a_repaired_job_trains_on_while_the_api_server_is_down(job, lab, fault, kubectl):
    site, node = Site(lab.folder), job.nodes()[3]
    logs = Path(f"/proc/{site.ledger.pid(node)}/root/var/log/pods")
    (log,) = logs.glob(f"{kubectl.namespace}_*/trainer/0.log")
    fault("delay", *job.nodes()[2:], "60ms")
    job.wait_for_status(health="Mitigated")

    fault("api-server")
    enough = log.read_text().count(" step ") + 30
    wait_until("30 more steps have run", lambda: log.read_text().count(" step ") >= enough)
    outages.restart_api_server(site)

    newcomer = Job.apply(kubectl, named("newcomer", manifest_running(*IDLE, nodes=1)))
    newcomer.wait_for_status(phase="Running")
    assert (job.status.health, job.reasons) == ("Mitigated", ["Verified"])
    assert "TelemetryLost" not in job.story
    fault("clear")
    job.wait_for_status(health="Healthy", remedy=None)
    job.assert_never_interrupted()


@pytest.mark.slow
def test_a_full_or_booby_trapped_telemetry_volume_harms_neither_job_nor_agent(job, kubectl):
    def in_volume(script):
        pod = job.pods()[1]["metadata"]["name"]
        kubectl("exec", pod, "--", "sh", "-ec", f'cd "$PACELINE_TELEMETRY_DIR"; {script}')

    in_volume("mkfifo pipe.log; ln -s /dev/zero link.log; head -c 4000000 /dev/zero > line.log")
    with pytest.raises(LabError, match="No space left"):
        in_volume("mkdir filler; cat /dev/zero > filler/zeros")
    job.wait_for_steps(10)
    in_volume("rm -r filler")

    job.wait_for_steps(5)
    job.wait_for_status(health="Healthy")
    assert "are reporting" in paceline(kubectl, "doctor")
    job.assert_never_interrupted()
