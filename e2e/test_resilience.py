"""Whatever goes wrong with Paceline, the job trains on."""

from harness import killed
from paceline.wire.channels import DIRECTIVE_ANNOTATION
from paceline.wire.directive import Directive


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
