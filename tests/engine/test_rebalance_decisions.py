"""When samples are moved, and when they go back."""

import pytest

from paceline.api.policy import RemedyName, StragglerPolicySpec
from simulation import DataParallelJob

REBALANCE = RemedyName.REBALANCE_BATCH


def healthy(sizes=(8,) * 8, consents=True, restart_cost="1h"):
    """A sample takes 10 ms, and the gradients 2 ms."""
    job = DataParallelJob(sizes=sizes, compute_ms=10 * sum(sizes), balanced=consents)
    job.set(bucket_bytes=(4,), latency_ms=2)
    job.policy = StragglerPolicySpec(remedies={"evacuate": {"restartCost": restart_cost}})
    job.cluster_state = job.cluster_state.replace(spare_nodes=1)
    return job.run(30)


def named(job):
    return [finding.ranks for finding in job.status.findings]


def slowed(factor=2, steps=20, **how):
    job = healthy(**how)
    job.slowness = {1: factor}
    return job.run(steps)


def test_the_slow_rank_stays_named_while_its_samples_are_moved():
    job = slowed(steps=150)

    (remediation,) = job.remediations
    assert (remediation.phase, job.slow_ranks) == ("Active", ((1, 2.0),))
    assert (job.status.health, named(job)) == ("Mitigated", [(1,)])
    assert job.step_ms == pytest.approx(remediation.spec.proposal.predicted_step_ms, rel=0.05)
    assert not job.status.past_findings


def test_shares_follow_a_fault_that_changes_and_return_when_it_ends():
    job = slowed()
    job.slowness = {1: 4}
    assert job.run(40).slow_ranks == ((1, 4.0),)

    job.slowness = {}
    job.run(30)
    assert (job.slow_ranks, named(job), job.status.health) == ((), [], "Healthy")


def test_a_rank_that_has_taken_on_samples_is_named_only_if_it_is_slow():
    job = slowed()
    job.slowness = {1: 2, 3: 3}

    assert job.run(60).slow_ranks == ((1, 2.0), (3, 3.0))
    assert sorted(named(job)) == [(1,), (3,)]


def test_it_declines_when_too_little_can_be_won():
    job = slowed(sizes=(1,))

    assert (named(job), job.remediations) == ([(1,)], [])
    assert "that takes more samples a step" in job.why_not(REBALANCE)


def test_it_declines_a_slow_data_loader():
    job = healthy()
    job.loading_ms = {2: 400}

    assert (named(job.run(20)), job.remediations) == ([(2,)], [])
    assert "as in loading data" in job.why_not(REBALANCE)


def test_a_job_that_has_not_consented_is_told_how_to():
    job = slowed(consents=False)

    assert not job.remediations
    assert "With balanced() in its script" in job.status.next_step
    assert job.status.next_step.endswith("paceline evacuate llama -n team --node node-1")


def test_a_restart_is_weighed_against_what_is_still_being_lost():
    def steps_until_proposed(job):
        while not any(r.spec.remedy == "Evacuate" for r in job.run(1).remediations):
            assert job.step < 600
        return job.now - job.status.findings[0].began

    unaided = steps_until_proposed(slowed(steps=0, restart_cost="20s", consents=False))
    job = slowed(steps=0, restart_cost="20s")

    assert steps_until_proposed(job) > 3 * unaided
    assert [r.phase for r in job.remediations] == ["Active", "Proposed"]


def test_the_forecast_of_a_restart_starts_from_the_rebalanced_step():
    job = slowed(restart_cost="1s", steps=40)

    assert job.remediations[-1].spec.proposal.predicted_step_ms == pytest.approx(642, abs=5)
