from datetime import timedelta

import numpy as np
import pytest

from paceline.api.job import RELEARN_ANNOTATION
from paceline.telemetry.nccl.operations import Rows, Stream
from paceline.telemetry.nccl.pod_summer import PodSummer
from simulation import PipelineJob, policy


@pytest.fixture
def job():
    """Healthy, with its baseline learned, and only watched."""
    job = PipelineJob(jitter=0.02)
    job.policy = policy("Off")
    return job.run(12)


def places(job):
    return [(finding.kind, finding.stages) for finding in job.status.findings]


def test_health_is_unknown_until_a_baseline_is_learned():
    job = PipelineJob().run(9)
    assert set(job.healths) == {"Unknown"}

    job.run(1)
    assert job.status.health == "Healthy"
    assert job.status.baseline.step_ms == pytest.approx(job.step_ms)


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_healthy_job_raises_nothing(seed):
    job = PipelineJob(jitter=0.15, seed=seed).run(150)

    assert set(job.story) == {"BaselineLearned"}
    assert "Degraded" not in job.healths


@pytest.mark.parametrize("link", range(3))
def test_a_slow_link_is_named_by_both_ends_once_it_persists(job, link):
    job.delay(link, 60)
    assert places(job.run(2)) == []

    (finding,) = job.run(1).status.findings
    assert (finding.kind, finding.stages) == ("Network", (link, link + 1))
    assert finding.nodes == (f"node-{link}", f"node-{link + 1}")
    assert finding.pods == (f"pod-{link}", f"pod-{link + 1}")
    assert job.status.health == "Degraded"


@pytest.mark.parametrize("stage", range(4))
def test_a_slow_stage_is_blamed_and_its_waiters_are_not(job, stage):
    job.slow_down({stage}, 1.5)

    assert places(job.run(5)) == [("Compute", (stage,))]


def test_a_slow_stage_is_named_in_its_own_replica_only():
    job = PipelineJob(jitter=0.02, replicas=2).run(12)
    job.slow_down({1}, 1.5)

    assert [(f.stages, f.pods) for f in job.run(5).status.findings] == [((1,), ("pod-5",))]


def test_a_slow_stage_and_a_slow_link_are_told_apart(job):
    job.slow_down({0}, 1.5)
    job.delay(2, 60)

    assert places(job.run(5)) == [("Compute", (0,)), ("Network", (2, 3))]


def test_a_slowdown_that_all_stages_share_names_none(job):
    job.slow_down({0, 1, 2, 3}, 1.5)

    assert places(job.run(5)) == [("Compute", ())]


def test_a_slowdown_outside_the_pipeline_has_no_place(job):
    job.unexplained_ms = 400
    job.run(5)
    assert places(job) == []
    assert (job.status.health, job.condition("Healthy").reason) == ("Degraded", "PlaceUnknown")

    job.unexplained_ms = 0
    assert job.run(2).status.health == "Degraded"
    assert job.run(1).status.health == "Healthy"


def test_the_mixed_steps_at_a_faults_edges_raise_nothing_of_their_own(job):
    def mixed_step():
        job.recover()
        job.unexplained_ms = 200
        job.run(1)
        job.unexplained_ms = 0

    mixed_step()
    job.delay(2, 60)
    job.run(5)
    mixed_step()
    job.run(5)

    assert "PlaceUnknown" not in job.story
    assert job.status.health == "Healthy"


def test_jitter_keeps_no_ended_fault_open_but_a_lasting_remnant_does(job):
    job.delay(1, 200)
    job.run(5).delay(1, 25)
    assert job.run(10).status.findings

    job.delay(1, 200)
    job.run(5)
    for ms in [25, 0.3] * 3:
        job.delay(1, ms)
        job.run(1)
    assert not job.status.findings


def test_a_brief_fault_and_a_harmless_one_raise_nothing(job):
    job.delay(1, 200)
    job.run(2).recover()
    job.run(3).delay(1, 2)
    job.run(10)

    assert "Degraded" not in job.healths


def test_the_policy_sets_how_slow_and_for_how_long(job):
    job.policy = policy("Off", slowdownThreshold="100%")
    job.delay(2, 60)
    assert places(job.run(6)) == []

    job.policy = policy("Off", persistence={"steps": 8})
    assert places(job.run(1)) == []
    assert places(job.run(1)) == [("Network", (2, 3))]


