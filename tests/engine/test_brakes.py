"""The brakes on one job, and the breaker over all."""

from datetime import timedelta

import pytest
from prometheus_client import REGISTRY

from builders import NOW
from paceline.api.fleet import FleetBrakes
from paceline.controller import metrics
from paceline.policy.breaker import BreakerLimits, follow_breaker
from paceline.policy.pruning import prunable
from simulation import STEPS_TO_FORGET, PipelineJob, policy

LIMITS = BreakerLimits(degraded_jobs=2, reverts=2)


def faulty(rules, **traits):
    job = PipelineJob()
    vars(job).update(traits, policy=rules)
    job.run(14).delay(2, 60)
    return job.run(12)


def limited(**limits):
    return policy(remedies={"replanPipeline": limits})


def reasons(job):
    return [remediation.status.reason for remediation in job.remediations]


@pytest.fixture(scope="module")
def reverted():
    job = faulty(policy(), directed_penalty_ms=2000)
    assert reasons(job) == ["NoGain"]
    return job


def test_a_proposal_that_nobody_answers_expires_and_is_made_afresh():
    job = faulty(policy("Approve", approvalTimeout="20s")).run(12)

    assert reasons(job) == ["Expired", "AwaitingApproval"]


def test_a_rejected_proposal_is_not_made_again_until_the_next_fault():
    job = faulty(policy("Approve"))
    job.answer(rejected=True)
    assert reasons(job.run(8)) == ["Rejected"]
    assert "r1 ended as Withdrawn on this fault" in job.status.decisions[-1].message

    job.recover()
    job.run(STEPS_TO_FORGET).delay(2, 60)
    assert reasons(job.run(6)) == ["Rejected", "AwaitingApproval"]


@pytest.mark.parametrize(
    ("limits", "hold"),
    [({"cooldown": "40s"}, "Cooldown"), ({"budget": {"actions": 1, "per": "1m"}}, "BudgetSpent")],
)
def test_a_limit_holds_the_next_remedy_across_a_restart_and_then_lets_it_go(limits, hold):
    job = faulty(limited(**limits))
    job.recover()
    job.run(6).restart_operator()
    job.delay(2, 60)
    assert reasons(job.run(8)) == ["CauseGone", hold]

    job.run_until(lambda: job.status.health == "Mitigated")


def test_an_old_remediation_is_pruned_unless_its_cause_lasts_or_it_is_the_last(reverted):
    (ended,), status, rules = reverted.remediations, reverted.status, policy()
    later, recovered = reverted.now + timedelta(days=8), status.replace(findings=())

    assert prunable([ended, ended], recovered, rules, later) == [ended]
    assert prunable([ended, ended], recovered, rules, reverted.now + timedelta(days=6)) == []
    assert prunable([ended, ended], status, rules, later) == []
    assert prunable([ended], recovered, rules, later) == []


def test_the_breaker_opens_on_enough_degraded_jobs_and_a_large_enough_share(reverted):
    degraded, healthy = reverted.status, reverted.status.replace(health="Healthy")

    def cause(*jobs):
        return follow_breaker(FleetBrakes(), jobs, [], LIMITS, reverted.now).breaker

    assert cause(degraded, degraded, healthy) == "2 of 3 running jobs became degraded within 30m"
    assert cause(degraded) is None
    assert cause(degraded, degraded, *[healthy] * 3) is None


def test_the_breaker_opens_on_reverts_is_stored_and_closes_by_hand_or_with_time(reverted):
    def follow(brakes, minutes):
        stored = FleetBrakes.from_data({k: v for k, v in brakes.breaker_data().items() if v})
        now = NOW + timedelta(minutes=minutes)
        (one,) = reverted.remediations
        other = one.replace(spec=one.spec.replace(job="other"))
        return follow_breaker(stored, [], [one, other], LIMITS, now)

    opened = follow(FleetBrakes(), 5)

    assert opened.breaker == "2 jobs had a remedy reverted within 30m"
    assert (follow(opened, 34).breaker, follow(opened, 35).breaker) == (opened.breaker, None)
    assert follow(follow(opened.replace(breaker=None), 6), 7).breaker is None


def test_a_remedy_that_keeps_failing_spends_its_budget_and_pages():
    def spent():
        metrics.show_job(job.job, None, job.remediations)
        labels = {"namespace": "team", "trainingjob": "llama"}
        return REGISTRY.get_sample_value("paceline_job_budget_spent", labels)

    job = faulty(limited(budget={"actions": 1, "per": "1h"}, cooldown="1s"), refusal="over the cap")
    assert (reasons(job), spent()) == (["Refused"], 0)

    job.recover()
    job.run(STEPS_TO_FORGET).delay(2, 60)
    assert (reasons(job.run(8)), spent()) == (["Refused", "BudgetSpent"], 1)


def test_one_job_with_a_flapping_link_backs_off_and_opens_no_breaker():
    job = PipelineJob().run(14)
    job.policy, job.directed_penalty_ms = policy(flap_window="0s"), 400
    for _ in range(5):
        job.delay(1, 60)
        job.run(20).recover()
        job.run(10)

    assert "BackOff" in [decision.reason for decision in job.status.decisions]
    assert LIMITS.reverts <= reasons(job).count("NoGain") < 5
    assert not follow_breaker(
        FleetBrakes(), [job.status], job.remediations, LIMITS, job.now
    ).breaker
