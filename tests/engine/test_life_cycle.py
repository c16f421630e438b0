import json
from datetime import timedelta

import pytest

from paceline.api.job import JobPhase
from paceline.pipeline import makespan, peak_activations
from paceline.wire.directive import Directive, DirectiveError
from simulation import STEPS_TO_FORGET, PipelineJob, policy


@pytest.fixture
def job():
    """A job whose last link has just become slow."""
    job = PipelineJob().run(12)
    job.delay(2, 60)
    return job


def repaired(job):
    return job.run_until(lambda: job.status.health == "Mitigated")


def reasons(job):
    return [remediation.status.reason for remediation in job.remediations]


def test_a_repair_is_verified_kept_and_withdrawn_when_its_cause_ends(job):
    degraded_ms = job.run(1).step_ms
    repaired(job).run(50)
    (remediation,) = job.remediations
    assert remediation.phase == "Active"
    assert remediation.status.result.step_ms == round(job.step_ms) < 0.75 * degraded_ms
    assert remediation.status.result.without_remedy_ms == round(degraded_ms)
    assert max(map(peak_activations, job.order)) <= 8

    job.recover()
    job.run(6)
    assert job.order == job.own_order
    assert (job.status.health, job.status.remedy) == ("Healthy", None)
    assert job.story == [
        "BaselineLearned",
        "SlowLink",
        "RemedyProposed",
        "RemedyApplying",
        "RemedyVerifying",
        "RemedyActive",
        "Recovered",
        "RemedyWithdrawn",
    ]


def test_a_repair_without_gain_is_reverted_and_not_tried_again_on_that_fault(job):
    job.directed_penalty_ms = 500
    job.run(60)
    assert job.phases == ["Reverted"]
    assert job.order == job.own_order
    assert "ended as Reverted" in job.status.remedies[0].reason

    job.directed_penalty_ms = 0
    job.recover()
    job.run(STEPS_TO_FORGET).delay(2, 60)
    assert repaired(job).phases == ["Reverted", "Active"]


def test_a_fault_that_ends_during_verification_flatters_no_repair(job):
    job.run_until(lambda: job.phases == ["Verifying"]).recover()
    job.run(10)

    assert job.phases == ["Inconclusive"]
    assert job.order == job.own_order


@pytest.mark.parametrize(
    ("delays", "reason", "delegated"),
    [
        pytest.param([0.3, 0.3, 150], "CauseChanged", (2,), id="it worsens"),
        pytest.param([60, 0.3, 40], "CauseChanged", (0, 2), id="a second link"),
        pytest.param([60, 0.3, 0.3], "CauseGone", (0,), id="it moves"),
    ],
)
def test_a_fault_that_changes_gets_a_new_plan_with_no_step_unaided(delays, reason, delegated):
    job = PipelineJob().run(12)
    job.delay(2, 30)
    repaired(job).orders.clear()
    for link, ms in enumerate(delays):
        job.delay(link, ms)

    job.run_until(lambda: job.phases == ["Withdrawn", "Active"])
    assert (reasons(job), job.delegated) == ([reason, "Verified"], delegated)
    assert job.own_order not in job.orders
    successor = job.remediations[1]
    assert successor.spec.proposal.predicted_step_ms == successor.status.result.step_ms
    assert successor.status.result.without_remedy_ms == round(makespan(job.timings, job.own_order))


@pytest.mark.parametrize(("penalty_ms", "goes_unaided"), [(0, False), (2000, True)])
def test_an_unverified_plan_stays_until_its_successor_only_if_it_helps(
    job, penalty_ms, goes_unaided
):
    job.delay(2, 30)
    repaired(job).recover()
    job.run(10).delay(2, 60)  # a second episode, which ends before its plan is verified
    job.run_until(lambda: job.phases[-1] == "Verifying").recover()
    job.run(10).orders.clear()
    job.delay(0, 60)
    job.delay(2, 60)
    job.directed_penalty_ms = penalty_ms
    job.run_until(lambda: job.phases[1] == "Inconclusive")
    job.directed_penalty_ms = 0

    job.run_until(lambda: job.phases[2:] == ["Active"])
    assert (job.own_order in job.orders, job.delegated) == (goes_unaided, (0, 2))
    result = job.remediations[2].status.result
    assert result.without_remedy_ms == round(makespan(job.timings, job.own_order))


def test_only_slow_links_are_delegated_and_only_while_they_are_slow(job):
    job.delay(0, 60)
    assert repaired(job).delegated == (0, 2)
    assert job.condition("LinksDelegated").reason == "On"

    job.delay(0, 0.3)
    job.run_until(lambda: job.delegated == (2,)).recover()
    job.run_until(lambda: job.delegated == ())
    assert job.condition("LinksDelegated").reason == "Off"


