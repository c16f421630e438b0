"""What the person on call reads: one story that agrees with itself, and a next step."""

from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.api.job import PAUSED_ANNOTATION, JobPhase
from paceline.api.pause import Pause
from paceline.api.units import share
from paceline.client.story import story
from paceline.client.view import JobView
from simulation import STEPS_TO_FORGET, PipelineJob, policy


def told(job):
    view = JobView(job.job, None, job.now, tuple(job.remediations), job.policy)
    return "\n".join(f"{label}: {text}" for label, text in story(view))


def spend(job, seconds):
    until = job.now + timedelta(seconds=seconds)
    return job.run_until(lambda: job.now >= until, limit=1000)


def flapped(times, job=None):
    job = job or PipelineJob().run(14)
    for _ in range(times):
        job.delay(2, 60)
        spend(job, 13).recover()
        spend(job, 8)
    return job


def test_a_second_fault_has_its_own_start():
    job = PipelineJob().run(14)
    job.delay(0, 60)
    began = job.run(25).now
    job.slow_down([3], 2)

    (second,) = (f for f in job.run(10).status.findings if f.kind == "Compute")
    assert abs(second.began - began) < timedelta(seconds=3)
    assert second.found_after_ms < 10_000


def test_a_flapping_link_is_one_finding_whose_plan_stays_in_force():
    job = flapped(3)
    orders = len(job.orders)
    flapped(3, job)

    (finding,) = job.status.findings
    assert (finding.episodes, job.status.past_findings) == (6, ())
    assert job.own_order not in job.orders[orders:]
    assert "It flaps: it has failed 6 times, and is quiet since" in told(job)
    assert "no order" not in told(job)

    job.run(STEPS_TO_FORGET)
    assert (job.status.findings, job.order) == ((), job.own_order)
    assert [finding.episodes for finding in job.status.past_findings] == [6]


def test_one_places_back_off_does_not_delay_another():
    def steps_to_propose(job):
        first, known = job.step, len(job.remediations)
        job.delay(0, 60)
        return job.run_until(lambda: len(job.remediations) > known).step - first

    job = PipelineJob()
    job.policy = policy(flap_window="0s")
    flapped(4, job.run(14))

    assert steps_to_propose(job) <= steps_to_propose(PipelineJob().run(14))


def test_an_evacuation_that_waits_says_until_when_and_how_to_force_it():
    job = PipelineJob().run(14)
    job.cluster_state = job.cluster_state.replace(spare_nodes=1)
    job.slow_down([1], 2)

    assert "the 5m of a restart, which will be at 00:1" in told(job.run(12))
    assert told(job).endswith("paceline evacuate llama -n team --node node-1")

    job.cluster_state = job.cluster_state.replace(spare_nodes=0)
    assert "Evacuate is not tried: no spare node" in told(job.run(1))
    assert "Next: Free a node" in told(job)


def test_remedies_that_could_never_apply_stay_out_of_the_story():
    job = PipelineJob().run(14)
    job.delay(2, 60, gaps_ms=(150, 150))

    assert job.run(20).status.health == "Degraded"
    for noise in "InNetworkReduction", "RebalanceBatch", "All links are direct", "better path":
        assert noise not in told(job)


def test_a_restart_of_the_operator_is_not_blamed_on_the_job():
    job = PipelineJob().run(14)
    job.restart_operator()
    job.fall_silent(5)

    assert "Telemetry has stopped" not in told(job)
    assert not [event for event in job.run(14).events if event.warning]


def test_a_finished_job_has_no_health():
    job = PipelineJob().run(14)
    job.job = job.job.replace(status=job.status.replace(phase=JobPhase.SUCCEEDED))
    job.fall_silent(120)

    assert "Unknown" not in told(job)
    assert not job.status.to_manifest().keys() & {"health", "stepTime", "nextStep"}


def test_a_pause_ends_when_it_said_it_would():
    job = PipelineJob().run(14)
    job.annotate(PAUSED_ANNOTATION, Pause(until=job.now + timedelta(seconds=30)).value)
    job.delay(2, 60)

    assert "until Jan 01 00:00 UTC" in job.run(10).status.paused
    assert "waits for the pause to end: paceline resume llama -n team" in told(job)
    assert (spend(job, 30).status.paused, job.phases) == (None, ["Active"])


INCIDENTS = st.one_of(
    st.tuples(st.just("delay"), st.integers(0, 2), st.sampled_from([10, 60, 200])),
    st.tuples(st.just("slow_down"), st.sets(st.integers(0, 3)), st.sampled_from([1.1, 1.5, 3])),
    st.tuples(st.sampled_from(["recover", "restart_operator"])),
    st.tuples(st.just("fall_silent"), st.sampled_from([5, 100])),
    st.tuples(st.just("annotate"), st.just(PAUSED_ANNOTATION), st.sampled_from(["true", "false"])),
)


class WatchedJob(PipelineJob):
    def reconcile(self):
        moved, status = super().reconcile(), self.status
        slowdown, threshold = share(status.slowdown or "0%"), self.policy.slowdown_share
        assert (status.step_time is None) == (status.slowdown is None) or not status.baseline
        match status.health:
            case "Healthy":
                assert slowdown <= threshold
                assert all(finding.quiet_since for finding in status.findings)
            case "Degraded":
                assert status.next_step
                assert status.slowdown is None or slowdown > 0
            case "Mitigated":
                assert status.findings
                assert status.remedy
            case _:
                assert status.slowdown is None
        return moved


@pytest.mark.parametrize("mode", ["Auto", "Approve", "Observe"])
@settings(max_examples=12)
@given(st.lists(st.tuples(INCIDENTS, st.integers(1, 16)), min_size=2, max_size=6))
def test_no_status_contradicts_itself_and_no_degraded_job_lacks_a_next_step(mode, incidents):
    job = WatchedJob(jitter=0.02)
    job.policy = policy(mode)
    job.run(14)
    for (what, *arguments), steps in incidents:
        getattr(job, what)(*arguments)
        job.run(steps)
