"""Diagnosis and repair of pipelines whose ranks hold several stages, or wait for one another."""

from dataclasses import replace

import pytest

from builders import NOW, training_job
from paceline.api.job import TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.findings import diagnose
from paceline.pipeline import Problem, interleaved_one_f_one_b, makespan
from paceline.remedies.base import Context
from paceline.remedies.replan_pipeline import ReplanPipeline
from paceline.telemetry.sources.steps import Host, Window
from paceline.telemetry.steps import PipelineStep, Replica, Step
from paceline.telemetry.store import Telemetry
from paceline.wire.records import DirectiveState

RANKS, MICROBATCHES = 4, 16
HEALTHY = replace(
    Problem.even(MICROBATCHES, [22] * RANKS, (0, 1, 2, 3) * 2),
    forward_ms=(20.0,) * 8,
    backward_ms=(40.0,) * 8,
    weight_ms=(0.0,) * 8,
)
OWN_ORDER = interleaved_one_f_one_b(HEALTHY)


def slowed(rank, factor=1.5):
    times = (
        ms * factor ** (r == rank)
        for ms, r in zip(HEALTHY.backward_ms, HEALTHY.placement, strict=True)
    )
    return replace(HEALTHY, backward_ms=tuple(times))


def steps(*timings, more_waiting_ms=0, stalls_ms=None, **how):
    """Of a job with one replica for each of the timings."""
    step_ms = max(makespan(each, OWN_ORDER) for each in timings) + more_waiting_ms
    replicas = tuple(
        Replica(
            ranks=tuple(range(number * RANKS, (number + 1) * RANKS)),
            measured=each,
            wait_ms=tuple(step_ms - MICROBATCHES * each.rank_ms(rank) for rank in range(RANKS)),
            delegation=("Off",) * RANKS,
            stall_ms=stalls_ms[number] if stalls_ms else (),
            **how,
        )
        for number, each in enumerate(timings)
    )
    same = {"ranks": RANKS * len(timings), "directive": DirectiveState(), "reduction": None}
    pipeline = PipelineStep(replicas=replicas, order=OWN_ORDER, own_order=OWN_ORDER)
    return tuple(
        Step(number=n, duration_ms=step_ms + 100, pipeline=pipeline, cannot_replan="", **same)
        for n in range(12)
    )


def findings(faulty, node_of=lambda rank: f"node-{rank}"):
    replicas, policy = len(faulty[0].pipeline.replicas), StragglerPolicySpec()
    hosts = {rank: Host(f"pod-{rank}", node_of(rank)) for rank in range(RANKS * replicas)}
    status = TrainingJobStatus()
    for each in steps(*[HEALTHY] * replicas), faulty:
        diagnosis = diagnose(Telemetry(pods=1, window=Window(each, hosts)), status, policy, NOW)
        status = status.replace(baseline=diagnosis.baseline)
    return diagnosis.findings


def proposal_for(faulty):
    job = training_job().replace(status=TrainingJobStatus(findings=findings(faulty)))
    unknown = dict.fromkeys(("heartbeats", "pace", "unanswered", "placement", "spare_nodes"))
    context = Context(
        job=job, steps=faulty, policy=StragglerPolicySpec(least_gain="10%"), now=NOW, **unknown
    )
    return ReplanPipeline().propose(context, [])


def test_the_link_from_the_last_rank_back_to_the_first_is_named_and_hidden():
    faulty = steps(HEALTHY.with_link(3, 120))

    (finding,) = findings(faulty)
    proposal = proposal_for(faulty)

    assert (finding.stages, finding.nodes) == ((3, 4), ("node-3", "node-0"))
    assert proposal.pipeline.delegated_links == (3,)
    assert proposal.predicted_step_ms < 0.9 * proposal.degraded_step_ms


@pytest.mark.parametrize(("late_receives", "kept_ms"), [(True, 100), (False, 2100)])
def test_the_prediction_drops_only_the_waiting_that_early_receives_end(late_receives, kept_ms):
    slow = HEALTHY.with_link(1, 120)
    faulty = steps(slow, more_waiting_ms=2000, late_receives=late_receives)

    proposal = proposal_for(faulty)

    assert proposal.predicted_step_ms == makespan(slow, proposal.pipeline.order) + kept_ms


def test_a_slow_rank_is_one_finding_however_many_stages_it_holds():
    (finding,) = findings(steps(HEALTHY, slowed(2)))

    assert (finding.kind, finding.ranks, finding.nodes) == ("Compute", (6,), ("node-6",))


@pytest.mark.parametrize(
    ("node_of", "named"),
    [(lambda rank: f"node-{rank}", ()), (lambda rank: f"node-{rank % RANKS}", ("node-2",))],
    ids=["on two nodes", "on one"],
)
def test_ranks_that_wait_for_one_another_are_named_only_by_a_node_that_they_share(node_of, named):
    faulty = steps(slowed(2), slowed(2, 1.48), synchronized=(0, 1, 2, 3))

    (finding,) = findings(faulty, node_of)

    assert (finding.kind, finding.nodes) == ("Compute", named)
    assert "2 ranks of stage 2 wait for one another" in finding.evidence


@pytest.mark.parametrize("waiter", [2, 3], ids=["its own peer", "the peer of its next stage"])
def test_a_rank_that_waits_for_a_late_peer_inside_its_passes_is_not_named(waiter):
    usual_ms = (5.0,) * RANKS
    longer_ms = tuple(ms + 40 * (rank == waiter) for rank, ms in enumerate(usual_ms))
    how = {"synchronized": (0, 1, 2, 3), "stalls_ms": (usual_ms, longer_ms)}

    (finding,) = findings(steps(slowed(2), slowed(waiter), **how))

    assert (finding.kind, finding.ranks, finding.nodes) == ("Compute", (2,), ("node-2",))