def test_a_plan_is_kept_through_changes_that_no_other_would_gain_from(job):
    repaired(job)
    for ms in 100, 35, 90, 45, 110:
        job.delay(2, ms)
        job.run(8)

    assert (job.phases, job.directive.generation) == (["Active"], 1)


def test_a_fault_that_comes_and_goes_is_not_chased_but_is_repaired_once_it_stays(job):
    job.policy = policy(flap_window="0s")
    for _ in range(20):
        job.run(5).recover()
        job.run(5).delay(2, 60)

    assert len(job.remediations) == 2
    assert "must first hold for 6 steps" in job.run(4).status.remedies[0].reason
    assert repaired(job).phases[2:] == ["Active"]


@pytest.mark.parametrize(
    ("factor", "phases", "delegated"),
    [(0.5, ["Active"], (2,)), (3, ["Inconclusive", "Active"], ())],
    ids=["quicker", "slower"],
)
def test_delegation_is_dropped_where_it_makes_the_link_worse(job, factor, phases, delegated):
    job.delegated_delay_factor = factor

    assert (job.run(40).phases, job.delegated) == (phases, delegated)


@pytest.mark.parametrize("link", range(3))
@pytest.mark.parametrize("gaps", [(400, 0), (0, 400)], ids=["activations", "gradients"])
def test_lost_bandwidth_that_no_order_can_hide_is_left_to_another_remedy(link, gaps):
    job = PipelineJob().run(12)
    job.delay(link, 200, gaps)
    job.run(10)

    assert job.remediations == []
    assert job.status.findings[0].loss == "Bandwidth"
    assert f"(node-{link + 1}) has lost bandwidth" in job.status.remedies[0].reason
    assert job.story.count("RemedyDeclined") == 1


def test_a_repair_is_withdrawn_when_its_link_loses_bandwidth_too(job):
    repaired(job).delay(2, 200, (400, 0))
    job.run(10)

    assert (reasons(job), job.status.health) == (["CauseChanged"], "Degraded")
    assert "has lost bandwidth" in job.status.remedies[0].reason


@pytest.mark.parametrize("steps_before", [0, 12])
def test_under_data_parallelism_the_slow_replica_is_named_and_all_take_one_plan(steps_before):
    job = PipelineJob(replicas=3).run(steps_before)
    job.delay(1, 60)

    (finding,) = repaired(job).status.findings
    assert (finding.stages, finding.ranks, finding.loss) == ((1, 2), (9, 10), "Latency")
    assert job.delegated == (9,)


def test_a_refused_directive_fails_its_remediation(job):
    job.refusal = "over the cap"
    job.run(20)

    assert (job.phases, reasons(job)) == (["Failed"], ["Refused"])
    assert "over the cap" in job.condition("DirectiveAccepted").message


def test_a_directive_is_not_applied_until_it_is_observed_and_is_then_taken_back(job):
    job.ignores_directives = True
    assert job.run(20).phases == ["Applying"]

    job.run(100)
    assert (job.phases, reasons(job)) == (["Failed"], ["NeverObserved"])
    # Or ranks that hear of it late would switch to a plan that nobody watches over.
    assert Directive.decode(job.published).pipeline_order is None


def test_without_room_for_activations_the_remedy_declines_and_says_why():
    job = PipelineJob(cap=1).run(12)
    job.delay(2, 60)
    job.run(10)

    assert job.remediations == []
    assert "max_activations" in job.status.remedies[0].reason
    assert job.story.count("RemedyDeclined") == 1


def test_a_plan_is_withdrawn_once_the_job_does_something_that_depends_on_its_order():
    job = PipelineJob().run(12)
    job.delay(2, 60)
    job.run_until(lambda: job.phases == ["Active"])

    job.order_dependence = "a rank draws random numbers in more than one place"
    job.run(3)

    assert job.remediations[0].reason == "Unfit"
    assert job.followed[-1].pipeline_order is None
    assert job.why_not("ReplanPipeline") == job.order_dependence


def test_a_job_on_stock_1f1b_reports_why_it_cannot_be_replanned():
    job = PipelineJob()
    job.cannot_replan = "torch 9 is not supported"
    remedy = job.run(12).status.remedies[0]

    assert (remedy.available, remedy.reason) == (False, "torch 9 is not supported")
    assert job.status.health == "Healthy"


@pytest.mark.parametrize(
    ("rules", "phases"),
    [
        pytest.param(policy("Off"), [], id="Off"),
        pytest.param(policy(False), [], id="Off, as YAML reads it"),
        pytest.param(policy("Observe"), ["Proposed"], id="Observe"),
        pytest.param(policy("Approve"), ["Proposed"], id="Approve"),
        pytest.param(None, ["Proposed"], id="no policy"),
    ],
)
def test_only_auto_acts_unasked(job, rules, phases):
    job.policy = rules

    assert job.run(20).phases == phases
    assert job.published == ""