def test_a_lasting_fault_never_becomes_normal_even_across_a_restart(job):
    baseline = job.status.baseline
    job.delay(2, 60)
    job.run(80).restart_operator()
    job.healths.clear()
    job.run(80)

    assert job.status.baseline == baseline
    assert "Healthy" not in job.healths
    assert job.story.count("SlowLink") == 1


def test_a_link_that_is_slow_from_the_first_step_is_named_and_repaired():
    job = PipelineJob()
    job.delay(1, 60)

    assert places(job.run(25)) == [("Network", (1, 2))]
    assert job.status.health == "Mitigated"
    assert "Healthy" not in job.healths


def test_a_baseline_learned_under_a_fault_is_corrected_when_it_ends():
    job = PipelineJob()
    job.slow_down({2}, 1.5)
    job.run(12).recover()

    assert job.run(8).status.baseline.step_ms == pytest.approx(job.step_ms)


def test_silence_is_unknown_and_keeps_what_was_found(job):
    job.delay(2, 60)
    job.run(3).fall_silent(30)

    assert job.status.health == "Unknown"
    assert places(job) == [("Network", (2, 3))]


def test_a_second_fault_has_its_own_start_time(job):
    job.delay(1, 60)
    began = job.run(20).now
    job.slow_down({3}, 1.5)

    compute, _ = job.run(5).status.findings
    assert compute.began == pytest.approx(began, abs=timedelta(milliseconds=1))


def test_a_lasting_rise_in_all_stages_compute_becomes_the_baseline(job):
    job.slow_down(range(4), 1.5)
    assert job.run(45).status.health == "Degraded"

    assert job.run(20).status.health == "Healthy"
    assert job.status.baseline.step_ms == pytest.approx(job.step_ms, rel=0.02)
    assert job.story[-2:] == ["Relearning", "BaselineLearned"]


@pytest.mark.parametrize("fault", ["one stage", "unexplained", "all stages and a link"])
def test_no_other_slowdown_becomes_the_baseline(job, fault):
    job.slow_down({"one stage": [1], "unexplained": []}.get(fault, range(4)), 1.5)
    job.unexplained_ms = 400 * (fault == "unexplained")
    job.delay(0, 90 if "link" in fault else 0.3)

    assert job.run(70).status.health == "Degraded"
    assert "Relearning" not in job.story


def test_relearning_by_hand_happens_once_and_returns_a_pipeline_to_its_own_plan():
    job = PipelineJob().run(12)
    job.delay(2, 60)
    job.run_until(lambda: job.status.health == "Mitigated").recover()
    job.unexplained_ms = 400
    job.annotate(RELEARN_ANNOTATION, "now")
    job.run(3).restart_operator()

    assert (job.run(14).status.health, job.order) == ("Healthy", job.own_order)
    assert job.story.count("Relearning") == 1


class InspectedJob(PipelineJob):
    """Two replicas, whose gradient all-reduce NCCL Inspector logs."""

    def __init__(self):
        super().__init__(replicas=2)
        self.policy, self.late_rank = policy("Off"), None
        self.agents = [PodSummer() for _ in range(8)]

    def _train_one_step(self):
        super()._train_one_step()
        us, late_ms = int(self.now.timestamp() * 1e6), self.step_ms - 781
        for rank in range(8):
            row = (
                self.step,
                self.step,
                2**20,
                1000 * (10 + late_ms * (rank != self.late_rank)),
                us,
                us,
            )
            stream = Stream("host", 7, "comm", "world", rank, 8, 8, "AllReduce")
            rows = Rows(np.array(row, np.int64)[:, None])
            self.report(rank, sums=tuple(self.agents[rank].add({stream: rows})))


@pytest.mark.parametrize("cannot_replan", ["", "a stock schedule"])
def test_inspector_names_a_rank_that_is_late_outside_the_pipeline(cannot_replan):
    job = InspectedJob()
    job.cannot_replan = cannot_replan
    job.run(30).late_rank, job.unexplained_ms = 1, 400

    assert [(f.kind, f.nodes) for f in job.run(8).status.findings] == [("Compute", ("node-1",))]
    job.unexplained_ms = 0
    assert job.run(8).status.health == "Healthy"


@pytest.mark.parametrize("late_rank", [5, 4, None], ids=["its own", "a waiter", "unplaced"])
def test_a_fault_that_both_detectors_see_is_reported_once(late_rank):
    job = InspectedJob().run(30)
    job.late_rank = late_rank
    job.slow_down({1}, 1.5)
    assert [f.nodes for f in job.run(12).status.findings] == [("node-5",)]

    job.recover()
    assert job.run(12).story.count("SlowCompute") == len(job.status.past_findings) == 1