def test_approval_lets_a_proposal_go_ahead(job):
    job.policy = policy("Approve")
    (waiting,) = job.run(5).remediations
    job.remediations = [waiting.replace(spec=waiting.spec.replace(approved=True))]

    assert repaired(job).phases == ["Active"]


@pytest.mark.parametrize("mode", ["Off", "Observe"])
def test_a_stricter_mode_withdraws_a_repair(job, mode):
    repaired(job).policy = policy(mode)
    job.run(2)

    assert reasons(job)[0] == "PolicyChanged"
    assert job.order == job.own_order


def test_a_repair_outlasts_its_policy_and_silence(job):
    published = repaired(job).published
    job.policy = None
    job.run(5).fall_silent(3600)

    assert (job.phases, job.published) == (["Active"], published)
    assert job.status.health == "Unknown"


@pytest.mark.parametrize("steps_before", range(1, 12))
def test_an_operator_restarted_at_any_step_carries_on(job, steps_before):
    job.run(steps_before).restart_operator()
    job.healths.clear()

    assert repaired(job).phases == ["Active"]
    assert job.directive.generation == 1
    assert "Healthy" not in job.healths


def test_a_lost_annotation_is_written_again(job):
    job.run_until(lambda: job.phases == ["Applying"]).published = ""

    assert repaired(job).phases == ["Active"]


@pytest.mark.parametrize("end", [{"phase": JobPhase.SUCCEEDED}, {"restarts": 1}], ids=str)
def test_a_repair_ends_with_its_attempt(job, end):
    job.job = repaired(job).job.replace(status=job.status.replace(**end))
    job.restart_operator()

    assert reasons(job) == ["AttemptEnded"]
    assert job.status.remedy is None


@pytest.mark.parametrize("hours", [-3, 3])
@pytest.mark.parametrize("phase", ["Applying", "Verifying", "Active"])
def test_an_operator_that_moves_to_a_node_with_another_clock_still_repairs(job, phase, hours):
    job.run_until(lambda: job.phases == [phase])
    job.now += timedelta(hours=hours)
    job.restart_operator()

    assert job.run_until(lambda: job.status.health == "Mitigated").phases[-1] == "Active"
    assert job.order != job.own_order


def test_a_verified_plan_that_turns_harmful_is_reverted_and_fails_its_second_trial(job):
    repaired(job).directed_penalty_ms = 3000

    assert job.run(12).phases[0] == "Reverted"
    assert reasons(job.run(60)) == ["Regressed", "NoGain"]
    assert (job.order, job.status.health) == (job.own_order, "Degraded")
    assert job.status.time_account.winning == 0


def test_a_plan_returns_after_a_slowdown_that_was_not_its_fault(job):
    repaired(job).unexplained_ms = 3000
    job.run(12).unexplained_ms = 0

    assert job.run(30).phases[-1] == "Active"
    assert job.status.health == "Mitigated"


def test_a_fault_that_outgrows_its_plan_is_degraded_again_until_it_eases(job):
    repaired(job).delay(2, 110)
    assert (reasons(job.run(14)), job.status.health) == (["Slower"], "Degraded")

    job.delay(2, 60)
    assert (reasons(job.run(8)), job.status.health) == (["Verified"], "Mitigated")


@pytest.mark.parametrize(
    ("rules", "phase", "seconds", "reason"),
    [
        (policy("Observe"), "Proposed", 86_400, "Expired"),
        (policy("Approve"), "Proposed", 3600, "Expired"),
        (policy(guards=[{"name": "unanswered", "query": "up"}]), "Proposed", 120, "Expired"),
        (policy(), "Applying", 120, "TimedOut"),
        (policy(), "Verifying", 300, "TimedOut"),
        (policy(), "Active", 86_400, "NoTelemetry"),
    ],
)
def test_every_phase_has_a_deadline_that_holds_without_telemetry(
    job, rules, phase, seconds, reason
):
    job.policy = rules
    job.run_until(lambda: job.phases == [phase]).fall_silent(15)
    job.fall_silent(seconds - 20)
    assert job.phases == [phase]

    job.fall_silent(25)
    assert reasons(job) == [reason]


def test_ranks_are_sent_no_instruction_that_they_do_not_report(job):
    job.capabilities = ("delegated_links",)
    remedy = job.run(10).status.remedies[0]

    assert (job.remediations, job.published) == ([], "")
    assert (remedy.available, remedy.reason) == (
        False,
        "the job's training library is too old for it",
    )


def test_a_directive_with_an_unknown_instruction_is_refused():
    known = json.loads(Directive(job_uid="j", attempt=1, generation=2).encode())

    assert Directive.decode(json.dumps(known | {"microbatch_shares": None})).generation == 2
    with pytest.raises(DirectiveError, match="'microbatch_shares' is unknown"):
        Directive.decode(json.dumps(known | {"microbatch_shares": [3, 1]}))
